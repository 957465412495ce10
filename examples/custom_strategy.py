"""A data-parallel strategy on Hugging Face Accelerate, written against fitlib's public API.

    python examples/custom_strategy.py
    accelerate launch --num_processes 2 examples/custom_strategy.py

`ParallelStrategy` starts or finds the ranks and ends them all on an error. Accelerate moves the
batches, and makes the collectives and the optimizer's step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, send_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from fitlib import FitModule, Fitter, register_strategy
from fitlib_strategies import Hardware, ParallelStrategy


class AccelerateStrategy(ParallelStrategy):
    def configure(self, hardware: Hardware) -> None:
        super().configure(hardware)
        if self.sync_batchnorm:  # refuse what it cannot do, before step one
            raise ValueError('sync_batchnorm=True needs GPUs and strategy="ddp".')

    def setup_module(self, module: nn.Module) -> None:
        self.accelerator = Accelerator(cpu=self.root_device.type == "cpu")
        super().setup_module(module)
        weights = list(module.state_dict().values())
        shapes = [each.shape for each in weights]
        if any(theirs != shapes for theirs in self.group.gather(shapes, "the module's shapes")):
            raise ValueError("All ranks must build the same module.")
        broadcast(weights)

    def batch_to_device(self, batch: Any) -> Any:
        return send_to_device(batch, self.accelerator.device, non_blocking=True)

    def sync_gradients(self, parameters: Sequence[Tensor], weight: float) -> float:
        # A rank may have had no batch, and a parameter that no rank has used must keep None.
        mine = [each.grad is not None for each in parameters]
        total, *used = self.group.sum([weight, *mine], "the gradients")
        for parameter in (each for each, ranks in zip(parameters, used, strict=True) if ranks):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.accelerator.reduce(own.to_dense(), "mean")
        return total

    def setup_optimizers(self, optimizers: Sequence[Optimizer], manual: bool) -> None:
        self.prepared = {each: self.accelerator.prepare_optimizer(each) for each in optimizers}

    def optimizer_step(self, optimizer: Optimizer, **arguments: Any) -> Any:
        return self.prepared[optimizer].step(**arguments)

    def end_window(self, module: nn.Module) -> None:
        saved = module.state_dict().keys()
        broadcast([buffer for name, buffer in module.named_buffers() if name in saved])


class Line(FitModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = nn.Linear(1, 1)

    def training_step(self, inputs: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.line(inputs), 3 * inputs - 1)

    def configure_optimizers(self) -> Optimizer:
        return torch.optim.SGD(self.parameters(), 0.2)


if __name__ == "__main__":
    register_strategy("accelerate", AccelerateStrategy)
    fitter = Fitter(strategy="accelerate", max_epochs=10, logger=False, enable_checkpointing=False)
    fitter.fit(module := Line(), list(torch.linspace(-1, 1, 64).view(4, 16, 1).transpose(0, 1)))
    fitter.print(f"Learned: y = {module.line.weight.item():.2f} x {module.line.bias.item():+.2f}")

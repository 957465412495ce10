"""Add behaviour to a run with a callback class that has state, and with a plain function."""

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fitlib import Callback, FitModule, Fitter, seed_everything


class SampleBudget(Callback):
    """Stops training once it has seen a number of samples, counted across restarts."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.seen = 0

    def on_train_batch_end(self, fitter, module, outputs, batch, batch_idx) -> None:
        self.seen += len(batch[0])
        if self.seen >= self.budget:
            fitter.should_stop = True

    # Checkpoints keep what state_dict returns, and a resumed run hands it back.

    def state_dict(self) -> dict[str, int]:
        return {"seen": self.seen}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.seen = state_dict["seen"]


def print_line(fitter: Fitter) -> None:
    """A plain function gets the Fitter, through which it reaches everything else."""
    line = fitter.model.line
    print(
        f"After {fitter.global_step} steps: y = {line.weight.item():.2f} x + {line.bias.item():.2f}"
    )


class Regression(FitModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = nn.Linear(1, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return nn.functional.mse_loss(self.line(x), y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=1000, help="samples (default: 1000)")
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
    flags = parser.parse_args()
    seed_everything(0)
    x = torch.randn(300, 1)
    loader = DataLoader(TensorDataset(x, 3 * x + 2), batch_size=10, shuffle=True)

    budget = SampleBudget(flags.budget)
    fitter = Fitter(max_epochs=-1, callbacks=[budget, {"on_fit_end": print_line}])
    fitter.fit(Regression(), loader, ckpt_path="last" if flags.resume else None)
    print(f"Samples seen: {budget.seen}")


if __name__ == "__main__":
    main()

"""Train an ordinary `nn.Module` on inputs and targets."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fitlib.metrics.objects import is_metric
from fitlib.tasks.base import OptimizerSource, Task
from fitlib.tasks.weighing import LossWeight

__all__ = ["Supervised"]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Supervised(Task):
    """Minimizes `loss_fn(model(inputs), targets)`. docs/tasks.md explains the arguments.

    `metrics` names torchmetrics objects, or functions of outputs and targets that give a mean.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: nn.Module | Callable[[Any, Any], Tensor],
        optimizer: OptimizerSource,
        metrics: Mapping[str, Any] | None = None,
        *,
        scheduler: Callable[..., Any] | None = None,
        lr: float | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler, lr)
        self._weight_of = LossWeight(loss_fn)
        self.loss_fn = loss_fn
        if not (metrics is None or hasattr(metrics, "items")):
            raise TypeError(f'metrics={metrics!r} must be a dict, as in {{"accuracy": metric}}.')
        self._metrics = dict((metrics or {}).items())
        for name, metric in self._metrics.items():
            if name == "loss" or not callable(metric) or isinstance(metric, type):
                raise ValueError(
                    f'metrics["{name}"] is {metric!r}. It must be a torchmetrics object or a '
                    'function of outputs and targets, under another name than "loss".'
                )

    def parse_batch(self, batch: Any) -> tuple[Any, Any]:
        """Split a batch into inputs and targets. Several inputs are a tuple, or a dict of keywords.

        It is called on the host to weigh the batch, and again on the device, so keep it cheap.
        """
        if isinstance(batch, (list, tuple)) and len(batch) > 1:
            return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
        if isinstance(batch, Mapping) and (key := _target_key(batch)) is not None:
            inputs = {name: value for name, value in batch.items() if name != key}
            return next(iter(inputs.values())) if len(inputs) == 1 else inputs, batch[key]
        found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else "has no targets"
        raise ValueError(
            f"The batch {found}. Give (inputs, targets), or a dict with one of the keys "
            f"{', '.join(_TARGET_KEYS)}, or override parse_batch."
        )

    def compute_loss(self, outputs: Any, targets: Any) -> Tensor:
        """Return the batch's mean loss."""
        return self.loss_fn(outputs, targets)

    def loss_weight(self, batch: Any) -> float | Tensor:
        """Count the samples. For a cross entropy, heed its class weights and ignored labels."""
        targets = self.parse_batch(batch)[1]
        if (weight := self._weight_of(targets)) is not None:
            return weight
        sized = isinstance(targets, Tensor) and targets.dim() > 0
        return len(targets) if sized else super().loss_weight(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, targets = self.parse_batch(batch)
        loss = self.compute_loss(self._outputs(inputs), targets)
        self.log("loss", loss, prog_bar=True, batch_size=self.loss_weight(batch))
        return loss

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return the model's outputs. The batch may come without targets."""
        if isinstance(batch, (list, tuple)) and len(batch) == 1:
            return self._outputs(batch[0])
        if type(self).parse_batch is Supervised.parse_batch:
            if isinstance(batch, Mapping) and _target_key(batch) is None:
                batch = {**batch, _TARGET_KEYS[0]: None}
            elif not isinstance(batch, (list, tuple, Mapping)):
                batch = (batch, None)
        return self._outputs(self.parse_batch(batch)[0])

    def on_validation_epoch_start(self) -> None:
        self._copy_metrics()

    def on_test_epoch_start(self) -> None:
        self._copy_metrics()

    def on_validation_epoch_end(self) -> None:
        del self.running_metrics  # they are computed, and any weights of theirs must not be saved

    def on_test_epoch_end(self) -> None:
        del self.running_metrics

    def _copy_metrics(self) -> None:
        """Give each loader its own, as submodules, where all ranks can find them."""
        self.running_metrics = nn.ModuleDict(
            {
                f"{loader_idx}_{position}": copy.deepcopy(metric).to(
                    self.fitter.strategy.root_device
                )
                for loader_idx in range(self._loader_count())
                for position, metric in enumerate(self._metrics.values())
                if is_metric(metric)
            }
        ).eval()

    def _evaluate(self, batch: Any, loader_idx: int) -> Tensor:
        inputs, targets = self.parse_batch(batch)
        outputs = self._outputs(inputs)
        loss = self.compute_loss(outputs, targets)
        self._report(loader_idx, {"loss": loss}, self.loss_weight(batch))
        for position, (name, metric) in enumerate(self._metrics.items()):
            if is_metric(metric):
                value: Any = self.running_metrics[f"{loader_idx}_{position}"]
                value.update(outputs, targets)
            else:
                value = metric(outputs, targets)
            self._report(loader_idx, {name: value})
        return loss

    def _outputs(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self(**inputs)
        return self(*inputs) if type(inputs) is tuple else self(inputs)


def _target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in _TARGET_KEYS if key in batch), None)

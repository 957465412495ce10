"""Train an ordinary `nn.Module` on inputs and targets."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fitlib.metrics.objects import is_metric
from fitlib.tasks.base import LossWeight, OptimizerSource, Task

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Supervised(Task):
    """Trains an ordinary `nn.Module` to minimize `loss_fn(model(inputs), targets)`.

    | A batch | The model gets |
    |---|---|
    | `(inputs, targets)` | `model(inputs)` |
    | `(first, second, targets)` | `model(first, second)` |
    | A dict with the targets | The one other value, or all others as keywords |

    A dict has its targets under "labels", "label", "targets", "target" or "y". For other batches,
    override `parse_batch`. `predict` returns the model's outputs, and needs no targets.

    Training logs `loss`. Evaluation logs the loss and the metrics as `val_NAME` or `test_NAME`, and
    as `KEY_NAME` for loaders that come in a dict. A checkpoint holds weights and no code, so give
    `load_from_checkpoint` the arguments again.

    Args:
        model: The network. It becomes `task.model`, and its weights are saved under `model.`.
        loss_fn: Takes outputs and targets, and gives the mean. With torch's cross entropy or NLL
            loss, a batch weighs the class weights of its labels that are not ignored.
        optimizer: An optimizer, or a function from parameters to one, such as `torch.optim.AdamW`.
            The function gets those of `loss_fn` too.
        metrics: By name, torchmetrics objects, of which each loader gets a copy, or functions of
            outputs and targets that give a batch's mean. They run in validation and test.
        scheduler: A function of `(optimizer)` or of `(optimizer, total_updates)`. A scheduler that
            it returns steps after each update. It may also return the dict that
            `configure_optimizers` has under "lr_scheduler".
        lr: Replaces the rate of the first parameter group. Other groups keep their ratio to it.
            The tuner's `lr_find` sets it.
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
        """Split `batch` into inputs and targets. Several inputs are a tuple, or a dict of keywords.

        It is called on the host to weigh the batch, and again on the device. So keep it cheap, and
        augment in `on_after_batch_transfer`.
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
        """Return the mean loss of `outputs` against `targets`."""
        return self.loss_fn(outputs, targets)

    def loss_weight(self, batch: Any) -> float | Tensor:
        """Count the samples of `batch`, or for a cross entropy what that divides by.

        It also runs on the device, to weigh the logged loss, so it must not read a tensor.
        """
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
        """Return the model's outputs.

        Args:
            batch: A batch as in training, a lone input, or a dict without targets.
            batch_idx: The batch's number in its loader.
            dataloader_idx: The loader's number.
        """
        if isinstance(batch, (list, tuple)) and len(batch) == 1:
            return self._outputs(batch[0])
        if type(self).parse_batch is Supervised.parse_batch:
            if isinstance(batch, Mapping) and _target_key(batch) is None:
                batch = {**batch, _TARGET_KEYS[0]: None}
            elif not isinstance(batch, (list, tuple, Mapping)):
                batch = (batch, None)
        return self._outputs(self.parse_batch(batch)[0])

    def _copy_metrics(self) -> None:
        """Give each loader its own, as submodules, where all ranks can find them."""
        copies = {
            f"{loader_idx}_{position}": copy.deepcopy(metric)
            for loader_idx in range(self._loader_count())
            for position, metric in enumerate(self._metrics.values())
            if is_metric(metric)
        }
        self.running_metrics = nn.ModuleDict(copies).to(self.fitter.strategy.root_device).eval()

    def _drop_metrics(self) -> None:
        del self.running_metrics  # they are computed, and any weights of theirs must not be saved

    _on_validation_epoch_start = _on_test_epoch_start = _copy_metrics
    _on_validation_epoch_end = _on_test_epoch_end = _drop_metrics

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

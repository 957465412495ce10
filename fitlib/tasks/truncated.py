"""Truncated backpropagation through time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fitlib.process.arguments import check_count
from fitlib.tasks.base import LossWeight, OptimizerSource, Task
from fitlib.tasks.sharded_loss import recomputed
from fitlib_strategies.advice import unknown_choice
from fitlib_strategies.nested import map_tensors


class TruncatedBPTT(Task):
    """Trains a recurrent model on long sequences, a chunk of time after another.

    A batch is `(inputs, targets)`, both of the shape (batch, time, ...). Batches may differ in
    length, also from rank to rank. With a cross entropy, pad the targets with -100. Training logs
    `loss`, and evaluation `val_loss` or `test_loss`. `predict` returns the outputs of all chunks.

    Args:
        model: `model(inputs, state)` returns `(outputs, state)`, as `torch.nn.LSTM` does. The state
            is None at the start of a batch, and goes from chunk to chunk without its gradient.
        loss_fn: Takes outputs and targets with batch and time as one dimension, and gives the mean.
        optimizer: An optimizer, or a function from parameters to one, such as `torch.optim.AdamW`.
        chunk_size: The steps of time that a gradient goes back through.
        update: With "chunk", an update is the mean over one chunk of every rank. `global_step`,
            `max_steps`, schedulers and checkpoints still count batches, and batches cannot be
            accumulated. With "batch", an update is the mean over all chunks of the window. The
            backward pass then runs each chunk again, and so holds the activations of one.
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
        chunk_size: int,
        update: str = "chunk",
        *,
        scheduler: Callable[..., Any] | None = None,
        lr: float | None = None,
    ) -> None:
        super().__init__(model, optimizer, scheduler, lr)
        check_count("chunk_size", chunk_size, 1)
        if update not in ("chunk", "batch"):
            raise unknown_choice("update", update, ["chunk", "batch"])
        self._weight_of = LossWeight(loss_fn)
        self.loss_fn, self.chunk_size = loss_fn, chunk_size
        self.automatic_optimization = update == "batch"
        self._stepped = False

    def compute_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """Return a chunk's mean loss. `outputs` and `targets` both begin with (batch, time)."""
        return self.loss_fn(outputs.flatten(0, 1), targets.flatten(0, 1))

    def loss_weight(self, batch: Any) -> float | Tensor:
        # For an update per chunk, `_train_by_chunk` weighs the ranks anew in each.
        return self._weight(_pair(batch)[1]) if self.automatic_optimization else 1

    def configure_optimizers(self) -> Any:
        configured = super().configure_optimizers()
        if not self.automatic_optimization and isinstance(configured, dict):
            config = configured["lr_scheduler"]
            if config.get("interval") != "step" or config.keys() & {"frequency", "monitor"}:
                raise ValueError(
                    'With update="chunk" the scheduler steps once per batch. Return it as it is, '
                    'or use update="batch".'
                )
            configured["lr_scheduler"] = {k: v for k, v in config.items() if k != "interval"}
        return configured

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = (
            self._mean_loss(batch) if self.automatic_optimization else self._train_by_chunk(batch)
        )
        self.log("loss", loss, prog_bar=True, batch_size=self._weight(batch[1]))
        return loss

    def _on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._stepped = True

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        state, outputs = None, []
        for span, real in self._spans(inputs):
            output, state = self._forward(inputs[:, span], state)
            outputs += [output] if real else []
        return torch.cat(outputs, 1)

    def _evaluate(self, batch: Any, loader_idx: int) -> Tensor:
        loss = self._mean_loss(batch)
        self._report(loader_idx, {"loss": loss}, self._weight(batch[1]))
        return loss

    def _mean_loss(self, batch: Any) -> Tensor:
        """Return the mean over all chunks. The backward pass holds one chunk's activations."""
        (inputs, targets), state, sums = _pair(batch), None, []
        for span, real in self._spans(inputs):
            chunk = (inputs[:, span], targets[:, span], state)
            total, state = recomputed(self._summed_loss, inputs.device, *chunk)
            sums.append(total * real)
        return _divided(torch.stack(sums).sum(), self._weight(targets))

    def _train_by_chunk(self, batch: Any) -> Tensor:
        fitter, (inputs, targets) = self.fitter, _pair(batch)
        if fitter.accumulate_grad_batches != 1:
            raise ValueError(
                'update="chunk" steps within each batch, so it cannot accumulate batches. Use '
                'update="batch", or leave out accumulate_grad_batches.'
            )
        weights = [self._weight(chunk) for chunk in targets.split(self.chunk_size, 1)]
        if isinstance(weights[0], Tensor):  # one read for all the updates of this batch
            weights = torch.stack(list(map(torch.as_tensor, weights))).tolist()
        mine = [] if self._is_filler() else list(map(float, weights))
        ranks = fitter.strategy.data_group.gather(mine, "the chunks of a batch")

        state, sums, self._stepped = None, [], False
        for index in range(max(map(len, ranks))):
            span = self._span(index, inputs)
            total, state = self._summed_loss(inputs[:, span], targets[:, span], state)
            sums.append(total.detach() * (index < len(mine)))
            if all_weight := sum(theirs[index] for theirs in ranks if index < len(theirs)):
                # `minimize` takes the mean over the ranks that have a batch.
                share = (index < len(mine)) * sum(map(bool, ranks)) / all_weight
                self.minimize(total * share, self.optimizers())
        if self._stepped and (scheduler := self.lr_schedulers()) is not None:
            self.lr_scheduler_step(scheduler, None)
        return _divided(torch.stack(sums).sum(), sum(mine)) if sums else inputs.new_zeros(())

    def _spans(self, inputs: Tensor) -> Iterator[tuple[slice, bool]]:
        """Give each chunk's times, and whether it is real or only keeps this rank in step."""
        count = most = -(-inputs.shape[1] // self.chunk_size)
        if (strategy := self.fitter.strategy).lockstep:
            most = max(strategy.group.gather(count, "the chunks of a batch"))
        return ((self._span(index, inputs), index < count) for index in range(most))

    def _span(self, index: int, inputs: Tensor) -> slice:
        start = min(index * self.chunk_size, inputs.shape[1] - 1)
        return slice(start, start + self.chunk_size)

    def _forward(self, inputs: Tensor, state: Any) -> tuple[Any, Any]:
        result = self(inputs, state)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{type(self.model).__name__} must take (inputs, state) and return "
                "(outputs, state), as torch.nn.LSTM does."
            )
        return result[0], map_tensors(result[1], Tensor.detach)

    def _summed_loss(self, inputs: Tensor, targets: Tensor, state: Any) -> tuple[Tensor, Any]:
        outputs, state = self._forward(inputs, state)
        loss, weight = self.compute_loss(outputs, targets), self._weight(targets)
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if isinstance(weight, Tensor):  # the mean of a chunk of padding is NaN
            loss = torch.where(weight > 0, loss, 0)
        return loss * weight, state

    def _weight(self, targets: Tensor) -> float | Tensor:
        weight = self._weight_of(targets)
        return targets.shape[0] * targets.shape[1] if weight is None else weight


def _divided(total: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return total / torch.where(weight > 0, weight, 1)
    return total / (weight or 1)


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    parts = batch if isinstance(batch, (list, tuple)) else [batch]
    shapes = [tuple(part.shape) if isinstance(part, Tensor) else () for part in parts]
    if len(shapes) != 2 or len(shapes[0]) < 2 or shapes[0][:2] != shapes[1][:2]:
        raise ValueError(
            "A batch must be two tensors, (inputs, targets), whose shapes both begin with "
            f"(batch, time). It has {', '.join(map(str, shapes))}."
        )
    return batch[0], batch[1]

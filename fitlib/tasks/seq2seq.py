"""Train an encoder-decoder model on pairs of token sequences, and evaluate it by generating."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fitlib.process.arguments import check_count
from fitlib.tasks.base import OptimizerSource
from fitlib.tasks.decoding import beam_search, greedy_search, until_end
from fitlib.tasks.scoring import ComputeMetrics, ScoredTask, perplexity
from fitlib.tasks.sharded_loss import sharded_sum
from fitlib_strategies.advice import unknown_choice

Tokens = Sequence[int] | Tensor


@dataclass
class _Pace:
    """This rank's target tokens since a time that leaves out validations. No resume restores it."""

    tokens: Tensor | int = 0
    since: float = 0.0
    paused: float = 0.0


class Seq2Seq(ScoredTask):
    """Trains an encoder-decoder model on pairs of token sequences, and evaluates it by generating.

    A batch is `(source, target)`, padded on the right, and each target ends in `eos_id`. `collate`
    builds it from pairs without special tokens. `predict` and `generate` return lists of tokens.

    Generation runs the whole model for each token, unless the model has two more methods.
    `start_decoding(source)` returns a state, which is any nesting of tensors that have the batch
    first. `decode_step(tokens_so_far, state)` returns the next token's logits and the next state.

    | Stage | What it logs |
    |---|---|
    | Training | `loss`, `nll`, `accuracy` and `perplexity`, with `_step` and `_epoch` |
    | | `tokens_per_second`: all ranks' target tokens in this epoch, without validation's time |
    | Evaluation | The first four after `val_` or `test_`, and the keys of `compute_metrics` |

    `nll` is the negative log likelihood of a token, without smoothing. The perplexity of an epoch
    or an evaluation is its exponential, and that of a step is the mean of its batches' own.

    Args:
        model: `model(source, previous)` gives logits of the shape (batch, length, tokens).
            `previous` is the target, shifted behind `bos_id`. The model masks the source's padding.
        optimizer: An optimizer, or a function from parameters to one, such as `torch.optim.AdamW`.
        pad_id: The token that pads. It is never generated, and no part of the loss.
        bos_id: The token that the decoder starts from. It is never generated.
        eos_id: The token that ends a target.
        scheduler: A function of `(optimizer)` or of `(optimizer, total_updates)`. A scheduler that
            it returns steps after each update. It may also return the dict that
            `configure_optimizers` has under "lr_scheduler".
        lr: Replaces the rate of the first parameter group. Other groups keep their ratio to it.
            The tuner's `lr_find` sets it.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        normalization: Divide the summed loss by the "tokens" or by the "sentences" of the whole
            window, on all ranks.
        loss_shards: Compute the loss in this many parts, so that the full logits never exist. With
            more than one, the logits must be `model.head(model.features(source, previous))`.
        compute_metrics: Makes evaluation generate. It gets all predictions and all references as
            lists of tokens, in the loader's order and on every rank, and returns a dict to log.
        num_beams: The width of the beam search. 1 is greedy.
        max_new_tokens: The most tokens to generate for a sample.
        length_penalty: Beam search ranks by log probability / length ** `length_penalty`. It stops
            when no beam could still win, so a result does not depend on its batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSource,
        *,
        pad_id: int,
        bos_id: int,
        eos_id: int,
        scheduler: Callable[..., Any] | None = None,
        lr: float | None = None,
        label_smoothing: float = 0.0,
        normalization: str = "tokens",
        loss_shards: int = 1,
        compute_metrics: ComputeMetrics | None = None,
        num_beams: int = 1,
        max_new_tokens: int = 100,
        length_penalty: float = 1.0,
    ) -> None:
        super().__init__(model, optimizer, scheduler, lr, compute_metrics)
        for name, token in (("pad_id", pad_id), ("bos_id", bos_id), ("eos_id", eos_id)):
            check_count(name, token, 0)
        check_count("loss_shards", loss_shards, 1)
        check_count("num_beams", num_beams, 1)
        check_count("max_new_tokens", max_new_tokens, 1)
        if pad_id == eos_id:
            raise ValueError(f"pad_id and eos_id are both {pad_id}, so no end would be learned.")
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing={label_smoothing} must be from 0 to below 1.")
        if normalization not in ("tokens", "sentences"):
            raise unknown_choice("normalization", normalization, ["tokens", "sentences"])
        if loss_shards > 1 and not (hasattr(model, "features") and hasattr(model, "head")):
            raise TypeError(
                f"loss_shards={loss_shards} needs {type(model).__name__} to give its logits in two "
                "steps: head(features(source, previous))."
            )
        if hasattr(model, "start_decoding") != hasattr(model, "decode_step"):
            raise TypeError(f"{type(model).__name__} needs both start_decoding and decode_step.")
        self.pad_id, self.bos_id, self.eos_id = pad_id, bos_id, eos_id
        self.label_smoothing, self.normalization = label_smoothing, normalization
        self.loss_shards = loss_shards
        self.num_beams, self.max_new_tokens = num_beams, max_new_tokens
        self.length_penalty = length_penalty
        self._pace = _Pace()

    @property
    def collate(self) -> Callable[[Sequence[tuple[Tokens, Tokens]]], tuple[Tensor, Tensor]]:
        """The `collate_fn` for samples `(source, target)` that have no special tokens."""
        return functools.partial(_pad_pairs, pad_id=self.pad_id, eos_id=self.eos_id)

    def loss_weight(self, batch: Any) -> float | Tensor:
        target = _pair(batch)[1]
        return (target != self.pad_id).sum() if self.normalization == "tokens" else len(target)

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        loss, nll, accuracy, tokens = self._teacher_forced(batch)
        log = functools.partial(self.log, on_step=True, on_epoch=True)
        log("loss", loss, batch_size=self.loss_weight(batch))
        log("nll", nll, batch_size=tokens)
        log("accuracy", accuracy, batch_size=tokens)
        self.log("perplexity_step", nll.exp(), prog_bar=True, batch_size=tokens)
        return {"loss": loss, "tokens": tokens}

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[list[int]]:
        return self.generate(batch if isinstance(batch, Tensor) else batch[0])

    @torch.no_grad()
    def generate(self, source: Tensor) -> list[list[int]]:
        """Return the tokens for each padded row of `source`, without the special ones.

        Put the module in eval mode first.
        """
        state = self.model.start_decoding(source) if self._decodes_by_step() else source
        start = torch.full((len(source),), self.bos_id, device=source.device)
        search = (self._next_logits, state, start, self.eos_id, self.max_new_tokens)
        if self.num_beams == 1:
            return greedy_search(*search, self._go_on)
        return beam_search(*search, self.num_beams, self.length_penalty, self._go_on)

    # Tokens per second, and the training epoch's perplexity

    def _on_train_epoch_start(self) -> None:
        self._pace = _Pace(since=time.perf_counter())

    def _on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        pace = self._pace
        pace.tokens = pace.tokens + (outputs or {}).get("tokens", 0)
        rate = pace.tokens / (time.perf_counter() - pace.since)
        self.log("tokens_per_second", rate, prog_bar=True, reduce_fx="sum")

    def _on_validation_start(self) -> None:
        self._pace.paused = time.perf_counter()

    def _on_validation_end(self) -> None:
        if (pace := self._pace).paused:  # a resumed run may get this hook alone
            pace.since, pace.paused = pace.since + time.perf_counter() - pace.paused, 0.0

    def _on_train_epoch_end(self) -> None:
        if (nll := self.fitter.callback_metrics.get("nll_epoch")) is not None:
            self.log("perplexity_epoch", perplexity(float(nll)))

    def _evaluate(self, batch: Any, loader_idx: int) -> Tensor:
        loss, nll, accuracy, tokens = self._teacher_forced(batch)
        self._report(loader_idx, {"loss": loss}, self.loss_weight(batch), shown=False)
        self._report(loader_idx, {"nll": nll, "accuracy": accuracy}, tokens, shown=False)
        self._count_tokens(loader_idx, nll, tokens)
        if self._compute_metrics is not None:
            ends = (self.eos_id, self.pad_id)
            references = [until_end(row, ends) for row in batch[1].tolist()]
            self._keep(loader_idx, self.generate(batch[0]), references)
        return loss

    def _teacher_forced(self, batch: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the loss, the negative log likelihood and accuracy per token, and the tokens."""
        source, target = _pair(batch)
        previous = torch.cat([torch.full_like(target[:, :1], self.bos_id), target[:, :-1]], 1)
        outputs = (self.model.features if self.loss_shards > 1 else self.model)(source, previous)
        if not isinstance(outputs, Tensor) or outputs.shape[:-1] != target.shape:
            given = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ValueError(
                f"The model gave {given} for targets of the shape {tuple(target.shape)}, but must "
                "give a tensor of (batch, length, tokens)."
            )
        flat = (outputs.flatten(0, 1), target.flatten())
        total, nll, correct = sharded_sum(self._sums, *flat, shards=self.loss_shards)
        tokens = (target != self.pad_id).sum()
        divisor = tokens.clamp(min=1)
        loss = total / (divisor if self.normalization == "tokens" else len(target))
        return loss, nll.detach() / divisor, correct.detach() / divisor, tokens

    def _sums(self, outputs: Tensor, target: Tensor) -> Tensor:
        logits = self.model.head(outputs) if self.loss_shards > 1 else outputs
        scores = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        loss = nll = -scores.gather(1, target[:, None])[:, 0]
        if self.label_smoothing:
            loss = (1 - self.label_smoothing) * nll - self.label_smoothing * scores.mean(-1)
        terms = torch.stack([loss, nll, (logits.argmax(-1) == target).to(nll.dtype)])
        return torch.where(target != self.pad_id, terms, 0).sum(1)

    def _decodes_by_step(self) -> bool:
        return hasattr(self.model, "decode_step")

    def _next_logits(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self._decodes_by_step():
            logits, state = self.model.decode_step(tokens, state)
        else:
            logits = self.model(state, tokens)[:, -1]
        banned = torch.tensor(
            list({self.pad_id, self.bos_id} - {self.eos_id}), device=logits.device
        )
        return logits.index_fill(1, banned, -math.inf), state

    def _go_on(self, unfinished: bool) -> bool:
        """Where ranks share the parameters, each decodes for as long as any other does."""
        run = self._run
        if run is None or run.state.status != "running" or not run.strategy.lockstep:
            return unfinished
        return run.strategy.group.sum([float(unfinished)], "the next token")[0] > 0


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    if not (isinstance(batch, (list, tuple)) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise TypeError(
            "A batch must be two padded tensors, (source, target). "
            "Pass collate_fn=task.collate to the DataLoader."
        )
    return batch[0], batch[1]


def _pad_pairs(
    samples: Sequence[tuple[Tokens, Tokens]], pad_id: int, eos_id: int
) -> tuple[Tensor, Tensor]:
    end = torch.tensor([eos_id])
    sources = [torch.as_tensor(source, dtype=torch.long) for source, _ in samples]
    targets = [torch.cat([torch.as_tensor(t, dtype=torch.long), end]) for _, t in samples]
    return pad_sequence(sources, True, pad_id), pad_sequence(targets, True, pad_id)

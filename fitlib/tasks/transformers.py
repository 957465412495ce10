"""Fine-tune and evaluate the models of Hugging Face's Transformers."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from fitlib.loops.labels import IGNORED, count_labels
from fitlib.process.arguments import check_count
from fitlib.tasks.base import OptimizerSource
from fitlib.tasks.decoding import until_end
from fitlib.tasks.schedules import WarmupLR
from fitlib.tasks.scoring import ComputeMetrics, ScoredTask
from fitlib_strategies.advice import require
from fitlib_strategies.io import storage
from fitlib_strategies.io.storage import Location
from fitlib_strategies.parameters import whole_shape

__all__ = ["TransformersTask"]

_FOR_THE_DECODER = ("labels", "decoder_input_ids", "decoder_attention_mask")


class TransformersTask(ScoredTask):
    """Trains a classifier, or a causal, masked or seq2seq language model, on dicts of its inputs.

    The defaults are those of the Transformers Trainer: AdamW at 5e-5, with a linear decay.
    docs/transformers.md explains the arguments.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSource | None = None,
        *,
        scheduler: Callable[..., Any] | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        class_weights: Sequence[float] | Tensor | None = None,
        tokenizer: Any = None,
        generate: Mapping[str, Any] | None = None,
        compute_metrics: ComputeMetrics | None = None,
    ) -> None:
        require("transformers", "transformers")
        if not hasattr(model, "save_pretrained"):
            raise TypeError(
                f"model is a {type(model).__name__}, but must be a Transformers model, as "
                "AutoModelForSequenceClassification.from_pretrained(name) gives one."
            )
        check_count("warmup_steps", warmup_steps, 0)
        if optimizer is not None and weight_decay:
            raise ValueError("weight_decay is for the default optimizer. Set it in your own.")
        if scheduler is not None and warmup_steps:
            raise ValueError("warmup_steps is for the default scheduler. Set it in your own.")
        if optimizer is None:
            optimizer, lr = (
                functools.partial(_adamw, model, weight_decay),
                5e-5 if lr is None else lr,
            )
        scheduler = scheduler or functools.partial(_linear, warmup_steps)
        super().__init__(model, optimizer, scheduler, lr, compute_metrics)
        self.model.train()  # from_pretrained leaves it in eval mode
        self.tokenizer = tokenizer
        #: The arguments of `model.generate` in evaluation, or None not to generate.
        self.generate_options = None if generate is None else dict(generate)

        config, generates = self.model.config, self.model.can_generate()
        self._causal = generates and not config.is_encoder_decoder
        masked = any(type(each).__name__.endswith("ForMaskedLM") for each in model.modules())
        self._language = generates or masked
        if generate is not None and not generates:
            raise ValueError(f"generate is set, but {type(model).__name__} cannot generate.")
        if (self.generate_options or {}).get("num_return_sequences", 1) != 1:
            raise ValueError("Evaluation takes one sequence per sample: drop num_return_sequences.")

        weights = None if class_weights is None else torch.as_tensor(class_weights).float().cpu()
        if weights is not None and (self._language or weights.shape != (config.num_labels,)):
            raise ValueError(
                f"class_weights has the shape {tuple(weights.shape)}, but needs a classifier and "
                f"one weight for each of its classes ({config.num_labels})."
            )
        self._host_weights = weights
        self.register_buffer("class_weights", weights, persistent=False)

    def compute_loss(self, outputs: Any, batch: Mapping[str, Any]) -> Tensor:
        """Return the batch's mean loss. If it is a mean of other things, override `loss_weight`."""
        if self.class_weights is not None:
            logits, labels = outputs.logits.flatten(0, -2).float(), batch["labels"].flatten()
            return F.cross_entropy(logits, labels, self.class_weights.float())
        loss: Tensor | None = getattr(outputs, "loss", None)
        if loss is None:
            raise ValueError(
                f"{type(self.model).__name__} gave no loss for a batch with the keys "
                f'{list(batch)}. Add "labels", or override compute_loss.'
            )
        return loss

    def loss_weight(self, batch: Any) -> float | Tensor:
        """Count the labels that are not -100, or add up their class weights."""
        labels = self._labels(batch)
        if labels is None:
            return super().loss_weight(batch)
        return count_labels(labels, self._host_weights if labels.is_cpu else self.class_weights)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.compute_loss(self(**_inputs(batch)), batch)
        self.log("loss", loss, prog_bar=True, batch_size=self.loss_weight(batch))
        return loss

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return the generated sequences if `generate` is set, and otherwise the logits."""
        if self.generate_options is not None:
            return self._texts(self.generate(batch))
        return self(**_inputs(batch)).logits

    def generate(self, batch: Mapping[str, Any]) -> list[list[int]]:
        """Return each sample's new tokens. A causal model goes on from those before its labels."""
        options = (self.generate_options or {}) | {"return_dict_in_generate": False}
        if self._run is not None and self._run.state.status == "running":
            strategy = self.fitter.strategy
            options["synced_gpus"] = strategy.lockstep and strategy.group.size > 1
        inputs = {k: v for k, v in _inputs(batch).items() if k not in _FOR_THE_DECODER}
        start = 1  # an encoder-decoder model puts its start token first
        if self._causal:
            inputs = _prompts(inputs, batch.get("labels"))
            start = inputs["input_ids"].shape[1]
        rows = self.model.generate(**inputs, **options)[:, start:].tolist()
        return [until_end(row, self._end_tokens()) for row in rows]

    def save_pretrained(self, folder: Location) -> None:
        """Write the model and the tokenizer for `from_pretrained`. Every rank must call it."""
        strategy = None if self._run is None else self._run.strategy
        live = self.model.state_dict(keep_vars=True)
        whole = {}
        for value in dict.fromkeys(live.values()):  # tied weights stay one, and are written once
            gather = strategy is not None and isinstance(value, nn.Parameter)
            full = strategy.whole(value) if strategy is not None and gather else value.detach()
            whole[value] = full.cpu() if self.global_rank == 0 else None
        if self.global_rank == 0:
            with tempfile.TemporaryDirectory(prefix="fitlib-") as staged:
                self.model.save_pretrained(
                    staged, state_dict={k: whole[v] for k, v in live.items()}
                )
                if self.tokenizer is not None:
                    self.tokenizer.save_pretrained(staged)
                _publish(staged, folder)
        if strategy is not None and self._attached().state.status in ("running", "finished"):
            strategy.barrier("the export")

    def _evaluate(self, batch: Any, loader_idx: int) -> Tensor:
        outputs, labels = self(**_inputs(batch)), self._labels(batch)
        loss = self.compute_loss(outputs, batch)
        self._report(loader_idx, {"loss": loss}, self.loss_weight(batch))
        logits: Any = getattr(outputs, "logits", None)
        guesses = None
        if labels is not None and logits is not None:
            guesses = logits.argmax(-1)[..., :-1] if self._causal else logits.argmax(-1)
            if guesses.shape == labels.shape:
                count = count_labels(labels)
                self._report(loader_idx, {"accuracy": (guesses == labels).sum() / count}, count)
        if self._compute_metrics is None:
            return loss
        if self.generate_options is not None and labels is not None:
            ends = self._end_tokens()
            references = [until_end(row[row != IGNORED].tolist(), ends) for row in labels.cpu()]
            self._keep(loader_idx, self._texts(self.generate(batch)), self._texts(references))
        elif guesses is not None and labels is not None and guesses.dim() > 1:
            rows = list(zip(guesses.cpu(), labels.cpu(), strict=True))
            found = [guess[row != IGNORED].tolist() for guess, row in rows]
            self._keep(loader_idx, found, [row[row != IGNORED].tolist() for _, row in rows])
        elif logits is not None and "labels" in batch:
            self._keep(loader_idx, logits.float().tolist(), batch["labels"].tolist())
        else:
            raise ValueError('compute_metrics needs batches with "labels" and a model with logits.')
        return loss

    def _cross_entropy_name(self) -> str | None:
        own_loss = type(self).compute_loss is TransformersTask.compute_loss
        return "loss" if self._language and own_loss else None

    def _labels(self, batch: Any) -> Tensor | None:
        """Return the class labels that the loss is a mean over, if it has such."""
        labels = _inputs(batch).get("labels")
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        return labels[..., 1:] if self._causal else labels  # nothing predicts the first token

    def _end_tokens(self) -> list[int]:
        default = self.model.generation_config.eos_token_id
        ends = (self.generate_options or {}).get("eos_token_id", default)
        return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    def _texts(self, rows: list[list[int]]) -> list[Any]:
        if self.tokenizer is None:
            return rows
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]


def _inputs(batch: Any) -> Mapping[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"A batch is a {type(batch).__name__}, but must be a dict of the model's arguments, "
            "as a tokenizer or a data collator gives it."
        )
    return batch


def _prompts(inputs: dict[str, Any], labels: Tensor | None) -> dict[str, Any]:
    """Cut the tokens that have labels off a causal model's inputs, and pad on the left."""
    tokens = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(tokens)).bool()
    if labels is not None:
        mask = mask & ((labels != IGNORED).cumsum(1) == 0)
    lengths = mask.sum(1).tolist()
    if min(lengths) == 0:
        raise ValueError(
            "A sample has no prompt to generate from. Set the labels of its prompt to -100."
        )
    order = mask.int().argsort(dim=1, stable=True)[:, -max(lengths) :]
    inputs = {k: v for k, v in inputs.items() if k != "position_ids"} | {
        "attention_mask": mask.long()
    }
    by_token = ("input_ids", "attention_mask", "token_type_ids")
    return {k: v.gather(1, order) if k in by_token else v for k, v in inputs.items()}


def _adamw(model: nn.Module, weight_decay: float, parameters: list[nn.Parameter]) -> Optimizer:
    """Decay matrices, and leave biases and the scales of normalization layers alone."""
    matrices = {p for p in parameters if len(whole_shape(p)) > 1}
    matrices -= {p for name, p in model.named_parameters() if "bias" in name}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p in matrices], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p not in matrices], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]])


def _linear(warmup_steps: int, optimizer: Optimizer, total_steps: int | float) -> WarmupLR:
    return WarmupLR(optimizer, warmup_steps, total_steps)


def _publish(staged: str, folder: Location) -> None:
    """Copy each file all or nothing, and the configuration that makes them a model last."""
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(staged) for name in names]
    with storage.explained(f"Cannot write the model to {folder}"):
        for path in sorted(paths, key=lambda path: os.path.basename(path) == "config.json"):
            target = storage.join(folder, *os.path.relpath(path, staged).split(os.sep))
            storage.copy(path, target)

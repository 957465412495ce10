"""Fine-tune and evaluate the models of Hugging Face's Transformers."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from fitlib.loops.labels import IGNORED, count_labels, labels_of
from fitlib.process.arguments import check_count
from fitlib.tasks import packing
from fitlib.tasks.base import OptimizerSource
from fitlib.tasks.decoding import until_end
from fitlib.tasks.families import Family
from fitlib.tasks.pretrained import loaded, save
from fitlib.tasks.schedules import WarmupLR
from fitlib.tasks.scoring import ComputeMetrics, ScoredTask
from fitlib_strategies.advice import require
from fitlib_strategies.io.storage import Location

_FOR_THE_DECODER = ("labels", "shift_labels", "decoder_input_ids", "decoder_attention_mask")


class TransformersTask(ScoredTask):
    """Trains a Hugging Face model of text, speech or images, or its peft adapters.

    A batch is a dict of the model's arguments, as the data collators give it. With
    `Fitter(gradient_clip_val=1.0)`, the defaults are those of the Transformers Trainer. The model
    is put in train mode, and runs without its cache of keys and values except while it generates.

    **Weights of batches.** An update is that of one big batch of all the window's samples.

    | Model | A batch weighs |
    |---|---|
    | A causal model | Its labels that are not -100, without each sample's first |
    | The same, given `shift_labels` | Those that are not -100 |
    | One that does not shift, has a tuned prompt, or classifies | All labels that are not -100 |
    | A CTC model, or one without class labels | Its samples |

    With `ctc_loss_reduction="sum"`, an update has the sum over the whole window, and `val_loss` is
    the mean of a sample. A mixture of experts computes its balancing loss for each batch alone.

    **Packing.** With `DataCollatorWithFlattening`, a sample begins wherever `position_ids` starts
    again, and never attends to another one. Llama, Qwen, Mixtral, GPT-2 and their like run on the
    row as it is. A model that would mix the samples, such as Bloom or Mamba, gets a padded row for
    each. So does any model in `predict`, for `compute_metrics`, or with an `attention_mask`.

    **Evaluation** logs `val_loss`, `val_accuracy` over the real labels, and for a language model
    `val_perplexity`, which leaves out a router's loss. `test` logs the same under `test_`.
    `predict` returns the logits, or with `generate` the predictions. `compute_metrics` gets these:

    | Model | A prediction | Its reference |
    |---|---|---|
    | A classifier of sequences | The logits, as a list | The label |
    | A model with a label for each token | The likeliest class at each real label | Those labels |
    | A CTC model | The likeliest path, without repeats and blanks | The real labels |
    | Any, with `generate` | The new tokens, without the end token | The real labels |

    The last two are text if there is a tokenizer. A causal model goes on from the tokens before its
    first real label, so give a prompt the label -100. Batches may be padded on either side.

    **A model on the meta device** gets its weights when the Fitter starts, and under FSDP or ZeRO-3
    each rank keeps only its part of each. `task.model` is then a new model of the same class,
    config, type and adapters, with the same parameters frozen and the same dropout and activations.
    A layer with weights that you have replaced is refused: replace it in your own
    `configure_model`, after `super().configure_model()`. A new head starts at random. A missing or
    damaged file, or any other layer's missing weight, is an error.

    Args:
        model: A model of Transformers, or one from `peft.get_peft_model`. The frozen base of
            adapters stays out of the optimizer, and may be in bf16 while they are in fp32.
        optimizer: An optimizer, or a function from parameters to one. The default is AdamW.
        scheduler: A function of `(optimizer)` or of `(optimizer, total_updates)`, whose scheduler
            steps after each update. By default the rate falls in a line, to 0 at the run's end.
        lr: The rate of the first parameter group. For the default optimizer it is 5e-5.
        weight_decay: For the default optimizer. Biases and other vectors do not decay.
        warmup_steps: For the default scheduler, the updates in which the rate rises from 0.
        class_weights: For a classifier's cross entropy. A batch then weighs the sum of its labels'.
        tokenizer: Decodes what is generated, and is exported with the model.
        generate: Arguments for `model.generate`, such as `{"num_beams": 4, "max_new_tokens": 64}`.
            With them, `predict` and `compute_metrics` get generated sequences.
        compute_metrics: Takes all predictions and all references, in the loader's order and on
            every rank, and returns a dict to log.
        pretrained: The folder or the hub's name that a model on the meta device is loaded from. The
            default is the name in its config.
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
        pretrained: str | os.PathLike[str] | None = None,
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
        empty = any(each.is_meta for each in model.parameters())
        if pretrained is not None and not empty:
            raise ValueError(
                "pretrained is for a model without weights. Build it under "
                'torch.device("meta"), or leave pretrained out.'
            )
        if optimizer is None:
            optimizer, lr = (
                functools.partial(_adamw, self, weight_decay),
                5e-5 if lr is None else lr,
            )
        scheduler = scheduler or functools.partial(_linear, warmup_steps)
        super().__init__(model, optimizer, scheduler, lr, compute_metrics)
        self.model.train()  # from_pretrained leaves it in eval mode
        self.tokenizer = tokenizer
        self._pretrained = os.fspath(pretrained or self.model.config.name_or_path)
        self.generate_options = None if generate is None else dict(generate)

        self._family = Family.of(model)
        self._weight_is_a_guess = self._family.own_code and self._has_models_loss
        self._weight_is_a_guess &= type(self).loss_weight is TransformersTask.loss_weight
        config, generates = self.model.config, self.model.can_generate()
        if generate is not None and not generates:
            raise ValueError(f"generate is set, but {type(model).__name__} cannot generate.")
        if (self.generate_options or {}).get("num_return_sequences", 1) != 1:
            raise ValueError("Evaluation takes one sequence per sample: drop num_return_sequences.")

        weights = None if class_weights is None else torch.as_tensor(class_weights).float().cpu()
        if weights is not None and (self._family.language or weights.shape != (config.num_labels,)):
            raise ValueError(
                f"class_weights has the shape {tuple(weights.shape)}, but needs a classifier and "
                f"one weight for each of its classes ({config.num_labels})."
            )
        self._host_weights = weights
        self.register_buffer("class_weights", weights, persistent=False)

    def configure_model(self) -> None:
        """Give a model on the meta device its weights, which a sharded strategy splits at once."""
        if self._pretrained and any(each.is_meta for each in self.model.parameters()):
            self.model = loaded(self.model, self._pretrained)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._family.caches:  # with a cache packed samples see each other, and no step needs one
            kwargs.setdefault("use_cache", False)
        return self.model(*args, **kwargs)

    def compute_loss(self, outputs: Any, batch: Mapping[str, Any]) -> Tensor:
        """Return the mean loss of the model's `outputs` for `batch`.

        With an override, no perplexity is logged. If yours is no mean over the real labels,
        override `loss_weight` too.
        """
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
        """Count the labels of `batch` that the loss is a mean of, or add up their class weights."""
        labels = self._family.targets(self._labelled(batch))
        if labels is None:
            return super().loss_weight(batch)
        weights = self._host_weights if labels.is_cpu else self.class_weights
        return count_labels(labels, weights, self._family.ignored)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, weight = self._prepared(batch), self.loss_weight(batch)
        loss = self.compute_loss(self(**inputs), inputs)
        if self._weight_is_a_guess:
            self._check_weight(loss, weight)
        if self._sums:  # the mean of these is the sum over the window, as one big batch has it
            loss = loss * (self._attached().window.weight / weight)
        self.log("loss", loss, prog_bar=True, batch_size=weight)
        return loss

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if self.generate_options is not None:
            return self._texts(self.generate(batch))
        return self(**self._prepared(batch, by_sample=True)).logits

    def generate(self, batch: Mapping[str, Any]) -> list[list[int]]:
        """Return the new tokens for each sample of `batch`."""
        options = (self.generate_options or {}) | {"return_dict_in_generate": False}
        if self._run is not None and self._run.state.status == "running":
            strategy = self.fitter.strategy
            options["synced_gpus"] = strategy.lockstep and strategy.group.size > 1
        batch = self._prepared(batch, by_sample=True)
        inputs = {k: v for k, v in batch.items() if k not in _FOR_THE_DECODER}
        start, ends = int(self._family.returns_start), self._end_tokens()
        if self._family.causal:
            inputs = _prompts(inputs, batch.get("labels"))
            start = inputs["input_ids"].shape[1]
        elif not start:  # Whisper also drops the end token, and pads right after the text
            ends.append(self.model.generation_config.pad_token_id)
        rows = self.model.generate(**inputs, **options)[:, start:].tolist()
        return [until_end(row, ends) for row in rows]

    def save_pretrained(
        self, folder: Location, *, merge: bool = False, max_shard_size: int | str = "5GB"
    ) -> None:
        """Write the model and the tokenizer for `from_pretrained`, from a hook or after the call.

        Every rank must call it. Sharded weights go to rank 0 one at a time. That rank needs room
        for the model twice in its temporary folder (`TMPDIR`), and not in its memory.

        Args:
            folder: A path or a URL. The weights of an earlier export stay whole until the new ones
                have taken their place.
            merge: For a peft model, write a plain model that includes the adapters. Otherwise
                only the adapters are gathered and written.
            max_shard_size: The most that one file of weights holds, in bytes or as in "5GB".
        """
        strategy = None if self._run is None else self._run.strategy
        save(
            self.model,
            self.tokenizer,
            folder,
            merge=merge,
            max_shard_size=max_shard_size,
            whole=Tensor.detach if strategy is None else strategy.whole,
            writes=self.global_rank == 0,
        )
        if strategy is not None and self._attached().state.status in ("running", "finished"):
            strategy.barrier("the export")

    def _check_weight(self, loss: Tensor, weight: float | Tensor) -> None:
        """Ask the first loss that shares a window with others what it is a mean of."""
        if torch.compiler.is_compiling() or weight == self._attached().window.weight:
            return
        self._weight_is_a_guess = False
        if loss.grad_fn and (labels := labels_of(loss)) and labels.counted != weight:
            raise ValueError(
                f"The loss of {type(self.model).__name__} is a mean over {labels.counted} labels, "
                f"but a model of its kind would count {weight} in this batch. Override "
                "loss_weight to count them, so that each batch gets its share of the update."
            )

    def _evaluate(self, batch: Any, loader_idx: int) -> Tensor:
        inputs = self._prepared(batch, by_sample=self._compute_metrics is not None)
        outputs, weight = self(**inputs), self.loss_weight(batch)
        loss = self.compute_loss(outputs, inputs)
        self._report(loader_idx, {"loss": loss / weight if self._sums else loss}, weight)
        logits, labels = getattr(outputs, "logits", None), self._family.targets(inputs)
        aligned = None if logits is None else self._family.aligned(logits, inputs)
        guesses = None if aligned is None else aligned.argmax(-1)
        if aligned is not None and guesses is not None and labels is not None:
            count = count_labels(labels)
            self._report(loader_idx, {"accuracy": labels.eq(guesses).sum() / count}, count)
            if self._family.language and self._has_models_loss:
                of_tokens = loss
                if any(name.endswith("_loss") for name in outputs):  # a router adds its own
                    of_tokens = F.cross_entropy(aligned.flatten(0, -2).float(), labels.flatten())
                self._count_tokens(loader_idx, of_tokens, count)
        if self._compute_metrics is not None:
            self._keep(loader_idx, *self._predictions(inputs, logits, guesses))
        return loss

    def _predictions(
        self, batch: Mapping[str, Any], logits: Tensor | None, guesses: Tensor | None
    ) -> tuple[list[Any], list[Any]]:
        """Return a prediction and a reference for each sample."""
        labels = self._family.targets(batch)
        if self.generate_options is not None and labels is not None:
            references = [until_end(row, self._end_tokens()) for row in _real(labels, labels)]
            return self._texts(self.generate(batch)), self._texts(references)
        if guesses is not None and labels is not None and guesses.dim() > 1:
            return _real(guesses, labels), _real(labels, labels)
        if logits is None or "labels" not in batch:
            raise ValueError('compute_metrics needs batches with "labels" and a model with logits.')
        if self._family.ctc:
            heard = _best_paths(self.model, logits, batch.get("attention_mask"))
            said = _real(batch["labels"], batch["labels"])
            return self._texts(heard, group_tokens=False), self._texts(said, group_tokens=False)
        return logits.float().tolist(), batch["labels"].tolist()

    @property
    def _has_models_loss(self) -> bool:
        return type(self).compute_loss is TransformersTask.compute_loss

    @property
    def _sums(self) -> bool:
        return self._family.ctc == "sum" and self._has_models_loss

    def _labelled(self, batch: Any) -> Mapping[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A batch is a {type(batch).__name__}, but must be a dict of the model's "
                "arguments, as a tokenizer or a data collator gives it."
            )
        return packing.without_first_labels(batch) if self._family.shifts else batch

    def _prepared(self, batch: Any, by_sample: bool = False) -> Mapping[str, Any]:
        """Return the model's arguments. A row stays packed only if its samples stay apart."""
        inputs = self._labelled(batch)
        if self._family.packs and inputs.get("attention_mask") is None and not by_sample:
            return inputs
        return packing.unpacked(inputs, getattr(self.model.config, "pad_token_id", None) or 0)

    def _end_tokens(self) -> list[int]:
        default = self.model.generation_config.eos_token_id
        ends = (self.generate_options or {}).get("eos_token_id", default)
        return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    def _texts(self, rows: list[list[int]], **options: Any) -> list[Any]:
        if self.tokenizer is None:
            return rows
        return [self.tokenizer.decode(row, skip_special_tokens=True, **options) for row in rows]


def _real(values: Tensor, labels: Tensor) -> list[list[int]]:
    """List each sample's values at the labels that are not ignored."""
    rows = zip(values.cpu(), labels.cpu(), strict=True)
    return [row[marks != IGNORED].tolist() for row, marks in rows]


def _best_paths(model: Any, logits: Tensor, mask: Tensor | None) -> list[list[int]]:
    """Decode CTC: take each real frame's likeliest token, join repeats, and drop the blanks."""
    rows = list(logits.argmax(-1).cpu())
    if mask is not None and hasattr(model, "_get_feat_extract_output_lengths"):
        lengths = model._get_feat_extract_output_lengths(mask.sum(-1)).tolist()
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    blank = model.config.pad_token_id
    return [[t for t in row.unique_consecutive().tolist() if t != blank] for row in rows]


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


def _adamw(task: nn.Module, weight_decay: float, parameters: list[nn.Parameter]) -> Optimizer:
    """Decay matrices, and leave biases and the scales of normalization layers alone."""
    matrices = {p for p in parameters if p.dim() > 1}
    matrices -= {p for name, p in task.named_parameters() if "bias" in name}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p in matrices], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p not in matrices], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]])


def _linear(warmup_steps: int, optimizer: Optimizer, total_steps: int | float) -> WarmupLR:
    return WarmupLR(optimizer, warmup_steps, total_steps)

"""What the ready-made modules share: a model, its optimizer, and the names of metrics."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from fitlib.loops.labels import IGNORED, count_labels
from fitlib.module import FitModule
from fitlib.state.hooks import fit_arguments
from fitlib_strategies.parameters import parameters_of

#: An optimizer over the model's parameters, or a function from parameters to an optimizer.
OptimizerSource = Optimizer | Callable[[list[nn.Parameter]], Optimizer]


class Task(FitModule):
    """Trains `model`, whose weights are saved under `model.`.

    Evaluation logs `val_NAME` or `test_NAME`, and `KEY_NAME` for loaders that come in a dict.
    A task's own work for the hook `on_x` is in `_on_x`, and comes before any override of the hook.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in [name for name in dir(cls) if name[:3] == "on_" and hasattr(cls, f"_{name}")]:
            if getattr(hook := getattr(cls, name), "_outermost", None) is not hook:
                setattr(cls, name, _after_own_work(name, hook))

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerSource,
        scheduler: Callable[..., Any] | None = None,
        lr: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model={model!r} must be a torch.nn.Module.")
        if not (isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise TypeError(
                f"optimizer={optimizer!r} must be an optimizer, or a function that builds one "
                "from parameters, such as torch.optim.AdamW."
            )
        if not (scheduler is None or callable(scheduler)):
            raise TypeError(
                f"scheduler is a {type(scheduler).__name__}, but must be a function that builds "
                "one, as in scheduler=lambda optimizer: StepLR(optimizer, 1000)."
            )
        self.model: Any = model
        self.lr = lr
        self._optimizer, self._scheduler = optimizer, scheduler
        self._paths = _paths(model, optimizer) if isinstance(optimizer, Optimizer) else {}
        #: The sizes of the parameter groups that a resumed run began with.
        self._optimized: list[int] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with `args` and `kwargs`."""
        return self.model(*args, **kwargs)

    def configure_optimizers(self) -> Any:
        optimizer = self._build_optimizer()
        if self.lr is not None:
            # An optimizer that was given as an object may have met a scheduler, as in `lr_find`.
            rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                for key in group.keys() & {"lr", "initial_lr"}:
                    group[key] = self.lr * (rate / rates[0]) if rates[0] else self.lr
        if self._scheduler is None:
            return optimizer
        if fit_arguments(self._scheduler, 2, optional=1) == 2:
            built = self._scheduler(optimizer, self.fitter.estimated_stepping_batches)
        else:
            built = self._scheduler(optimizer)
        config = built if isinstance(built, Mapping) else {"scheduler": built, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        first = checkpoint.get("fitlib", {}).get("first") or {}
        states = checkpoint.get("optimizer_states") or ()
        saved = [[group["params"] for group in each["param_groups"]] for each in states]
        self._optimized = [len(group) for groups in first.get("layout", saved) for group in groups]

    def _parameters_to_train(self) -> list[nn.Parameter]:
        """Leave out the frozen base of adapters. Other frozen weights may be thawed later."""
        parameters = list(self.parameters())
        adapted = any(hasattr(layer, "peft_config") for layer in self.model.modules())
        if not adapted or sum(self._optimized) == len(parameters):
            return parameters
        return [each for each in parameters if each.requires_grad]

    def _build_optimizer(self) -> Optimizer:
        optimizer = self._optimizer
        if not isinstance(optimizer, Optimizer):
            return optimizer(self._parameters_to_train())
        # Sharding and XLA replace parameters, so the optimizer is pointed at those of today.
        now = dict(self.model.named_parameters(remove_duplicate=False))
        moved = {old: now[path] for old, path in self._paths.items()}
        for group in optimizer.param_groups:
            group["params"] = [moved.get(parameter, parameter) for parameter in group["params"]]
        for old, new in moved.items():
            if new is not old:
                optimizer.state.pop(old, None)
        self._paths = {moved[old]: path for old, path in self._paths.items()}
        return optimizer

    # Evaluation

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate(batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate(batch, dataloader_idx)

    def _evaluate(self, batch: Any, loader_idx: int) -> Any:
        raise NotImplementedError

    @property
    def _stage(self) -> str:
        return "test" if self.fitter.testing else "val"

    def _loader_count(self) -> int:
        return len(getattr(self.fitter, f"num_{self._stage}_batches"))

    def _full_name(self, name: str, loader_idx: int) -> str:
        loaders, count = getattr(self.fitter, f"{self._stage}_dataloaders"), self._loader_count()
        if isinstance(loaders, Mapping) and len(loaders) == count:
            return f"{list(loaders)[loader_idx]}_{name}"
        return f"{self._stage}_{name}" + (f"/dataloader_idx_{loader_idx}" if count > 1 else "")

    def _report(
        self,
        loader_idx: int,
        values: Mapping[str, Any],
        weight: float | Tensor | None = None,
        shown: bool = True,
    ) -> None:
        """Log an evaluation's values, each a mean of `weight` things."""
        log = functools.partial(self.log, add_dataloader_idx=False, batch_size=weight)
        for name, value in values.items():
            log(self._full_name(name, loader_idx), value, prog_bar=shown)

    def _is_filler(self) -> bool:
        """Whether the running step has a borrowed batch, whose samples must not count."""
        batch = self._attached().metrics.batch
        return batch is not None and batch.filler


def _after_own_work(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def both(task: Task, *args: Any, **keywords: Any) -> Any:
        if getattr(type(task), name) is both:  # and not reached through `super()`
            getattr(task, f"_{name}")(*args, **keywords)
        return hook(task, *args, **keywords)

    vars(both)["_outermost"] = both
    return both


def _paths(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    """Name the optimizer's parameters that are the model's."""
    owned = set(parameters_of(optimizer))
    paths: dict[Tensor, str] = {p: path for path, p in model.named_parameters() if p in owned}
    if not paths:
        raise ValueError("optimizer has none of the model's parameters, so nothing would train.")
    return paths


class LossWeight:
    """Knows the divisor of torch's cross entropy and negative log likelihood."""

    def __init__(self, loss_fn: Any) -> None:
        if not callable(loss_fn) or isinstance(loss_fn, type):
            raise TypeError(
                f"loss_fn={loss_fn!r} must be a function of outputs and targets, such as "
                "torch.nn.CrossEntropyLoss()."
            )
        if (reduction := getattr(loss_fn, "reduction", "mean")) in ("sum", "none"):
            raise ValueError(
                f'loss_fn has reduction="{reduction}", but must give the mean: the Fitter weighs '
                "each batch by its size."
            )
        self._loss_fn = loss_fn
        self._known = isinstance(loss_fn, (nn.CrossEntropyLoss, nn.NLLLoss))
        self._known |= loss_fn in (F.cross_entropy, F.nll_loss)
        weights = getattr(loss_fn, "weight", None) if self._known else None
        # The loss's own weights move to the device, and batches are weighed before they do.
        self._on_host = None if weights is None else weights.detach().to("cpu", copy=True)

    def __call__(self, targets: Any) -> Tensor | None:
        """Return the divisor for these targets, or None if it is simply their number."""
        if not self._known or not isinstance(targets, Tensor) or targets.is_floating_point():
            return None
        weights = self._on_host if targets.is_cpu else getattr(self._loss_fn, "weight", None)
        return count_labels(targets, weights, getattr(self._loss_fn, "ignore_index", IGNORED))

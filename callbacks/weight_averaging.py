"""Keep an average of the weights, and validate, save and finish with it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fitlib.bases.view import FitterView
from fitlib.callback import Callback
from fitlib.callbacks.whole_parameters import require_whole_parameters
from fitlib.module import FitModule
from fitlib.process.arguments import check_count
from fitlib_strategies import gradients
from fitlib_strategies.wide_buffers import plain

__all__ = ["EMAWeightAveraging", "WeightAveraging"]

Device = torch.device | str | int | None
Weights = dict[str, Tensor]


class WeightAveraging(Callback):
    """Averages the weights after each update, all with the same share unless a function is given.

    `avg_fn` and `multi_avg_fn` are those of `torch.optim.swa_utils.AveragedModel`. Until the
    first update of the average, the module and its checkpoints are left alone.
    """

    _swaps_weights_in = ("on_train_end",)

    def __init__(
        self,
        device: Device = None,
        use_buffers: bool = True,
        *,
        avg_fn: Callable[[Tensor, Tensor, Any], Tensor] | None = None,
        multi_avg_fn: Callable[[list[Tensor], list[Tensor], Any], None] | None = None,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("Give avg_fn or multi_avg_fn, not both.")
        self.device = None if device is None else torch.device(device)
        self.use_buffers = use_buffers
        self._avg_fn, self._multi_avg_fn = avg_fn, multi_avg_fn
        self.n_averaged = 0
        self._average: Weights = {}
        #: The weights that are being trained, while the module has the average in their place.
        self._trained: Weights | None = None
        self._latest_step = self._epoch = 0

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Decide after an update or after a whole epoch, each counted from 0."""
        return step_idx is not None

    def setup(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        if stage == "fit":
            require_whole_parameters(fitter.strategy, type(self).__name__)
            if sum(isinstance(each, WeightAveraging) for each in fitter.callbacks) > 1:
                raise ValueError("callbacks has more than one weight average. Keep one.")
            self.n_averaged, self._average, self._trained = 0, {}, None

    def on_train_start(self, fitter: FitterView, module: FitModule) -> None:
        self._latest_step = fitter.global_step

    def on_window_end(self, fitter: FitterView, module: FitModule) -> None:
        stepped, self._latest_step = fitter.global_step > self._latest_step, fitter.global_step
        self._epoch = fitter.current_epoch
        if stepped and self.should_update(step_idx=fitter.global_step - 1):
            self._update(module)

    def on_train_epoch_end(self, fitter: FitterView, module: FitModule) -> None:
        # An epoch that was cut short may yet be resumed.
        if fitter.is_last_batch and self.should_update(epoch_idx=fitter.current_epoch):
            self._update(module)

    def on_validation_start(self, fitter: FitterView, module: FitModule) -> None:
        if fitter.state.fn == "fit":
            self._put_average_in(module)

    def on_validation_end(self, fitter: FitterView, module: FitModule) -> None:
        if fitter.state.fn == "fit":
            self._put_trained_back(module)

    def on_exception(self, fitter: FitterView, module: FitModule, exception: BaseException) -> None:
        self.on_validation_end(fitter, module)

    def on_train_end(self, fitter: FitterView, module: FitModule) -> None:
        self._put_average_in(module)

    def teardown(self, fitter: FitterView, module: FitModule, stage: str) -> None:
        for weights in (self._average, self._trained or {}):  # kept for a later save_checkpoint
            weights.update({name: tensor.cpu() for name, tensor in weights.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest_step = state_dict["latest_update_step"]

    def on_save_checkpoint(
        self, fitter: FitterView, module: FitModule, checkpoint: dict[str, Any]
    ) -> None:
        """`state_dict` gets the average, and `current_model_state` the weights to train on."""
        if not self.n_averaged:
            return
        live = checkpoint["state_dict"]
        checkpoint["current_model_state"] = self._replaced(module, live, self._trained or {})
        checkpoint["state_dict"] = self._replaced(module, live, self._average)
        checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self.n_averaged, device="cpu")}

    def on_load_checkpoint(
        self, fitter: FitterView, module: FitModule, checkpoint: dict[str, Any]
    ) -> None:
        if "current_model_state" not in checkpoint:
            return
        self.n_averaged = int(checkpoint["averaging_state"]["n_averaged"])
        self._average = {
            name: self._kept(checkpoint["state_dict"].get(name, tensor), tensor)
            for name, tensor in self._weights(module).items()
        }

    def _weights(self, module: nn.Module) -> Weights:
        """Return what is averaged, with tied weights under their first name only."""
        found: dict[Tensor, str] = {}
        for name, value in module.state_dict(keep_vars=True).items():
            if isinstance(value, Tensor if self.use_buffers else nn.Parameter) and not is_lazy(
                value
            ):
                found.setdefault(value, name)
        return {name: tensor for tensor, name in found.items()}

    def _kept(self, value: Tensor, live: Tensor) -> Tensor:
        """Copy into at least fp32: in 16 bits, a thousandth of a difference would round to 0."""
        wide = live.is_floating_point()
        dtype = torch.promote_types(live.dtype, torch.float32) if wide else live.dtype
        copied: Tensor = plain(value).detach().to(self.device or live.device, dtype, copy=True)
        return copied

    @torch.no_grad()
    def _update(self, module: nn.Module) -> None:
        averages, latest = [], []
        for name, tensor in self._weights(module).items():
            if name in self._average and (tensor.is_floating_point() or tensor.is_complex()):
                averages.append(self._average[name])
                latest.append(tensor.to(self._average[name]))
            else:  # the first update, or a count such as batch norm's
                self._average[name] = self._kept(tensor, tensor)
        if self._avg_fn is not None:
            for average, tensor in zip(averages, latest, strict=True):
                average.copy_(self._avg_fn(average, tensor, self.n_averaged))
        elif averages and self._multi_avg_fn is not None:
            self._multi_avg_fn(averages, latest, self.n_averaged)
        elif averages:
            gradients.lerp(averages, latest, 1 / (self.n_averaged + 1))
        self.n_averaged += 1

    @torch.no_grad()
    def _put_average_in(self, module: nn.Module) -> None:
        if self.n_averaged and self._trained is None:
            weights = self._weights(module)
            self._trained = {
                name: plain(weights[name]).to(average.device, copy=True)
                for name, average in self._average.items()
            }
            for name, average in self._average.items():
                weights[name].copy_(average)

    @torch.no_grad()
    def _put_trained_back(self, module: nn.Module) -> None:
        if self._trained is not None:
            weights = self._weights(module)
            for name, trained in self._trained.items():
                weights[name].copy_(trained)
            self._trained = None

    def _replaced(self, module: nn.Module, state: dict[str, Any], new: Weights) -> dict[str, Any]:
        live, result = module.state_dict(keep_vars=True), copy.copy(state)
        by_tensor = {id(live[name]): value for name, value in new.items()}
        for name in state.keys() & live.keys():
            if id(live[name]) in by_tensor:
                result[name] = by_tensor[id(live[name])].to(state[name].device)
        return result


class EMAWeightAveraging(WeightAveraging):
    """Keeps `average = decay * average + (1 - decay) * weights`, every so many updates.

    It begins with a copy of the weights, once both the step and the epoch to start at are reached.
    """

    def __init__(
        self,
        device: Device = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"decay={decay} must be from 0 to 1, such as 0.999.")
        check_count("update_every_n_steps", update_every_n_steps, 1)
        check_count("update_starting_at_step", update_starting_at_step or 0, 0)
        check_count("update_starting_at_epoch", update_starting_at_epoch or 0, 0)
        super().__init__(device, use_buffers, multi_avg_fn=self._decay)
        self.decay, self.update_every_n_steps = decay, update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return (
            step_idx is not None
            and step_idx % self.update_every_n_steps == 0
            and step_idx >= (self.update_starting_at_step or 0)
            and self._epoch >= (self.update_starting_at_epoch or 0)
        )

    def _decay(self, averages: list[Tensor], latest: list[Tensor], count: int) -> None:
        gradients.lerp(averages, latest, 1 - self.decay)

"""jsonargparse's parser, with fitlib's classes and its way of reading values."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jsonargparse
from jsonargparse import Namespace
from jsonargparse.typing import class_from_function
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fitlib.callback import Callback
from fitlib.cli import checks, config_file
from fitlib.compat.hosting.private_names import lightnings
from fitlib.datamodule import FitDataModule
from fitlib.fitter import Fitter
from fitlib.logger import Logger
from fitlib.module import FitModule
from fitlib.recording.secrets import MARK, hide, remember
from fitlib_strategies import CheckpointIO, Precision, Strategy

jsonargparse.set_loader("fitlib", config_file.load_value, (config_file.TextError,))
jsonargparse.set_dumper("fitlib", config_file.dump)
# Otherwise a class path with a mistake would reach an argument without annotation as a dict.
jsonargparse.set_parsing_settings(instantiate_subclass_spec_in_any=True)

# A Fitter takes Lightning's own objects too, and so a config may name their classes.
_Callback: Any = Callback | lightnings("Callback")
_Logger: Any = Logger | lightnings("Logger")
_ALSO = {FitModule: lightnings("LightningModule"), FitDataModule: lightnings("LightningDataModule")}


def _fitter_parts(
    strategy: Strategy | str = "auto",
    devices: int | list[int] | str = "auto",
    plugins: Precision | CheckpointIO | list[Precision | CheckpointIO] | None = None,
    logger: bool | _Logger | list[_Logger | str] | str | None = None,
    callbacks: _Callback | list[_Callback] | None = None,
) -> None:
    """Arguments of the Fitter, with the types that a config can hold, in the order to try them."""


class _Witness:
    """Builds objects for jsonargparse, and keeps the error of a constructor."""

    error: Exception | None = None

    def __call__(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return kind(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise


class FitArgumentParser(jsonargparse.ArgumentParser):
    """The parser that `FitCLI.add_arguments_to_parser` gets.

    It has all of jsonargparse's methods, such as `link_arguments` and `set_defaults`. For a mistake
    it raises `ArgumentError`, and never exits.

    Args:
        *args: Arguments of `jsonargparse.ArgumentParser`.
        **kwargs: The same by name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = {"parser_mode": "fitlib", "env_prefix": "FITLIB", "allow_abbrev": False}
        super().__init__(*args, **{**defaults, **kwargs, "exit_on_error": False})
        #: The class or base class of each key that stands for an object.
        self.sections: dict[str, Any] = {}
        #: Those of them for which the config chooses the class.
        self.choices: set[str] = set()
        self.callback_keys: list[str] = []
        #: The keys of the optimizers and schedulers, and whether each is linked to an argument.
        self.described: dict[type, dict[str, bool]] = {Optimizer: {}, LRScheduler: {}}

    def add_class(
        self,
        kind: Callable[..., Any],
        nested_key: str,
        subclass_mode: bool = False,
        required: bool = True,
    ) -> list[str]:
        """Add the arguments of a module, a data module or a callback, and return their keys.

        Args:
            kind: The class, or a function that is annotated to return it. The Fitter always gets a
                callback that is added here.
            nested_key: The key that the arguments stand under.
            subclass_mode: Let the config choose a subclass by its class path.
            required: Whether the config must choose one.
        """
        made: Any = kind if isinstance(kind, type) else class_from_function(kind)
        self.sections[nested_key] = made
        if issubclass(made, _Callback):
            self.callback_keys.append(nested_key)
        if subclass_mode:
            self.choices.add(nested_key)
            bases = (made, _ALSO[made]) if made in _ALSO else made
            self.add_subclass_arguments(bases, nested_key, required=required, fail_untyped=False)
            title = (inspect.getdoc(made) or nested_key).splitlines()[0].rstrip(".")
            self._action_groups[-1].title = title  # it would be the tuple's repr
            return [nested_key]
        return [*self.add_class_arguments(made, nested_key, fail_untyped=False, sub_configs=True)]

    def add_lightning_class_args(
        self,
        lightning_class: Callable[..., Any],
        nested_key: str,
        subclass_mode: bool = False,
        required: bool = True,
    ) -> list[str]:
        """Call `add_class` with `lightning_class`, `nested_key`, `subclass_mode` and `required`."""
        return self.add_class(lightning_class, nested_key, subclass_mode, required)

    def add_fitter(self, kind: Callable[..., Fitter], nested_key: str) -> None:
        """Add the arguments of the Fitter's class `kind` under `nested_key`.

        The objects among them are built with the rest of the config, but the Fitter is not.
        """
        made: Any = kind if isinstance(kind, type) else class_from_function(kind)
        self.sections[nested_key] = made
        parts, own = (inspect.signature(each).parameters for each in (_fitter_parts, kind))
        self.add_class_arguments(
            made, nested_key, skip={*parts}, instantiate=False, fail_untyped=False
        )
        passes_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
        lacking: set[Any] = set() if passes_on else parts.keys() - own.keys()
        self.add_function_arguments(
            _fitter_parts, nested_key, as_group=False, skip=lacking, fail_untyped=False
        )
        given = {name: own[name].default for name in parts.keys() & own.keys()}
        self.set_defaults(
            {f"{nested_key}.{k}": v for k, v in given.items() if v is not inspect.Parameter.empty}
        )

    def add_optimizer_args(
        self,
        optimizer_class: type[Optimizer] | tuple[type[Optimizer], ...] = (Optimizer,),
        nested_key: str = "optimizer",
        link_to: str = "AUTOMATIC",
    ) -> None:
        """Add the arguments of an optimizer.

        Args:
            optimizer_class: One class, or a tuple among whose subclasses the config chooses.
            nested_key: The key that the arguments stand under.
            link_to: An argument, such as `"model.optimizer_init"`, that gets the description for
                `instantiate_class`. By default the optimizer takes the place of the module's
                `configure_optimizers`.
        """
        self._add_described(Optimizer, optimizer_class, nested_key, link_to, "params")

    def add_lr_scheduler_args(
        self,
        lr_scheduler_class: type[LRScheduler] | tuple[type[LRScheduler], ...] = (LRScheduler,),
        nested_key: str = "lr_scheduler",
        link_to: str = "AUTOMATIC",
    ) -> None:
        """Add the arguments of a scheduler.

        Args:
            lr_scheduler_class: One class, or a tuple among whose subclasses the config chooses.
            nested_key: The key that the arguments stand under.
            link_to: As for `add_optimizer_args`.
        """
        self._add_described(LRScheduler, lr_scheduler_class, nested_key, link_to, "optimizer")

    def description_of(self, key: str, config: Namespace) -> dict[str, Any] | None:
        """Describe the optimizer or scheduler at `key` in `config` for `instantiate_class`."""
        return _described(self.sections[key], config.get(key))

    def build(self, config: Namespace) -> Namespace:
        """Build the objects of `config`. Unlike `instantiate`, raise a constructor's own error."""
        witness = _Witness()
        try:
            built: Namespace = self.instantiate(config, instantiators=[(witness, object, True)])
            return built
        except Exception:
            if witness.error is None:
                raise
        raise witness.error

    def parse_args(self, args: Any = None, *more: Any, **options: Any) -> Any:
        """Parse the words in `args`. jsonargparse explains `more` and `options`."""
        with checks.watching(self, args):
            return super().parse_args(args, *more, **options)

    def validate(self, namespace: Namespace, *more: Any, **options: Any) -> None:
        """Check the config in `namespace`. jsonargparse explains `more` and `options`."""
        with checks.watching(self, namespace):
            super().validate(namespace, *more, **options)

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """Pass on `args` and `kwargs`. For `--print_config`, hide the credentials."""
        text: str = super().dump(*args, **kwargs)
        if not hasattr(self, "print_config"):
            return text
        remember(values := config_file.load(text)[0])
        return text if (hidden := hide(values, MARK)) == values else config_file.dump(hidden)

    def _add_described(self, base: type, kinds: Any, key: str, link_to: str, first: str) -> None:
        self.sections[key] = kinds
        options: dict[str, Any] = {"instantiate": False, "fail_untyped": False, "skip": {first}}
        if isinstance(kinds, tuple):
            self.choices.add(key)
            self.add_subclass_arguments(kinds, key, **options)
        else:
            self.add_class_arguments(kinds, key, sub_configs=True, **options)
        self.described[base][key] = link_to != "AUTOMATIC"
        if link_to != "AUTOMATIC":
            self.link_arguments(key, link_to, functools.partial(_described, kinds))


def _described(kinds: Any, values: Namespace | Mapping[str, Any] | None) -> dict[str, Any] | None:
    if values is None:
        return None
    plain = values.as_dict() if isinstance(values, Namespace) else dict(values)
    if isinstance(kinds, tuple):
        return plain
    return {"class_path": f"{kinds.__module__}.{kinds.__qualname__}", "init_args": plain}


LightningArgumentParser = FitArgumentParser

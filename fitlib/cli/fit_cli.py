"""`FitCLI`: build a Fitter, a module and a data module from a command line, and run a command."""

import contextlib
import functools
import glob
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from jsonargparse import Namespace
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fitlib.callback import Callback
from fitlib.callbacks import PredictionWriter
from fitlib.checkpoint.choosing import is_folder
from fitlib.cli import optimizers
from fitlib.cli.arguments import Resolved
from fitlib.cli.command import RUNS, take_command
from fitlib.cli.config_file import read_config
from fitlib.cli.from_checkpoint import FromCheckpoint
from fitlib.cli.mistakes import locating, reporting
from fitlib.cli.parser import FitArgumentParser
from fitlib.cli.saved_run import SaveConfigCallback, SavedRun
from fitlib.cli.sources import Sources
from fitlib.datamodule import FitDataModule
from fitlib.fitter import Fitter
from fitlib.module import FitModule
from fitlib.process.console import say, shorten, warn
from fitlib.process.seeds import seed_everything
from fitlib.run_folder.files import free_name
from fitlib.state.hooks import overrides
from fitlib_strategies.io import storage

ArgsType = Sequence[str] | Mapping[str, Any] | Namespace | None


class FitCLI:
    """Builds a module, its data and a Fitter from a command line, and runs the command.

    All of that happens in the constructor, and under DDP on every rank. The commands are `fit`,
    `validate`, `test` and `predict`. A script continues its own runs with `fit FOLDER`.

    A subclass may override the public methods, and may define `before_fit`, `after_fit` and the
    like for each command.

    Args:
        model_class: The module's class, or a function that is annotated to return one. Its
            arguments stand directly under the key `model`. Without it, the config chooses a class
            by its `class_path`.
        datamodule_class: The same for the data module, under the key `data`.
        save_config_callback: The class that saves the resolved config with the run, or None.
        save_config_kwargs: Its further arguments, such as `config_filename`.
        trainer_class: The Fitter's class, or a function that is annotated to return one.
        trainer_defaults: Defaults for the Fitter's arguments. Callbacks among them are always
            added. Objects among them cannot be saved, so only this script can continue the run.
        seed_everything_default: The default of `seed_everything`. `True` takes `PL_GLOBAL_SEED` or
            else 0, and `False` sets no seed.
        parser_kwargs: Arguments for jsonargparse's parser, also under a command's name.
            `default_config_files` are read first. `default_env=True` reads variables such as
            `FITLIB_FITTER__MAX_EPOCHS`, which all files override. `exit_on_error=False` raises
            errors instead of ending the program.
        parser_class: A subclass of `FitArgumentParser`.
        subclass_mode_model: Let the config choose a subclass of `model_class`.
        subclass_mode_data: Let the config choose a subclass of `datamodule_class`.
        args: A list of words, or a config as a dict, in the place of `sys.argv`.
        run: With `False` there is no command, and the objects are only built.
        auto_configure_optimizers: Add the keys `optimizer` and `lr_scheduler`, which take the place
            of the module's `configure_optimizers`.

    Attributes:
        model: The module.
        datamodule: The data module, or None.
        fitter: The Fitter.
        config: The parsed values. With a command they stand under its name, as in `config["fit"]`.
        config_init: The same, with objects in the place of their descriptions.
        parser: The command's own parser.
        result: What the command has returned.
    """

    #: The Fitter's key in `config` and in the saved file. The user may write either name.
    fitter_key = "fitter"

    def __init__(
        self,
        model_class: Callable[..., FitModule] | None = None,
        datamodule_class: Callable[..., FitDataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: Mapping[str, Any] | None = None,
        trainer_class: Callable[..., Fitter] = Fitter,
        trainer_defaults: Mapping[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: Mapping[str, Any] | None = None,
        parser_class: type[FitArgumentParser] = FitArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
    ) -> None:
        self.model_class, self.datamodule_class = model_class, datamodule_class
        self.subclass_mode_model = subclass_mode_model or model_class is None
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self.save_config_callback = save_config_callback
        self.save_config_kwargs = dict(save_config_kwargs or {})
        self.trainer_class, self.trainer_defaults = trainer_class, dict(trainer_defaults or {})
        self.seed_everything_default = seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self.result: Any = None

        options, commands = dict(parser_kwargs or {}), self.subcommands() if run else {}
        program = options.get("prog") or os.path.basename(sys.argv[0])
        with contextlib.ExitStack() as stack:
            if options.get("exit_on_error", True):
                stack.enter_context(reporting(program))
            words, values = _words_and_values(sys.argv[1:] if args is None else args, commands)
            self.subcommand = take_command(words, commands, program) if commands else None
            self._saved_run = _take_source(words)
            shared = {name: value for name, value in options.items() if name not in RUNS | commands}
            options = shared | options.get(self.subcommand or "", {})
            patterns = options.pop("default_config_files", None) or ()
            options["prog"] = f"{program} {self.subcommand or ''}".strip()
            self.parser = self._build_parser(parser_class, options)

            self._sources = Sources(self.parser, self.subcommand, RUNS | commands, self._saved_run)
            for pattern in patterns if self._saved_run is None else ():
                for path in sorted(glob.glob(os.path.expanduser(pattern))):
                    self._sources.add(read_config(path))
            if values is not None:
                self._sources.add_values(values)
            self._sources.add_words(words)
            if self._saved_run is not None:
                stack.enter_context(self._saved_run.in_its_directory())
            self.config = self._under_command(self._parse())
            self._build_and_run()

    @property
    def trainer(self) -> Fitter:
        """Another name for `fitter`."""
        return self.fitter

    # What a subclass may override. `before_fit`, `after_fit` and the like are called if defined.

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """Map the Fitter's methods that are commands to their arguments that are not options."""
        skipped = {"model", "datamodule", "dataloaders", "train_dataloaders", "val_dataloaders"}
        return {command: set(skipped) for command in RUNS}

    def add_arguments_to_parser(self, parser: FitArgumentParser) -> None:
        """Add arguments, links between them or defaults to `parser`."""

    def before_instantiate_classes(self) -> None:
        """Act once `config` is parsed and the seed is set. Changes to it count, and are saved."""

    def instantiate_classes(self) -> None:
        """Build `model`, `datamodule` and `fitter` from `config`."""
        built = self.parser.build(self._own(self.config))
        self.config_init = self._under_command(built)
        self.model: FitModule = built["model"]
        self.datamodule: FitDataModule | None = built.get("data")
        self._use_configured_optimizer(built)
        self.fitter = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Fitter:
        """Build a Fitter from the config, with these arguments in the place of its own."""
        built = self._own(self.config_init)
        options = dict(built[self.fitter_key].items(branches=True, nested=False))
        objects = self._default_objects()
        options |= {name: value for name, value in objects.items() if name != "callbacks"} | kwargs
        if "callbacks" in options:
            forced = [built.get(key) for key in self.parser.callback_keys]
            listed = [options["callbacks"], *forced, objects.get("callbacks")]
            if self.save_config_callback is not None:
                config, more = self._own(self.config), self.save_config_kwargs
                listed.append(saver := self.save_config_callback(self.parser, config, **more))
                saver.objects_beside = [f"fitter.{name}" for name in objects]
            options["callbacks"] = [each for given in listed for each in _as_list(given)]
        return self.trainer_class(**options)

    def after_instantiate_classes(self) -> None:
        """Act once `model`, `datamodule` and `fitter` exist, before the command runs."""

    @staticmethod
    def configure_optimizers(
        module: FitModule, optimizer: Optimizer, lr_scheduler: Any = None
    ) -> Any:
        """Return what the module's own method would, for the optimizer that the config has chosen.

        Args:
            module: The module to train.
            optimizer: The optimizer, which has been built on all its parameters.
            lr_scheduler: The scheduler, if the config has one. It steps once per epoch.
        """
        if lr_scheduler is None:
            return optimizer
        config = {"scheduler": lr_scheduler, "monitor": getattr(lr_scheduler, "monitor", None)}
        return {"optimizer": optimizer, "lr_scheduler": {k: v for k, v in config.items() if v}}

    # The steps

    def _build_parser(self, kind: type[FitArgumentParser], options: Any) -> FitArgumentParser:
        usage = "%(prog)s [CONFIG | FOLDER] [--key value ...]"
        parser = kind(**{"usage": usage, "description": RUNS.get(self.subcommand or ""), **options})
        parser.add_argument("-c", "--config", action="config", help="A YAML or JSON file.")
        parser.add_argument(
            "--seed_everything",
            type=bool | int,
            default=self.seed_everything_default,
            help="The seed. true takes PL_GLOBAL_SEED or else 0, and false sets none.",
        )
        parser.add_fitter(self.trainer_class, self.fitter_key)
        defaults = {k: v for k, v in self.trainer_defaults.items() if k != "callbacks"}
        parser.set_defaults(
            {f"{self.fitter_key}.{k}": v for k, v in defaults.items() if _fits_in_config(v)}
        )
        parser.add_class(self.model_class or FitModule, "model", self.subclass_mode_model)
        data, needed = self.datamodule_class or FitDataModule, self.datamodule_class is not None
        parser.add_class(data, "data", self.subclass_mode_data, required=needed)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser.described[Optimizer]:
            parser.add_optimizer_args()
        if self.auto_configure_optimizers and not parser.described[LRScheduler]:
            parser.add_lr_scheduler_args()
        self._command_keys: list[str] = []
        if (command := self.subcommand) is not None:
            made, skip = parser.sections[self.fitter_key], {*self.subcommands()[command]}
            self._command_keys = parser.add_method_arguments(
                getattr(made, "wrapped_class", made), command, skip=skip, fail_untyped=False
            )
        if command == "predict":
            text = "The file for the results, in the place of predictions.pt in the log folder."
            parser.add_argument("--predictions_path", type=str | None, help=text)
        return parser

    def _parse(self) -> Namespace:
        sources, self._from_checkpoint = self._sources, FromCheckpoint()
        config, resolved = sources.parse()
        if self._saved_run is None and self._from_checkpoint.fill_in(resolved, sources):
            config, resolved = sources.parse()
        sources.check_credentials(resolved)
        sources.check_nulls(resolved)
        return config

    def _build_and_run(self) -> None:
        config, training = self._own(self.config), self.subcommand in ("fit", None)
        with locating(self._sources.settings, self.parser.sections, building=True):
            if (seed := config["seed_everything"]) is not False and seed is not None:
                config["seed_everything"] = seed_everything(None if seed is True else seed)
            self.before_instantiate_classes()
            if self._saved_run is not None:
                at_hand = Resolved(self.parser, self._own(self.config)).objects()
                at_hand |= self._sources.overridden
                at_hand |= {f"fitter.{name}" for name in self._default_objects()}
                self._saved_run.check_objects(at_hand, training)
            self.instantiate_classes()
        self._from_checkpoint.check(self.model)
        if self._saved_run is not None:
            self._saved_run.attach(self.fitter, training)
        self.after_instantiate_classes()
        if (command := self.subcommand) is None:
            return
        getattr(self, f"before_{command}", lambda: None)()
        with locating(self._sources.settings, self.parser.sections, building=False):
            self._run(command)
        getattr(self, f"after_{command}", lambda: None)()

    def _default_objects(self) -> dict[str, Any]:
        """Return the `trainer_defaults` that are in force, and that the config knows nothing of."""
        config, found = self._own(self.config)[self.fitter_key], {}
        for name, value in self.trainer_defaults.items():
            is_open = config.get(name) == self.parser.get_default(f"{self.fitter_key}.{name}")
            if value if name == "callbacks" else is_open and not _fits_in_config(value):
                found[name] = value
        return found

    def _run(self, command: str) -> None:
        built = self._own(self.config_init)
        options = {key: built.get(key) for key in self._command_keys}
        if self._saved_run is not None and options.get("ckpt_path") is None:
            options["ckpt_path"] = self._saved_run.checkpoint(self.fitter, command == "fit")
        if self.datamodule is not None:
            options["datamodule"] = self.datamodule
        target = built.get("predictions_path") if command == "predict" else None
        if target is not None and options["return_predictions"] is False:
            raise ValueError("predictions_path= would stay empty with return_predictions false.")
        if target is not None:
            storage.check_writable(storage.parent(target), "predictions")
        self.result = getattr(self.fitter, command)(model=self.model, **options)
        if command == "predict" and self.result is not None and self.fitter.is_global_zero:
            self._save_predictions(target)

    def _save_predictions(self, path: str | None) -> None:
        if path is None:
            has_writer = any(isinstance(each, PredictionWriter) for each in self.fitter.callbacks)
            if has_writer or self.fitter.dry_run:
                return
            path = free_name(storage.join(self.fitter.log_dir, "predictions.pt"))
        with storage.explained(f"Cannot write {path}"), storage.writing(path) as file:
            torch.save(self.result, file)
        say(f"Saved the predictions in {shorten(path)}.")

    def _use_configured_optimizer(self, built: Namespace) -> None:
        chosen = []
        for keys in self.parser.described.values():
            automatic = [key for key, linked in keys.items() if not linked]
            if len(automatic) > 1:
                raise ValueError(
                    f"Only one of {automatic} can be automatic. Give the rest link_to."
                )
            chosen.append(self.parser.description_of(automatic[0], built) if automatic else None)
        optimizer, scheduler = chosen
        if not self.auto_configure_optimizers or (optimizer is None and scheduler is None):
            return
        if optimizer is None:
            cause = "lr_scheduler needs an optimizer that is in the config too."
            raise self._sources.settings.mistake(("lr_scheduler",), cause)
        if overrides(self.model, "configure_optimizers") and self.subcommand in ("fit", None):
            title = type(self.model).__name__
            warn(f"The config's optimizer takes the place of {title}.configure_optimizers.")
        self.model.configure_optimizers = functools.partial(  # type: ignore[method-assign]
            optimizers.configured, self.configure_optimizers, self.model, optimizer, scheduler
        )

    def _under_command(self, config: Namespace) -> Namespace:
        command = self.subcommand
        return Namespace(subcommand=command, **{command: config}) if command else config

    def _own(self, config: Namespace) -> Namespace:
        own: Namespace = config[self.subcommand] if self.subcommand else config
        return own


class LightningCLI(FitCLI):
    """`FitCLI` for code that calls the Fitter's key `trainer` in links, defaults and `config`.

    It has the same arguments. Unlike Lightning's class, it has no `load_from_checkpoint_support`
    and no `multifile`, your settings win over a checkpoint's hyperparameters, and environment
    variables begin with `FITLIB_` and name no command.
    """

    fitter_key = "trainer"


def _words_and_values(args: Any, commands: Collection[str]) -> tuple[list[str], Any]:
    """A script may give a config in the place of words. Its keys then name the command."""
    if not isinstance(args, (Mapping, Namespace)):
        return [os.fspath(word) for word in args], None
    values = args.as_dict() if isinstance(args, Namespace) else dict(args)
    named = [values["subcommand"]] if values.get("subcommand") else list(values)
    return [word for word in named if word in commands][:1], values


def _take_source(words: list[str]) -> SavedRun | None:
    """A first word that is no option is a run's folder, or a config without its `--config`."""
    if words and not words[0].startswith("-"):
        if is_folder(words[0]):
            return SavedRun(words.pop(0))
        words.insert(0, "--config")
    return None


def _as_list(given: Any) -> list[Callback]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def _fits_in_config(value: Any) -> bool:
    """Whether it can be written into a config: a plain value, or a `lazy_instance`."""
    if isinstance(value, (list, tuple, dict)):
        return all(map(_fits_in_config, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (type(None), int, float, str)) or hasattr(value, "lazy_get_init_args")

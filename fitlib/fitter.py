"""The Fitter: it checks its arguments, wires the parts and starts the loops."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from fitlib.callback import Callback
from fitlib.checkpoint import contents, restarts
from fitlib.datamodule import FitDataModule
from fitlib.logger import Logger, Loggers
from fitlib.loops import calls
from fitlib.module import FitModule
from fitlib.process import seeds
from fitlib.process.console import say, say_results, warn
from fitlib.profiling import profiler_for
from fitlib.progress import Progress
from fitlib.state import foreign
from fitlib.state.hooks import overrides
from fitlib.state.run import Data, Run, State
from fitlib.state.settings import Settings
from fitlib.wiring import parts
from fitlib.wiring.fresh import Service, serving, take_back
from fitlib.wiring.spelling import check_spelling
from fitlib.wiring.view import RunView
from fitlib_strategies import CheckpointIO, Hardware, Precision, Strategy
from fitlib_strategies.advice import did_you_mean
from fitlib_strategies.cuda_graphs.recorder import Capturable
from fitlib_strategies.io import storage
from fitlib_strategies.io.background import DefaultOnCUDA
from fitlib_strategies.io.storage import Location

if TYPE_CHECKING:
    from fitlib.run_folder.results.run import LoggedRun

__all__ = ["Fitter"]


class Fitter(RunView):
    """Trains and evaluates a `FitModule`.

    ```python
    fitter = Fitter(max_epochs=10, strategy="ddp", devices=2)
    fitter.fit(module, train_loader, val_loader, ckpt_path="last")
    ```

    A *window* is the batches of one update: up to `accumulate_grad_batches` on every rank. A *step*
    is a window in which an optimizer stepped. Training stops, validates and saves only between
    windows.

    A wrong or unknown argument raises at once. The plain ones are attributes too, so
    `fitter.max_epochs = 20` lets a finished run train further.

    An epoch that a limit cuts short still gets `on_train_epoch_end` and its metrics, but its epoch
    schedulers do not step. `should_stop` and `max_time` validate once more, unless validation has
    just run or is not due in this epoch. `max_steps` does not.

    Args:
        strategy: How the work is spread: a `Strategy`, or a name such as `"cpu"`, `"cuda"`,
            `"ddp"`, `"fsdp"` or `"xla"`. `available_strategies()` lists the names. `"auto"` takes
            all devices of the best kind that is present, and in a notebook one of them.
        accelerator: `"cpu"`, `"gpu"`, `"cuda"`, `"mps"`, `"xpu"`, `"xla"`, `"tpu"` or `"neuron"`.
            `"auto"` takes an accelerator if there is one.
        devices: A count (`2`), indices (`[0, 2]` or `"0,2"`), or all (`"auto"` or `-1`), on each
            machine. On the CPU it is the number of processes.
        num_nodes: The number of machines.
        sync_batchnorm: Let batch norm use the statistics of all ranks. It needs GPUs.
        precision: `"32-true"` (the default), `"64-true"`, `"bf16-mixed"`, `"bf16-true"`,
            `"16-mixed"`, `"16-true"` or `"float8"`. `32`, `64`, `16` and `"bf16"` are short forms,
            of which the last two mean mixed.
        plugins: A `Precision`, a `CheckpointIO`, or a list with one of each.
        logger: A logger or its name, a list of those, or `False` for none. The default is `"csv"`.
        callbacks: A `Callback`, a dict from hooks' names to functions of the Fitter, or a list of
            both.
        default_root_dir: A path or an fsspec URL for logs and checkpoints. The default is the
            working directory.
        enable_checkpointing: `False` leaves out the default `ModelCheckpoint`, which keeps the
            newest epoch and `last.ckpt`. One of your own in `callbacks` takes its place anyway.
        enable_progress_bar: `False` leaves out the default progress bar.
        enable_model_summary: `False` leaves out the default table of layers.
        max_epochs: Stop after this many epochs, or with `-1` never. Without this, `max_steps` and
            `max_time`, training warns and stops after 1,000.
        min_epochs: `should_stop` and `max_time` wait until this many epochs are done.
        max_steps: Stop after this many steps, or with `-1` never.
        min_steps: `should_stop` and `max_time` wait until this many steps are done.
        max_time: Stop after this time: `"DD:HH:MM:SS"`, a `timedelta`, or a dict such as
            `{"minutes": 30}`. It counts on after a resume.
        limit_train_batches: How much of the training loader an epoch uses. An integer is a number
            of batches, and a float is a fraction of a loader that has a length. So `1` is one
            batch, `1.0` is all, and `0` skips the stage.
        limit_val_batches: The same for each validation loader.
        limit_test_batches: The same for each test loader.
        limit_predict_batches: The same for each loader of `predict`.
        overfit_batches: Train on the same few batches in every epoch, and validate on as many.
        fast_dev_run: Run one batch of each stage, or this many, and write no logs or checkpoints.
            `self.logger` then takes calls and drops them.
        val_check_interval: Validate after this many training batches, or this fraction of an epoch.
            The default is the whole epoch. Inside a window it waits for the window's end.
        check_val_every_n_epoch: Validate only in every Nth epoch. With `None`, `val_check_interval`
            counts batches across epochs.
        num_sanity_val_steps: The validation batches to try before training: 2 by default, and `-1`
            for all. They log nothing, and leave the random generators as they were.
        log_every_n_steps: Read the steps' values from the device every N windows, 50 by default,
            and hand them to the loggers and the progress bar.
        accumulate_grad_batches: The batches that each rank adds to one update. Each counts by its
            `loss_weight`, so the gradient is that of one big batch.
        batches_per_update: The batches of one update on all ranks together, in the place of
            `accumulate_grad_batches`. The updates are then the same on any number of ranks.
            `limit_train_batches` and `val_check_interval` count the batches of all ranks too.
        gradient_clip_val: Clip the gradients to this.
        gradient_clip_algorithm: Clip the total 2-norm (`"norm"`, the default) or each `"value"`.
        on_nonfinite: What to do about a loss or gradient that is NaN or infinite. `"raise"` stops
            and names the step, `"skip"` drops the update on all ranks, and `"ignore"` never checks.
        on_out_of_memory: `"split"` runs a batch that does not fit in halves, with the same
            gradient, and remembers the size that fitted. The loss must be a mean over samples.
        deterministic: `True` allows only deterministic kernels, and `"warn"` warns where there is
            none. Like the next two, it holds for the length of a call.
        benchmark: The value of `torch.backends.cudnn.benchmark`.
        detect_anomaly: Have autograd name the operation that made a NaN. It is slow.
        inference_mode: `validate`, `test` and `predict` run under `torch.inference_mode`, or with
            `False` under `torch.no_grad`. Validation inside `fit` always uses `no_grad`.
        use_distributed_sampler: Deal out the batches of data that all ranks read alike. With
            `False`, each rank reads all of its loader, and the ranks' data is not compared.
        reload_dataloaders_every_n_epochs: Call `train_dataloader` and `val_dataloader` again every
            N epochs.
        restart_epoch_on_resume: Let a resume read the interrupted epoch from its start, for data
            that never gives the same batches twice.
        max_restarts: When a rank dies, fails or hangs, run the script again and go on from the
            job's newest checkpoint, at most this many times. A hang is a batch that outlasts the
            strategy's `timeout`. The default checkpoint callback then also saves every 15 minutes.
        compile: `True`, or a dict of `torch.compile`'s arguments, compiles the step methods.
        cuda_graph: `True` replays steps as CUDA graphs. A step that cannot be replayed runs eagerly
            with a warning, or under `"strict"` raises a `CaptureError`.
        profiler: `"simple"` prints where the time went. `"pytorch"` or a `torch.profiler.profile`
            writes traces. The attribute `profiler` has the results.
    """

    #: The last `fit` that has reached its loop. A second one on its module goes on from it.
    _fitted: Run | None
    _service: Service

    def __init__(
        self,
        *,
        strategy: str | Strategy = "auto",
        accelerator: str = "auto",
        devices: Sequence[int] | str | int = "auto",
        num_nodes: int = 1,
        sync_batchnorm: bool = False,
        precision: str | int | None = None,
        plugins: Precision | CheckpointIO | Sequence[Precision | CheckpointIO] | None = None,
        logger: str | Logger | Iterable[str | Logger] | bool | None = None,
        callbacks: Callback | Mapping[str, Any] | Iterable[Any] | None = None,
        default_root_dir: Location | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0,
        fast_dev_run: int | bool = False,
        val_check_interval: int | float | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        accumulate_grad_batches: int = 1,
        batches_per_update: int | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        on_nonfinite: str = "raise",
        on_out_of_memory: str = "raise",
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        detect_anomaly: bool = False,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        reload_dataloaders_every_n_epochs: int = 0,
        restart_epoch_on_resume: bool = False,
        max_restarts: int = 0,
        compile: bool | Mapping[str, Any] = False,
        cuda_graph: bool | str = False,
        profiler: Any = None,
        **unknown: Any,
    ) -> None:
        given = locals()
        for name in unknown:
            known = inspect.signature(Fitter.__init__).parameters.keys() - {"self", "unknown"}
            instead = foreign.adapter.advice(name)
            hint = f" {instead}" if instead else did_you_mean(name, known)
            raise TypeError(f'Fitter has no argument "{name}".{hint}')
        names = [field.name for field in dataclasses.fields(Settings)]
        settings = Settings(**{name: given[name] for name in names})
        self.default_root_dir = storage.absolute(default_root_dir or os.getcwd())
        self.num_nodes = num_nodes
        hardware = Hardware(accelerator, devices, num_nodes)
        self._assemble(
            settings,
            parts.build_strategy(strategy, hardware, precision, plugins, sync_batchnorm),
            parts.build_callbacks(
                callbacks,
                enable_checkpointing,
                enable_progress_bar,
                enable_model_summary,
                max_restarts,
            ),
            parts.build_loggers(logger, self.default_root_dir, discard=settings.dry_run),
        )
        self.profiler = profiler_for(profiler)
        if self.profiler is not None:
            self.callbacks.insert(0, self.profiler)
        self._configured_by: FitModule | None = None
        self._check_speed_flags()

    def fit(
        self,
        model: FitModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: FitDataModule | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = True,
    ) -> "LoggedRun":
        """Train the module, or go on with an earlier run of it.

        Loaders come from the arguments, else from the data module, else from the module. A second
        call on the same module goes on where the first stopped, with the first one's data if it
        finds no other. On another module it begins a new run.

        Args:
            model: The module to train. It is on the CPU again when the call returns.
            train_dataloaders: A loader, a dict or list of loaders whose batches arrive together, or
                a `FitDataModule`.
            val_dataloaders: A loader, or several that run one after another.
            datamodule: A `FitDataModule`, in the place of the loaders.
            ckpt_path: A checkpoint or a run's folder to resume from, as a path or a URL. `"last"`
                finds the newest checkpoint of the same experiment, and starts fresh if there is
                none. `"best"` is the best file of the first callback that has a `monitor`.
            weights_only: With `False`, the checkpoint may run code as it is loaded.

        Returns:
            The run, with its scores, curves and checkpoints.
        """
        from fitlib.wiring.result import result_of

        self._attach("fit", model, datamodule, train=train_dataloaders, val=val_dataloaders)
        run, limits = self._run, self._run.settings
        if limits.max_epochs is None and limits.max_steps == -1 and limits.max_time is None:
            limits.max_epochs = max(1000, limits.min_epochs or 0)
            warn(
                f"No limit is set, so max_epochs={limits.max_epochs}. For none, use max_epochs=-1."
            )
        if self.fast_dev_run:
            say(f"fast_dev_run: {int(self.fast_dev_run)} batch(es), with no logs or checkpoints.")
        if not self._place_in_run(from_memory=ckpt_path is None):
            return result_of(self._run)
        safe = weights_only is not False
        try:
            with serving(self.callbacks, run.key) as self._service, restarts.restartable(run):
                self.strategy.launch(functools.partial(calls.run_fit, run, ckpt_path, safe))
        finally:
            seeds.pass_on_seed()
            if run.training.frozen is not None:
                self._fitted, run.training.best_path = run, self._best_path()
            elif self._fitted is not None:  # it was refused, and the run stands where it stood
                run.progress = self._fitted.progress
        return result_of(self._run)

    def validate(
        self,
        model: FitModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Location | None = None,
        verbose: bool = True,
        datamodule: FitDataModule | None = None,
        weights_only: bool | None = True,
    ) -> list[dict[str, float]]:
        """Run `validation_step` on all batches.

        Args:
            model: The module. The default is the last call's, with the weights of its best
                checkpoint if there is one.
            dataloaders: A loader, several that run one after another, or a `FitDataModule`.
            ckpt_path: Where to take the weights from: a file, `"best"`, `"last"`, or a run's
                folder, which stands for its best checkpoint, or its last if nothing was monitored.
                `"last"` and `"best"` prefer a run of the same experiment, but also take a live one,
                or one of a related class or with another data module.
            verbose: Print the results as a table.
            datamodule: A `FitDataModule`, in the place of the loaders.
            weights_only: With `False`, the checkpoint may run code as it is loaded.

        Returns:
            A dict of metrics for each loader, the same on every rank.
        """
        job = self._evaluation("validate", model, dataloaders, datamodule, ckpt_path, weights_only)
        results: list[dict[str, float]] = self._launch(job)
        if verbose:
            say_results("Validation", results)
        return results

    def test(
        self,
        model: FitModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Location | None = None,
        verbose: bool = True,
        datamodule: FitDataModule | None = None,
        weights_only: bool | None = True,
    ) -> list[dict[str, float]]:
        """Run `test_step` on all batches.

        Args:
            model: The module. The default is the last call's, with the weights of its best
                checkpoint if there is one.
            dataloaders: A loader, several that run one after another, or a `FitDataModule`.
            ckpt_path: Where to take the weights from, as for `validate`.
            verbose: Print the results as a table.
            datamodule: A `FitDataModule`, in the place of the loaders.
            weights_only: With `False`, the checkpoint may run code as it is loaded.

        Returns:
            A dict of metrics for each loader, the same on every rank.
        """
        job = self._evaluation("test", model, dataloaders, datamodule, ckpt_path, weights_only)
        results: list[dict[str, float]] = self._launch(job)
        if verbose:
            say_results("Test", results)
        return results

    def predict(
        self,
        model: FitModule | None = None,
        dataloaders: Any = None,
        datamodule: FitDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Location | None = None,
        weights_only: bool | None = True,
    ) -> list[Any] | None:
        """Run `predict_step` on all batches.

        Args:
            model: The module. The default is the last call's, with the weights of its best
                checkpoint if there is one.
            dataloaders: A loader, several that run one after another, or a `FitDataModule`.
            datamodule: A `FitDataModule`, in the place of the loaders.
            return_predictions: `False` keeps nothing in memory, for use with a `PredictionWriter`.
            ckpt_path: Where to take the weights from, as for `validate`.
            weights_only: With `False`, the checkpoint may run code as it is loaded.

        Returns:
            Each batch's output, in the loader's order, on the CPU and on every rank. Several
            loaders give one such list each.
        """
        collect = return_predictions is not False
        job = self._evaluation("predict", model, dataloaders, datamodule, ckpt_path, weights_only)
        results: list[Any] = self._launch(functools.partial(job, collect=collect))
        return (results[0] if len(results) == 1 else results) if collect else None

    def save_checkpoint(
        self,
        filepath: Location | Sequence[Location],
        weights_only: bool = False,
        storage_options: Any = None,
        *,
        background: bool = False,
        trainable_only: bool = False,
    ) -> None:
        """Write a checkpoint of the last call's module.

        Inside a window or a validation, any rank may ask, and the save waits for their end. In one
        process, a call from validation or from a window's last `on_train_batch_end` also writes a
        file at once, which is then replaced. Anywhere else, every rank must call it.

        Args:
            filepath: A path or a URL, or several to write it under.
            weights_only: Leave out the training state. The result is one ordinary file under any
                strategy.
            storage_options: Options for fsspec, or for your own `CheckpointIO`.
            background: On a GPU, return before the file is written.
            trainable_only: Leave out the frozen base. The Fitter needs a `ModelCheckpoint` with
                that setting.
        """
        if self.model is None:
            raise RuntimeError("There is nothing to save yet. Call fit, validate, test or predict.")
        paths = [filepath] if isinstance(filepath, (str, os.PathLike)) else filepath
        targets = list(map(storage.absolute, paths))
        contents.save(self._run, targets, weights_only, storage_options, trainable_only)
        if isinstance(io := self.strategy.checkpoint_io, DefaultOnCUDA) and not background:
            io.wait()

    def print(self, *values: object, **options: Any) -> None:
        """Print on rank 0 only, above the progress bar."""
        if self.is_global_zero:
            with tqdm.external_write_mode():
                print(*values, **options)

    def _launch(self, job: Callable[[], Any]) -> Any:
        with restarts.restartable(self._run):
            return self.strategy.launch(job)

    def _evaluation(
        self,
        fn: str,
        model: FitModule | None,
        dataloaders: Any,
        datamodule: FitDataModule | None,
        ckpt_path: Location | None,
        weights_only: bool | None,
    ) -> functools.partial[list[Any]]:
        if model is None:
            if self.model is None:
                raise TypeError(
                    f"{fn} needs a module, as this Fitter has not had one: {fn}(model)."
                )
            model = self.model
            if ckpt_path is None and self._run.training.best_path:
                ckpt_path = "best"
        self._attach(fn, model, datamodule, **{calls.DATA[fn]: dataloaders})
        if ckpt_path == "best" and self._fitted is not None:  # the callback may serve others by now
            ckpt_path = self._fitted.training.best_path or ckpt_path
        safe = weights_only is not False
        return functools.partial(calls.run_evaluation, self._run, ckpt_path, safe)

    def _place_in_run(self, from_memory: bool) -> bool:
        """Let this `fit` go on with the last one's run, or begin a new one. False if it is over."""
        run, fitted = self._run, self._fitted
        if fitted is None or fitted.module is not run.module:
            self._fitted = None
            for logger in self.loggers:
                logger.new_run()
            return True
        run.key = fitted.key
        take_back(self._service)
        if from_memory:
            self._run = run.module._run = fitted  # as the saving hooks expect it
            if (reason := calls.limit_reached(fitted)) is not None:
                warn(
                    f"Nothing was trained: this Fitter has trained before, and {reason}. "
                    "Raise the limit to go on, or pass a new module to start anew."
                )
                return False
            run.memory, run.progress = contents.recall(fitted), fitted.progress
            run.data.earlier = fitted.data
            self._run = run.module._run = run
        return True

    def _best_path(self) -> str:
        savers = sorted(self.checkpoint_callbacks, key=lambda c: not getattr(c, "monitor", None))
        return savers[0].best_model_path if savers else ""

    def _attach(self, fn: str, module: Any, datamodule: Any, **loaders: Any) -> None:
        """Check a call's arguments, and build its run."""
        last, first = self._run, next(iter(loaders))
        if last.state.status == "running":
            raise RuntimeError(f"{fn} cannot start during {last.state.fn}. Use a second Fitter.")
        for each in (module, datamodule, loaders[first], last.datamodule):
            foreign.adapter.adopt(each, self)
        parts.check_module(fn, module)
        if isinstance(loaders[first], FitDataModule) and datamodule is None:
            datamodule, loaders[first] = loaders[first], None
        given = {kind: loader for kind, loader in loaders.items() if loader is not None}
        if datamodule is not None and not isinstance(datamodule, FitDataModule):
            raise TypeError(f"datamodule must be a FitDataModule, not {type(datamodule).__name__}.")
        if datamodule is not None and given:
            raise ValueError(f"{fn} got loaders and a datamodule. Pass one of the two.")

        # An earlier call's data stands in only where this call has none, not even the module's.
        if module is self.model and datamodule is None:
            if not given and not overrides(module, f"{first}_dataloader"):
                datamodule, given = last.datamodule, last.data.given
            elif given and fn != "fit":
                given = last.data.given | given
        if module is not self._configured_by:
            last.callbacks = parts.with_module_callbacks(
                self.callbacks, module.configure_callbacks()
            )
            self._configured_by = module
        for thing in (module, *([] if datamodule is None else [datamodule]), *self.callbacks):
            check_spelling(thing)
        for callback in self.callbacks:
            for name in ("log", "log_dict"):
                if not hasattr(type(callback), name):  # it may have its own
                    setattr(callback, name, getattr(module, name))

        run = Run(
            self,
            last.settings,
            last.strategy,
            last.callbacks,
            last.loggers,
            module,
            datamodule,
            State(fn),
            Progress() if fn == "fit" else last.progress,
            data=Data(given, dict(last.data.loaders), last.data.seconds),
        )
        if fn != "fit":
            run.key = last.key
            if self._fitted is not None and self._fitted.module is module:
                run.training = self._fitted.training
            run.metrics.keep_shown(last.metrics)
        calls.check_methods(run, fn)
        self._check_speed_flags()
        self._run = module._run = run

    def _assemble(
        self, settings: Settings, strategy: Strategy, callbacks: list[Callback], loggers: Loggers
    ) -> None:
        """Keep the parts in a run without a call. Each call's run takes them from the last one."""
        self._run = Run(self, settings, strategy, [], loggers, FitModule())
        self._run.callbacks = callbacks  # their hooks are bound when there is a module
        self._fitted = None

    def _check_speed_flags(self) -> None:
        strategy, title = self.strategy, type(self.strategy).__name__
        if self.compile is not False and not strategy.compilable:
            raise ValueError(f"{title} cannot run compiled steps. Leave out compile.")
        if self.cuda_graph and not isinstance(strategy, Capturable):
            raise ValueError(
                f'{title} cannot run steps as CUDA graphs. Leave out cuda_graph, or use "cuda" or '
                '"ddp" as the strategy.'
            )
        if self.cuda_graph and isinstance(strategy, Capturable) and not strategy.graph_recorder():
            raise ValueError(
                f'cuda_graph needs a CUDA device, but the Fitter has "{strategy.root_device}". '
                "For a script that runs anywhere, pass cuda_graph=torch.cuda.is_available()."
            )

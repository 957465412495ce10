"""The Tuner: it checks its arguments, runs the trials and applies what they find."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from fitlib.datamodule import FitDataModule
from fitlib.fitter import Fitter
from fitlib.module import FitModule
from fitlib.process.arguments import check_count
from fitlib.process.console import say, warn
from fitlib.state import foreign
from fitlib.tuner.batch_size import BatchSizeSearch
from fitlib.tuner.learning_rate import LearningRateCurve, Sweep
from fitlib.tuner.trial import Job, run_trial
from fitlib.wiring.parts import check_module
from fitlib_strategies.advice import unknown_choice


class Tuner:
    """Finds a batch size or a learning rate, by training a copy of the module.

    The trials have the Fitter's strategy and precision, but none of its callbacks or loggers.
    Weights, optimizers, loaders and random generators are left as they are. The module must allow
    `copy.deepcopy`, and every rank must make the calls.

    Args:
        fitter: The Fitter whose `fit` is to follow.
        trainer: The same, by Lightning's name.
    """

    def __init__(self, fitter: Fitter | None = None, *, trainer: Fitter | None = None) -> None:
        fitter = fitter or trainer
        if not isinstance(fitter, Fitter):
            raise TypeError(f"Tuner takes a Fitter, but got {type(fitter).__name__}.")
        self.fitter = fitter

    def scale_batch_size(
        self,
        model: FitModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        *,
        datamodule: FitDataModule | None = None,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
        effective_batch_size: int | None = None,
        memory_limit: int | None = None,
    ) -> int:
        """Return the largest batch size per rank that all ranks can train on, and set it.

        A trial makes real updates and runs validation batches. Under DDP each rank runs its trials
        alone, with room set aside for the gradient buckets. Linux kills a process that fills the
        memory, so a trial on a CPU is capped at its share of what the machine or its cgroup has
        free. FSDP, DeepSpeed and XLA are refused.

        Args:
            model: The module, as for `fit`.
            train_dataloaders: A `DataLoader`, which is resized for the trials only.
            val_dataloaders: The validation loaders, as for `fit`.
            datamodule: A `FitDataModule`, in the place of the loaders.
            mode: `"power"` doubles the size until a trial fails, and `"binsearch"` then bisects.
                `"halve"` never goes above `init_val`. All halve a start that is too large.
            steps_per_trial: The updates that a size must survive.
            init_val: The first size to try.
            max_trials: The most sizes to try.
            batch_arg_name: The attribute or hyperparameter that is set on the module and the data
                module. Their `train_dataloader` must read it.
            margin: The share that `"binsearch"` takes off its result.
            max_val: The largest size to try. The data set's size is a limit too.
            effective_batch_size: The samples of an update, over all ranks. Only sizes that divide
                it are tried, and the Fitter's `accumulate_grad_batches` is set to make up the rest,
                or its `batches_per_update` if it has one.
            memory_limit: The bytes that a trial may allocate, on CUDA or a Linux CPU.
        """
        fitter = self.fitter
        job = self._job("scale_batch_size", model, train_dataloaders, val_dataloaders, datamodule)
        if fitter.strategy.reads_shards:
            raise ValueError(
                "scale_batch_size needs every rank to hold whole parameters, which "
                f'{type(fitter.strategy).__name__} shards. Use strategy="ddp", or one device.'
            )
        if fitter.strategy.root_device.type == "xla":
            raise ValueError("scale_batch_size cannot recover from a failed allocation on XLA.")
        if mode not in ("power", "binsearch", "halve"):
            raise unknown_choice("mode", mode, ["power", "binsearch", "halve"])
        counts = {"steps_per_trial": steps_per_trial, "init_val": init_val, "max_val": max_val}
        optional = {"effective_batch_size": effective_batch_size, "memory_limit": memory_limit}
        counts |= {name: count for name, count in optional.items() if count is not None}
        for name, count in (counts | {"max_trials": max_trials}).items():
            check_count(name, count, 1)
        if not 0 <= margin < 1:
            raise ValueError(f"margin={margin} must be a share, from 0 to below 1.")
        if job.train is not None and not (type(job.train) is DataLoader and job.train.batch_size):
            raise TypeError(
                "scale_batch_size can resize only a DataLoader that has a batch_size. Build other "
                f"loaders in train_dataloader(), from an attribute such as self.{batch_arg_name}."
            )
        if job.train is None and not job.holders(batch_arg_name):
            raise ValueError(
                f'Neither the module nor a data module has "{batch_arg_name}", as an attribute or '
                "a hyperparameter. Name yours with batch_arg_name, or pass a DataLoader."
            )
        window, rest = divmod(effective_batch_size or 0, fitter.world_size)
        if rest:
            raise ValueError(
                f"effective_batch_size={effective_batch_size} cannot be split evenly over "
                f"{fitter.world_size} ranks."
            )

        limits = (steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        search = BatchSizeSearch(fitter, job, mode, *limits, window or None, memory_limit)
        size = fitter.strategy.launch(search)
        if job.train is None:
            job.set(batch_arg_name, size)
        fixed = fitter.batches_per_update is not None
        name = "batches_per_update" if fixed else "accumulate_grad_batches"
        if window:
            setattr(fitter, name, window // size * (fitter.world_size if fixed else 1))
        also = f", and {name}={getattr(fitter, name)}" if window else ""
        say(f"The batch size is {size}{also}.")
        return size

    def lr_find(
        self,
        model: FitModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        *,
        datamodule: FitDataModule | None = None,
        min_lr: float = 1e-8,
        max_lr: float = 1.0,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LearningRateCurve:
        """Train at rising rates, and suggest the one at which the smoothed loss falls fastest.

        It needs a single optimizer, whose parameter groups keep the ratio of their rates.

        Args:
            model: The module, as for `fit`.
            train_dataloaders: The training loader, as for `fit`.
            val_dataloaders: The validation loaders, as for `fit`. The trial does not validate.
            datamodule: A `FitDataModule`, in the place of the loaders.
            min_lr: The first rate.
            max_lr: The last rate.
            num_training: The number of updates from the one to the other.
            mode: How the rate rises: `"exponential"` or `"linear"`.
            early_stop_threshold: Stop when the recent loss is so many times its best, and above its
                first. `None` goes on to the end.
            update_attr: Set the module's rate to the suggestion.
            attr_name: That attribute or hyperparameter. The default is `lr` or `learning_rate`.
        """
        job = self._job("lr_find", model, train_dataloaders, val_dataloaders, datamodule)
        if mode not in ("exponential", "linear"):
            raise unknown_choice("mode", mode, ["exponential", "linear"])
        check_count("num_training", num_training, 2)
        if not 0 < min_lr < max_lr:
            raise ValueError(f"min_lr={min_lr} must be above 0 and below max_lr={max_lr}.")
        if early_stop_threshold is not None and early_stop_threshold <= 1:
            raise ValueError(f"early_stop_threshold={early_stop_threshold} must be above 1.")
        names = [attr_name] if attr_name else ["lr", "learning_rate"]
        name = next((each for each in names if job.holders(each)), None)
        if update_attr and name is None:
            raise ValueError(
                f"{type(model).__name__} has no {' or '.join(names)} to set. Name the attribute or "
                "hyperparameter with attr_name, or pass update_attr=False."
            )

        spread = np.geomspace if mode == "exponential" else np.linspace
        sweep = Sweep(spread(min_lr, max_lr, num_training).tolist(), early_stop_threshold)
        run_trial(
            *(self.fitter, self.fitter.strategy, job.copied(), job, sweep),
            max_steps=num_training,
            max_epochs=-1,
            max_time=None,
            limit_val_batches=0,
        )
        curve = LearningRateCurve(sweep.results(), mode)
        if (rate := curve.suggestion()) is None:
            warn(
                f"The loss did not fall in {len(curve.results['lr'])} updates, of which the first "
                "10 do not count, so no rate is suggested. Try other limits, or more updates."
            )
        else:
            say(f"The loss falls fastest at a learning rate of {rate:.3g}.")
            if update_attr and name is not None:
                job.set(name, rate)
        return curve

    def _job(self, method: str, model: FitModule, train: Any, val: Any, datamodule: Any) -> Job:
        for each in (model, train, datamodule):
            foreign.adapter.adopt(each, self.fitter)
        check_module(method, model)
        if self.fitter.state.status == "running":
            raise RuntimeError(f"{method} cannot start during {self.fitter.state.fn}.")
        return Job(model, train, val, datamodule)

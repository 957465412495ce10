"""What to use in the place of things that Lightning has, or had before its version 2."""

import importlib
import inspect
from collections.abc import Callable

_KEEP = "keeping any outputs in an attribute"

#: Hooks that nothing calls, and what takes their place.
HOOKS = {
    "training_epoch_end": f"on_train_epoch_end, {_KEEP}",
    "validation_epoch_end": f"on_validation_epoch_end, {_KEEP}",
    "test_epoch_end": f"on_test_epoch_end, {_KEEP}",
    "training_step_end": "the end of training_step, or on_train_batch_end",
    "validation_step_end": "the end of validation_step, or on_validation_batch_end",
    "test_step_end": "the end of test_step, or on_test_batch_end",
    "on_epoch_start": "on_train_epoch_start",
    "on_epoch_end": "on_train_epoch_end",
    "on_batch_start": "on_train_batch_start",
    "on_batch_end": "on_train_batch_end",
    "on_init_start": "setup",
    "on_init_end": "setup",
    "on_before_accelerator_backend_setup": "setup",
    "on_configure_sharded_model": "setup",
    "on_pretrain_routine_start": "on_fit_start",
    "on_pretrain_routine_end": "on_fit_start",
    "on_post_move_to_device": "on_fit_start",
    "on_keyboard_interrupt": "on_exception, in a callback",
    "on_hpc_save": "on_save_checkpoint",
    "on_hpc_load": "on_load_checkpoint",
    "configure_sharded_model": "configure_model",
    "tbptt_split_batch": "fitlib.tasks.TruncatedBPTT, or manual optimization",
    "get_progress_bar_dict": "get_metrics, in a subclass of the progress bar",
    **{
        f"on_{kind}_dataloader": f"{kind}_dataloader"
        for kind in ("train", "val", "test", "predict")
    },
    **{
        f"init_{stage}_tqdm": "get_metrics to change the line, or subclass ProgressBar"
        for stage in ("sanity", "train", "validation", "test", "predict")
    },
}

#: Arguments of Lightning's Trainer, old and new, that a Fitter lacks.
ARGUMENTS = {
    "barebones": "Set logger and the three enable_* arguments to False.",
    "enable_autolog_hparams": "Use save_hyperparameters(logger=False).",
    "gpus": 'Use accelerator="gpu" and devices.',
    "auto_select_gpus": 'Use accelerator="gpu" and devices.',
    "tpu_cores": 'Use strategy="xla".',
    "num_processes": 'Use accelerator="cpu" and devices.',
    "resume_from_checkpoint": "Use fit(ckpt_path=...).",
    "checkpoint_callback": "Use enable_checkpointing, or put it in callbacks.",
    "weights_summary": "Use enable_model_summary, or callbacks=[ModelSummary(max_depth)].",
    "progress_bar_refresh_rate": "Use callbacks=[TQDMProgressBar(refresh_rate)].",
    "replace_sampler_ddp": "Use use_distributed_sampler.",
    "amp_backend": 'Use precision="16-mixed".',
    "amp_level": 'Use precision="16-mixed".',
    "auto_lr_find": "Use fitlib.tuner.Tuner(fitter).lr_find(module).",
    "auto_scale_batch_size": "Use fitlib.tuner.Tuner(fitter).scale_batch_size(module).",
    "track_grad_norm": "Log fitlib.utilities.grad_norm(self, 2) in on_before_optimizer_step.",
}

#: Classes and functions that fitlib lacks, by the package in which Lightning has them.
MISSING_NAMES = {
    "fitlib": {"Fabric": "Write a FitModule, or a plain PyTorch loop."},
    "fitlib.callbacks": {
        "BatchSizeFinder": "Use fitlib.tuner.Tuner(fitter).scale_batch_size(module).",
        "LearningRateFinder": "Use fitlib.tuner.Tuner(fitter).lr_find(module).",
        "ModelPruning": "Call torch.nn.utils.prune from a callback.",
        "OnExceptionCheckpoint": "Use ModelCheckpoint(save_on_exception=True).",
        "SpikeDetection": "Fitter(on_nonfinite=...) deals with losses that are not finite.",
        "StochasticWeightAveraging": "Use WeightAveraging, with torch's SWALR as the scheduler.",
    },
    "fitlib.strategies": {"ModelParallelStrategy": "FSDPStrategy shards a model across ranks."},
}

#: By class, Lightning's methods that fitlib's class of that name never calls.
UNCALLED = {
    "EarlyStopping": """_evaluate_stopping_criteria _improvement_message _log_info
        _run_early_stopping_check _should_skip_check _validate_condition_metric""",
    "ModelCheckpoint": """_format_checkpoint_name _get_metric_interpolated_filepath_name
        _link_checkpoint _monitor_candidates _remove_checkpoint _save_checkpoint
        _save_last_checkpoint _save_monitor_checkpoint _save_none_monitor_checkpoint
        _save_topk_checkpoint _should_remove_checkpoint _should_save_on_exception
        _should_save_on_train_epoch_end _should_skip_saving_checkpoint _update_best_and_save
        check_monitor_top_k file_exists""",
    "LearningRateMonitor": """_add_prefix _add_suffix _extract_lr _extract_momentum _extract_stats
        _extract_weight_decay _get_optimizer_stats""",
    "ModelSummary": "_summary summarize",
    "RichProgressBar": "_get_train_description _init_progress _update_metrics configure_columns",
    "Timer": "_check_time_remaining",
}

_BY_OPTIMIZER = (
    "Optimizers with a loss each need self.automatic_optimization = False, and "
    "self.minimize(loss, optimizer) for each."
)
_PARAMETERS = {
    "optimizer_idx": _BY_OPTIMIZER,
    "opt_idx": _BY_OPTIMIZER,
    "hiddens": f"Use {HOOKS['tbptt_split_batch']}.",
}


def names_missing_from(package: str) -> Callable[[str], object]:
    """Return the package's `__getattr__`."""

    def missing(name: str) -> object:
        if (package, name) == ("fitlib", "tuner"):  # Lightning's needs no import of its own
            return importlib.import_module("fitlib.tuner")
        # An import would drop an AttributeError's text.
        if advice := MISSING_NAMES[package].get(name):
            raise ImportError(f"{package} has no {name}, unlike Lightning. {advice}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return missing


def outdated_signature(hook: object) -> str | None:
    """Describe a parameter that would get no value, or another one than Lightning gives it."""
    parameters = list(inspect.signature(hook).parameters.values()) if callable(hook) else []
    for each in parameters:
        if each.name == "dataloader_iter":
            return (
                "takes dataloader_iter, but the Fitter fetches the batches. "
                "Define it with (self, batch, batch_idx)."
            )
        harmless = each.default is not each.empty and each is parameters[-1]
        if each.name in _PARAMETERS and not harmless:
            return (
                f"takes {each.name}, which was removed in Lightning 2. Leave it out. "
                f"{_PARAMETERS[each.name]}"
            )
    return None


def uncalled_override(thing: object) -> str | None:
    """Name a method that overrides one of Lightning's, and that nothing here would call."""
    ours = [kind for kind in type(thing).__mro__ if kind.__module__.startswith("fitlib.")]
    theirs = {name for kind in ours for name in UNCALLED.get(kind.__name__, "").split()}
    own = [vars(kind) for kind in type(thing).__mro__ if kind not in ours]
    codes = [f.__code__ for members in own for f in members.values() if inspect.isfunction(f)]
    called = {name for code in codes for name in code.co_names if name != code.co_name}
    overridden = (name for members in own for name in members if name in theirs - called)
    return next((n for n in overridden if not any(hasattr(kind, n) for kind in ours)), None)

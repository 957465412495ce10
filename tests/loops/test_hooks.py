"""Steps and hooks that a module or a callback overrides."""

import copy
import functools
import io
import pickle
import traceback

import pytest
import torch

from fitlib import Callback
from fitlib.callbacks import EarlyStopping, ProgressBar
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)


def fit(module, *loaders, **options):
    fitter = quiet_fitter(**{"max_epochs": 1} | options)
    fitter.fit(module, *loaders or [loader()])
    return fitter


def plain(between=lambda module, optimizer: None, skip=()):
    module = Regression()
    optimizer = module.configure_optimizers()
    for batch_idx, batch in enumerate(loader()):
        if batch_idx not in skip:
            optimizer.zero_grad()
            module.loss(batch).backward()
            between(module, optimizer)
            optimizer.step()
    return module


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "step",
    [
        lambda self, batch: self.loss(batch),
        lambda self, data, number: self.loss(data),
        lambda self, batch, *_: self.loss(batch),
        lambda self, *args, **kwargs: self.loss(args[0]),
        lambda self, batch, batch_idx, weight=1.0: self.loss(batch) * weight,
        lambda self, batch: {"loss": self.loss(batch), "other": 1},
        lambda self, batch: self.loss(batch).reshape(1),
        decorated(lambda self, batch: self.loss(batch)),
    ],
)
def test_every_form_of_training_step_trains(step):
    module = type("Mine", (Regression,), {"training_step": step})()
    fit(module)
    assert_same_weights(module, plain())


def test_none_skips_a_batch():
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else self.loss(batch)

    module = Skipping()
    assert fit(module).global_step == 3
    assert_same_weights(module, plain(skip=[1]))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("training_step", lambda self: None, r"training_step\(self, batch, batch_idx\)"),
        ("training_step", lambda self, b, i, extra: None, "wrong arguments"),
        ("training_step", lambda self, dataloader_iter: None, "the Fitter fetches the batches"),
        ("on_train_epoch_end", lambda self, outputs: None, r"on_train_epoch_end\(self\)"),
        ("setup", lambda self: None, r"setup\(self, stage\)"),
    ],
)
def test_a_wrong_signature_is_refused_with_the_right_one(name, method, message):
    with pytest.raises(TypeError, match=message):
        fit(type("Mine", (Regression,), {name: method})())


def test_optimizer_step_can_warm_up():
    class Warm(Regression):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
            optimizer.step(closure=optimizer_closure)

    module, rates = Warm(), iter([0.01, 0.02, 0.03, 0.04])
    assert fit(module).global_step == 4
    assert_same_weights(module, plain(lambda _, o: o.param_groups[0].update(lr=next(rates))))


def test_backward_can_be_replaced():
    class Doubled(Regression):
        def backward(self, loss):
            (2 * loss).backward()

    module = Doubled()
    fit(module)
    assert_same_weights(module, plain(lambda m, _: [p.grad.mul_(2) for p in m.parameters()]))


def test_clipping_can_be_replaced():
    class Clipped(Regression):
        def configure_gradient_clipping(self, optimizer, limit, algorithm):
            self.clip_gradients(optimizer, limit / 2, "value")

    module = Clipped()
    fit(module, gradient_clip_val=0.2)
    clip = torch.nn.utils.clip_grad_value_
    assert_same_weights(module, plain(lambda m, _: clip(m.parameters(), 0.1)))


def test_minus_one_from_batch_start_ends_the_epoch():
    class Short(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    fitter = fit(Short(), max_epochs=3)
    assert (fitter.global_step, fitter.current_epoch) == (6, 3)


def test_transfer_hooks_pass_the_batch_along():
    class Moving(Regression):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch, "before", dataloader_idx]

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [*batch, device.type]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, "after"]

        def predict_step(self, batch):
            return batch[1:]

    results = quiet_fitter().predict(Moving(), [loader(4), loader(4)])
    assert results == [[["before", i, "cpu", "after"]] for i in (0, 1)]


def test_the_modules_callbacks_replace_those_of_their_class():
    class Bar(ProgressBar): ...

    theirs, other, mine = EarlyStopping("a"), Callback(), [EarlyStopping("loss"), Bar()]

    class Bringing(Regression):
        def configure_callbacks(self):
            return mine

    module = Bringing()
    fitter = fit(module, callbacks=[theirs, other], enable_progress_bar=True)
    fitter.test(module, loader())
    assert fitter.callbacks == [other, *mine]


def test_plain_functions_get_the_fitter():
    steps = []
    note = [lambda fitter: steps.append(fitter.global_step), lambda _: steps.append("next")]
    fit(Regression(), loader(8), callbacks=[{"on_window_end": note}, {"on_fit_end": note[0]}])
    assert steps == [1, "next", 2, "next", 2]


def test_a_callback_logs_through_self_unless_it_has_a_log_of_its_own():
    class Logging(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            self.log("mine", 2.0)

    class Diary(Logging):
        def log(self, *entry):
            self.entry = entry

    logger, diary = MemoryLogger(), Diary()
    fit(Regression(), callbacks=[Logging(), diary], logger=logger)
    assert (logger.column("mine"), diary.entry) == ([2.0], ("mine", 2.0))


def test_an_error_reaches_callbacks_and_loggers_through_few_frames():
    class Failing(Regression):
        def training_step(self, batch):
            raise KeyError("mine")

    seen, logger = [], MemoryLogger()
    callbacks = {"on_exception": lambda fitter: seen.append(fitter.interrupted)}
    with pytest.raises(KeyError, match="mine") as caught:
        fit(Failing(), callbacks=callbacks, logger=logger)
    names = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(caught.tb)]
    assert 0 < sum(name.startswith("fitlib") for name in names) <= 8
    assert (seen, logger.statuses) == ([True], ["failed"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_module_without_a_fitter_can_be_traced():
    module, inputs = Regression(), torch.ones(1, 4)
    assert torch.jit.trace(module, inputs)(inputs) == module(inputs)


def through_torch(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), through_torch]
)
def test_a_trained_module_is_copied_without_its_fitter(clone):
    module = Regression(lr=0.05)
    fitter = fit(module, callbacks={"on_fit_end": lambda _: None})
    twin = clone(module)
    assert_same_weights(twin, module)
    assert (twin.hparams.lr, module.trainer) == (0.05, fitter)
    with pytest.raises(RuntimeError, match="not been given to a Fitter"):
        twin.fitter.fit(twin)
    assert fit(twin).global_step == 4

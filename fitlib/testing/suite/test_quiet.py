"""Promises 8 and 9: no waiting for the device, and no telemetry."""

import sys

import pytest
from torch.overrides import TorchFunctionMode

from fitlib.callbacks import LearningRateMonitor
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import Regression, loader

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
READS |= {"__format__", "__repr__", "__array__", "__reduce_ex__", "nonzero", "equal"}
NETWORK = ("socket.connect", "socket.get", "socket.send", "urllib", "http")


class Reads(TorchFunctionMode):
    """Notes the step of every call that brings a tensor's value to the host."""

    def __init__(self, fitter):
        super().__init__()
        self.fitter, self.steps = fitter, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS:
            self.steps.append(self.fitter.global_step)
        return function(*args, **(kwargs or {}))


class Logging(Regression):
    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log("worst", loss, reduce_fx="max", on_epoch=True, batch_size=(batch[1] > 0).sum())
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_values_are_read_at_log_points_only(on, manual, precision):
    module = Logging()
    module.automatic_optimization = not manual
    fitter = on.fitter(
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        log_every_n_steps=5,
        precision=precision,
        logger=CSVLogger("logs"),
        callbacks=[LearningRateMonitor()],
        enable_progress_bar=True,
    )
    with Reads(fitter) as reads:
        fitter.fit(module, list(loader(24 * on.ranks, 1)))
    assert set(reads.steps) - {0} == {5, 10, 12}  # and 0 is the set-up


def test_evaluation_reads_no_more_for_more_batches(on):
    def count(batches):
        fitter = on.fitter(enable_progress_bar=True)
        with Reads(fitter) as reads:
            fitter.validate(Regression(), list(loader(batches, 1)), verbose=False)
        return len(reads.steps)

    assert count(3 * on.ranks) == count(40) > 0


def test_python_contacts_nothing_beyond_this_machine(on):
    events, listening = [], [True]

    def audit(event, arguments):
        if listening and event.startswith(NETWORK):
            events.append((event, arguments))

    sys.addaudithook(audit)  # it cannot be removed, only silenced
    try:
        defaults = {"logger": True, "enable_checkpointing": True, "enable_progress_bar": True}
        fitter = on.fit(Regression(), loader(), loader(), **defaults)
        fitter.test(dataloaders=loader(), ckpt_path="best")
        sys.audit("socket.connect", "the hook works")
    finally:
        listening.clear()
    assert events == [("socket.connect", ("the hook works",))]

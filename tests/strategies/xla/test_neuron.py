"""Trainium's conventions, on XLA's CPU device. An empty package stands for Neuron's plugin."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from fitlib_strategies import NeuronStrategy
from tests.paths import ROOT

pytestmark = pytest.mark.usefixtures("own_variables")


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "libneuronxla.py").touch()
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("options", [{"strategy": "neuron"}, {"accelerator": "neuron"}])
def test_without_either_stack_it_says_what_to_install(options):
    with pytest.raises(ModuleNotFoundError, match="install torch-neuronx and neuronx-cc"):
        quiet_fitter(**options)


def test_without_torch_xla_the_xla_strategies_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    for options in ({"strategy": "xla"}, {"strategy": "xla_spmd"}, {"accelerator": "auto"}):
        with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[xla\]"'):
            quiet_fitter(**options)
    assert os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] == "0"
    with pytest.raises(ValueError, match="needs an XLA strategy"):
        quiet_fitter(strategy="ddp", accelerator="tpu")


EAGER = """
import types, torch
torch.utils.rename_privateuse1_backend("neuron")
torch._register_device_module("neuron", types.SimpleNamespace(device_count=lambda: 2))
from fitlib import Fitter
for devices in (1, "auto"):
    strategy = Fitter(strategy="neuron", devices=devices).strategy
    print(type(strategy).__name__, strategy.root_device, strategy.group.size)
"""


def test_the_eager_stack_gets_the_ordinary_strategies_on_its_device():
    done = subprocess.run(
        [sys.executable, "-c", EAGER], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    expected = ["SingleDeviceStrategy neuron:0 1", "DDPStrategy neuron:0 2"]
    assert done.stdout.splitlines() == expected, done.stderr


@pytest.mark.xla
@pytest.mark.usefixtures("plugin")
def test_it_trains_through_xla_with_the_compilers_own_casts_off():
    os.environ["NEURON_CC_FLAGS"] = "--model-type=transformer"
    module = Regression()
    quiet_fitter(strategy=NeuronStrategy(compile_cache="cache"), max_epochs=1).fit(module, loader())
    assert_same_weights(module.net, plain_loop(chunks(list(loader()), 1)), WITHIN)
    assert os.environ["NEURON_CC_FLAGS"] == "--model-type=transformer --auto-cast=none"
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == str(Path("cache").absolute())
    assert "NEURON_RT_STOCHASTIC_ROUNDING_EN" not in os.environ


@pytest.mark.xla
@pytest.mark.usefixtures("plugin")
def test_true_bf16_rounds_stochastically_and_the_users_own_settings_stay():
    os.environ["NEURON_CC_FLAGS"] = "--auto-cast=all"
    quiet_fitter(strategy=NeuronStrategy(compile_cache="s3://bucket/cache"), precision="bf16-true")
    assert os.environ["NEURON_RT_STOCHASTIC_ROUNDING_EN"] == "1"
    assert os.environ["NEURON_CC_FLAGS"] == "--auto-cast=all"
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == "s3://bucket/cache"
    assert quiet_fitter(strategy="neuron_zero1").strategy.shard_optimizer


@pytest.mark.xla
@pytest.mark.usefixtures("plugin")
def test_precompilation_touches_no_checkpoint_or_tracker_and_does_not_stop_early(capsys):
    def script(epochs):
        logger, stopper = MemoryLogger(), EarlyStopping("val_loss", min_delta=100, patience=1)
        saver = ModelCheckpoint("saved", monitor="val_loss", save_last=True)
        fitter = quiet_fitter(
            strategy="neuron", max_epochs=epochs, logger=logger, callbacks=[saver, stopper]
        )
        fitter.fit(Regression(), loader(), loader(), ckpt_path="last")
        fitter.test(dataloaders=loader(), ckpt_path="best")
        fitter.save_checkpoint(f"saved/after-{epochs}.ckpt")
        return (
            fitter.current_epoch,
            bool(logger.rows or logger.statuses),
            bool(saver.best_model_path),
        )

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    assert script(1) == (1, True, True)
    before = files()
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"
    assert script(4) == (4, False, False)
    assert files() == before
    assert "only collects graphs, and saves nothing" in capsys.readouterr().out

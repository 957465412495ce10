"""Rebuilding a module from its hyperparameters, and loading that runs no code."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import os
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fitlib import Callback, CheckpointError
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.checkpoint.runs import plain_weights

PATH = "checkpoints/last.ckpt"


class Size(enum.Enum):
    SMALL = 1


class Level(enum.IntEnum):
    HIGH = 2


class Canary:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("canary",)


class Holding(Regression):
    def __init__(self, extra, lr=0.1):
        super().__init__(lr)
        self.save_hyperparameters()


@dataclasses.dataclass
class Config:
    width: int = 1
    depth: int = 1


def train(module, ckpt_path=None, epochs=1, weights_only=True, **options):
    fitter = quiet_fitter(max_epochs=epochs, enable_checkpointing=True, **options)
    fitter.fit(module, loader(), ckpt_path=ckpt_path, weights_only=weights_only)
    assert torch.load(PATH, weights_only=True)["global_step"] == 4 * epochs
    return module


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, (2.5, None, "é")], 3: 1j, "__fitlib__": 2**80},
        {Path("a"): {1, 2}, (1, 2): frozenset("a"), Size.SMALL: b""},
        Path("data/set"),
        np.float32(0.1),
        np.float64(0.1),
        np.int64(3),
        np.bool_(True),
        np.str_("a"),
        argparse.Namespace(a=1, b=argparse.Namespace(c=Path("d"))),
        types.SimpleNamespace(a=Level.HIGH),
        Size.SMALL,
        Level.HIGH,
        b"\x00\xff",
        range(1, 9, 2),
        torch.bfloat16,
        torch.device("cpu"),
        torch.Size([2]),
        datetime.timedelta(hours=25),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        collections.deque([1], 3),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_common_values_come_back_safely(value):
    train(Holding(value))
    loaded = Holding.load_from_checkpoint(PATH)
    assert (type(loaded.hparams.extra), loaded.hparams.extra) == (type(value), value)
    assert_same_weights(loaded, plain_weights(4))


@pytest.mark.parametrize("array", [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), ">i2")])
def test_arrays_come_back_safely(array):
    train(Holding(array))
    loaded = Holding.load_from_checkpoint(PATH).hparams.extra
    np.testing.assert_array_equal(loaded, array, strict=True)


@pytest.mark.parametrize("value", [nn.ReLU(), functools.partial(max, 0), torch.relu, nn.ReLU])
def test_code_needs_trust_or_an_override(value):
    train(Holding(value))
    with pytest.raises(CheckpointError, match="extra is a .*weights_only=False.*pass extra="):
        Holding.load_from_checkpoint(PATH)
    assert repr(Holding.load_from_checkpoint(PATH, weights_only=False).hparams.extra) == repr(value)
    assert Holding.load_from_checkpoint(PATH, extra=1).hparams.extra == 1


def test_a_lambda_must_be_given_again():
    train(Holding({"f": lambda x: x}))
    with pytest.raises(CheckpointError, match=r"extra\['f'\] .*could not be pickled.*pass extra="):
        Holding.load_from_checkpoint(PATH, weights_only=False)


def test_an_enum_that_is_not_imported_must_be_given_again():
    train(Holding(enum.Enum("Gone", "A", module="not_imported").A))
    with pytest.raises(CheckpointError, match="extra is a Gone .*cannot be found"):
        Holding.load_from_checkpoint(PATH)


@pytest.mark.parametrize("value", [nn.ReLU(), functools.partial(max, 0), lambda: 0, Canary()])
def test_any_hyperparameter_resumes_safely(value):
    train(Holding(value))
    assert_same_weights(train(Holding(value), "last", epochs=2), plain_weights(8))
    assert not os.path.exists("canary")


@pytest.mark.parametrize("foreign", [False, True])
def test_code_runs_only_when_the_caller_allows_it(foreign):
    module = train(Holding(Canary()))
    if foreign:
        torch.save(
            {"state_dict": module.state_dict(), "hyper_parameters": {"extra": Canary()}}, PATH
        )
        for load in (module.load_weights, lambda path: train(module, path)):
            with pytest.raises(CheckpointError, match="mkdir.*weights_only=False"):
                load(PATH)
    with pytest.raises(CheckpointError, match="weights_only=False"):
        Holding.load_from_checkpoint(PATH)
    assert not os.path.exists("canary")
    Holding.load_from_checkpoint(PATH, weights_only=False)
    assert os.path.exists("canary")


def test_an_object_in_a_callbacks_state_is_announced_and_needs_trust():
    class Keeping(Callback):
        loaded = None

        def state_dict(self):
            return {"config": Config(3)}

        def load_state_dict(self, state_dict):
            Keeping.loaded = state_dict

    with pytest.warns(UserWarning, match="Config object, so resuming will need weights_only=False"):
        train(Regression(), callbacks=[Keeping()])
    with pytest.raises(CheckpointError, match="Config object.*weights_only=False"):
        train(Regression(), "last", callbacks=[Keeping()])
    with pytest.warns(UserWarning, match="Config object"):
        train(Regression(), "last", epochs=2, weights_only=False, callbacks=[Keeping()])
    assert Keeping.loaded == {"config": Config(3)}


def test_overrides_win_and_a_misspelled_one_is_refused():
    train(Regression(lr=0.2, dropout=0.5))
    assert Regression.load_from_checkpoint(PATH, lr=3).hparams == {"lr": 3, "dropout": 0.5}
    with pytest.raises(TypeError, match='Did you mean "dropout"'):
        Regression.load_from_checkpoint(PATH, dropuot=0)


def test_a_missing_argument_is_named():
    train(Regression())
    with pytest.raises(TypeError, match="extra.*save_hyperparameters"):
        Holding.load_from_checkpoint(PATH)


@pytest.mark.parametrize("kind", [dict, argparse.Namespace, Config])
def test_one_object_of_hyperparameters_comes_back_as_its_annotated_class(kind):
    class Configured(Regression):
        def __init__(self, config: kind):
            super(Regression, self).__init__()
            self.save_hyperparameters(config)
            self.net, self.config = nn.Linear(4, 1), config

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    train(Configured(kind(width=2, depth=3)))
    assert Configured.load_from_checkpoint(PATH, depth=4).config == kind(width=2, depth=4)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("64-true", torch.float64), ("bf16-true", torch.float32)]
)
def test_weights_are_never_rounded(precision, dtype):
    trained = train(Regression(), precision=precision)
    assert_same_weights(Regression.load_from_checkpoint(PATH), trained.to(dtype))


def test_another_architecture_is_refused_unless_strict_is_off(capsys):
    class Wider(Regression):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 1)

    train(Regression())
    with pytest.raises(CheckpointError, match="(?s)last.ckpt does not fit Wider.*head.weight"):
        Wider.load_from_checkpoint(PATH)
    loaded = Wider.load_from_checkpoint(PATH, strict=False)
    assert torch.equal(loaded.net[0].weight, plain_weights(4)["net.0.weight"])
    assert "Not in the source: head.weight, head.bias" in capsys.readouterr().out


def test_the_hooks_carry_extra_keys_and_map_location_moves():
    class Extra(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["vocabulary"] = {"a", "b"}

        def on_load_checkpoint(self, checkpoint):
            self.vocabulary = checkpoint["vocabulary"]

    train(Extra())
    loaded = Extra.load_from_checkpoint(PATH, map_location="meta")
    assert loaded.vocabulary == {"a", "b"}
    assert loaded.net[0].weight.is_meta

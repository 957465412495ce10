import sys

import pytest

from fitlib import Fitter, Strategy, available_strategies, register_strategy
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from fitlib_strategies import registry
from fitlib_strategies.advice import require


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))


class Counting(Strategy):
    steps = 0

    def optimizer_step(self, optimizer, **arguments):
        self.steps += 1
        return super().optimizer_step(optimizer, **arguments)


def test_a_registered_strategy_trains():
    register_strategy("counting", Counting)
    fitter = quiet_fitter(strategy="counting", max_epochs=1)
    fitter.fit(Regression(), loader())
    assert fitter.strategy.steps == 4
    assert {"auto", "cpu", "cuda", "mps", "counting"} <= set(available_strategies())


def test_a_name_is_taken_only_on_purpose():
    with pytest.raises(ValueError, match="is taken"):
        register_strategy("cpu", Counting)
    register_strategy("cpu", Counting, override=True)
    assert isinstance(Fitter(strategy="cpu").strategy, Counting)


def test_a_factory_must_give_a_strategy():
    with pytest.raises(TypeError, match="a name and a callable"):
        register_strategy("mine", Counting())
    register_strategy("mine", dict)
    with pytest.raises(TypeError, match="not a Strategy"):
        Fitter(strategy="mine")


def test_an_installed_package_offers_one_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "far_away.py").write_text("import fitlib\nclass Far(fitlib.Strategy): ...\n")
    (info := tmp_path / "far_away-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: far-away\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fitlib.strategies]\nfar = far_away:Far\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "far" in available_strategies()
    assert "far_away" not in sys.modules
    assert type(Fitter(strategy="far").strategy) is sys.modules.pop("far_away").Far


def test_a_missing_package_names_its_extra():
    with pytest.raises(ModuleNotFoundError, match=r"needs not_installed.*pip install .*\[mine\]"):
        require("not_installed.part", "mine")

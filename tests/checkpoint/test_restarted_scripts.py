"""What a restarted script comes back to. The attempts share one process, set up as by torchrun."""

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from fitlib import Fitter, seed_everything
from fitlib.callbacks import ModelCheckpoint
from fitlib.checkpoint import restarts
from fitlib.testing.suite.toys import Augmented, Regression, assert_same_weights, loader
from fitlib_strategies.launch import attempt
from tests.docs.pages import run_code
from tests.loggers import readers


class Failure(Exception):
    pass


@pytest.fixture
def job(tmp_path_factory, monkeypatch):
    """Run a script in a folder until it succeeds. Return its result and the batches that it saw."""

    def run(script, *fail_at, folder="."):
        errors, seen = tmp_path_factory.mktemp("agent") / "attempt/0/error.json", []

        def count(fitter):
            seen.append("test" if fitter.testing else fitter.global_step)
            if len(seen) in fail_at:
                raise Failure

        with monkeypatch.context() as patch:
            Path(folder).mkdir(exist_ok=True)
            patch.chdir(folder)
            patch.setenv("TORCHELASTIC_ERROR_FILE", str(errors))
            patch.setenv("TORCHELASTIC_MAX_RESTARTS", "9")
            patch.setenv("LOCAL_RANK", "0")
            patch.setattr(attempt.atexit, "register", lambda *_: None)

            def fitter(*callbacks, **options):
                counter = {"on_train_batch_start": count, "on_test_batch_start": count}
                defaults = {"max_restarts": 9, "log_every_n_steps": 1, "accelerator": "cpu"}
                defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
                return Fitter(callbacks=[counter, *callbacks], **defaults | options)

            numbers = itertools.count()  # not in a variable, which would look like a loop's round
            for _ in (None, *[None] * len(fail_at)):
                patch.setattr(attempt, "NUMBER", next(numbers))
                patch.setattr(restarts, "_made", [0])
                seed_everything(0, verbose=False)
                with contextlib.suppress(Failure):
                    return script(fitter), seen
        raise AssertionError("It has failed more often than it was told to.")

    return run


def noisy():
    return DataLoader(Augmented(12), 3, shuffle=True)


def tables(folder):
    return {p.parent.name: p.read_text() for p in Path(folder).rglob("metrics.csv")}


def assert_as_unbroken(job, script, *fail_at):
    """Return how many more training batches it has begun."""
    wanted, all_batches = job(script, folder="unbroken")
    found, seen = job(script, *fail_at, folder="broken")
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert len(seen) >= max(fail_at)
    assert tables("broken") == tables("unbroken")
    return sum(each != "test" for each in seen) - sum(each != "test" for each in all_batches)


def several_calls(fitter):
    """A fit that a request stops, a second one of that Fitter, and two more runs."""
    module, found = Regression(dropout=0.3), []
    stop = {"on_window_end": lambda it: it.global_step == 3 and setattr(it, "should_stop", True)}
    first = fitter(stop, ModelCheckpoint(every_n_train_steps=2, save_last=True), max_epochs=2)
    first.validate(module, loader(3, 3), verbose=False)
    for _ in range(2):
        first.fit(module, noisy(), loader(3, 3))
        found += [torch.nn.utils.parameters_to_vector(module.parameters()).clone()]
        found += first.test(module, loader(6, 3), verbose=False)
    for each in (first, fitter(max_epochs=1)):
        each.fit(module := Regression(dropout=0.3), noisy())
        found += [module.state_dict(), each.test(dataloaders=loader(3, 3), verbose=False)]
    return found


@pytest.mark.parametrize("fail_at", [1, 5, 6, 8, 13, 19])
def test_a_script_of_several_calls_goes_on_in_the_one_that_failed(job, fail_at):
    assert assert_as_unbroken(job, several_calls, fail_at) <= 4


@pytest.mark.parametrize(
    "options",
    [
        {"enable_checkpointing": False},
        {"logger": False},
        {"logger": False, "enable_checkpointing": False},
    ],
    ids=str,
)
def test_without_checkpoints_or_logs(job, options):
    def script(fitter):
        (it := fitter(max_epochs=2, **options)).fit(module := Regression(dropout=0.3), noisy())
        return module.state_dict(), it.test(module, loader(3, 3), verbose=False)

    again = 2 if options == {"logger": False} else 6
    assert assert_as_unbroken(job, script, 6, 9 + again) == again


def test_by_default_a_long_epoch_is_saved_along_the_way(job, monkeypatch):
    def script(fitter):
        it = fitter(max_epochs=1)
        clock = SimpleNamespace(monotonic=lambda: 360 * it.global_step)
        monkeypatch.setattr("fitlib.callbacks.model_checkpoint.time", clock)
        it.fit(Regression(), loader(24))

    assert job(script, 5)[1] == [*range(5), *range(3, 6)]


def test_an_earlier_jobs_checkpoints_are_left_alone_unless_the_script_names_them(job):
    def script(epochs, **start):
        def run(fitter):
            saver = ModelCheckpoint("shared", save_last=True)
            fitter(saver, max_epochs=epochs).fit(module := Regression(), loader(12, 3), **start)
            return module.state_dict()

        return run

    first, _ = job(script(2))
    second, seen = job(script(2), 2)
    assert seen == [0, 1, *range(8)]
    assert_same_weights(second, first)
    assert job(script(4, ckpt_path="last"), 2, 8)[1] == [8, 9, *range(8, 14), *range(12, 16)]
    assert sorted(tables(".")) == ["version_0", "version_1"]


def test_folders_that_are_named_by_the_clock(job):
    def script(fitter):
        module, root = Regression(), f"run-{time.time_ns()}"
        module.hparams["output"] = root
        saver = ModelCheckpoint(f"{root}/saved", every_n_train_steps=2)
        fitter(saver, max_epochs=2, default_root_dir=root).fit(module, noisy())
        return module.state_dict()

    assert assert_as_unbroken(job, script, 4, 8) == 4


@pytest.mark.parametrize(("fail_at", "again"), [(15, 2), (9, 0)], ids=["in a call", "between"])
def test_a_loop_that_skips_what_it_has_done(job, fail_at, again):
    def script(fitter):
        for fold in range(3):
            if not os.path.exists(f"{fold}.pt"):
                seed_everything(fold, verbose=False)
                fitter(max_epochs=2).fit(module := Regression(), noisy())
                torch.save(module.state_dict(), f"{fold}.pt")
                fitter(max_restarts=0, logger=False).test(module, loader(3, 3), verbose=False)
        return [torch.load(f"{fold}.pt") for fold in range(3)]

    assert assert_as_unbroken(job, script, fail_at) == again


class Named:
    def __init__(self, name):
        self.name = name


def by_for(train, names):
    for each in names:
        train(each)


def by_comprehension(train, names):
    return [train(each) for each in names]


def by_while(train, names):
    while names:
        each, *names = names
        train(each)


@pytest.mark.parametrize(
    ("loop", "skips", "restarts_of_test"),
    [(by_for, True, 0), (by_comprehension, True, 9), (by_while, True, 0), (by_while, False, 0)],
)
def test_a_round_without_a_counter_never_gets_anothers_end(job, loop, skips, restarts_of_test):
    """With no restarts of its own, the test's failure lies between the job's calls."""

    def script(fitter):
        def train(data):
            if not (skips and os.path.exists(f"{data.name}.pt")):
                fitter(max_epochs=1).fit(module := Regression(), loader(len(data.name)))
                torch.save(module.state_dict(), f"{data.name}.pt")
                tester = fitter(max_restarts=restarts_of_test, logger=False)
                tester.test(module, loader(3, 3), verbose=False)

        loop(train, [Named("four"), Named("eight---")])
        return [torch.load(f"{name}.pt") for name in ("four", "eight---")]

    assert assert_as_unbroken(job, script, 2) == 0


@pytest.mark.parametrize("options", [{"save_weights_only": True}, {"monitor": "step"}], ids=str)
def test_a_saver_that_keeps_no_newest_state_gets_a_last_file(job, options):
    def script(fitter):
        saver = ModelCheckpoint(**options)
        fitter(saver, max_epochs=3).fit(module := Regression(dropout=0.3), noisy())
        return module.state_dict()

    assert assert_as_unbroken(job, script, 10) == 2


def test_a_trial_with_other_numbers_is_another_run(job):
    rates = itertools.count(1)

    def script(fitter):
        (module := Regression()).hparams["rate"] = next(rates)
        fitter(max_epochs=2).fit(module, noisy())

    with pytest.warns(UserWarning, match="has another rate, so this is a new run"):
        assert job(script, 6)[1] == [*range(6), *range(8)]
    assert sorted(tables(".")) == ["version_0", "version_1"]


@pytest.mark.parametrize("fail_at", [3, 7])
def test_the_trackers_run_goes_on(job, fail_at):
    def script(fitter):
        return fitter(max_epochs=2, logger="tensorboard").fit(Regression(), noisy()).path

    path, _ = job(script, fail_at)
    assert os.listdir(os.path.dirname(path)) == ["version_0"]
    events = EventAccumulator(path).Reload()
    assert [each.step for each in events.Scalars("epoch")][-1] == 7
    assert [each.step for each in events.Scalars("loss")] == list(range(8))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["mlflow", "aim"])
def test_a_tracker_with_ids_of_its_own_has_one_run(job, name):
    job(lambda fitter: fitter(max_epochs=2, logger=name).fit(Regression(), noisy()), 3, 10)
    seen = getattr(readers, name)(Path.cwd())  # it takes no second run
    assert sorted({step for step, _ in seen.scalars["loss"]}) == list(range(8))


def test_under_torchrun_an_error_that_has_come_twice_is_raised_before_any_work(job):
    with pytest.raises(RuntimeError, match=r"(?s)in fit at step 1 has come twice.*raise Failure"):
        job(lambda fitter: fitter(max_epochs=1).fit(Regression(), noisy()), 2, 4)


def test_the_guides_program_runs(job, capsys):
    names, _ = job(lambda _: run_code("restarts.md"))
    assert names["fitter"].global_step == 50
    assert "Goodput: " in capsys.readouterr().out


def test_where_there_is_no_script_to_run_again_it_is_refused(monkeypatch):
    fitter = Fitter(max_restarts=1, max_epochs=1, accelerator="cpu")
    with pytest.raises(RuntimeError, match="cannot do from pytest"):
        fitter.fit(Regression(), loader())
    monkeypatch.setattr(sys, "ps1", ">>>", raising=False)
    with pytest.raises(RuntimeError, match="cannot do from an interactive session"):
        fitter.fit(Regression(), loader())
    assert not os.listdir()
    with pytest.raises(ValueError, match="max_restarts=-1 must be 0 or more"):
        Fitter(max_restarts=-1)

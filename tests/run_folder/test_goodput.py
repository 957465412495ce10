"""Where a run's time has gone. Sleeps give lower bounds, which hold on a busy machine too."""

import json
import time
from pathlib import Path
from unittest import mock

import pytest

import fitlib
from fitlib.callbacks import ModelCheckpoint
from fitlib.run_folder import goodput
from fitlib.run_folder.folder import RunFolder
from fitlib.run_folder.goodput import Goodput, Start
from fitlib.run_folder.results.report import page
from fitlib.state.timesheet import Timesheet
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter
from tests.checks import also_sharded

PAUSE = 0.02


def pause(*_):
    time.sleep(PAUSE)


def test_each_kind_of_time_is_counted_once_across_a_restart():
    def fit(fails_at):
        def step(fitter):
            pause()
            assert fitter.global_step != fails_at

        hooks = dict.fromkeys(["on_fit_start", "on_validation_start", "on_save_checkpoint"], pause)
        saver = ModelCheckpoint(every_n_train_steps=4)
        callbacks = [hooks | {"on_train_batch_start": step}, saver]
        fitter = quiet_fitter(max_epochs=1, logger=True, callbacks=callbacks)
        data = loader(12, 1, collate_fn=lambda rows: pause() or [t[None] for t in rows[0]])
        return fitter.fit(Regression(), data, loader(4), ckpt_path="last")

    began = time.time()
    with pytest.raises(AssertionError):
        fit(fails_at=7)
    found = fit(None).goodput
    assert found.total <= time.time() - began
    pauses = {"training": 12, "waiting for data": 12, "validating": 1, "saving": 3, "starting": 2}
    for kind, count in (pauses | {"redoing lost work": 6}).items():
        assert found.seconds[kind] >= count * PAUSE, kind
    written = json.loads(Path("lightning_logs/version_0/goodput.json").read_text())
    assert written["seconds"] == found.seconds
    assert [(each["first"], each["last"]) for each in written["starts"]] == [(0, 7), (4, 12)]


def test_the_file_is_there_before_a_kill_could_prevent_it():
    def look(fitter):
        deadline = time.monotonic() + 30
        while [each.last for each in goodput.read(RunFolder(fitter.log_dir))] != [1]:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    fitter = quiet_fitter(max_steps=1, logger=True, callbacks={"on_window_end": look})
    fitter.fit(Regression(), loader())


STARTS = [
    Start(
        0, 0, 10, {"training": 80, "waiting for data": 20, "saving": 4, "starting": 5}, 10, [(3, 9)]
    ),
    Start(0, 8, 9, {"training": 10, "starting": 6}, 1, [(2, 1)]),
    Start(0, 4, 14, {"training": 100, "starting": 7}, 9, [(3, 7)]),
]


def test_work_past_a_later_start_is_lost():
    found = Goodput.of(STARTS)
    assert list(found.seconds.values()) == pytest.approx([132, 0, 8, 4, 18, 70])
    assert found.share == pytest.approx(132 / 232)
    assert found.slow_ranks == {3: 0.8}


def test_the_report_shows_it_and_outlasts_a_damaged_file():
    for _ in range(2):
        quiet_fitter(max_steps=1, logger=True).fit(Regression(), loader())
    goodput.write(RunFolder("lightning_logs/version_0"), STARTS)
    Path("lightning_logs/version_1/goodput.json").write_text("{")
    text = page(list(fitlib.runs()), None)
    for words in (
        "57%",
        "2.2 min",
        "70.0 s",
        "In version_0, rank 3 is steadily slower",
    ):
        assert words in text


@pytest.mark.several_ranks
@pytest.mark.only("ddp")
def test_ranks_are_compared_by_sums_and_gathered_only_to_name_a_slow_one(on):
    def compare(fitter):
        sheet, group, seen = Timesheet(), fitter.strategy.group, []
        with mock.patch.object(group, "gather", wraps=group.gather) as gather:
            for slow, windows in [(None, 2), (1, 3), (1, 4), (None, 1)]:
                sheet._took = [2.0 if group.rank == slow else 1.0] * windows
                sheet.compare(group)
                seen.append((gather.call_count, sheet.late))
        assert seen == [(0, {}), (1, {1: 3}), (1, {1: 7}), (1, {1: 7})]

    on.fitter(max_steps=1, callbacks={"on_train_end": compare}).fit(Regression(), loader())


@also_sharded
@pytest.mark.parametrize(
    ("hook", "by_turns"),
    [("on_train_batch_start", False), ("on_before_backward", False), ("on_before_backward", True)],
)
def test_a_rank_is_named_if_it_is_steadily_slower(on, hook, by_turns):
    def dawdle(fitter):
        time.sleep(0.1 * (fitter.global_rank == (fitter.global_step % 2 if by_turns else 1)))

    fitter = on.fitter(max_steps=8, logger=True, callbacks={hook: dawdle})
    found = fitter.fit(Regression(), loader(64)).goodput
    if fitter.is_global_zero:
        assert list(found.slow_ranks) == [1] * (on.ranks > 1 and not by_turns), found

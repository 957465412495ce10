"""Runs are listed, compared and read back as they were trained."""

import contextlib
import math
import multiprocessing
import os
import shutil
import time
import uuid
import warnings
from pathlib import Path

import pandas
import pytest
import torch
import torchmetrics
from matplotlib import pyplot

import fitlib
from fitlib.callbacks import EarlyStopping, ModelCheckpoint
from fitlib.cli.command import main
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter
from tests.paths import ROOT


class Scripted(Regression):
    """Logs one of `scores` in each epoch, under several names."""

    def __init__(self, scores=(3, 1, 2), **more):
        super().__init__()
        self.scores = scores
        self.hparams.update(more)

    def validation_step(self, batch, batch_idx):
        score = float(self.scores[min(self.current_epoch, len(self.scores) - 1)])
        self.log_dict({"val_loss": score, "val_acc": score, "gain": score})


def fitter(**options):
    return quiet_fitter(**{"max_epochs": 3, "logger": "csv", "log_every_n_steps": 1} | options)


def train(module=None, ckpt_path=None, **options):
    return fitter(**options).fit(module or Scripted(), loader(8), loader(4), ckpt_path=ckpt_path)


def table(text):
    heading, _, *rows = text.split("\n\n")[0].splitlines()
    return [cell.strip() for cell in heading.split("  ") if cell], [row.split() for row in rows]


@pytest.fixture(autouse=True)
def _no_figures_left():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("place", ["lightning_logs", "odd [x]/*", "memory://{}"])
def test_fit_returns_the_run_that_the_listing_finds(place):
    place, memory = place.format(uuid.uuid4().hex), MemoryLogger()
    saver = ModelCheckpoint(monitor="val_loss", save_last=True, filename="by/{epoch}")
    loggers = [CSVLogger(place, "deep/er"), memory]
    returned = train(logger=loggers, callbacks=[saver])
    logged = pandas.DataFrame({"step": step} | values for step, values in memory.rows)
    for run in (returned, *fitlib.runs(place), *fitlib.runs(returned.path, place)):
        assert (run.path, run.status) == (loggers[0].log_dir, "finished")
        assert run.hparams == {"lr": 0.1, "dropout": 0.0}
        assert run.checkpoints == [saver.last_model_path, saver.best_model_path]
        assert run.best_checkpoint == saver.best_model_path
        assert run.score("val_loss") == (1, 3)
        frame, expected = pandas.DataFrame(run.history), logged.groupby("step").first()
        pandas.testing.assert_frame_equal(frame.set_index("step"), expected, check_like=True)
        assert run.history[-1] == run.history[5:][0] == list(run.history)[5]
    assert list(fitlib.runs(returned.path, place)) == [returned]


def test_every_rank_gets_the_same_run(on):
    saver = ModelCheckpoint(monitor="val_loss")
    trainer = on.fitter(max_epochs=3, logger="csv", callbacks=[saver])
    run = trainer.fit(Scripted(), loader(8), loader(4))
    assert (run.path, run.status) == (os.path.abspath("lightning_logs/version_0"), "finished")
    assert run.best_checkpoint == saver.best_model_path
    assert run.score("val_loss").value == 1


def test_a_run_without_a_logger_has_its_own_checkpoints_and_no_strangers_files():
    Path("metrics.csv").write_text("step,loss\n0,1\n")
    saver = ModelCheckpoint(monitor="val_loss")
    run = train(logger=False, callbacks=[saver])
    assert (run.status, run.hparams["lr"], list(run.history)) == ("finished", 0.1, [])
    assert run.checkpoints == [run.best_checkpoint] == [saver.best_model_path]
    assert train(fast_dev_run=True).checkpoints == []


def test_runs_that_share_a_checkpoint_folder_keep_to_their_own_files():
    savers = [ModelCheckpoint("shared", monitor="val_loss", save_last=True) for _ in range(2)]
    for saver in savers:
        train(callbacks=[saver])
    first, second = fitlib.runs()
    assert first.checkpoints == [first.best_checkpoint] == [savers[0].best_model_path]
    assert second.checkpoints == [savers[1].last_model_path, savers[1].best_model_path]


def test_a_moved_run_finds_its_checkpoints():
    shutil.move(train(callbacks=[ModelCheckpoint(monitor="val_loss")]).path, "moved")
    assert fitlib.runs("moved")[0].best_checkpoint == os.path.abspath(
        "moved/checkpoints/epoch=1-step=4.ckpt"
    )


def test_the_best_run_has_the_best_value_at_any_step_in_the_right_direction():
    for scores in [(math.nan,), (3, 2, 2), (math.nan, 1, 4), (5, 3, 3)]:
        train(Scripted(scores))
    fitter().fit(Regression(), loader())
    runs = fitlib.runs()
    assert runs.best("val_loss") is runs.best("gain") is runs.best("val_acc", "min") is runs[2]
    assert runs.best("val_acc") is runs.best("gain", mode="max") is runs[3]
    assert [run.name[-1] for run in runs.ranked("val_loss")] == list("21304")
    with pytest.raises(ValueError, match='Did you mean "val_loss"'):
        runs.best("val_los")
    with pytest.raises(ValueError, match='mode="highest" is unknown'):
        runs.best("gain", "highest")
    with pytest.raises(ValueError, match="NaN"):
        runs[:1].best("gain")
    train(callbacks=[EarlyStopping("gain", mode="max")])
    assert fitlib.runs().best("gain").name == "version_3"


def test_a_monitored_metric_object_says_which_way_is_best():
    class Scored(Regression):
        def __init__(self, lr):
            super().__init__(lr)
            self.fit = torchmetrics.R2Score()

        def validation_step(self, batch, batch_idx):
            self.fit.update(self(batch[0]), batch[1])
            self.log("fit", self.fit)

    savers = [ModelCheckpoint(monitor="fit") for _ in range(2)]
    runs = [train(Scored(lr), callbacks=[s]) for lr, s in zip((0, 0.03), savers, strict=True)]
    assert savers[1].best_model_score > savers[0].best_model_score
    assert fitlib.runs().best("fit") == runs[1]


def test_a_fit_with_nothing_left_to_do_returns_the_finished_run():
    def options():
        return {"callbacks": [ModelCheckpoint(monitor="val_loss", save_last=True)]}

    trainer, module = fitter(**options()), Scripted()
    first = trainer.fit(module, loader(8), loader(4))
    best = first.best_checkpoint
    with warnings.catch_warnings(action="ignore"):  # it is told that the limit is reached
        later = [trainer.fit(module, loader(8), loader(4)), train(ckpt_path="last", **options())]
    for run in (*later, *fitlib.runs()):
        assert (run, run.best_checkpoint, run.restarts, len(run.history)) == (first, best, [], 6)


def test_evaluations_pose_as_no_run_and_replace_no_score():
    trainer, module = fitter(), Scripted()
    trainer.validate(module, loader(), verbose=False)
    trainer.fit(module, loader(8), loader(4))
    module.scores = [0]
    trainer.validate(module, loader(), verbose=False)
    [tested] = trainer.test(module, loader(), verbose=False)
    fitter().validate(module, loader(), verbose=False)
    [run] = fitlib.runs()
    assert (run.history[-1]["val_loss"], run.history[-1]["epoch"]) == (2, 2)
    assert run.score("test_loss").value == tested["test_loss"]
    assert run.restarts == []


@pytest.mark.parametrize("fit_fails", [False, True])
def test_an_evaluation_leaves_the_status_as_training_left_it(fit_fails):
    def fail(trainer):
        raise KeyError

    trainer = fitter(callbacks={"on_train_end" if fit_fails else "on_test_end": fail})
    module, seen = Scripted(), []
    module.on_test_start = lambda: seen.append(fitlib.runs()[0].status)
    for call in (trainer.fit, trainer.test):
        with contextlib.suppress(KeyError):
            call(module, loader())
    assert [*seen, fitlib.runs()[0].status] == ["failed" if fit_fails else "finished"] * 2


def test_a_run_is_running_while_its_process_lives_and_killed_afterwards():
    def wait(trainer):
        if trainer.current_epoch == 2:
            started.set()
            time.sleep(60)

    started = (forking := multiprocessing.get_context("fork")).Event()
    callbacks = [ModelCheckpoint(monitor="val_loss"), {"on_train_epoch_start": wait}]
    (process := forking.Process(target=lambda: train(callbacks=callbacks))).start()
    try:
        assert started.wait(60)
        assert fitlib.runs()[0].status == "running"
    finally:
        process.kill()
        process.join()
    [run] = fitlib.runs()
    assert (run.status, run.score("val_loss")) == ("killed", (1, 3))
    assert run.best_checkpoint.endswith("epoch=1-step=4.ckpt")
    CSVLogger(".", version=0).resend()
    assert fitlib.runs()[0].status == "killed"


def test_the_command_prints_only_the_settings_that_differ(capsys):
    train(Scripted((3, 1, 2), net={"width": 8, "depth": 2}))
    train(Scripted((0.5,), net={"width": 9, "depth": 2}, note="a\x1b[2J\n"), max_epochs=1)
    os.rename("lightning_logs/version_0", "lightning_logs/version_10")
    os.rename("lightning_logs/version_1", "lightning_logs/version_9")
    os.symlink("version_9", "lightning_logs/latest")
    capsys.readouterr()
    main(["runs", "lightning_logs"])
    heading, rows = table(printed := capsys.readouterr().out)
    assert printed == f"{fitlib.runs()}\n"
    assert heading[:5] == ["run", "status", "step", "min val_loss", "max val_acc"]
    assert heading[7:] == ["net.width", "note", "fitter.max_epochs"]
    assert rows[0][:4] + rows[0][7:] == [
        "version_9",
        "finished",
        "1",
        "0.50000",
        "9",
        r"a\x1b[2J\n",
        "1",
    ]
    assert rows[1][:5] == ["version_10", "finished", "5", "1.0000", "3.0000"]
    main(["runs", "--sort", "gain", "--mode", "max"])
    assert table(capsys.readouterr().out)[1][0][:4] == ["version_10", "finished", "5", "3.0000"]


def test_the_step_is_that_of_the_last_update_though_it_was_not_logged():
    loggers = [MemoryLogger(), CSVLogger(".")]
    trainer = quiet_fitter(max_steps=7, log_every_n_steps=5, logger=loggers)
    run = trainer.fit(Regression(), loader(64))
    assert (run.history[-1]["step"], run.last_step) == (4, 6)
    assert table(str(fitlib.runs()))[1][0][:3] == ["version_0", "finished", "6"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["runs", "nowhere"], "nowhere: There is no such folder"),
        (["report", "."], "no training runs in ."),
        (["runs", "--mode", "max"], "--sort"),
        (["report", str(ROOT / "tests/fixtures"), "--output", "last.ckpt"], "must end in .html"),
        (["report", str(ROOT / "tests/fixtures"), "--metrics", "loss_epoc"], '"loss_epoch"?'),
    ],
)
def test_the_commands_name_a_mistake_and_write_nothing(words, cause, capsys):
    with pytest.raises(SystemExit, match="1|2"):
        main(words)
    assert cause in capsys.readouterr().err
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("metrics.csv", lambda data: data[:-9]),
        ("metrics.csv", lambda data: data + b"\0\xff\xfe,\n"),
        ("metrics.csv", lambda data: data.replace(b",", b";")),
        ("metrics.csv", lambda data: b""),
        ("hparams.yaml", lambda data: b"lr: [0.1"),
        ("hparams.yaml", lambda data: b"just text"),
        ("run.yaml", lambda data: b"\xff\0"),
        (".outcome.yaml", lambda data: b"checkpoints: 3"),
        ("status.txt", lambda data: b"\0\0"),
        ("checkpoints/last.ckpt", lambda data: data[:-500]),
    ],
)
def test_a_damaged_run_is_shown_as_such_beside_the_others(name, spoil):
    first = train(enable_checkpointing=True).path
    path = Path(shutil.copytree(first, "lightning_logs/version_1"), name)
    path.write_bytes(spoil(path.read_bytes()))
    runs = fitlib.runs()
    assert [run.status for run in runs] == ["finished", "damaged"]
    assert f"version_1: {name}: " in str(runs)
    assert "dropout" not in str(runs)
    assert runs.best("val_loss").path == first
    assert name == "hparams.yaml" or runs[1].hparams["lr"] == 0.1
    assert name == "metrics.csv" or len(runs[1].history) == 6


def test_the_rows_around_a_damaged_one_are_read():
    path = Path(train().path, "metrics.csv")
    whole, lines = list(fitlib.runs()[0].history), path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], b"\0\xff,x\r\n", b"a\rb\n", *lines[3:]]))
    [run] = fitlib.runs()
    assert (run.status, list(run.history)) == ("damaged", whole)


def test_rows_that_were_set_aside_are_not_missed_in_silence():
    path = Path((run := train(enable_checkpointing=True)).path, "metrics.csv")
    path.write_bytes(path.read_bytes().replace(b",", b";"))
    run = train(enable_checkpointing=True, max_epochs=4, ckpt_path=run.last_checkpoint)
    assert (run.status, len(run.history)) == ("damaged", 2)
    assert "metrics.set-aside-1.csv" in str(fitlib.runs())


def test_a_live_run_is_running_even_in_mid_row_and_knows_its_best_checkpoint():
    seen = []

    def look(trainer):
        table = Path(trainer.log_dir, "metrics.csv")
        table.write_bytes((whole := table.read_bytes()) + b"3,0.1")
        [run] = fitlib.runs()
        seen.append((run.status, len(run.history), run.best_checkpoint))
        table.write_bytes(whole)

    saver = ModelCheckpoint(monitor="val_loss", save_last=True)
    train(callbacks=[saver, {"on_train_end": look}])
    assert seen == [("running", 6, saver.best_model_path)]


@pytest.mark.parametrize(
    ("error", "status", "others"),
    [(KeyboardInterrupt(), "interrupted", []), (KeyError("x"), "failed", [MemoryLogger()])],
)
def test_a_run_that_ended_early_says_how_and_later_shows_its_restart(error, status, others):
    def fail(trainer):
        if trainer.current_epoch == 2:
            raise error

    with pytest.raises(type(error)):
        train(enable_checkpointing=True, callbacks={"on_train_epoch_start": fail})
    [run] = fitlib.runs()
    assert run.status == status
    assert run.error.startswith(type(error).__name__)
    train(
        logger=["csv", *others], enable_checkpointing=True, ckpt_path=(path := run.last_checkpoint)
    )
    [run] = fitlib.runs()
    assert (run.status, run.error) == ("finished", None)
    assert [(each.step, each.checkpoint) for each in run.restarts] == [(4, path)]
    assert [row["step"] for row in run.history] == list(range(6))


def test_names_and_text_come_back_as_they_were_logged():
    logger, text = CSVLogger("."), '=1,"2"\r\n' + "x" * 200_000
    logger.log_metrics({"-a $\\frac$": 1, "note": text}, 7)
    logger.log_metrics({"-a $\\frac$": 2}, 3)
    logger.log_metrics({"-a $\\frac$": 4}, 7)
    logger.finalize("success")
    [run] = fitlib.runs()
    expected = [{"step": 3, "-a $\\frac$": 2}, {"step": 7, "-a $\\frac$": 4, "note": text}]
    assert list(run.history) == expected
    (figure := run.plot()).canvas.draw()
    assert [axes.get_title("left") for axes in figure.axes] == ["-a $\\frac$"]


def test_a_plot_has_a_short_curves_points_and_a_long_ones_spikes():
    run = train()
    [axes] = run.plot("val_loss").axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 3], [3, 1], [5, 2]]
    values = torch.ones(20_000).index_put([torch.tensor([777, 9999])], torch.tensor([9.0, -9.0]))
    rows = "".join(f"{step},{value}\n" for step, value in enumerate(values.tolist()))
    Path(train().path, "metrics.csv").write_text(f"step,val_loss\n{rows}")
    [axes] = fitlib.runs()[1].plot("val_loss").axes
    points = [point for line in axes.lines for point in line.get_xydata().tolist()]
    assert len(points) < 1000
    assert all(point in points for point in ([777, 9], [9999, -9], [19_999, 1]))


def test_the_folders_of_format_1_and_of_lightning_are_read():
    cli, logs = fitlib.runs(ROOT / "tests/fixtures/format_1")
    assert (cli.name, logs.name) == ("cli/version_0", "logs/version_0")
    assert (cli.status, cli.hparams, len(cli.history)) == ("finished", {"lr": 0.1}, 8)
    assert (logs.score("loss_epoch"), logs.last_step) == ((0.8705198168754578, 7), 7)
    assert cli.best_checkpoint == f"{cli.path}/checkpoints/epoch=1-step=8.ckpt"

    folder = Path(shutil.copytree(cli.path, "restarted"))
    shutil.copy(folder / "run.yaml", folder / "run.1.yaml")
    with open(folder / "rank_0.log", "a") as log:
        log.write("2026-12-29 11:39:00 Resuming from cli/version_0/a.ckpt (epoch 1, step 4).\n")
        log.write("2026-12-29 11:39:00 Starting fit as rank 0 of 1: process 7 on host.\n")
    assert fitlib.runs(folder)[0].restarts[0].step == 4

    (folder := Path("theirs/version_0")).mkdir(parents=True)
    (folder / "metrics.csv").write_text("epoch,step,val_loss\n0,49,0.5\n")
    hparams = "size: !!python/tuple [1, 2]\nmade: !!python/object/apply:os.mkdir [made]\n"
    (folder / "hparams.yaml").write_text(hparams)
    [run] = fitlib.runs("theirs")
    assert (run.status, run.hparams["size"], run.score("val_loss")) == (
        "unknown",
        [1, 2],
        (0.5, 49),
    )
    assert not Path("made").exists()

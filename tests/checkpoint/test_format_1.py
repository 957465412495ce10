"""Checkpoints and run folders of format 1, as the first release wrote them, must always resume."""

import csv
import itertools
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fitlib.cli.command import main
from fitlib.testing.pool import run_on
from fitlib.testing.suite.toys import (
    MemoryLogger,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
    samples,
)
from fitlib.testing.target import Target
from tests.fixtures.format_1 import make, runs
from tests.fixtures.format_1.make import HERE

WITHIN = 1e-5  # other hardware may have made the files
ON_RANKS = ["ddp", "fsdp"]
#: The keys whose values are names.
NAMING = r"/(agenda|kind|loggers|reduction|__fitlib__|class_path)$"


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=WITHIN)


def mse(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


def plain_loop(loss_of=mse, batches=None, step_every=1, validate=False):
    """Return the network, and each name's values over the whole run."""
    net, logged, batches = network(), defaultdict(list), batches or list(loader())
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    plateau = runs.plateau(optimizer)
    for _ in range(runs.EPOCHS):
        losses, errors = [], []
        for number, batch in enumerate(batches, 1):
            if validate:
                errors.append(F.l1_loss(net(batch[0]), batch[1]).item())
            loss = loss_of(net, batch)
            loss.backward()
            losses.append(loss.item())
            if number % step_every == 0:
                optimizer.step()
                optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.5
        logged["loss_step"] += losses
        logged["loss_epoch"].append(sum(losses) / len(losses))
        if validate:
            logged["val_loss"].append(mse(net, samples(8).tensors).item())
            logged["error"].append(sum(errors) / len(errors))
            logged["worst"].append(max(losses))
            logged["first"].append(losses[0])
            plateau.step(logged["val_loss"][-1])
    return net, logged


def resume(name, make_fitter=quiet_fitter):
    logger = MemoryLogger()
    return *runs.fit(name, make_fitter, HERE / f"{name}.ckpt", logger=logger), logger


# Checkpoints


def test_the_generator_comes_back():
    batches = list(loader())
    torch.manual_seed(0)
    net, expected = plain_loop(lambda net, batch: mse(net, batch) * torch.rand(()), batches)
    module, logger = runs.Noisy(), MemoryLogger()
    fitter = quiet_fitter(max_epochs=3, callbacks=[runs.noisy_saver("out")], logger=logger)
    fitter.fit(module, loader(), ckpt_path=HERE / "noisy.ckpt")
    assert_same_weights(module.net, net, WITHIN)
    close(logger.column("loss"), expected["loss_epoch"][1:])


def both_losses(net, batch):
    return sum(mse(net, part) for part in batch)


@pytest.mark.parametrize("name", ["stream", "combined", "manual"])
def test_a_run_goes_on_in_the_middle_of_its_data(name):
    pairs = zip(loader(), itertools.cycle(DataLoader(samples(8, seed=1), 4)))
    options = {
        "combined": {"loss_of": both_losses, "batches": list(pairs)},
        "manual": {"step_every": 2},
    }
    net, expected = plain_loop(**options.get(name, {}))
    _, module, logger = resume(name)
    assert_same_weights(module.net, net, WITHIN)
    close(logger.column("loss_step"), expected["loss_step"][5 if name == "manual" else 6 :])
    close(logger.column("loss_epoch"), expected["loss_epoch"][1:])


@pytest.mark.parametrize("name", runs.BUSY)
def test_what_was_still_due_happens_once(name):
    net, expected = plain_loop(validate=True)
    fitter, module, logger = resume(name)
    assert_same_weights(module.net, net, WITHIN)
    assert module.calls.tolist() == [runs.EPOCHS, runs.EPOCHS]
    since = {"loss_epoch": 1, "error": 1, "worst": 1}
    since["first"] = 1 if name in ("epoch_start", "mid_epoch") else 2
    since["val_loss"] = 2 if name in ("validation_end", "epoch_end") else 1
    for metric, epoch in since.items():
        close(logger.column(metric), expected[metric][epoch:])
    assert fitter.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**3 * 0.5**2)

    scaler, optimizer = runs.scaler(), torch.optim.SGD(net.parameters(), 0.0)
    for batch in list(loader()) * runs.EPOCHS:
        scaler.scale(mse(net, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
    fitter.save_checkpoint("end.ckpt")
    assert torch.load("end.ckpt")["MixedPrecision"] == scaler.state_dict()


def resume_on_ranks(on, name):
    net, expected = plain_loop()
    fitter, _, logger = resume(name, on.fitter)
    fitter.save_checkpoint("end.ckpt")
    assert_same_weights(runs.OnRanks.load_from_checkpoint("end.ckpt").net, net, WITHIN)
    if on.rank == 0:
        close(logger.column("loss_step"), expected["loss_step"][6:])
        close(logger.column("loss_epoch"), expected["loss_epoch"][1:])


@pytest.mark.parametrize("strategy", ON_RANKS)
@pytest.mark.parametrize("name", ON_RANKS)
def test_two_ranks_resume_under_either_strategy(name, strategy):
    on = Target(strategy, 2)
    run_on(on, resume_on_ranks, {"on": on, "name": name}, name)


def test_plain_torch_opens_a_checkpoint():
    checkpoint = torch.load(HERE / "noisy.ckpt", weights_only=True)
    assert (checkpoint["epoch"], checkpoint["global_step"]) == (1, 6)
    assert checkpoint["fitlib"]["format_version"] == 1
    assert checkpoint["hyper_parameters"] == {"lr": 0.1, "dropout": 0.0}


# Run folders


def rows_of(path):
    with open(path, newline="") as file:
        return [{k: v for k, v in row.items() if v} for row in csv.DictReader(file)]


def assert_one_curve(folder, expected):
    for name, values in expected.items():
        rows = [row for row in rows_of(folder / "metrics.csv") if name in row]
        close([float(row[name]) for row in rows], values)


def test_a_run_folder_is_continued_with_its_old_rows_whole():
    old, folder = HERE / "logs/version_0", Path("logs/version_0")
    shutil.copytree(old, folder)
    net, expected = plain_loop()
    server = runs.Server(up=True)
    module = runs.fit_in_folder(server, "last", max_epochs=runs.EPOCHS)
    assert_same_weights(module.net, net, WITHIN)
    assert list(Path("logs").iterdir()) == [folder]
    for name in (".run_id", "run.yaml"):
        assert (folder / name).read_bytes() == (old / name).read_bytes()
    assert (folder / "run.1.yaml").exists()
    assert yaml.safe_load((folder / "hparams.yaml").read_text()) == {"lr": 0.1}

    before, aside = rows_of(old / "metrics.csv"), rows_of(folder / "metrics.superseded-1.csv")
    assert len(aside) == 3  # two steps and the epoch's end came after the checkpoint
    assert rows_of(folder / "metrics.csv")[: len(before) - 3] + aside == before
    assert_one_curve(folder, expected)

    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("loss_step")] == list(range(12))
    for name, values in expected.items():
        close([event.value for event in events.Scalars(name)], values)

    (image,) = [record for record in server.got if hasattr(record, "pixels")]
    assert (image.name, image.pixels.flatten().tolist()) == ("ramp", [0, 1, 2, 3])
    rows = [row for row in server.got if "loss_step" in getattr(row, "values", ())]
    assert [row.step for row in rows] == [*range(8), *range(6, 12)]
    close([r.values["loss_step"] for r in rows], [expected["loss_step"][r.step] for r in rows])
    assert not (folder / "Server.unsent.jsonl").exists()


def test_the_command_continues_its_run_folder():
    old, folder = HERE / "cli/version_0", Path("moved/run")
    shutil.copytree(old, folder)
    net, expected = plain_loop()
    main(["fit", str(folder), "--fitter.max_epochs", str(runs.EPOCHS)])
    assert [path.name for path in Path().iterdir()] == ["moved"]
    last = runs.Fitted.load_from_checkpoint(folder / "checkpoints/last.ckpt")
    assert_same_weights(last.net, net, WITHIN)
    assert (folder / "metrics.csv").read_bytes().startswith((old / "metrics.csv").read_bytes())
    assert_one_curve(folder, expected)
    assert (folder / "config.1.yaml").read_bytes() == (old / "config.yaml").read_bytes()


# The names that the files store


def names_in(value, place=""):
    """List each key with the keys above it, and each text that names a task, kind or class."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{place}/{key}"
            # What torch's objects hold is torch's to name, and the packages are the machine's.
            if key not in ("optimizer_states", "lr_schedulers", "packages", "git"):
                yield from names_in(item, f"{place}/{key}")
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from names_in(item, place)
    elif isinstance(value, str) and re.search(NAMING, place):
        yield f"{place}={value}"


def stored_names(path):
    """List the names in a checkpoint, or those of a folder's files and in them."""
    if path.is_dir():
        for each in path.iterdir():
            name = re.sub(r"(tfevents)\.[1-9].*", r"\1", each.name)
            yield from (f"/{name}{inner}" for inner in ["", *stored_names(each)])
    elif path.suffix == ".ckpt":
        names = names_in(torch.load(path, weights_only=True))
        yield from (re.sub("/kept/.*", "/kept/PATH", name) for name in names)
    elif path.suffix in (".json", ".yaml"):
        yield from names_in(yaml.safe_load(path.read_text()))
    elif path.suffix == ".jsonl":
        yield from names_in([json.loads(line) for line in path.read_text().splitlines()])


WRITERS = {f"{name}.ckpt": (runs.fit, name) for name in runs.MODULES}
WRITERS |= {f"{name}.ckpt": (make.write_on_ranks, name) for name in ON_RANKS}
WRITERS |= {"noisy.ckpt": (make.write_noisy,), "logs": (make.write_logs,), "cli": (make.write_cli,)}


@pytest.mark.parametrize("file", WRITERS)
def test_every_stored_name_is_still_written(file):
    write, *arguments = WRITERS[file]
    write(*arguments)
    then = set(stored_names(HERE / file))
    assert any(name.endswith("/fitlib/progress/total_batches") for name in then)
    assert sorted(then - set(stored_names(Path(file)))) == []


def test_the_files_hold_every_name_that_a_resume_looks_up():
    stored = {name for file in WRITERS for name in stored_names(HERE / file)}
    assert {name.rpartition("=")[2] for name in stored} >= {
        *("agree", "validate", "epoch_schedulers", "plateau_schedulers", "read_epoch"),
        *("next_epoch", "on_train_epoch_start", "on_validation_end", "on_train_epoch_end"),
        *("on_train_epoch_end/monitors", "IndexedFeed", "StreamedFeed", "CombinedFeed"),
        *("CSVLogger", "TensorBoardLogger", "Scalars", "Image"),
    }

"""CSVLogger's files, read back with pandas and PyYAML."""

import argparse
import concurrent.futures
import math
import os
import pathlib
import threading
import uuid

import numpy as np
import pandas
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fitlib import Fitter
from fitlib.callbacks import ModelCheckpoint
from fitlib.loggers import CSVLogger
from fitlib.run_folder.folder import RunFolder
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter


def read(logger, name="metrics.csv"):
    return pandas.read_csv(f"{logger.log_dir}/{name}", float_precision="round_trip")


def write(logger, *rows):
    for row in rows:
        logger.log_metrics(row)
    logger.save()
    return logger


def test_it_is_the_default_and_each_run_gets_a_folder():
    for version in (0, 1):
        fitter = Fitter(max_epochs=2, accelerator="cpu", default_root_dir="out")
        fitter.fit(Regression(), loader(), loader())
        assert fitter.log_dir == os.path.abspath(f"out/lightning_logs/version_{version}")
    assert read(fitter.logger)[["epoch", "step"]].values.tolist() == [[0, 3], [1, 7]]
    text = pathlib.Path(fitter.log_dir, "hparams.yaml").read_text()
    assert yaml.safe_load(text) == {"lr": 0.1, "dropout": 0.0}


@pytest.mark.parametrize("root", ["logs", "memory://{}"])
def test_it_holds_what_another_logger_got(root):
    csv = CSVLogger(root.format(uuid.uuid4()), flush_logs_every_n_steps=3)
    module, other = Regression(), MemoryLogger()
    fitter = quiet_fitter(max_epochs=2, log_every_n_steps=1, logger=[csv, other])
    fitter.fit(module, loader(), loader())
    fitter.test(module, loader())
    expected = pandas.DataFrame([{"step": step, **row} for step, row in other.rows])
    pandas.testing.assert_frame_equal(read(csv), expected, check_like=True, check_exact=True)
    assert other.statuses == ["success", "success"]
    assert CSVLogger(csv.save_dir).version == 1


def test_rows_are_written_every_n_and_new_columns_keep_the_old_rows():
    logger = CSVLogger("logs", flush_logs_every_n_steps=2)
    for row in ({"b": 1}, {"b": 2}, {"a": torch.tensor(3.0)}, {"b": 4, "c": math.inf}, {"b": 5}):
        logger.log_metrics(row)
    assert read(logger).fillna(-1).to_dict("list") == {
        "a": [-1, -1, 3, -1],
        "b": [1, 2, -1, 4],
        "c": [-1, -1, -1, math.inf],
        "step": [0, 1, 2, 3],
    }


def test_any_name_survives_and_none_is_a_formula():
    names = ["größe/损失", 'a,"b"', "two\nlines", "=SUM(A1)", "-loss"]
    logger = write(CSVLogger("logs"), dict.fromkeys(names, -1))
    again = write(CSVLogger("logs", version=0), dict.fromkeys([*names, "new"], -2))
    table = read(again).drop(columns=["step", "new"])
    assert table.to_dict("list") == {n if n[0] not in "=-" else f"'{n}": [-1, -2] for n in names}
    assert again.log_dir == logger.log_dir


def test_name_version_and_prefix():
    logger = write(CSVLogger("logs", name=None, version="first", prefix="gan"), {"loss": 1})
    assert logger.log_dir == os.path.abspath("logs/first")
    assert list(read(logger)) == ["gan-loss", "step"]


def test_runs_that_start_together_get_different_folders():
    together = threading.Barrier(6, timeout=60)

    def run(number):
        logger = CSVLogger("logs")
        assert logger.version == 0
        together.wait()
        return write(logger, {"number": number})

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        loggers = list(pool.map(run, range(6)))
    assert [read(logger).number.tolist() for logger in loggers] == [[n] for n in range(6)]


def test_files_put_into_log_dir_before_the_run_stay_with_it():
    logger = CSVLogger("logs")
    os.makedirs(folder := logger.log_dir)
    pathlib.Path(folder, "config.txt").touch()
    assert write(logger, {"a": 1}).log_dir == folder


def test_a_folder_that_cannot_be_written_is_reported_before_step_one():
    pathlib.Path("taken").touch()
    fitter = quiet_fitter(max_epochs=1, logger=CSVLogger("taken"))
    with pytest.raises(OSError, match="Cannot write logs to .*taken.*default_root_dir"):
        fitter.fit(Regression(), loader())
    assert fitter.global_step == 0


@pytest.mark.parametrize(("cut", "kept"), [(4, [1]), (9, []), (15, [])])
def test_a_torn_last_line_is_dropped(cut, kept):
    path = pathlib.Path(write(CSVLogger("logs"), {"a": 1}, {"a": 2}).log_dir, "metrics.csv")
    path.write_bytes(path.read_bytes()[:-cut])
    assert read(write(CSVLogger("logs", version=0), {"a": 3})).a.tolist() == [*kept, 3]


def test_a_file_that_was_deleted_starts_again_with_its_header():
    logger = write(CSVLogger("logs"), {"a": 1})
    os.remove(f"{logger.log_dir}/metrics.csv")
    assert read(write(logger, {"a": 2})).a.tolist() == [2]


def resumable(root, ckpt_path=None):
    saver = ModelCheckpoint(f"{root}/ck", "{step}", save_top_k=-1, every_n_train_steps=3)
    fitter = quiet_fitter(
        max_epochs=2, log_every_n_steps=1, logger=CSVLogger(root), callbacks=saver
    )
    fitter.fit(Regression(), loader(), loader(), ckpt_path=ckpt_path)
    return fitter.logger


def test_a_resumed_run_goes_on_in_its_folder_as_one_curve():
    unbroken = read(first := resumable("logs"))
    second = resumable("logs", "logs/ck/step=3.ckpt")
    assert second.log_dir == first.log_dir
    pandas.testing.assert_frame_equal(read(second), unbroken)
    assert read(second, "metrics.superseded-1.csv").step.min() == 3


def test_a_resumed_run_leaves_a_strangers_folder_of_its_number_alone():
    resumable("here")
    before = read(stranger := resumable("there"))
    assert resumable("there", "here/ck/step=3.ckpt").version == 1
    pandas.testing.assert_frame_equal(read(stranger), before)


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.dictionaries(st.text(max_size=8) | st.sampled_from(["no", "On"]), PLAIN, max_size=3))
def test_plain_hyperparameters_are_read_back_unchanged(values):
    (folder := RunFolder("memory://hyperparameters")).write_yaml("hparams.yaml", values)
    assert yaml.safe_load(folder.read("hparams.yaml")) == values


@pytest.mark.parametrize("text", ["1e3", "1234e567", "0o7", "08", "no", "null", "a\x85b", "1.0"])
def test_text_stays_text_for_any_yaml_reader(text):
    class Name(str):
        pass

    (logger := CSVLogger("logs")).log_hyperparams({"plain": text, Name("sub"): Name(text)})
    written = pathlib.Path(logger.log_dir, "hparams.yaml").read_text("utf-8")
    assert yaml.safe_load(written) == {"plain": text, "sub": text}
    assert all(value.style in ("'", '"') for _, value in yaml.compose(written).value)


def test_other_hyperparameters_become_plain():
    logger = CSVLogger("logs")
    logger.log_hyperparams(argparse.Namespace(lr=1e-5, path=pathlib.Path("a"), flag=np.True_))
    logger.log_hyperparams({"net": torch.nn.ReLU(), "size": (1, 2), "weights": torch.ones(2)})
    assert yaml.safe_load(pathlib.Path(logger.log_dir, "hparams.yaml").read_text()) == {
        "lr": 1e-5,
        "path": "a",
        "flag": True,
        "net": "ReLU()",
        "size": [1, 2],
        "weights": [1.0, 1.0],
    }

"""What is logged becomes the right pixels, samples and counts, read back with Pillow and wave."""

import math
import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fitlib import Fitter
from fitlib.loggers import CSVLogger, Loggers
from fitlib.recording.names import file_name
from fitlib.testing.suite.toys import MemoryLogger, Regression, loader, quiet_fitter
from tests.loggers.readers import Seen

RGB = torch.arange(3 * 2 * 5).view(3, 2, 5) % 2
EXPECTED = 255 * RGB.permute(1, 2, 0).numpy()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FLOATS = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]


def logged(kind, value, **options):
    """A logger with two methods keeps the rest as files."""
    logger, seen = MemoryLogger(), Seen()
    getattr(logger, f"log_{kind}")("x", value, **options)
    seen.add_media_folder("media")
    found = [*seen.images["x"], *seen.audio["x"], *seen.histograms["x"]]
    found += [*seen.videos["x"], *seen.tables["x"]]
    return found[0][1] if found else None, logger.rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.complex64, torch.uint8, torch.int64])
def test_any_dtype_on_any_device(dtype, device):
    white = 255 if dtype in (torch.uint8, torch.int64) else 1
    tensor = (white * RGB).to(dtype).to(device).requires_grad_(dtype.is_floating_point)
    np.testing.assert_array_equal(logged("image", tensor)[0], EXPECTED)
    os.rename("media", "images")
    assert logged("histogram", tensor, bins=2)[0] == [15, 15]
    if not dtype.is_complex:
        Loggers([logger := MemoryLogger()]).log_metrics({"x": tensor[0, 0, 1]})
        assert logger.column("x") == [white]


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (EXPECTED, {}, EXPECTED),
        (EXPECTED[::-1].astype(np.uint8), {}, EXPECTED[::-1]),
        (RGB.permute(1, 2, 0).float(), {}, EXPECTED),
        (PIL.Image.fromarray(EXPECTED.astype(np.uint8)), {}, EXPECTED),
        (RGB[0].float().to_sparse(), {}, EXPECTED[..., 0]),
        (2.0 * RGB - 1, {"value_range": (-1, 1)}, EXPECTED),
        (torch.tensor([[math.nan, -3, math.inf, 0.2]]), {}, [[0, 0, 255, 51]]),
        (torch.arange(3).view(3, 1, 1, 1), {}, [[0, 1], [2, 0]]),
        (torch.arange(4).view(2, 1, 2), {"columns": 1}, [[0, 1], [2, 3]]),
        ([torch.tensor([[7]]), torch.tensor([[8], [9]])], {}, [[7, 8], [0, 9]]),
        (
            [torch.tensor([[7]]), torch.arange(4).view(4, 1, 1)],
            {},
            [[[7, 7, 7, 255], [0, 1, 2, 3]]],
        ),
    ],
)
def test_layouts_and_ranges_of_images(image, options, expected):
    np.testing.assert_array_equal(logged("image", image, **options)[0], expected)


@pytest.mark.parametrize(
    ("audio", "expected"),
    [
        (torch.tensor([[[0.0, 2.0, math.nan]]]).bfloat16(), [0, 32767, 0]),
        (torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int16), [1, 4, 2, 5, 3, 6]),
        (np.array([[1, 4], [2, 5], [3, 6]], np.int32) << 16, [1, 4, 2, 5, 3, 6]),
        (torch.tensor([0, 128], dtype=torch.uint8), [-32768, 0]),
    ],
)
def test_layouts_and_ranges_of_audio(audio, expected):
    assert logged("audio", audio, sample_rate=100)[0] == (100, expected)


@pytest.mark.parametrize("shape", [(3, 1, 4), (3, 4, 1), (3, 2, 4)])
def test_a_batch_of_audio_becomes_a_clip_for_each(shape):
    batch, seen = torch.arange(3, dtype=torch.int16).view(3, 1, 1).expand(shape), Seen()
    MemoryLogger().log_audio("x", batch, sample_rate=100)
    seen.add_media_folder("media")
    assert seen.audio == {f"x/{n}": [(0, (100, [n] * batch[0].numel()))] for n in range(3)}


FILM = torch.arange(2).view(2, 1, 1, 1).expand(2, 3, 1, 2)  # two frames of one by two pixels


@pytest.mark.parametrize(
    ("video", "options", "expected"),
    [
        (FILM.float(), {}, [(100, [[0, 0]]), (100, [[255, 255]])]),
        (FILM[:, 0], {"fps": 30}, [(30, [[0, 0]]), (40, [[1, 1]])]),
        (FILM[:1], {"fps": 0.5}, [(2000, [[0, 0]])]),
        ([np.full((2, 1, 3), n) for n in (5, 6)], {}, [(100, [[5], [5]]), (100, [[6], [6]])]),
        (torch.stack([FILM, FILM + 4]), {}, [(100, [[0, 0, 4, 4]]), (100, [[1, 1, 5, 5]])]),
        ([FILM, FILM[:1] + 4], {"columns": 1}, [(100, [[0, 0], [4, 4]]), (100, [[1, 1], [4, 4]])]),
        (torch.arange(4).view(4, 1, 1, 1), {"fps": 100}, [(20, [[0]]), (20, [[2]])]),
    ],
)
def test_layouts_and_speeds_of_video(video, options, expected):
    frames = logged("video", video, **options)[0]
    assert [(ms, frame[..., 0].tolist()) for ms, frame in frames] == expected


COLUMNS = {"word": ["=a", "b,\n"], 7: torch.tensor([1, -2])}


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (COLUMNS, {}),
        (pandas.DataFrame(COLUMNS), {}),
        (None, {"dataframe": pandas.DataFrame(COLUMNS)}),
        (["word", 7], {"dataframe": pandas.DataFrame({"more": [0, 0], **COLUMNS})}),
        (["word", 7], {"data": zip(*COLUMNS.values(), strict=True)}),
        ([{"word": "=a", 7: np.int8(1)}, {7: -2, "word": Path("b,\n")}], {}),
    ],
)
def test_forms_of_a_table(first, options):
    assert logged("table", first, **options)[0] == [["word", "7"], ["'=a", "1"], ["b,\n", "-2"]]


@pytest.mark.parametrize(
    ("values", "counts", "nonfinite"),
    [
        ([0, 1, 3, math.nan, -math.inf], [1, 1, 1], 2),
        ([5.0, 5.0], [0, 2, 0], 0),
        (torch.tensor([-3e38, 3e38]), [1, 0, 1], 0),
        ([math.nan], None, 1),
        ([], None, 0),
    ],
)
def test_histograms_of_odd_values(values, counts, nonfinite):
    rows = [(0, {"x/nonfinite": nonfinite})] if nonfinite else []
    assert logged("histogram", values, bins=3) == (counts, rows)


def test_a_figure_is_closed_even_with_no_logger():
    plt.switch_backend("agg")
    figure = plt.figure()
    Loggers().log_figure("x", figure)
    assert not plt.fignum_exists(figure.number)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda it: it.log_image("x", torch.ones(2, 5, 5, 5)),
            r"log_image got the shape \(2, 5, 5, 5\)",
        ),
        (lambda it: it.log_image("x", []), "no image"),
        (lambda it: it.log_image("x", "a.png"), "got a str"),
        (lambda it: it.log_image(torch.ones(2, 2), "x"), "name comes first"),
        (lambda it: it.log_image("x", RGB, value_range=(1, 1)), "lower one first"),
        (lambda it: it.log_audio("x", torch.ones(9, 9), sample_rate=1), "one clip"),
        (lambda it: it.log_audio("x", torch.ones(9), sample_rate=0), "1 or more"),
        (lambda it: it.log_video("x", []), "no frame"),
        (lambda it: it.log_video("x", torch.ones(2, 5, 5, 5)), r"log_video got the shape"),
        (lambda it: it.log_video("x", [RGB, RGB[:, :1]]), "several shapes"),
        (lambda it: it.log_video("x", FILM, fps=0), "frames a second"),
        (lambda it: it.log_table("x", data=[[1]]), "a name for each column"),
        (lambda it: it.log_table("x", ["a", "a"], [[1, 2]]), "none twice"),
        (lambda it: it.log_table("x", ["a"], [[1, 2]]), "1 columns .* a row of 2"),
        (lambda it: it.log_table("x", ["a"], ["word"]), "'word' .* in the place of a list"),
        (lambda it: it.log_table("x", {"a": [1], "b": []}), r"columns of \[0, 1\] values"),
        (lambda it: it.log_table("x", COLUMNS, 3), "step=..."),
        (lambda it: it.log_figure("x", RGB), "matplotlib"),
        (lambda it: it.log_text("x", 1), "needs a str"),
        (lambda it: it.log_text("x", "y", 0.5), "must be an integer"),
        (lambda it: it.log_histogram("x", RGB, bins=513), "512"),
        (lambda it: it.log_metrics({"x": RGB}), r'"x" has shape \(3, 2, 5\)'),
        (lambda it: it.log_artifact("nowhere"), "found nothing at .*nowhere"),
        (lambda it: it.log_hyperparams(3), "a dict or a namespace"),
        (lambda it: CSVLogger(".", log_model="best"), "Choose from: False, True, all"),
        (lambda it: Fitter(logger=[it, it]), "twice"),
    ],
)
def test_bad_input_is_named_at_the_call(call, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        call(CSVLogger("."))


def test_media_get_the_step_of_self_log_and_are_copied_at_once():
    class Drawing(Regression):
        canvas = torch.zeros(1, 1, dtype=torch.uint8)

        def training_step(self, batch, batch_idx):
            self.logger.log_image("step", self.canvas.fill_(self.global_step))
            return super().training_step(batch, batch_idx)

        def predict_step(self, batch, batch_idx):
            self.loggers.log_text("predicted", "text", batch_idx)

    fitter, seen = quiet_fitter(max_epochs=1, logger=True, accumulate_grad_batches=2), Seen()
    fitter.fit(Drawing(), loader())
    fitter.predict(dataloaders=loader(8))
    fitter.logger.log_text("after", "text")
    seen.add_media_folder(f"{fitter.log_dir}/media")
    images = [(step, image.item()) for step, image in seen.images["step"]]
    assert images == [(0, 0), (0, 0), (1, 1), (1, 1)]  # one for each batch of a window
    assert seen.text == {"after": [(1, "text")], "predicted": [(0, "text"), (1, "text")]}
    for options in ({}, {"logger": True, "fast_dev_run": True}):
        quiet_fitter(default_root_dir="none", **options).predict(Drawing(), loader())
    assert not Path("none").exists()


def test_media_of_one_name_and_step_do_not_replace_each_other():
    class Noting(Regression):
        def validation_step(self, batch, batch_idx):
            self.loggers.log_text("note", f"batch {batch_idx}")

    fitter = quiet_fitter(max_epochs=2, logger=True, num_sanity_val_steps=0)
    fitter.fit(Noting(), loader(), loader(8))
    assert {path.name: path.read_text() for path in Path(fitter.log_dir).glob("media/note/*")} == {
        "00000003.txt": "batch 0",
        "00000003_1.txt": "batch 1",
        "00000007.txt": "batch 0",
        "00000007_1.txt": "batch 1",
    }


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.text("a./\\:\0é", max_size=5), min_size=2, max_size=2, unique=True))
def test_file_names_stay_inside_and_apart(names):
    first, second = map(file_name, names)
    assert first != second
    assert os.path.normpath(f"/in/{first}") == f"/in/{first}"
    assert not set(first) & set("\\:\0")

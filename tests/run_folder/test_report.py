"""The report has all that it shows within itself, and users' text stays text."""

import base64
import io
import math
import re
import shutil
import wave
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from PIL import Image

import fitlib
from fitlib.cli.command import main
from fitlib.loggers import CSVLogger
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter

ODD = "<marquee a='1' b=\"2\">&amp; $\\x$ é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def files(self, kind):
        sources = (each["src"] for name, each in self.elements if name == kind)
        return [io.BytesIO(base64.b64decode(each.partition(",")[2])) for each in sources]

    def curves(self):
        return [each["class"] for _, each in self.elements if "curve" in each.get("class", "")]


class Illustrated(Regression):
    def on_train_epoch_end(self):
        self.log(ODD, 1.0)
        self.loggers.log_image("grey", torch.full((3, 4, 4), self.current_epoch, dtype=torch.uint8))
        self.loggers.log_audio("tone", torch.zeros(80), sample_rate=8000)
        self.loggers.log_text(ODD, ODD)
        self.loggers.log_table("answers", columns=[ODD], data=[["=1+1"]])
        self.loggers.log_histogram("spread", torch.ones(3))


def train(name, module, epochs, ckpt_path=None):
    options = {"logger": CSVLogger(name), "max_epochs": epochs, "enable_checkpointing": True}
    return quiet_fitter(**options).fit(module, loader(8), loader(4), ckpt_path=ckpt_path)


def test_the_report_has_each_runs_curves_settings_media_and_restarts():
    first = train("a", Illustrated(lr=0.0123), 2)
    train("a", Illustrated(lr=0.0123), 12, first.last_checkpoint)
    train("b", Regression(lr=0.0456), 2)
    main(["report", "a", "b", "--output", "out/report.html", "--metrics", "val_loss"])
    page = Page(Path("out/report.html").read_text())
    best = fitlib.runs("a", "b").best("val_loss")
    assert next(text for text in page.texts if "version_" in text) == best.name
    assert f"{best.score('val_loss').value:#.5g}" in page.texts
    assert {"0.0123", "0.0456", "Restarts", "checkpoints/last.ckpt", "=1+1"} <= set(page.texts)
    assert "spread" not in page.texts
    assert len(page.curves()) == 3  # one marks the restart
    assert set(page.curves()) == {"curve r0", "curve r1"}
    greys = [Image.open(file).getpixel((0, 0))[0] for file in page.files("img")]
    assert (len(greys), greys[0], greys[-1]) == (8, 0, 11)
    with wave.open(page.files("audio")[0]) as sound:
        assert sound.getnframes() == 80


def test_text_stays_text_and_nothing_is_loaded():
    for number in range(2):
        module = Illustrated()
        module.hparams.update({ODD: f"{ODD}{number}", "url": "https://example.com/a.png"})
        Path(path := train("logs", module, 1).path).rename(Path(path).with_name(f"{ODD}{number}"))
    with open(f"logs/lightning_logs/{ODD}1/hparams.yaml", "a") as file:
        file.write("api_key: hunter2hunter2\n")
    runs = fitlib.runs("logs")
    for text in (Path(runs.report()).read_text(), runs._repr_html_()):
        page = Page(text)
        assert {ODD, f"{ODD}0", f"{ODD}1"} <= set(page.texts)
        assert not {"marquee", "script", "link"} & {name for name, _ in page.elements}
        links = [
            v for _, each in page.elements for k, v in each.items() if re.search("src|href", k)
        ]
        assert all(link.startswith(("#", "data:")) for link in links)
        assert not re.search(r"url\((?!#)|@import|hunter2", text)


@pytest.mark.parametrize(
    "values", [[], [math.nan], [math.inf, 1], [0, 0], [1e-300, 1e308], [-1e308, 1e308], [1, 1e30]]
)
def test_any_numbers_can_be_drawn_beside_another_runs(values):
    copy = Path(shutil.copytree(train(".", Regression(), 1).path, "lightning_logs/version_1"))
    rows = "".join(f"{step},{value}\n" for step, value in enumerate(values))
    (copy / "metrics.csv").write_text(f"step,val_loss\n{rows}")
    assert len(Page(Path(fitlib.runs().report()).read_text()).curves()) == 1 + bool(values)
    assert len(Page(Path(fitlib.runs(copy).report()).read_text()).curves()) == bool(values)

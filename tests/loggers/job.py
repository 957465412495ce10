"""A run that logs every kind of thing. As a script: ROOT and then "ddp" or "killed"."""

import math
import os
import signal
import sys
import time
from pathlib import Path

import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter

NAMES = ["csv", "tensorboard", "mlflow", "aim", "wandb", "clearml"]
ODD = {"acc@5": 1.0, "acc#5": 2.0, "../größe (%)": 3.0, "_step": 4.0, "=" + "x" * 300: 5.0}
HPARAMS = {
    "model": {"depth": 3, "act": torch.nn.ReLU()},
    "data [dir]": Path("a/b"),
    "seed": 2**70,
    "limit": math.inf,
    "huge": "y" * 20_000,
    "api_key": "swordfish",
}


def pixels(step):
    return ((torch.arange(3 * 4 * 5).view(3, 4, 5) + step) / 255).half()


def sound(step):
    return torch.tensor([0.0, 1.0, -1.0, step / 32767], dtype=torch.float64)


class Everything(Regression):
    """4 windows an epoch. `curve` is the step plus the mean of the ranks."""

    def on_fit_start(self):
        self.loggers.log_hyperparams(HPARAMS)

    def training_step(self, batch, batch_idx):
        self.log("curve", self.global_step + self.global_rank)
        if self.global_step == 1:
            self.log_dict({**ODD, "bad": math.nan, "worse": -math.inf})
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        step, loggers = self.global_step - 1 + 100 * self.global_rank, self.loggers
        loggers.log_image("show/image", pixels(step))
        loggers.log_audio("sound", sound(step), sample_rate=8000)
        loggers.log_video("film", torch.arange(3).view(3, 1, 1, 1).expand(3, 3, 2, 2) + step, fps=4)
        loggers.log_table("guesses", ["text", "score"], [["<b>*a*</b>", step], ["b|c", 0.5]])
        loggers.log_text("note", f"<b>größe</b> {step}")
        loggers.log_histogram("spread", torch.tensor([0, 0, 1, step]).bfloat16(), bins=3)

    def on_train_end(self):
        from matplotlib.figure import Figure

        self.loggers.log_figure("plot", Figure((0.3, 0.2), dpi=100, facecolor="red"))
        folder = Path(self.fitter.default_root_dir, f"notes{self.global_rank}")
        (folder / "deep").mkdir(parents=True, exist_ok=True)
        (folder / "deep" / "a=[1].txt").write_text("kept")
        self.loggers.log_artifact(folder, "notes")
        (folder / "deep" / "a=[1].txt").write_text("changed")


def fit(root, ckpt_path=None, callbacks=(), **options):
    saver = ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1)
    fitter = quiet_fitter(
        logger=NAMES,
        default_root_dir=root,
        max_epochs=2,
        log_every_n_steps=1,
        callbacks=[saver, *callbacks],
        **options,
    )
    for logger in fitter.loggers:
        logger.log_model = True
    fitter.fit(Everything(), loader(16 * fitter.num_devices), loader(), ckpt_path=ckpt_path)
    return fitter


def die(fitter):
    if fitter.global_step == 6:
        for logger in fitter.loggers:
            logger.current_step = None  # with which `save` waits for the tracker
            logger.save()
        fitter.loggers[NAMES.index("wandb")].experiment.summary["mark"] = "Z" * 64
        [log] = Path(fitter.default_root_dir).glob("wandb/offline-run-*/*.wandb")
        while b"Z" * 24 not in log.read_bytes():  # W&B's own process is not waited for
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[2] == "ddp":
        fit(sys.argv[1], strategy="ddp", accelerator="cpu", devices=2)
    else:
        fit(sys.argv[1], callbacks=[{"on_window_end": die}])

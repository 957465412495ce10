"""The script that the launch and fault tests start. Variables whose names begin with JOB_ steer it.

Nothing in it can be pickled by reference, and it sets no seed before it builds the module.
"""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn

from fitlib import rank_zero_only, seed_everything
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Augmented, Regression, loader, quiet_fitter
from fitlib_strategies import DDPStrategy
from fitlib_strategies.ranks import process_rank


def setting(name, default=None):
    return json.loads(os.environ[f"JOB_{name}"]) if f"JOB_{name}" in os.environ else default


def note(name, text):
    with open(name, "a") as file:
        print(text, file=file)


def misbehave(fitter):
    """Do once, on one rank at one step, what the test has asked for."""
    rank, step, what = setting("FAULT", (None, None, None))
    if (fitter.global_rank, fitter.global_step) != (rank, step) or Path("happened").exists():
        return
    Path("happened").touch()
    if what == "raise":
        raise KeyError("the user's mistake")
    if what == "sleep":
        time.sleep(600)
    elif what == "sleep, and kill the other":
        other = Path(f"pid-{1 - rank}").read_text()
        os.kill(int(other), signal.SIGKILL)
        time.sleep(600)
    elif what == "Ctrl-C":  # a terminal sends it to the whole group, which is this job's own
        os.killpg(os.getpgrp(), signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.Signals[what])


def main():
    class Module(Regression):
        def prepare_data(self):
            note("prepared", self.global_rank)

        def on_fit_start(self):
            Path(f"pid-{self.global_rank}").write_text(str(os.getpid()))

    noisy = setting("NOISY", False)
    module = Module(dropout=0.3 if noisy else 0.0)
    if process_rank() > 0:
        nn.init.normal_(module.net[0].weight)
    data = loader(37, 3)
    if noisy:
        seed_everything(0, verbose=False)
        data = torch.utils.data.DataLoader(Augmented(37), 3, shuffle=True, num_workers=1)

    method = setting("START", "popen")
    fitter = quiet_fitter(
        strategy=DDPStrategy(
            timeout=timedelta(seconds=setting("TIMEOUT", 120)), start_method=method
        ),
        accelerator="cpu",
        max_epochs=2,
        logger=True,
        callbacks=[
            {"on_window_end": misbehave},
            ModelCheckpoint("saved", save_last=True, every_n_train_steps=setting("EVERY", 1000)),
        ],
        **setting("FITTER", {"devices": 2}),
    )
    fitter.fit(module, data, ckpt_path="last")
    (tested,) = fitter.test(module, loader(11, 2), verbose=False)
    predicted = torch.cat(fitter.predict(module, loader(11, 2)))
    result = {"weights": module.net.state_dict(), "tested": tested, "predicted": predicted}
    result |= {"split": torch.randperm(20) if noisy else SPLIT, "ranks": fitter.world_size}
    result |= {"machine": fitter.node_rank, "nccl": os.environ.get("NCCL_SOCKET_IFNAME")}
    torch.save(result, f"result-{fitter.global_rank}.pt")
    rank_zero_only(note)("once", "done")
    if fitter.global_rank == setting("FAILS_LAST"):
        time.sleep(1)
        sys.exit(7)


if __name__ == "__main__":
    SPLIT = torch.randperm(20)
    main()

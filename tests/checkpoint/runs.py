"""Short runs that leave checkpoints, and torch's own view of those files."""

import subprocess
import sys
from pathlib import Path

import torch

from fitlib.testing.suite.toys import Regression, loader, network, quiet_fitter


class Scored(Regression):
    """Logs the given validation score in each epoch."""

    scores, score_name = (), "score"

    def validation_step(self, batch, batch_idx):
        self.log(self.score_name, self.scores[self.current_epoch])


def fit(savers, scores=(), name="score", ckpt_path=None, **options):
    """Train epochs of four steps, one for each score unless the options say otherwise."""
    module = Scored()
    module.scores, module.score_name = scores, name
    callbacks = savers if isinstance(savers, list) else [savers]
    defaults = {"max_epochs": len(scores), "enable_checkpointing": True}
    fitter = quiet_fitter(callbacks=callbacks, **defaults | options)
    fitter.fit(module, loader(), loader(4) if scores else None, ckpt_path=ckpt_path)
    return fitter


def plain_weights(steps, count=16):
    """What `Regression` has after some steps on `loader(count)`, by a plain loop."""
    net, batches = network(), list(loader(count))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
    for step in range(steps):
        inputs, targets = batches[step % len(batches)]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(inputs), targets).backward()
        optimizer.step()
    return {f"net.{name}": tensor for name, tensor in net.state_dict().items()}


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"]


def steps_in(folder):
    """Map every file below a folder, hidden ones too, to the step that it holds."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): step_of(path) for path in files}


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240
    )

"""Lightning's own classes in a config, and its own command line after `fitlib run`."""

import sys
from pathlib import Path

import lightning
import pytest
import torch

from fitlib import Fitter
from fitlib.callbacks import ModelCheckpoint
from fitlib.cli import FitCLI
from fitlib.cli.command import main
from tests.compat.kits import UNADVISED
from tests.compat.test_adoption import python
from tests.compat.test_hosting import BARE, Net, Rows

pytestmark = UNADVISED
LINE = "fit --model.lr 0.05 --data.batch_size 5 --trainer.accelerator cpu --trainer.max_epochs 1"
HOME = "tests.compat.test_hosting"


class Deployable(Net):
    def __init__(self, lr: float = 0.1):
        super().__init__(lr)
        self.example_input_array = torch.ones(1, 3)


class Marking(lightning.Callback):
    def __init__(self, name: str = "default"):
        self.name = name

    def on_train_end(self, trainer, module):
        Path(self.name).touch()


class Noting(lightning.pytorch.loggers.CSVLogger):
    pass


def by_lightning(epochs):
    lightning.Trainer(max_epochs=epochs, **BARE).fit(module := Net(0.05), Rows(5))
    return module


def test_a_config_names_them_and_its_run_resumes_and_exports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    line = f"fit --model {__name__}.Deployable --model.lr 0.05 --data {HOME}.Rows "
    line += "--data.batch_size 5 --trainer.accelerator cpu --trainer.max_epochs 1 "
    main(f"{line} --trainer.callbacks+={__name__}.Marking --trainer.callbacks.name done".split())
    assert Path("done").exists()
    main(["fit", run := "lightning_logs/version_0", "--trainer.max_epochs=2"])
    expected, inputs = by_lightning(2), torch.rand(5, 3)
    for name, source in (("run", []), ("class", ["--module", f"{__name__}.Deployable"])):
        main(["export", run, f"{name}.pt2", *source])
        program = torch.export.load(f"{name}.pt2").module()
        torch.testing.assert_close(program(inputs), expected(inputs))


def test_a_short_name_still_means_fitlibs_class_once_lightnings_was_hosted():
    saver = lightning.pytorch.callbacks.ModelCheckpoint()
    Fitter(max_epochs=1, accelerator="cpu", callbacks=saver).fit(Net(0.05), Rows(5))
    cli = FitCLI(Net, args=["--fitter.callbacks=ModelCheckpoint"], run=False)
    assert type(cli.fitter.checkpoint_callback) is ModelCheckpoint


def test_a_class_that_fitlib_lacks_stays_lightnings():
    Path("theirs.yaml").write_text(
        "model: lightning.pytorch.demos.BoringModel\n"
        "trainer:\n"
        "  max_steps: 1\n"
        "  callbacks:\n"
        "    - class_path: lightning.pytorch.callbacks.OnExceptionCheckpoint\n"
        "      init_args: {dirpath: kept}\n"
        "    - lightning.pytorch.callbacks.Timer\n"
    )
    fitter = FitCLI(args=["fit", "theirs.yaml"]).fitter
    homes = {
        each.__class__.__name__: each.__module__.partition(".")[0] for each in fitter.callbacks
    }
    assert (homes["OnExceptionCheckpoint"], homes["Timer"]) == ("lightning", "fitlib")
    assert fitter.global_step == 1


def test_a_script_gives_them_to_fitcli():
    logger = f" --trainer.logger {__name__}.Noting --trainer.logger.save_dir logs"
    cli = FitCLI(Net, Rows, args=(LINE + logger).split())
    torch.testing.assert_close(cli.model.state_dict(), by_lightning(1).state_dict())
    assert Path("logs/lightning_logs/version_0/config.yaml").exists()


@pytest.mark.heavy
def test_lightnings_own_command_line_runs_on_fitlib(tmp_path):
    Path("main.py").write_text(
        "import fitlib, torch\n"
        "from lightning.pytorch.cli import LightningCLI\n"
        f"from {HOME} import Net, Rows\n"
        "cli = LightningCLI(Net, Rows)\n"
        "assert isinstance(cli.trainer, fitlib.Fitter)\n"
        "torch.save(cli.model.state_dict(), 'end.pt')\n"
    )
    root = Path(__file__).parents[2]
    Path("tests").symlink_to(root / "tests")
    python("-m", "fitlib", "run", "main.py", *LINE.split(), folder=tmp_path)
    torch.testing.assert_close(torch.load("end.pt"), by_lightning(1).state_dict())

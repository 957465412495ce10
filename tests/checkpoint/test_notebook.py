"""A real Jupyter kernel is interrupted, runs its cell again, and ends like the unbroken run."""

import json

import pytest
from jupyter_client.manager import start_new_kernel

from tests.paths import ROOT

SET_UP = """
import json, time
from pathlib import Path
from torch.utils.data import DataLoader
from fitlib import Fitter, seed_everything
from fitlib.testing.suite.noisy import Changing
from fitlib.testing.suite.toys import Augmented

def build(folder, wait_at=None, **options):
    def wait(fitter):  # for the interrupt, in the middle of a window
        if fitter.global_step == wait_at and fitter.is_global_zero:
            if not fitter._run.requests.signal.number:
                print("interrupt me", flush=True)
            while not fitter._run.requests.signal.number:
                time.sleep(0.01)

    seed_everything(0)
    fitter = Fitter(accelerator="cpu", max_epochs=3, accumulate_grad_batches=2, log_every_n_steps=1,
                    default_root_dir=folder, callbacks={"on_after_backward": wait}, **options)
    loaders = DataLoader(Augmented(36), 3, shuffle=True), DataLoader(Augmented(4), 2)
    return fitter, Changing(), loaders

def outcome():
    (folder,) = Path(fitter.default_root_dir, "lightning_logs").iterdir()
    print(json.dumps({
        "weights": {name: each.tolist() for name, each in module.state_dict().items()},
        "metrics": (folder / "metrics.csv").read_text(),
        "files": sorted(each.name for each in (folder / "checkpoints").iterdir()),
    }))
"""
CELL = "fitter.fit(module, *loaders)"


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(folder))
        kernel, client = start_new_kernel(startup_timeout=200, cwd=str(folder))

    def run(code, error=None):
        printed = []

        def hear(message):
            printed.append(message["content"].get("text", ""))
            if "interrupt me" in printed[-1]:
                kernel.interrupt_kernel()

        options = {"output_hook": hear, "timeout": 200, "stop_on_error": False}
        reply = client.execute_interactive(code, **options)["content"]
        assert reply.get("ename") == error, "\n".join(reply.get("traceback", ()))
        return "".join(printed)

    try:
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_interrupted_cell_that_runs_again_ends_like_the_unbroken_run(run_cell, ranks):
    options = 'strategy="ddp_notebook", devices=2' if ranks > 1 else ""
    run_cell(f"fitter, module, loaders = build('unbroken{ranks}', {options})")
    run_cell(CELL)
    unbroken = json.loads(run_cell("outcome()"))

    run_cell(f"fitter, module, loaders = build('broken{ranks}', 3, {options})")
    assert "stopped at step 4" in run_cell(CELL, error="KeyboardInterrupt")
    assert "max_epochs=3 is reached" in run_cell(CELL)
    assert json.loads(run_cell("outcome()")) == unbroken
    assert "Nothing was trained" in run_cell(CELL)
    assert json.loads(run_cell("outcome()")) == unbroken

import contextlib
import gc
import os

import pytest
import torch

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("PJRT_DEVICE", "CPU")
if os.environ["PJRT_DEVICE"] != "TPU":
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # keeps torch_xla from the cloud's metadata server
if os.environ["PJRT_DEVICE"] == "CPU":  # tiny models spend their time in XLA's compiler
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
    )
# Each tracker would call its makers, or a cloud's metadata server.
os.environ |= {
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
os.environ.pop("MLFLOW_TRACKING_URI", None)
torch.set_num_threads(1)
# Ranks outnumber cores. Under Linux's default policy gloo's thread pushes aside the one that it
# then spins waiting for. Child processes inherit this policy.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    """A Fitter writes below the working directory, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    from tests.conformance.targets import runs_in_ci  # not before the variables above are set

    gc.freeze()  # or each collection would go through all that the tests have imported
    for item in items:
        target = item.callspec.params.get("on") if hasattr(item, "callspec") else None
        if getattr(target, "accelerator", None) == "xla":
            item.add_marker(pytest.mark.xla)
        in_suite = item.cls is not None or item.path.parent.name == "conformance"
        if target is not None and in_suite and not runs_in_ci(target, item.name):
            item.add_marker(pytest.mark.exhaustive)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))

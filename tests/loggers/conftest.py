import os
import socket
import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def _trackers_stay_here(tmp_path_factory):
    """Keep their caches out of the home folder, and W&B's monitor at a port of our own."""
    folder = tmp_path_factory.mktemp("trackers")
    names = ["CLEARML_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        os.environ |= {name: str(folder / name) for name in names}
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = address
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="session")
def blank_mlflow_db(tmp_path_factory):
    """Copying it takes the place of the seconds that MLflow needs to make a database."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("blank") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path

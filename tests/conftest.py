import os

import pytest
import torch

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    """A Fitter writes below the working directory, so each test gets its own."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))

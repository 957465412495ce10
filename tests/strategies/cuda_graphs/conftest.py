"""Each test that takes `gpu` runs on emulated graphs on the CPU, and on real ones with a GPU."""

import pytest

from tests.strategies.cuda_graphs.runs import Device


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return Device(request.param)

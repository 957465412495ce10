"""Graphs and compiled steps under DDP, on real processes."""

import warnings

import pytest
import torch
from torch.nn.functional import softplus

from fitlib import CaptureError
from fitlib.testing.pool import Pool
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.loops.test_compile import Noting
from tests.strategies.cuda_graphs.runs import Device, Noisy, Validated, counts, mostly_replayed
from tests.strategies.cuda_graphs.test_capture import ByHand, Gan, Tagging, overflowing


class Picky(Noisy):
    """Rank 1 runs eagerly, and skips batches."""

    def training_step(self, batch):
        loss = self.loss(batch)
        return None if self.global_rank == 1 and loss > 1 else loss


class Gathering(Noisy):
    def loss(self, batch):
        return super().loss(batch) + softplus(self.all_gather(batch[0])).mean()


CASES = {
    "uneven ranks": (Validated, {"data": loader(100), "val": loader(68), "gradient_clip_val": 0.1}),
    "accumulated": (Noisy, {"data": loader(250), "accumulate_grad_batches": 2}),
    "fp16": (Noisy, {"data": loader(96), "plugins": overflowing, "max_epochs": 4}),
    "labels": (Tagging, {"data": loader(100)}),
}


def case(name, device):
    make, options = CASES[name]
    assert mostly_replayed(Device(device, ranks=2).compare(make, **options))


def one_rank_falls_back(device):
    fitter = Device(device, ranks=2).compare(Picky, True, loader(96))
    assert mostly_replayed(fitter) == (fitter.global_rank == 0)


def manual_steps_run_eagerly(device):
    for make, data in ((Gan, loader(100)), (ByHand, loader(96))):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "training_step runs eagerly")
            fitter = Device(device, ranks=2).compare(make, True, data)
        assert "the host must decide" in counts(fitter).refusal


def collective(device):
    with pytest.raises(CaptureError, match="talks to other ranks"):
        Device(device, ranks=2).fit(Gathering, "strict", loader(96))


def compiled(device):
    ranks, backend = Device(device, ranks=2), Noting()
    fitter = ranks.compare(Noisy, "strict", loader(96), compile={"backend": backend})
    assert len(backend.graphs) == 2  # one for each of the two fits
    assert counts(fitter).replayed > 12


def compiled_alone(strategy):
    """The weights are those of the uncompiled run, and the loss is in a compiled graph."""
    backend, trained = Noting(), []
    for flag in (False, {"backend": backend}):
        fitter = quiet_fitter(strategy=strategy, accelerator="cpu", max_epochs=2, compile=flag)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The .grad attribute")
            fitter.fit(Regression(), loader(36), loader(12))
        trained.append(fitter.model)
    assert_same_weights(*trained)
    for operator in ("linear", "mse_loss"):
        assert any(operator in code for code in backend.graphs)


@pytest.fixture(scope="module")
def pool():
    ranks = Pool(2)
    yield ranks
    ranks.close()


@pytest.mark.xdist_group("graphs on two ranks")
@pytest.mark.parametrize(
    "name", [*CASES, "one_rank_falls_back", "manual_steps_run_eagerly", "compiled", "collective"]
)
def test_two_ranks_end_as_they_do_eagerly(pool, gpu, name):
    function, arguments = ("case", {"name": name}) if name in CASES else (name, {})
    failures = pool.run(__name__, function, {"device": gpu.name, **arguments})
    assert not failures, "\n".join(failures)


@pytest.mark.xdist_group("graphs on two ranks")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_compile_combines_with_a_parallel_strategy(pool, strategy):
    failures = pool.run(__name__, "compiled_alone", {"strategy": strategy})
    assert not failures, "\n".join(failures)


def nccl():
    assert mostly_replayed(Device("cuda", ranks=1).compare(Noisy, strategy="ddp", devices=1))
    assert torch.distributed.get_backend() == "nccl"


@pytest.mark.gpu
def test_nccl_runs_between_graphs():
    ranks = Pool(1)
    try:
        assert ranks.run(__name__, "nccl", {}) == []
    finally:
        ranks.close()

"""What ranks find out about each other: whose error it is, and what they do not share."""

import os
import warnings
from pathlib import Path

import pytest
import torch

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import Regression, loader
from fitlib_strategies import CheckpointError, TorchCheckpointIO
from tests.conformance.conftest import pytest_pyfunc_call  # noqa: F401
from tests.conformance.targets import Target


def under(*strategies):
    targets = [Target(name, 2) for name in strategies]
    cases = [pytest.param(t, id=str(t), marks=pytest.mark.xdist_group(str(t))) for t in targets]
    return pytest.mark.parametrize("on", cases)


@under("ddp")
def test_a_ranks_own_error_in_a_collective_keeps_its_type(on):
    def fail(fitter):
        with fitter.strategy.group.waiting("a test"):
            if fitter.global_rank == 1:
                raise torch.OutOfMemoryError("no room for the bucket")

    fitter = on.fitter(max_steps=2, callbacks={"on_window_end": fail})
    with pytest.raises(RuntimeError, match="no room for the bucket") as caught:
        fitter.fit(Regression(), loader())
    assert type(caught.value).__name__ == ["RankError", "OutOfMemoryError"][fitter.global_rank]


@under("ddp")
def test_a_buffer_is_its_ranks_own_while_its_shape_differs(on):
    class Caching(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append((self.cache.tolist(), self.plain.item()))
            length = 3 if batch_idx or self.global_rank else 2
            self.cache = torch.full((length,), float(self.global_rank))
            self.plain.fill_(self.global_rank + 1)

    module, seen = Caching(), []
    module.register_buffer("cache", torch.zeros(1))
    module.register_buffer("plain", torch.zeros(()))
    (fitter := on.fitter(max_steps=3)).fit(module, loader(24, 4))
    own = [[0, 0], [1, 1, 1]][fitter.global_rank]
    assert seen == [([0], 0), (own, 1), ([0, 0, 0], 1)]


@under("ddp", "fsdp")
def test_a_folder_that_only_rank_0_sees_is_found_before_the_first_step(on):
    fitter = on.fitter(max_steps=1, callbacks=[ModelCheckpoint(f"memory://unshared-{on}")])
    if on.strategy == "ddp":  # rank 0 saves alone
        fitter.fit(Regression(), loader())
    else:
        with on.raises(CheckpointError, r"Rank\(s\) 1 cannot see what rank 0 writes"):
            fitter.fit(Regression(), loader())
    assert fitter.global_step == (on.strategy == "ddp")


@under("fsdp")
def test_each_rank_checks_its_own_shard_and_a_damaged_one_makes_all_fall_back(on):
    class Noting(TorchCheckpointIO):
        def load_checkpoint(self, path, weights_only=True):
            opened.append(path)
            return super().load_checkpoint(path, weights_only)

    def fit(steps):
        opened.clear()
        saver = ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)
        fitter = on.fitter(max_steps=steps, callbacks=[saver], plugins=Noting())
        fitter.fit(Regression(), loader(48, 4), ckpt_path="last")
        return fitter

    opened = []
    fit(1)
    rank = (fitter := fit(2)).global_rank
    assert [path[-8:] for path in opened if path.endswith(".pt")] == [f"rank{rank}.pt"]
    for path in Path("saved").glob("*step=2.ckpt.shards/*rank1.pt") if rank == 0 else ():
        path.write_bytes(path.read_bytes()[:-99])
    fitter.strategy.barrier()
    with warnings.catch_warnings(action="ignore"):
        assert fit(3).ckpt_path.endswith("step=1.ckpt")


@under("fsdp")
def test_shards_go_to_rank_0s_folder_if_each_rank_names_another(on):
    saver = ModelCheckpoint(f"run-{os.getpid()}", save_last=True)
    on.fitter(max_steps=1, callbacks=[saver]).fit(Regression(), loader())
    (folder,) = Path().glob("run-*")
    assert len(list(folder.glob("last.ckpt.shards/*.pt"))) == 2

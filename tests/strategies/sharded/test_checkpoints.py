"""Promises 5 and 6 for sharded checkpoints."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fitlib import Callback
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing import Target
from fitlib.testing.pool import shared_pool
from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from fitlib_strategies import (
    AsyncCheckpointIO,
    CheckpointError,
    DamagedCheckpointError,
    FSDPStrategy,
    TorchCheckpointIO,
)
from tests.paths import ROOT
from tests.strategies.sharded.models import Model, new_net, text, trained

pytestmark = pytest.mark.several_ranks
one_of_each = pytest.mark.only("fsdp", "deepspeed_stage_3")


def leg(strategy, ranks, number):
    """Go on for three steps, with 12 samples in each however many ranks there are."""
    fitter = quiet_fitter(
        strategy=strategy,
        accelerator="cpu",
        devices=ranks,
        accumulate_grad_batches=6 // ranks,
        max_steps=3 * number + 3,
    )
    module = Model(late=True)
    fitter.fit(module, text(), ckpt_path=f"{number - 1}.ckpt" if number else None)
    fitter.save_checkpoint(f"{number}.ckpt")
    return module


@pytest.mark.xdist_group("ddp-cpux3")  # for its ranks
def test_one_run_moves_through_every_strategy_and_world_size():
    journey = [("cpu", 1), ("deepspeed_stage_3", 3), ("fsdp", 2), ("deepspeed_stage_1", 3)]
    journey += [("deepspeed_stage_2_offload", 2), ("fsdp", 3), ("ddp", 2), ("cpu", 1)]
    for number, (strategy, ranks) in enumerate(journey):
        arguments = {"strategy": strategy, "ranks": ranks, "number": number}
        if ranks == 1:
            module = leg(**arguments)
        else:
            assert not shared_pool(Target(strategy, ranks)).run(__name__, "leg", arguments)
    assert_same_weights(module.net, trained(6, epochs=12), WITHIN)
    assert len(list(Path("1.ckpt.shards").iterdir())) == 3


def saved_run(on, **options):
    saver = ModelCheckpoint("saved", save_last=True)
    fitter = on.fitter(callbacks=[saver], **{"max_epochs": 2} | options)
    fitter.fit(Model(late=True), text())
    return fitter


def test_each_rank_writes_its_part_and_old_parts_are_removed(on):
    saved_run(on)
    names = {"epoch=1-step=12.ckpt", "last.ckpt"}
    assert {p.name for p in Path("saved").iterdir()} == names | {f"{n}.shards" for n in names}
    parts = [torch.load(p, weights_only=True) for p in Path("saved/last.ckpt.shards").iterdir()]
    sizes = [sum(each.numel() for each in part["values"]) for part in parts]
    everything = 3 * sum(p.numel() for p in new_net().parameters())  # with Adam's two moments
    assert len(sizes) == on.ranks
    assert 0.85 * everything < sum(sizes) <= everything
    assert max(sizes) < 0.6 * everything


@pytest.mark.only("deepspeed_stage_3")
def test_one_process_without_deepspeed_opens_it(on):
    saved_run(on)
    if on.rank == 0:
        script = (
            "import sys, torch; sys.modules['deepspeed'] = None\n"
            "from tests.strategies.sharded.models import Model\n"
            "torch.save(Model.load_from_checkpoint('saved/last.ckpt').net.state_dict(), 'net.pt')"
        )
        variables = {k: v for k, v in os.environ.items() if "RANK" not in k and k != "WORLD_SIZE"}
        variables["PYTHONPATH"] = str(ROOT)
        subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=100)
        assert_same_weights(torch.load("net.pt"), trained(on.ranks, epochs=2), WITHIN)


def test_weights_only_gives_one_ordinary_file_with_the_users_names(on):
    class Saving(Callback):
        def on_train_end(self, fitter, module):
            fitter.save_checkpoint("during.ckpt", weights_only=True)

    fitter = on.fitter(max_epochs=1, callbacks=[Saving()])
    fitter.fit(Model(late=True), text())
    fitter.save_checkpoint("after.ckpt", weights_only=True)
    assert sorted(os.listdir()) == ["after.ckpt", "during.ckpt"]
    expected = {f"net.{name}": each for name, each in trained(on.ranks).state_dict().items()}
    for path in os.listdir():
        assert_same_weights(torch.load(path, weights_only=True)["state_dict"], expected, WITHIN)


@pytest.mark.only("fsdp")
def test_the_full_kind_is_one_file_and_may_be_written_in_the_background(on):
    with pytest.raises(ValueError, match='state_dict_type="full"'):
        saved_run(on, plugins=AsyncCheckpointIO())
    saved_run(on, strategy=FSDPStrategy(state_dict_type="full"), plugins=AsyncCheckpointIO())
    assert not list(Path("saved").glob("*.shards"))
    state = torch.load("saved/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert state[0]["exp_avg"].shape == (11, 7)


@one_of_each
def test_a_save_that_fails_on_one_rank_leaves_the_old_checkpoint_whole(on):
    class Filling(TorchCheckpointIO):
        saves = 0

        def save_copies(self, checkpoint, paths, storage_options=None):
            self.saves += "values" in checkpoint
            if self.saves == 2 and on.rank == 1:
                raise OSError("the disk is full")
            super().save_copies(checkpoint, paths, storage_options)

    with on.raises(OSError, "the disk is full"):
        saved_run(on, plugins=Filling())
    old = Model.load_from_checkpoint("saved/last.ckpt")
    assert_same_weights(old.net, trained(on.ranks), WITHIN)

    fitter = on.fitter(max_epochs=2, callbacks=[ModelCheckpoint("saved", save_last=True)])
    fitter.fit(module := Model(), text(), ckpt_path="saved/last.ckpt")
    assert_same_weights(module.net, trained(on.ranks, epochs=2), WITHIN)
    assert len(list(Path("saved/last.ckpt.shards").iterdir())) == on.ranks


@pytest.mark.only("fsdp")
@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_a_damaged_part_is_found_and_last_falls_back(on, harm):
    fitter = on.fitter(
        max_epochs=2, callbacks=[ModelCheckpoint("saved", save_top_k=-1, save_last=True)]
    )
    fitter.fit(Model(), text())
    part = sorted(Path("saved/last.ckpt.shards").iterdir())[-1]
    fitter.strategy.barrier()
    for copy in list(Path("saved").glob(f"*/{part.name}")) if on.rank == 0 else ():
        content = bytearray(copy.read_bytes())
        content[len(content) // 2] ^= 1
        copy.write_bytes(content) if harm == "flip" else copy.unlink()
    fitter.strategy.barrier()
    with pytest.raises(DamagedCheckpointError, match=part.name):
        Model.load_from_checkpoint("saved/last.ckpt")
    fitter = on.fitter(max_epochs=2, callbacks=[ModelCheckpoint("saved", save_last=True)])
    with on.warns("Falling back"):
        fitter.fit(Model(), text(), ckpt_path="last")
    assert fitter.ckpt_path.endswith("epoch=0-step=6.ckpt")


@pytest.mark.only("fsdp")
def test_a_new_run_in_the_same_folder_keeps_the_old_last(on):
    saved_run(on, max_epochs=1)
    saved_run(on)
    for name, epochs in (("last-v1", 1), ("last", 2)):
        loaded = Model.load_from_checkpoint(f"saved/{name}.ckpt")
        assert_same_weights(loaded.net, trained(on.ranks, epochs), WITHIN)


@pytest.mark.only("fsdp")
def test_it_goes_through_fsspec_and_survives_a_move(on):
    url = f"local://{Path.cwd()}/far [away]/run.ckpt"
    fitter = on.fitter(max_epochs=1)
    fitter.fit(Model(late=True), text())
    fitter.save_checkpoint(url)
    on.fitter(max_epochs=2).fit(module := Model(), text(), ckpt_path=url)
    assert_same_weights(module.net, trained(on.ranks, epochs=2), WITHIN)
    if on.rank == 0:
        Path("far [away]").rename("near")
        Path("near/run.ckpt").rename("near/best.ckpt")
        loaded = Model.load_from_checkpoint("near/best.ckpt")
        assert_same_weights(loaded.net, trained(on.ranks), WITHIN)


@pytest.mark.only("fsdp")
def test_a_part_cannot_run_code(on):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    saved_run(on, max_epochs=1)
    if on.rank == 0:
        torch.save({"values": Trap()}, next(Path("saved/last.ckpt.shards").iterdir()))
        with pytest.raises(CheckpointError, match="Cannot load"):
            Model.load_from_checkpoint("saved/last.ckpt")
        assert not Path("sprung").exists()


@one_of_each
def test_another_module_is_named_as_not_fitting(on):
    saved_run(on, max_epochs=1)
    module = Model()
    module.net.blocks[0].up = torch.nn.Linear(7, 8)
    with on.raises(CheckpointError, r"net.blocks.0.up.weight.*9, 7.*8, 7"):
        on.fitter().validate(module, text(), ckpt_path="saved/last.ckpt")

"""Callbacks that work on weights give the result of one process under every kind of sharding."""

import functools

import pytest
import torch
from torch import nn

from fitlib.callbacks import (
    ActivationCheckpointing,
    BackboneFinetuning,
    EMAWeightAveraging,
    ModelCheckpoint,
    UnfreezeSchedule,
)
from fitlib.testing.suite.oracle import WITHIN, chunks, joined
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.strategies.sharded.models import Block, Model, text, trained

everywhere = pytest.mark.only("fsdp", "deepspeed", "hsdp", "tensor_parallel")
alone = functools.partial(quiet_fitter, devices=1)


def run(fitter, build, data, **arguments):
    fitter.fit(module := build(), data, list(loader()), **arguments)
    return module, float(fitter.callback_metrics["val_loss"])


@everywhere
def test_an_average_is_sharded_validates_resumes_and_loads_anywhere(on):
    data, samples = list(loader(6 * on.ranks, 2)), []

    def callbacks():
        average = EMAWeightAveraging("cpu" if on.ranks > 2 else None, decay=0.7)

        def sample(fitter):
            with average.applied(), torch.no_grad():
                samples.append(fitter.model(torch.ones(1, 4, device=fitter.model.device)).cpu())

        return [average, {"on_train_epoch_end": sample}]

    one = alone(max_epochs=2, callbacks=callbacks())
    expected, score = run(one, Regression, list(map(joined, chunks(data, on.ranks))))
    saver = ModelCheckpoint("saved", every_n_train_steps=4, save_top_k=-1, filename="{step}")
    fitter = on.fitter(max_epochs=2, callbacks=[*callbacks(), saver])
    module, got = run(fitter, Regression, data)
    assert_same_weights(module, expected, WITHIN)
    assert got == pytest.approx(score, abs=WITHIN)
    torch.testing.assert_close(samples[2:], samples[:2], rtol=0, atol=WITHIN)
    held = sum(each.shard.values.numel() for each in fitter.callbacks[0]._average.values())
    assert held < 49 or on.ranks == 1

    resumed = on.fitter(max_epochs=2, callbacks=callbacks())
    assert_same_weights(run(resumed, Regression, data, ckpt_path="saved/step=4.ckpt")[0], module)
    fitter.save_checkpoint("end.ckpt")
    assert_same_weights(Regression.load_from_checkpoint("end.ckpt"), module)


@pytest.mark.parametrize(
    ("build", "holds_all"), [("UnfreezeSchedule", False), ("BackboneFinetuning", True)]
)
def test_a_part_that_thaws_in_mid_run_trains_and_resumes(on, build, holds_all):
    class Thawing(Regression):
        def __init__(self):
            super().__init__()
            self.backbone = self.net[0]

        def configure_optimizers(self):
            chosen = [each for each in self.parameters() if holds_all or each.requires_grad]
            return torch.optim.Adam(chosen, 0.01, eps=1e-3)

    def fitter(make, epochs):
        schedule = build == "UnfreezeSchedule"
        callback = UnfreezeSchedule({"backbone": 1}) if schedule else BackboneFinetuning(1)
        return make(max_epochs=epochs, callbacks=[callback], gradient_clip_val=0.5)

    data = list(loader(4 * on.ranks, 2))
    expected, _ = run(fitter(alone, 3), Thawing, list(map(joined, chunks(data, on.ranks))))
    run(first := fitter(on.fitter, 2), Thawing, data)
    first.save_checkpoint("a.ckpt")
    module, _ = run(fitter(on.fitter, 3), Thawing, data, ckpt_path="a.ckpt")
    assert_same_weights(module, expected, WITHIN)
    assert not torch.equal(module.backbone.weight, Thawing().backbone.weight)


@pytest.mark.only("fsdp", "deepspeed", "hsdp")
def test_activation_checkpointing_recomputes_and_changes_no_weight(on):
    module, calls = Model(), []
    module.net.blocks[2].norm.register_forward_hook(lambda *_: calls.append(1))
    fitter = on.fitter(max_epochs=1, callbacks=[ActivationCheckpointing({Block})])
    fitter.fit(module, text(count=24))
    assert len(calls) == 2 * fitter.global_step
    assert_same_weights(module.net, trained(on.ranks, count=24), WITHIN)
    assert not any("forward" in vars(each) for each in module.modules())


@pytest.mark.only("deepspeed_stage_3", "fsdp")
def test_a_layer_with_weights_of_its_own_may_recompute_too(on):
    module = Model()
    on.fitter(max_epochs=1, callbacks=[ActivationCheckpointing({nn.Linear})]).fit(module, text())
    assert_same_weights(module.net, trained(on.ranks), WITHIN)

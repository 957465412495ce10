"""FSDPStrategy's arguments."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import assert_same_weights
from fitlib_strategies import FSDPStrategy
from tests.strategies.sharded.models import Block, Model, new_net, text, token_loss, trained

pytestmark = pytest.mark.only("fsdp")
BLOCKS = [f"net.blocks.{number}" for number in range(3)]
POLICIES = {
    "default": (None, BLOCKS),
    # Not the head, whose weight is the table's too.
    "classes": ({nn.Linear}, [f"{block}.{name}" for block in BLOCKS for name in ("up", "down")]),
    "function": (lambda layer: hasattr(layer, "head"), ["net"]),
    "torch": (functools.partial(size_based_auto_wrap_policy, min_num_params=100), ["net", *BLOCKS]),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_chooses_the_units(on, name):
    (policy, expected), module, units = POLICIES[name], Model(), []

    def look(_):
        units.extend(name for name, each in module.named_modules() if isinstance(each, FSDPModule))

    strategy = FSDPStrategy(auto_wrap_policy=policy)
    on.fitter(strategy=strategy, max_epochs=1, callbacks={"on_fit_start": look}).fit(module, text())
    assert units == expected
    assert_same_weights(module.net, trained(on.ranks), WITHIN)


@pytest.mark.parametrize("options", [{"cpu_offload": True}, {"sharding_strategy": "SHARD_GRAD_OP"}])
def test_offload_and_keeping_weights_gathered_change_no_result(on, options):
    module, strategy = Model(), FSDPStrategy(**options)
    fitter = on.fitter(strategy=strategy, max_epochs=2, gradient_clip_val=0.3, val_check_interval=2)
    fitter.fit(module, text(), text())
    assert_same_weights(module.net, trained(on.ranks, 2, clip=0.3), WITHIN)


def test_activation_checkpointing_recomputes_and_keeps_the_names(on):
    module, calls = Model(), []
    module.net.blocks[2].norm.register_forward_hook(lambda *_: calls.append(1))
    fitter = on.fitter(strategy=FSDPStrategy(activation_checkpointing_policy={Block}), max_epochs=1)
    fitter.fit(module, text())
    assert len(calls) == 2 * fitter.global_step
    assert_same_weights(module.net, trained(on.ranks), WITHIN)
    assert "forward" not in vars(module.net.blocks[2])


def test_mixed_precision_gathers_half_weights_and_keeps_full_ones(on):
    module, types = Model(), set()
    module.net.blocks[0].up.register_forward_hook(lambda layer, *_: types.add(layer.weight.dtype))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    strategy = FSDPStrategy(mixed_precision=policy)
    on.fitter(strategy=strategy, precision="bf16-mixed", max_epochs=1).fit(module, text())
    assert types == {torch.bfloat16}
    nets = (module.net, trained(on.ranks), new_net())
    ours, exact, untrained = (token_loss(net, text().dataset[:]).item() for net in nets)
    assert abs(ours - exact) < 0.05 * (untrained - exact)


def test_mixed_precision_gathers_half_matrices_and_gives_the_result_of_ddp(on):
    module, plain, types = Model(), Model(), set()
    for layer in (module.net.blocks[0].up, module.net.blocks[0].norm):
        layer.register_forward_hook(lambda m, *_: types.add((m.weight.dim(), m.weight.dtype)))
    on.fitter(precision="bf16-mixed", max_epochs=1).fit(module, text())
    on.fitter(strategy="ddp", precision="bf16-mixed", max_epochs=1).fit(plain, text())
    assert types == {(2, torch.bfloat16), (1, torch.float32)}
    assert_same_weights(module, plain, 2e-4)


def test_a_policy_that_matches_nothing_is_an_error(on):
    with on.raises(ValueError, "auto_wrap_policy=.*Conv2d.* matches no layer of Model"):
        on.fitter(strategy=FSDPStrategy(auto_wrap_policy={nn.Conv2d}), max_epochs=1).fit(
            Model(), text()
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"auto_wrap_policy": Block}, r"set of layer classes, as in \{Block\}"),
        ({"activation_checkpointing_policy": {"Block"}}, "set of layer classes"),
        ({"mixed_precision": "bf16"}, "MixedPrecisionPolicy"),
        ({"cpu_offload": "yes"}, "True or False"),
        ({"sharding_strategy": "HYBRID_SHARD"}, "FULL_SHARD"),
        ({"state_dict_type": "ful"}, '"full"'),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        FSDPStrategy(**options)

"""Adam and AdamW are fused by default, where that is right, and nothing else shows it."""

import pytest
import torch
from torch import nn

from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network
from fitlib_strategies.kernels import fastest_step
from tests.conformance.conftest import pytest_generate_tests  # noqa: F401


@pytest.mark.only("cpu", "cuda", "fsdp", "deepspeed_stage_2")
@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"foreach": False}, None)])
def test_the_open_choice_is_fused_during_the_step_only(on, options, fused):
    module, plain, seen = Regression(), network(), set()

    def build():
        optimizer = torch.optim.AdamW(module.parameters(), 0.01, **options)
        optimizer.register_step_pre_hook(lambda own, *_: seen.add(own.param_groups[0]["fused"]))
        return optimizer

    module.configure_optimizers = build
    fitter = on.fitter(max_epochs=1)
    fitter.fit(module, loader())
    optimizer = torch.optim.AdamW(plain.parameters(), 0.01)
    plain_loop(chunks(list(loader()), on.ranks), plain, optimizer=optimizer)
    assert_same_weights(module.net, plain, WITHIN)
    assert seen == {fused}
    assert fitter.optimizers[0].param_groups[0]["fused"] is None


@pytest.mark.parametrize("values", [torch.arange(6.0).view(2, 3).T, torch.ones(3, 2) + 1j])
def test_weights_that_the_kernel_would_get_wrong_take_torchs_default(values):
    ours, plain = nn.Parameter(values.clone()), nn.Parameter(values.clone())
    for weight, step in ((ours, fastest_step), (plain, torch.optim.Adam.step)):
        weight.grad = torch.tensor([[1, -1], [-1, -1], [1, 1]], dtype=values.dtype)
        step(torch.optim.Adam([weight], 0.1))
    assert torch.equal(ours, plain)


def test_a_graph_from_before_the_step_fails_as_usual():
    weight = nn.Parameter(torch.ones(2))
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    fastest_step(torch.optim.Adam([weight]))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()

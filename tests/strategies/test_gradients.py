"""Sparse gradients give what dense ones give, and ZeRO sums half gradients without loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fitlib import FitModule
from fitlib.testing.suite.toys import assert_same_weights, network, quiet_fitter
from fitlib_strategies import MixedPrecision
from tests.conformance.conftest import pytest_generate_tests  # noqa: F401

TOKENS = list(torch.tensor([[0, 0, 3], [3, 0, 0], [1, 1, 1], [0, 4, 0]] * 2 + [[2, 2, 0]]))


class Table(FitModule):
    def __init__(self, sparse, manual, lookup):
        super().__init__()
        values = torch.linspace(-1, 1, 20).view(5, 4)
        self.table = nn.Embedding.from_pretrained(values, False, sparse=sparse and lookup != "bare")
        self.net, self.sparse, self.lookup = network(), sparse, lookup
        self.automatic_optimization = not manual

    def training_step(self, tokens):
        rows = F.embedding(tokens, self.table.weight, sparse=self.sparse)
        loss = self.net(rows).float().square().mean() + rows.float().square().mean()
        if self.lookup == "tied" and tokens[0] == 3:  # dense on one rank only
            loss = loss + self.table.weight.mean()
        if self.lookup == "labels":  # a tensor then corrects the gradients
            loss = F.cross_entropy(rows, tokens % 4, ignore_index=3)
        return loss if self.automatic_optimization else self.minimize(loss, self.optimizers())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.only("cpu", "ddp")
@pytest.mark.parametrize("algorithm", ["value", "norm"])
@pytest.mark.parametrize(
    ("precision", "manual", "lookup", "within"),
    [
        ("32-true", False, "layer", 1e-6),
        ("32-true", False, "bare", 1e-6),
        ("32-true", False, "tied", 1e-6),
        ("32-true", False, "labels", 1e-6),
        ("16-mixed", False, "layer", 1e-3),
        ("16-mixed", True, "layer", 1e-3),
        ("bf16-true", False, "layer", 1e-2),
    ],
)
def test_sparse_gradients_give_the_dense_result(on, algorithm, precision, manual, lookup, within):
    sparse, dense = (Table(each, manual, lookup) for each in (True, False))
    for module in (sparse, dense):
        options = {"precision": precision}
        if precision == "16-mixed":
            options = {"plugins": MixedPrecision(scaler=torch.amp.GradScaler("cpu", 64))}
        on.fitter(
            max_epochs=1,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            gradient_clip_algorithm=algorithm,
            **options,
        ).fit(module, TOKENS)
    assert_same_weights(sparse, dense, within)
    assert (sparse.table.weight[0, 0] + 1).abs() > 2 * within


def test_sparse_fp16_gradients_are_refused_on_the_cpu():
    with pytest.raises(ValueError, match='"table".*sparse=False'):
        quiet_fitter(max_steps=1, precision="16-true").fit(Table(True, False, "layer"), TOKENS)


@pytest.mark.only("deepspeed_stage_2", "deepspeed_stage_3")
@pytest.mark.parametrize(
    ("precision", "recomputed", "offload"),
    [("bf16-true", False, ""), ("bf16-mixed", True, ""), ("bf16-mixed", False, "_offload")],
)
def test_zero_sums_many_equal_gradients_in_fp32(on, precision, recomputed, offload):
    class Slope(FitModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1, bias=False)
            nn.init.zeros_(self.layer.weight)

        def training_step(self, batch):
            if recomputed:
                return -checkpoint(self.layer, batch.requires_grad_(), use_reentrant=True).mean()
            return -self.layer(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    module, slope = Slope(), 1 + 2**-7  # its multiples need more bits than bf16 has
    options = {"precision": precision, "strategy": on.strategy + offload}
    fitter = on.fitter(max_steps=1, accumulate_grad_batches=32, **options)
    fitter.fit(module, list(torch.full((32 * on.ranks, 1, 4), slope)))
    assert module.layer.weight.tolist() == [[slope] * 4]

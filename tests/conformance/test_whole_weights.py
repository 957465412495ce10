"""`whole_weights` means the same on every strategy: afterwards all ranks have rank 0's weights."""

import pytest
import torch
from torch import nn

from fitlib.testing.suite.oracle import WITHIN, chunks, joined
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter


class Edited(Regression):
    """Its scalar and its buffer are never sharded."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, inputs):
        return self.gain * self.net(inputs) + self.shift

    def edit(self, *_):
        with self.whole_weights():
            if self.global_rank == 0:
                with self.whole_weights(), torch.no_grad():  # as a helper of the user's might
                    self.net[0].weight.mul_(0.9)
                    self.gain.data.add_(0.1)
                    self.shift += 0.1


@pytest.mark.several_ranks
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_start"])
def test_a_change_on_rank_0_alone_reaches_all_ranks(on, hook):
    def run(fitter, data):
        setattr(module := Edited(), hook, module.edit)
        fitter(max_epochs=1, num_sanity_val_steps=0).fit(module, data, data)
        states = [{name: each.clone() for name, each in module.state_dict().items()}]
        module.edit()  # between calls
        return [*states, module.state_dict()]

    data = list(loader(2 * on.ranks + 2, 2))  # only rank 0 has a second batch
    ours = run(on.fitter, data)
    alone = run(lambda **o: quiet_fitter(devices=1, **o), list(map(joined, chunks(data, on.ranks))))
    for mine, expected in zip(ours, alone, strict=True):
        assert_same_weights(mine, expected, WITHIN)

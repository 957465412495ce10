"""A change to the weights that only some ranks make reaches all, on every strategy."""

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


@pytest.mark.several_ranks
def test_a_batch_hooks_change_counts_when_rank_0_is_the_one_without_a_batch(on):
    class Shrinking(Edited):
        def on_train_batch_end(self, *_):
            for parameter in self.parameters():
                parameter.data.mul_(0.9)

    data, (ours, alone) = list(loader(4 * on.ranks - 2, 2)), (Shrinking(), Shrinking())
    windows = [data[: on.ranks], data[on.ranks :]]
    own = [data[on.rank], *windows[1][on.rank - 1 : on.rank]]  # nothing on rank 0
    on.fitter(max_epochs=1, use_distributed_sampler=False).fit(ours, own)
    quiet_fitter(max_epochs=1, devices=1).fit(alone, list(map(joined, windows)))
    assert_same_weights(ours, alone, WITHIN)

"""Promise 1: a window gives the gradient of one big batch."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fitlib.testing.suite.oracle import WITHIN, fit_like_a_plain_loop, mse, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network, samples


@pytest.mark.parametrize("seed", range(16))
def test_any_size_batch_accumulation_and_limit_match_the_plain_loop(on, seed):
    draw = random.Random(seed)
    count, batch_size, accumulate = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 5)
    epochs, limit = draw.randint(1, 3), draw.choice([None, None, 1, 2, 5])
    max_steps = draw.choice([-1, -1, 1, 3])
    data = loader(count, batch_size, drop_last=count >= batch_size and draw.random() < 0.3)
    windows = on.windows(list(data)[: limit and limit * on.ranks], accumulate) * epochs
    windows = windows if max_steps == -1 else windows[:max_steps]
    limits = {"max_epochs": epochs, "max_steps": max_steps, "limit_train_batches": limit}
    fitter = fit_like_a_plain_loop(
        on, Regression(), data, windows, accumulate_grad_batches=accumulate, **limits
    )
    assert fitter.global_step == fitter.estimated_stepping_batches == len(windows)


def test_a_last_window_of_one_batch_gets_its_whole_gradient(on):
    data = loader(4 * (4 * on.ranks + 1), 4)
    fit_like_a_plain_loop(on, Regression(), data, accumulate_grad_batches=4)


def test_a_shuffled_order_is_the_one_that_a_single_process_has(on):
    data, plain = (
        loader(30, 4, shuffle=True, generator=torch.Generator().manual_seed(7)) for _ in range(2)
    )
    windows = [window for _ in range(3) for window in on.windows(plain)]
    fit_like_a_plain_loop(on, Regression(), data, windows, max_epochs=3)


class Tagger(Regression):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 7))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def loss_weight(self, batch):
        return (batch[1] != -100).sum()


def test_a_mean_over_tokens_is_weighted_by_tokens_even_where_a_batch_has_none(on):
    tokens, labels = torch.randint(7, (2, 26, 20))
    lengths = torch.tensor([20, 20, 0, 0, 1, 1] * 4 + [3, 17])
    labels[torch.arange(20) >= lengths[:, None]] = -100
    data = DataLoader(TensorDataset(tokens, labels), 2)
    fit_like_a_plain_loop(on, Tagger(), data, max_epochs=2, accumulate_grad_batches=2)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("when", ["before", "after"])
def test_batches_skipped_before_or_after_the_forward_pass_leave_the_others(on, when, accumulate):
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            if batch[2].any() and when == "after":
                self(batch[0] * torch.nan)
            return None if batch[2].any() else {"loss": self.loss(batch)}

    skipped = {0, 4, 6, 7, 8, 9, 10, 11, 17}
    batches = [(*b, torch.full((len(b[0]),), i in skipped)) for i, b in enumerate(loader(53, 3))]
    windows = [[b for b in w if not b[2].any()] for w in on.windows(batches, accumulate)]
    fitter = fit_like_a_plain_loop(
        on, Skipping(), batches, windows, accumulate_grad_batches=accumulate
    )
    assert fitter.global_step == sum(map(bool, windows))


class Shard(IterableDataset):
    def __init__(self, rank, count):
        self.data = samples(count, seed=rank)

    def __iter__(self):
        return (self.data[i] for i in range(len(self.data)))


@pytest.mark.parametrize("counts", [(5, 19, 10), (12, 0, 12)])
def test_iterable_shards_of_any_length_train_every_sample_once(on, counts):
    shards = [DataLoader(Shard(rank, counts[rank % 3]), 3) for rank in range(on.ranks)]
    windows = [[b for shard in shards for b in list(shard)[i : i + 2]] for i in range(0, 8, 2)]
    options = {"max_epochs": 2, "accumulate_grad_batches": 2}
    fit_like_a_plain_loop(on, Regression(), shards[on.rank], windows * 2, **options)


def test_combined_loaders_match_one_process_that_cycles_the_shorter(on):
    class Two(Regression):
        def loss(self, batch):
            return mse(self.net, batch["long"]) + mse(self.net, batch["short"])

    module, long, short = Two(), loader(28, 4), DataLoader(samples(12, seed=1), 4)
    on.fit(module, {"long": long, "short": short}, max_epochs=2)
    pairs = [(*a, *b) for a, b in zip(long, list(short) * 3, strict=False)]
    expected = plain_loop(on.windows(pairs) * 2, loss=lambda n, b: mse(n, b) + mse(n, b[2:]))
    assert_same_weights(module.net, expected, WITHIN)


def test_parameters_that_some_or_all_ranks_leave_unused_need_no_flag(on):
    class Routed(Regression):
        def loss(self, batch):
            inputs, targets, routes = batch
            parts = [(self.net[r], routes == r) for r in routes.unique().tolist()]
            errors = [((net(inputs[to]) - targets[to]) ** 2).sum() for net, to in parts]
            return sum(errors) / len(inputs)

        def configure_optimizers(self):  # it would move a parameter that got zeros for a gradient
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5, weight_decay=0.1)

    routes = [0, 1, 0, 0, 0, 0, 2, 0, 1, 1, 1, 2, 0]
    batches = [(*b, torch.full((2,), r)) for b, r in zip(loader(26, 2), routes, strict=True)]
    module = Routed()
    module.net = nn.ModuleList(network(seed=seed) for seed in range(4))
    fit_like_a_plain_loop(on, module, batches, max_epochs=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_used_twice_under_activation_checkpointing(on, reentrant):
    class Recurrent(Regression):
        def loss(self, batch):
            hidden = self.net[0](batch[0])
            for _ in range(2):
                hidden = checkpoint(self.net[1], hidden, use_reentrant=reentrant).tanh()
            return F.mse_loss(hidden.mean(1, keepdim=True), batch[1])

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    module = Recurrent()
    torch.manual_seed(1)  # wide enough to fill a bucket before the backward pass has ended
    module.net = nn.ModuleList([nn.Linear(4, 600), nn.Linear(600, 600)])
    fit_like_a_plain_loop(on, module, loader(24, 3))


def sequences():
    return DataLoader(TensorDataset(*torch.randint(7, (2, 14, 5))), 2)


def test_tied_frozen_and_later_unfrozen_weights(on):
    class Thawing(Tagger):
        def __init__(self):
            super().__init__()
            self.net[1].weight = self.net[0].weight
            self.net[1].bias.requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[1].bias.requires_grad_(self.current_epoch > 0)

    data, module, plain = sequences(), Thawing(), Thawing()
    on.fit(module, data, max_epochs=2)
    optimizer = plain.configure_optimizers()
    for trainable in (False, True):
        plain.net[1].bias.requires_grad_(trainable)
        plain_loop(on.windows(data), plain, Tagger.loss, optimizer)
    assert_same_weights(module, plain, WITHIN)
    assert module.net[1].weight is module.net[0].weight


def test_sparse_gradients(on):
    data, module = sequences(), Tagger()
    module.net[0].sparse = True
    fit_like_a_plain_loop(on, module, data, accumulate_grad_batches=2)


def test_lbfgs_evaluates_the_whole_window_each_time(on):
    class Fitted(Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    options = {"accumulate_grad_batches": 2, "precision": "64-true"}
    fit_like_a_plain_loop(on, Fitted(), loader(25, 3), **options)


@pytest.mark.parametrize(
    ("precision", "within"),
    [
        ("64-true", 1e-12),
        ("16-mixed", 3e-3),
        ("16-true", 1e-2),
        ("bf16-mixed", 2e-2),
        ("bf16-true", 4e-2),
    ],
)
def test_every_precision_makes_the_same_update_to_its_accuracy(on, precision, within):
    class Small(Regression):  # small enough not to overflow at the first loss scale
        def loss(self, batch):
            return super().loss(batch) / 64

    module, data = Small(lr=6.4), loader(13 * max(on.ranks, 2), 3)
    on.fit(module, data, accumulate_grad_batches=2, precision=precision)
    batches = [[part.double() for part in batch] for batch in data]
    expected = plain_loop(on.windows(batches, 2), network().double())
    assert_same_weights(module.net.double(), expected, within)
    assert (expected[3].weight - network()[3].weight).abs().max() > 2 * within

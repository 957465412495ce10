"""Promise 1: a window gives the gradient of one big batch."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fitlib.testing.suite.oracle import WITHIN, chunks, joined, mse, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network, samples


@pytest.mark.parametrize("seed", range(16))
def test_any_size_batch_accumulation_and_limit_match_the_plain_loop(on, seed):
    draw = random.Random(seed)
    count, batch_size, accumulate = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 5)
    epochs, limit = draw.randint(1, 3), draw.choice([None, None, 1, 2, 5])
    max_steps = draw.choice([-1, -1, 1, 3])
    data = loader(count, batch_size, drop_last=count >= batch_size and draw.random() < 0.3)
    module = Regression()
    fitter = on.fitter(
        max_epochs=epochs,
        max_steps=max_steps,
        accumulate_grad_batches=accumulate,
        limit_train_batches=limit,
    )
    fitter.fit(module, data)

    windows = chunks(list(data)[: limit and limit * on.ranks], accumulate * on.ranks) * epochs
    windows = windows if max_steps == -1 else windows[:max_steps]
    assert_same_weights(module.net, plain_loop(windows), WITHIN)
    assert fitter.global_step == fitter.estimated_stepping_batches == len(windows)


def test_a_last_window_of_one_batch_gets_its_whole_gradient(on):
    data, module = loader(4 * (4 * on.ranks + 1), 4), Regression()
    on.fitter(max_epochs=1, accumulate_grad_batches=4).fit(module, data)
    assert_same_weights(module.net, plain_loop(chunks(list(data), 4 * on.ranks)), WITHIN)


def test_a_shuffled_order_is_the_one_that_a_single_process_has(on):
    def shuffled():
        return loader(30, 4, shuffle=True, generator=torch.Generator().manual_seed(7))

    module, plain = Regression(), shuffled()
    on.fitter(max_epochs=3).fit(module, shuffled())
    windows = [window for _ in range(3) for window in chunks(list(plain), on.ranks)]
    assert_same_weights(module.net, plain_loop(windows), WITHIN)


def token_loss(net, batch):
    return F.cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def tagger():
    torch.manual_seed(1)
    return nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 7))


class Tagger(Regression):
    def __init__(self):
        super().__init__()
        self.net = tagger()

    def loss(self, batch):
        return token_loss(self.net, batch)

    def loss_weight(self, batch):
        return (batch[1] != -100).sum()


def test_a_mean_over_tokens_is_weighted_by_tokens_even_where_a_batch_has_none(on):
    tokens, labels = torch.randint(7, (2, 26, 20))
    lengths = torch.tensor([20, 20, 0, 0, 1, 1] * 4 + [3, 17])
    labels[torch.arange(20) >= lengths[:, None]] = -100
    data, module = DataLoader(TensorDataset(tokens, labels), 2), Tagger()
    on.fitter(max_epochs=2, accumulate_grad_batches=2).fit(module, data)
    expected = plain_loop(chunks(list(data), 2 * on.ranks) * 2, tagger(), token_loss)
    assert_same_weights(module.net, expected, WITHIN)


class Skipping(Regression):
    def training_step(self, batch, batch_idx):
        if batch[2].any() and self.when == "after":
            self(batch[0] * torch.nan)
        return None if batch[2].any() else {"loss": self.loss(batch)}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("when", ["before", "after"])
def test_batches_skipped_before_or_after_the_forward_pass_leave_the_others(on, when, accumulate):
    skipped = {0, 4, 6, 7, 8, 9, 10, 11, 17}
    batches = [(*b, torch.full((len(b[0]),), i in skipped)) for i, b in enumerate(loader(53, 3))]
    module, fitter = Skipping(), on.fitter(max_epochs=1, accumulate_grad_batches=accumulate)
    module.when = when
    fitter.fit(module, batches)
    windows = [[b for b in w if not b[2].any()] for w in chunks(batches, accumulate * on.ranks)]
    assert_same_weights(module.net, plain_loop(windows), WITHIN)
    assert fitter.global_step == sum(map(bool, windows))


class Shard(IterableDataset):
    def __init__(self, rank, count):
        self.data = samples(count, seed=rank)

    def __iter__(self):
        return (self.data[i] for i in range(len(self.data)))


@pytest.mark.parametrize("counts", [(5, 19, 10), (12, 0, 12)])
def test_iterable_shards_of_any_length_train_every_sample_once(on, counts):
    shards = [DataLoader(Shard(rank, counts[rank % 3]), 3) for rank in range(on.ranks)]
    module = Regression()
    on.fitter(max_epochs=2, accumulate_grad_batches=2).fit(module, shards[on.rank])
    windows = [[b for shard in shards for b in list(shard)[i : i + 2]] for i in range(0, 8, 2)]
    assert_same_weights(module.net, plain_loop(windows * 2), WITHIN)


def test_combined_loaders_match_one_process_that_cycles_the_shorter(on):
    class Two(Regression):
        def loss(self, batch):
            return mse(self.net, batch["long"]) + mse(self.net, batch["short"])

    long, short = loader(28, 4), DataLoader(samples(12, seed=1), 4)
    module = Two()
    on.fitter(max_epochs=2).fit(module, {"long": long, "short": short})
    pairs = [(*a, *b) for a, b in zip(long, list(short) * 3, strict=False)]
    expected = plain_loop(chunks(pairs, on.ranks) * 2, loss=lambda n, b: mse(n, b) + mse(n, b[2:]))
    assert_same_weights(module.net, expected, WITHIN)


def experts():
    return nn.ModuleList(network(seed=seed) for seed in range(4))


def routed_loss(nets, batch):
    inputs, targets, routes = batch
    parts = [(nets[r], routes == r) for r in routes.unique().tolist()]
    return sum(((net(inputs[to]) - targets[to]) ** 2).sum() for net, to in parts) / len(inputs)


def test_parameters_that_some_or_all_ranks_leave_unused_need_no_flag(on):
    class Routed(Regression):
        def loss(self, batch):
            return routed_loss(self.net, batch)

        def configure_optimizers(self):
            return decaying(self.net)

    def decaying(net):  # it would move a parameter that got zeros instead of no gradient
        return torch.optim.SGD(net.parameters(), 0.1, momentum=0.5, weight_decay=0.1)

    routes = [0, 1, 0, 0, 0, 0, 2, 0, 1, 1, 1, 2, 0]
    batches = [(*b, torch.full((2,), r)) for b, r in zip(loader(26, 2), routes, strict=True)]
    module, plain = Routed(), experts()
    module.net = experts()
    on.fitter(max_epochs=2).fit(module, batches)
    plain_loop(chunks(batches, on.ranks) * 2, plain, routed_loss, decaying(plain))
    assert_same_weights(module.net, plain, WITHIN)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_used_twice_under_activation_checkpointing(on, reentrant):
    def build():
        torch.manual_seed(1)  # wide enough to fill a bucket before the backward pass has ended
        return nn.ModuleList([nn.Linear(4, 600), nn.Linear(600, 600)])

    def loss(net, batch):
        hidden = net[0](batch[0])
        for _ in range(2):
            hidden = checkpoint(net[1], hidden, use_reentrant=reentrant).tanh()
        return F.mse_loss(hidden.mean(1, keepdim=True), batch[1])

    class Recurrent(Regression):
        def loss(self, batch):
            return loss(self.net, batch)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    module, data = Recurrent(), loader(24, 3)
    module.net = build()
    on.fitter(max_epochs=1).fit(module, data)
    assert_same_weights(module.net, plain_loop(chunks(list(data), on.ranks), build(), loss), WITHIN)


def test_tied_frozen_and_later_unfrozen_weights(on):
    def build():
        net = tagger()
        net[1].weight = net[0].weight
        net[1].bias.requires_grad_(False)
        return net

    class Thawing(Tagger):
        def on_train_epoch_start(self):
            self.net[1].bias.requires_grad_(self.current_epoch > 0)

    data = DataLoader(TensorDataset(*torch.randint(7, (2, 14, 5))), 2)
    module, plain = Thawing(), build()
    module.net = build()
    on.fitter(max_epochs=2).fit(module, data)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    for trainable in (False, True):
        plain[1].bias.requires_grad_(trainable)
        plain_loop(chunks(list(data), on.ranks), plain, token_loss, optimizer)
    assert_same_weights(module.net, plain, WITHIN)
    assert module.net[1].weight is module.net[0].weight


def test_sparse_gradients(on):
    def build():
        net = tagger()
        net[0].sparse = True
        return net

    data, module = DataLoader(TensorDataset(*torch.randint(7, (2, 14, 5))), 2), Tagger()
    module.net = build()
    on.fitter(max_epochs=1, accumulate_grad_batches=2).fit(module, data)
    expected = plain_loop(chunks(list(data), 2 * on.ranks), build(), token_loss)
    assert_same_weights(module.net, expected, WITHIN)


def test_lbfgs_evaluates_the_whole_window_each_time(on):
    def lbfgs(net):
        return torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    class Fitted(Regression):
        def configure_optimizers(self):
            return lbfgs(self)

    module, data = Fitted(), loader(25, 3)
    on.fitter(max_epochs=1, accumulate_grad_batches=2, precision="64-true").fit(module, data)
    plain = network().double()
    optimizer = lbfgs(plain)
    for window in chunks(list(data), 2 * on.ranks):

        def closure(window=window):
            optimizer.zero_grad()
            loss = mse(plain, [part.double() for part in joined(window)])
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(module.net, plain, WITHIN)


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
    on.fitter(max_epochs=1, accumulate_grad_batches=2, precision=precision).fit(module, data)
    batches = [[part.double() for part in batch] for batch in data]
    expected = plain_loop(chunks(batches, 2 * on.ranks), network().double())
    assert_same_weights(module.net.double(), expected, within)
    assert (expected[3].weight - network()[3].weight).abs().max() > 2 * within

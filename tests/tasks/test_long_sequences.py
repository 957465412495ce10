"""Truncated backpropagation, the sharded loss, the token budget and the schedules."""

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

from fitlib import FitModule
from fitlib.tasks import NoamLR, TokenBatchSampler, TruncatedBPTT, WarmupLR, sharded_cross_entropy
from fitlib.testing.suite.oracle import WITHIN, chunks
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from tests.checks import SGD, also_sharded, assert_resumes_exactly, seeded


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 6, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(6, 5))

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.embed(tokens), state)
        return self.head(outputs), state


def recurrent(dropout=0.0):
    return seeded(lambda: Recurrent(dropout))


def sequences():
    """Five batches of other sizes and lengths, one of which ends in a whole chunk of padding."""
    shapes = [(3, 10), (2, 5), (1, 12), (4, 9), (2, 7)]
    made = seeded(lambda: [list(torch.randint(5, (2, *shape))) for shape in shapes])
    made[0][1][0, 3:] = made[2][1][:, 7:] = -100
    return made


def chunk_losses(net, batch):
    state = None
    for inputs, targets in zip(batch[0].split(4, 1), batch[1].split(4, 1), strict=True):
        outputs, state = net(inputs, state)
        state = tuple(each.detach() for each in state)
        yield F.cross_entropy(outputs.mT, targets, reduction="sum"), int((targets != -100).sum())


def plain_truncated(update, together):
    net = recurrent()
    optimizer = SGD(net.parameters())
    scheduler = StepLR(optimizer, 1, 0.8)
    for window in chunks(sequences(), together):
        streams = [chunk_losses(net, batch) for batch in window]
        while True:
            if update == "chunk":
                parts = [part for stream in streams if (part := next(stream, None))]
            else:
                parts = [part for stream in streams for part in stream]
            if not parts:
                break
            if count := sum(count for _, count in parts):
                optimizer.zero_grad()
                (sum(loss for loss, _ in parts) / count).backward()
                nn.utils.clip_grad_norm_(net.parameters(), 0.3)
                optimizer.step()
        scheduler.step()
    return net


@also_sharded
@pytest.mark.parametrize(("update", "accumulate"), [("chunk", 1), ("batch", 2)])
def test_truncated_backpropagation_is_that_of_a_plain_loop(on, update, accumulate):
    task = TruncatedBPTT(
        recurrent(), F.cross_entropy, SGD, 4, update, scheduler=lambda each: StepLR(each, 1, 0.8)
    )
    fitter = on.fitter(max_epochs=1, accumulate_grad_batches=accumulate, gradient_clip_val=0.3)
    fitter.fit(task, sequences(), sequences())

    expected = plain_truncated(update, accumulate * on.ranks)
    assert_same_weights(task.model, expected, within=WITHIN)
    whole = [expected(inputs, None)[0].detach() for inputs, _ in sequences()]
    logits = torch.cat([each.flatten(0, 1) for each in whole])
    loss = F.cross_entropy(logits, torch.cat([targets.flatten() for _, targets in sequences()]))
    assert fitter.callback_metrics["val_loss"].item() == pytest.approx(loss.item(), abs=WITHIN)
    torch.testing.assert_close(fitter.predict(task, sequences()), whole)


def test_a_hook_that_is_overridden_without_super_leaves_the_schedule_running():
    class Watching(TruncatedBPTT):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    rates = []
    task = Watching(recurrent(), F.cross_entropy, SGD, 4, scheduler=lambda it: StepLR(it, 1, 0.8))
    quiet_fitter(max_epochs=1, gradient_clip_val=0.3).fit(task, sequences())
    assert rates[-1] == pytest.approx(0.1 * 0.8**4)
    assert_same_weights(task.model, plain_truncated("chunk", 1), within=WITHIN)


def test_an_update_per_batch_keeps_no_chunks_activations_and_repeats_their_dropout():
    def saved_and_gradient(compute):
        net, sizes = recurrent(dropout=0.5), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            loss = seeded(lambda: compute(net))
        loss.backward()
        return sum(sizes), net.lstm.weight_hh_l0.grad

    def with_the_task(net):
        task = TruncatedBPTT(net, F.cross_entropy, SGD, 4, "batch")
        quiet_fitter().validate(task, [batch], verbose=False)
        torch.manual_seed(0)
        return task._mean_loss(batch)

    batch = sequences()[3]
    plain = saved_and_gradient(lambda net: sum(loss for loss, _ in chunk_losses(net, batch)) / 36)
    ours = saved_and_gradient(with_the_task)
    assert ours[0] < plain[0] / 10
    torch.testing.assert_close(ours[1], plain[1])


@pytest.mark.parametrize("update", ["chunk", "batch"])
def test_truncated_backpropagation_resumes_exactly(on, update):
    def build():
        options = {"scheduler": lambda optimizer, total: WarmupLR(optimizer, 1, total)}
        task = TruncatedBPTT(
            recurrent(0.2), F.cross_entropy, torch.optim.Adam, 4, update, **options
        )
        return task, [sequences(), sequences()[:2]], []

    assert_resumes_exactly(on, build, every=4)


def test_truncated_backpropagation_names_what_it_cannot_do():
    def fit(net, data, scheduler=None, **options):
        task = TruncatedBPTT(net, F.cross_entropy, SGD, 4, scheduler=scheduler)
        quiet_fitter(max_epochs=1, **options).fit(task, data)

    with pytest.raises(ValueError, match="cannot accumulate"):
        fit(recurrent(), sequences(), accumulate_grad_batches=2)
    with pytest.raises(ValueError, match="steps once per batch"):
        fit(recurrent(), sequences(), lambda optimizer: {"scheduler": StepLR(optimizer, 1)})
    with pytest.raises(ValueError, match=r"It has \(3, 10\), \(3,\)"):
        fit(recurrent(), [(torch.ones(3, 10), torch.ones(3))])
    stateless = recurrent()
    stateless.forward = lambda tokens, state: stateless.embed(tokens)
    with pytest.raises(TypeError, match=r"return \(outputs, state\)"):
        fit(stateless, sequences())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shards", [1, 4, 50])
@pytest.mark.parametrize(
    ("dtype", "within"), [(None, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_the_sharded_loss_has_the_gradient_of_the_whole(device, shards, dtype, within):
    embed, head, rows = nn.Embedding(30, 8).to(device), nn.Linear(8, 30).to(device), []
    head.weight = embed.weight
    head.register_forward_hook(
        lambda _, __, logits: rows.append((logits.numel() // 30, logits.dtype))
    )
    tokens, targets = torch.randint(30, (2, 3, 11), device=device)
    targets[0, 2:] = -100

    def gradients(compute):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = compute(embed(tokens).tanh())
        grads = torch.autograd.grad(loss * 1024, list(head.parameters()))  # as under a loss scale
        return torch.cat([loss.detach()[None] / 10, *(grad.flatten() / 1024 for grad in grads)])

    whole = gradients(lambda hidden: F.cross_entropy(head(hidden).mT, targets, label_smoothing=0.1))
    rows.clear()
    sharded = gradients(lambda x: sharded_cross_entropy(x, head, targets, shards, -100, 0.1))
    assert (sharded - whole).norm() <= within * whole.norm()
    assert max(count for count, _ in rows) == -(-33 // shards)
    assert {kind for _, kind in rows} == {dtype or torch.float32}


@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager"}], ids=["eager", "compiled"])
def test_batches_of_the_sharded_loss_weigh_their_real_targets(compile):
    class Sharding(FitModule):
        def __init__(self):
            super().__init__()
            self.head = seeded(lambda: nn.Linear(4, 5))

        def training_step(self, batch):
            return sharded_cross_entropy(batch[0], self.head, batch[1], shards=2)

        def configure_optimizers(self):
            return SGD(self.parameters())

    hidden, targets = torch.randn(4, 6, 4), torch.randint(5, (4, 6))
    targets[:2, 1:] = -100
    data = list(zip(hidden.split(2), targets.split(2), strict=True))
    fitter = quiet_fitter(max_epochs=1, accumulate_grad_batches=2, compile=compile)
    fitter.fit(module := Sharding(), data)
    F.cross_entropy((plain := Sharding()).head(hidden).mT, targets).backward()
    plain.configure_optimizers().step()
    assert_same_weights(module, plain, within=WITHIN)


def test_the_sharded_loss_keeps_no_logits_for_the_backward_pass():
    hidden, sizes = torch.randn(64, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        sharded_cross_entropy(hidden, nn.Linear(4, 1000), torch.randint(1000, (64,)))
    assert 0 < sum(sizes) < 1000
    with pytest.raises(ValueError, match=r"targets must have \(64,\)"):
        sharded_cross_entropy(hidden, nn.Linear(4, 9), torch.zeros(8, 8))


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20)), min_size=1, max_size=40),
    st.integers(20, 90),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 3]),
)
def test_token_batches_hold_every_sample_once_within_the_budget(
    lengths, budget, shuffle, sort, most
):
    sampler = TokenBatchSampler(lengths, budget, shuffle, max_samples=most, sort=sort)
    made = list(sampler)
    indices = [index for batch in made for index in batch]
    assert len(made) == len(sampler)
    assert (sorted(indices) if sort or shuffle else indices) == list(range(len(lengths)))

    def fits(batch):
        widest = max(max(lengths[index]) for index in batch)
        return len(batch) * widest <= budget and len(batch) <= (most or budget)

    assert all(map(fits, made))
    assert shuffle or not any(fits([*made[i], made[i + 1][0]]) for i in range(len(made) - 1))


def test_token_batches_are_new_in_each_epoch_and_waste_little():
    lengths = torch.randint(5, 30, (2000,))
    loader = DataLoader(range(2000), batch_sampler=TokenBatchSampler(lengths, 500))
    first, second = ({frozenset(batch.tolist()) for batch in loader} for _ in range(2))
    assert len(first & second) < len(first) / 10
    assert lengths.sum() > 0.95 * 500 * len(loader)
    with pytest.raises(ValueError, match="Sample 1 has 9 tokens"):
        TokenBatchSampler([3, 9], 8)
    with pytest.raises(ValueError, match="a count of tokens for each sample"):
        TokenBatchSampler([], 8)


def rates(build, steps=25):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 2.0)
    scheduler, found = build(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def test_noam_follows_the_papers_formula():
    expected = [2 * 64**-0.5 * min(step**-0.5, step * 5**-1.5) for step in range(1, 26)]
    assert rates(lambda optimizer: NoamLR(optimizer, 5, 64)) == pytest.approx(expected)
    assert max(rates(lambda optimizer: NoamLR(optimizer, 5))) == 2


@pytest.mark.parametrize("decay", ["linear", "cosine", "constant"])
def test_warm_up_is_that_of_transformers(decay):
    name = "constant_with_warmup" if decay == "constant" else decay
    expected = rates(lambda optimizer: hf.get_scheduler(name, optimizer, 4, 24))
    assert rates(lambda optimizer: WarmupLR(optimizer, 4, 24, decay)) == pytest.approx(expected)


def test_warm_up_stays_at_its_final_rate_and_needs_an_end_to_decay():
    assert rates(lambda each: WarmupLR(each, 2, 10, "cosine", 0.1))[10:] == pytest.approx(
        [0.2] * 15
    )
    with pytest.raises(ValueError, match="max_steps"):
        rates(lambda optimizer: WarmupLR(optimizer, 2, float("inf")))

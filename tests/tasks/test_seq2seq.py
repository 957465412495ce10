import itertools
import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from fitlib.tasks import NoamLR, Seq2Seq, TokenBatchSampler
from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from tests.checks import SGD, also_sharded, assert_resumes_exactly, seeded

PAD, BOS, EOS, WORDS = 0, 1, 2, 6
IDS = {"pad_id": PAD, "bos_id": BOS, "eos_id": EOS}


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.cell = nn.GRUCell(8, 8)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, WORDS)
        self.head.weight.data *= 6  # for opinions that differ from sample to sample

    def summary(self, source):
        return (self.embed(source) * (source != PAD)[..., None]).sum(1).tanh()

    def features(self, source, previous):
        # One call of each layer, whatever the length, as sharded parameters need.
        inputs = self.embed(previous).cumsum(1).flatten(0, 1)
        state = self.summary(source).repeat_interleave(previous.shape[1], 0)
        return self.dropout(self.cell(inputs, state)).view(*previous.shape, -1)

    def forward(self, source, previous):
        return self.head(self.features(source, previous))


class Stepwise(Model):
    def start_decoding(self, source):
        summary = self.summary(source)
        return {"summary": summary, "sum": torch.zeros_like(summary)}

    def decode_step(self, tokens, state):
        state = state | {"sum": state["sum"] + self.embed(tokens[:, -1])}
        return self.head(self.cell(state["sum"], state["summary"])), state


def model(kind=Model, dropout=0.0):
    return seeded(lambda: kind(dropout), seed=3)


def pairs(count):
    lengths = seeded(lambda: torch.randint(1, 9, (count,)).tolist())
    sources = seeded(lambda: [torch.randint(3, WORDS, (length,)).tolist() for length in lengths])
    return [(source, source[::-1]) for source in sources]


def batches(task, count, size=3):
    return DataLoader(pairs(count), size, collate_fn=task.collate)


def by_sentence(net, count):
    """Return the logits and targets of all tokens, with no padding anywhere."""
    logits = [net(torch.tensor([s]), torch.tensor([[BOS, *t]]))[0] for s, t in pairs(count)]
    return torch.cat(logits), torch.tensor([token for _, t in pairs(count) for token in [*t, EOS]])


@also_sharded
@pytest.mark.parametrize(("normalization", "shards"), [("sentences", 1), ("tokens", 5)])
def test_a_window_gives_the_loss_over_all_its_tokens_or_sentences(on, normalization, shards):
    options = {"label_smoothing": 0.2, "normalization": normalization, "loss_shards": shards}
    task, fitter = (
        Seq2Seq(model(), SGD, **IDS, **options),
        on.fitter(max_epochs=1, accumulate_grad_batches=5),
    )
    fitter.fit(task, batches(task, 13))

    net = model()
    logits, targets = by_sentence(net, 13)
    loss = F.cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum")
    loss = loss / (len(targets) if normalization == "tokens" else 13)
    loss.backward()
    SGD(net.parameters()).step()
    assert_same_weights(task.model, net, within=WITHIN)
    expected = {
        "loss_epoch": loss.item(),
        "accuracy_epoch": (logits.argmax(1) == targets).float().mean().item(),
        "perplexity_epoch": F.cross_entropy(logits, targets).exp().item(),
    }
    found = {name: float(fitter.callback_metrics[name]) for name in expected}
    assert found == pytest.approx(expected, rel=1e-5)


def test_its_own_work_is_done_once_and_first_whether_or_not_a_hook_calls_super():
    class Forgetful(Seq2Seq):
        def on_validation_epoch_end(self):
            order.append("hook")

    class Careful(Forgetful):
        def on_validation_epoch_end(self):
            super().on_validation_epoch_end()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            super().on_train_batch_end(outputs, batch, batch_idx)

    def count(predictions, references):
        order.append("score")
        return {"count": len(references)}

    for kind in (Forgetful, Careful):
        order, task = [], kind(model(), SGD, **IDS, compute_metrics=count, max_new_tokens=2)
        fitter = quiet_fitter(max_epochs=1, num_sanity_val_steps=0)
        fitter.fit(task, batches(task, 4), batches(task, 5))
        assert (order, fitter.callback_metrics["val_count"]) == (["score", "hook"], 5)
        assert task._pace.tokens == sum(len(target) + 1 for _, target in pairs(4))


def greedy(net, source, limit):
    tokens = []
    while len(tokens) < limit:
        logits = net(torch.tensor([source]), torch.tensor([[BOS, *tokens]]))[0, -1]
        if (token := EOS + int(logits[EOS:].argmax())) == EOS:
            break
        tokens.append(token)
    return tokens


@also_sharded
def test_evaluation_gathers_outputs_of_different_lengths_in_order(on):
    seen = []

    def compute_metrics(predictions, references):
        seen.append((predictions, references))
        return {"length": sum(map(len, predictions))}

    task = Seq2Seq(model(), SGD, **IDS, compute_metrics=compute_metrics, max_new_tokens=7)
    (metrics,) = on.fitter().validate(task, batches(task, 14), verbose=False)

    expected = [greedy(model(), source, 7) for source, _ in pairs(14)]
    assert len(set(map(len, expected))) > 2
    assert seen == [(expected, [target for _, target in pairs(14)])]
    logits, targets = by_sentence(model(), 14)
    assert metrics["val_length"] == sum(map(len, expected))
    assert metrics["val_accuracy"] == pytest.approx(
        (logits.argmax(1) == targets).float().mean().item()
    )
    assert metrics["val_perplexity"] == pytest.approx(F.cross_entropy(logits, targets).exp().item())
    assert list(itertools.chain(*on.fitter().predict(task, batches(task, 14)))) == expected


@pytest.mark.parametrize("kind", [Model, Stepwise])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
def test_a_beam_that_holds_everything_finds_the_best_of_all_sequences(kind, length_penalty):
    net, words = model(), range(3, WORDS)
    options = {"num_beams": 120, "max_new_tokens": 4, "length_penalty": length_penalty}
    task = Seq2Seq(model(kind), SGD, **IDS, **options)
    candidates = [list(each) for n in range(4) for each in itertools.product(words, repeat=n)]
    _, ended = task.collate([([3], tokens) for tokens in candidates])
    previous = F.pad(ended[:, :-1], (1, 0), value=BOS)

    expected = []
    for source, _ in pairs(8):
        logits = net(torch.tensor([source] * len(ended)), previous).detach()
        logits[..., :EOS] = -math.inf
        totals = -F.cross_entropy(logits.mT, ended, ignore_index=PAD, reduction="none").sum(1)
        expected.append(candidates[(totals / (ended != PAD).sum(1) ** length_penalty).argmax()])
    assert task.generate(task.collate(pairs(8))[0]) == expected


def test_a_narrow_beam_does_not_depend_on_the_batch_and_differs_from_greedy():
    task = Seq2Seq(model(Stepwise), SGD, **IDS, num_beams=2, max_new_tokens=6)
    together = task.generate(task.collate(pairs(20))[0])
    assert together == [task.generate(torch.tensor([source]))[0] for source, _ in pairs(20)]
    assert together != [greedy(model(), source, 6) for source, _ in pairs(20)]


def test_a_sequence_that_never_ends_is_cut():
    net = model()
    net.head.bias.data[EOS] = -1e4
    task = Seq2Seq(net, SGD, **IDS, num_beams=2, max_new_tokens=5)
    assert [len(row) for row in task.generate(task.collate(pairs(3))[0])] == [5, 5, 5]


def test_tokens_per_second_counts_all_ranks_and_leaves_out_validation(on):
    now, real = [1.0], time.perf_counter

    def passes(seconds):
        return lambda _: now.append(now[-1] + seconds)

    hooks = {"on_train_batch_start": passes(2), "on_validation_batch_start": passes(100)}
    task = Seq2Seq(model(), SGD, **IDS)
    fitter = on.fitter(max_epochs=1, val_check_interval=1, callbacks=hooks)
    time.perf_counter = lambda: now[-1]
    try:
        fitter.fit(task, batches(task, 12), batches(task, 6))
    finally:
        time.perf_counter = real
    tokens = sum(len(target) + 1 for _, target in pairs(12))
    expected = tokens / (2 * 4 / on.ranks)
    assert fitter.callback_metrics["tokens_per_second"].item() == pytest.approx(expected)


def test_it_resumes_exactly_with_a_token_budget(on):
    def build():
        options = {"scheduler": lambda optimizer: NoamLR(optimizer, 3), "loss_shards": 2}
        options["compute_metrics"] = lambda found, _: {"length": sum(map(len, found))}
        task = Seq2Seq(model(dropout=0.2), torch.optim.Adam, **IDS, max_new_tokens=4, **options)
        sampler = TokenBatchSampler([len(source) for source, _ in pairs(20)], 24)
        train = DataLoader(pairs(20), batch_sampler=sampler, collate_fn=task.collate)
        return task, [train, batches(task, 4)], []

    assert_resumes_exactly(on, build, every=3)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"eos_id": PAD}, "no end would be learned"),
        ({"normalization": "token"}, 'Did you mean "tokens"'),
        ({"label_smoothing": 1}, "from 0 to below 1"),
        ({"num_beams": 0}, "1 or more"),
        ({"loss_shards": 2, "model": nn.Linear(1, 1)}, r"head\(features"),
    ],
)
def test_bad_arguments_are_refused(changed, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Seq2Seq(**{"model": model(), "optimizer": SGD} | IDS | changed)


def test_bad_batches_and_outputs_are_named():
    class TimeFirst(Model):
        def forward(self, source, previous):
            return super().forward(source, previous).transpose(0, 1)

    task = Seq2Seq(model(TimeFirst), SGD, **IDS)
    with pytest.raises(TypeError, match="collate_fn=task.collate"):
        quiet_fitter(max_steps=1).fit(task, DataLoader(pairs(3), 1))
    with pytest.raises(ValueError, match=r"\(batch, length, tokens\)"):
        quiet_fitter(max_steps=1).fit(task, batches(task, 1))
    task = Seq2Seq(model(), SGD, **IDS, compute_metrics=lambda *_: 0.5)
    with pytest.raises(TypeError, match="must return a dict"):
        quiet_fitter().validate(task, batches(task, 1))

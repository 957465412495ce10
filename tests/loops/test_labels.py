"""Which losses weigh their labels, and which their samples. The oracle is one big batch."""

import functools
import operator

import pytest
import torch
from torch.nn import functional as F

from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.test_windows import Tagger, tagged
from fitlib.testing.suite.toys import assert_same_weights, quiet_fitter
from fitlib_strategies import MixedPrecision

# torch hides this warning of its own, unless it is an error.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")

WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def tokens(scores, labels, **options):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), **options)


def by_sequence(scores, labels):
    return [F.cross_entropy(*pair) for pair in zip(scores, labels, strict=True)]


def ctc(scores, labels):
    lengths = (labels >= 0).sum(1).clamp(max=2)
    logs = scores.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(logs, labels.clamp(1), torch.full_like(lengths, 6), lengths)


LOSSES = {
    "another ignored index": lambda s, y: tokens(s, y.clamp(0), ignore_index=0),
    "class weights": lambda s, y: tokens(s, y, weight=WEIGHTS),
    "label smoothing": lambda s, y: tokens(s, y, label_smoothing=0.2),
    "classes in the middle": lambda s, y: F.cross_entropy(s.transpose(1, 2), y),
    "nll_loss": lambda s, y: F.nll_loss(s.log_softmax(-1).flatten(0, 1), y.flatten()),
    "shifted labels": lambda s, y: tokens(s[:, :-1], y[:, 1:]),
    "a coefficient and a cast": lambda s, y: (0.5 * tokens(s, y)).double().reshape(1),
    "two heads on the same labels": lambda s, y: tokens(s, y) + 0.4 * tokens(s.tanh(), y),
    "two heads on images": lambda s, y: (
        F.cross_entropy(s.transpose(1, 2), y) + F.cross_entropy(s.transpose(1, 2).tanh(), y)
    ),
    # Means over sequences, with the same padding
    "a sum by sequence": lambda s, y: tokens(s, y, reduction="sum") / len(y),
    "the mean times its count": lambda s, y: tokens(s, y) * (y >= 0).sum() / len(y),
    "a mean of means": lambda s, y: torch.stack(by_sequence(s, y)).mean(),
    "a Python sum of means": lambda s, y: sum(by_sequence(s, y)) / len(y),
    "a sum of means times a float": lambda s, y: (
        functools.reduce(operator.add, by_sequence(s, y)) * (1 / len(y))
    ),
    "ctc": ctc,
}


def with_loss(function):
    class Module(Tagger):
        def loss(self, batch):
            return function(self.net(batch[0]), batch[1])

    return Module


def assert_like_one_big_batch(make, data, **options):
    module = make()
    quiet_fitter(max_epochs=1, accumulate_grad_batches=3, **options).fit(module, data)
    plain = plain_loop(chunks(data, 3), make(), lambda net, batch: net.loss(batch))
    assert_same_weights(module, plain, WITHIN)


@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager"}], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_window_gives_the_update_of_one_big_batch(name, compile):
    assert_like_one_big_batch(with_loss(LOSSES[name]), tagged([6, 2, 3, 2, 5, 4]), compile=compile)


def test_batches_of_one_sequence_are_still_a_mean_over_sequences():
    data = [[part[:1] for part in batch] for batch in tagged([6, 2, 3])]
    assert_like_one_big_batch(with_loss(LOSSES["a Python sum of means"]), data)


@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager", "fullgraph": True}])
def test_a_penalty_on_the_weights_may_be_added(compile):
    class Penalised(Tagger):
        def loss(self, batch):
            loss = super().loss(batch)
            loss += 0.1 * sum(each.square().sum() for each in self.parameters())
            return loss

    assert_like_one_big_batch(Penalised, tagged([6, 2, 3, 2, 5, 4]), compile=compile)


@pytest.mark.parametrize("style", ["automatic", "minimize"])
@pytest.mark.parametrize("compile", [False, {"backend": "aot_eager"}], ids=["eager", "compiled"])
def test_the_loss_of_a_language_model_is_found_inside_it(style, compile):
    from transformers import LlamaConfig, LlamaForCausalLM

    class Language(Tagger):
        def __init__(self):
            super().__init__(style)
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
            self.net = LlamaForCausalLM(LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes))

        def loss(self, batch):
            return self.net(batch[1].clamp(0), labels=batch[1], use_cache=False).loss

    assert_like_one_big_batch(Language, tagged([6, 2, 3]), compile=compile)


def test_an_override_of_loss_weight_has_the_last_word():
    class BySample(Tagger):
        def loss_weight(self, batch):
            return 1

    module, plain, data = BySample(), Tagger(), tagged([6, 1])
    quiet_fitter(max_epochs=1, accumulate_grad_batches=2).fit(module, data)
    plain_loop([data], plain, lambda net, _: sum(map(net.loss, data)) / 2)
    assert_same_weights(module, plain, WITHIN)


def test_gradients_keep_their_size_under_fp16_and_a_resume_is_exact():
    def fit(ckpt_path=None):
        sizes, saver = [], ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)

        def note(fitter):
            sizes.append(float(fitter.model.net.bias.grad.norm()) / 64)

        plugin = MixedPrecision("16-mixed", scaler=torch.amp.GradScaler("cpu", 64))
        callbacks = [saver, {"on_after_backward": note}]
        options = {"accumulate_grad_batches": 2, "plugins": plugin, "callbacks": callbacks}
        fitter = quiet_fitter(max_epochs=1, **options)
        data = [[torch.ones(1, 512, 4), torch.zeros(1, 512, dtype=torch.long)]] * 6
        fitter.fit(Tagger(), data, ckpt_path=ckpt_path)
        return fitter.model, sizes

    unbroken, sizes = fit()
    assert max(sizes[2:]) < 2  # and not 512 times that
    resumed, later = fit("saved/step=1.ckpt")
    assert later == sizes[2:]
    assert_same_weights(resumed, unbroken)

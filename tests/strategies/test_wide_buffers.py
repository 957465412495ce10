"""Under half weights, buffers keep fp32 and still work with half activations."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fitlib.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter, weights
from fitlib_strategies import HalfPrecision
from tests.conformance.conftest import pytest_generate_tests  # noqa: F401

FREQUENCIES = 1 / 1000 ** (torch.arange(4) / 4)
SCHEDULE = torch.linspace(0.9999, 0.99, 4)


class Buffered(nn.Module):
    """Uses a buffer in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", FREQUENCIES.clone(), persistent=False)
        self.register_buffer("schedule", SCHEDULE.clone())
        self.register_buffer("kernel", torch.full((1, 1, 3), 1 / 3))
        self.register_buffer("projection", torch.eye(4) / 3)
        self.register_buffer("table", torch.linspace(0, 1, 32).view(8, 4))
        self.register_buffer("queue", torch.zeros(2, 4))
        self.register_buffer("level", torch.zeros(4))
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, x):
        x = self.first((x - self.table[0]) / self.schedule + self.table[: len(x)])
        x = F.conv1d(x[:, None], self.kernel, padding=1)[:, 0] @ self.projection.T
        positions = torch.arange(len(x), dtype=self.frequencies.dtype, device=x.device)
        x = self.norm(x * torch.outer(positions, self.frequencies).cos())
        if self.training:
            self.queue[[0, 1]] = x[:2].detach()
            self.level = 0.9 * self.level + 0.1 * x[0].detach()
        return self.last(x * (1 - self.schedule).sqrt() * (1 / self.schedule**2))


def buffered():
    torch.manual_seed(0)
    module = Regression()
    module.net = Buffered()
    return module


def half(module):
    HalfPrecision("bf16-true").convert_module(module)
    return module


def test_buffers_keep_their_values_through_training_and_a_resume(on):
    def fit(epochs, **arguments):
        module, fitter = buffered(), on.fitter(max_epochs=epochs, precision="bf16-true")
        fitter.fit(module, loader(), loader(), **arguments)
        return module, fitter

    fit(1)[1].save_checkpoint("first.ckpt")
    (whole, _), (resumed, _) = fit(2), fit(2, ckpt_path="first.ckpt")
    assert_same_weights(resumed, whole)
    assert torch.equal(whole.net.frequencies, FREQUENCIES)
    assert torch.equal(whole.net.schedule, SCHEDULE)
    variance = whole.net.norm.running_var
    assert not torch.equal(variance, variance.bfloat16().float())
    assert whole.net.queue.any()


def test_an_average_and_a_logged_buffer_are_saved_plain(tmp_path):
    def log(fitter):
        fitter.model.log("level", fitter.model.net.schedule.mean(), on_epoch=True)

    saver = ModelCheckpoint(tmp_path, "last", every_n_train_steps=2)
    callbacks = [
        EMAWeightAveraging(),
        LambdaCallback(on_train_batch_end=lambda f, *_: log(f)),
        saver,
    ]
    quiet_fitter(max_steps=2, precision="bf16-true", callbacks=callbacks).fit(buffered(), loader())
    saved = torch.load(saver.best_model_path, weights_only=True)
    assert torch.equal(saved["state_dict"]["net.schedule"], SCHEDULE)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_the_result_is_near_that_of_fp32(precision):
    exact, rounded = buffered(), buffered()
    quiet_fitter(max_epochs=1).fit(exact, loader())
    quiet_fitter(max_epochs=1, precision=precision).fit(rounded, loader())
    assert_same_weights(
        {k: v.float() for k, v in weights(rounded).items()},
        {k: v.float() for k, v in weights(exact).items()},
        0.05,
    )


def test_a_compiled_step_needs_no_break_for_them():
    eager, compiled = buffered(), buffered()
    quiet_fitter(max_steps=2, precision="bf16-true").fit(eager, loader())
    options = {"backend": "aot_eager", "fullgraph": True}
    quiet_fitter(max_steps=2, precision="bf16-true", compile=options).fit(compiled, loader())
    assert_same_weights(compiled, eager, 0.02)


def test_they_are_rounded_only_where_they_meet_a_half_tensor():
    net, ones = half(Buffered()), torch.ones(4).bfloat16()
    assert torch.equal((1 - net.schedule) * ones, (1 - SCHEDULE).bfloat16())
    assert torch.equal(net.schedule.float() * ones, SCHEDULE)
    assert torch.equal(net.schedule.lerp_(ones, 1e-3), SCHEDULE.lerp(ones.float(), 1e-3))
    points = net.table.clone().requires_grad_()
    assert torch.autograd.grad(net.last(points.sin()).sum(), points)[0].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 40)),
        lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        lambda: nn.BatchNorm1d(3, affine=False),
        lambda: nn.LazyBatchNorm1d(),
        lambda: nn.Sequential(torch.jit.script(nn.BatchNorm1d(3))),
    ],
)
def test_torchs_layers_still_update_their_buffers(build):
    layers = []
    for convert, dtype in ((half, torch.bfloat16), (nn.Module.float, torch.float32)):
        torch.manual_seed(0)
        layer = convert(build())
        assert layer((torch.randn(5, 3, 4) + 3).to(dtype)).dtype is dtype
        layers.append([buffer.float() for buffer in layer.buffers()])
    torch.testing.assert_close(*layers, rtol=0, atol=0.02)


def test_a_mask_serves_torchs_attention_in_both_modes():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    layer.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
    inputs = torch.randn(2, 3, 4).bfloat16()
    for training in (True, False):
        ours, plain = (
            to(copy.deepcopy(layer)).train(training) for to in (half, nn.Module.bfloat16)
        )
        with torch.no_grad():
            torch.testing.assert_close(
                ours(inputs, ours.mask), plain(inputs, plain.mask), rtol=0, atol=0.05
            )


def test_they_work_in_a_recomputed_layer_and_in_a_copy_and_are_saved_plain():
    net, file = copy.deepcopy(half(Buffered())), io.BytesIO()
    checkpoint(net, torch.randn(4, 4).bfloat16(), use_reentrant=False).square().sum().backward()
    assert net.first.weight.grad.any()
    torch.save(net.state_dict(), file)
    schedule = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["schedule"]
    assert type(schedule) is torch.Tensor
    assert torch.equal(schedule, SCHEDULE)


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Bert", "T5"])
def test_transformers_give_what_their_own_half_loading_gives(kind, tmp_path):
    library = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = getattr(library, f"{kind}Config")(**sizes, decoder_start_token_id=0)
    heads = {"Llama": "CausalLM", "GPT2": "CausalLM", "Bert": "MaskedLM", "T5": "Seq2SeqLM"}
    auto = getattr(library, f"AutoModelFor{heads[kind]}")
    auto.from_config(config).save_pretrained(tmp_path)
    tokens = torch.randint(32, (1, 300))
    ours, theirs = (
        half(auto.from_pretrained(tmp_path)),
        auto.from_pretrained(tmp_path, dtype="bfloat16"),
    )
    actual, expected = (model(input_ids=tokens, labels=tokens) for model in (ours, theirs))
    assert type(actual.logits) is torch.Tensor
    assert torch.equal(actual.logits, expected.logits)

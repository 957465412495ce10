"""Steps that are captured give the weights and logs of the eager run."""

import dataclasses

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

from fitlib import Callback
from fitlib.callbacks import ModelCheckpoint
from fitlib.tasks import Supervised
from fitlib.testing.suite.toys import assert_same_weights, loader, quiet_fitter
from fitlib_strategies import MixedPrecision
from fitlib_strategies.cuda_graphs import steps
from tests.strategies.cuda_graphs.runs import Noisy, Validated, counts, layers, mostly_replayed


def overflowing():
    """Starts too high, and grows back into overflow again and again."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=4)
    return MixedPrecision("16-mixed", scaler=scaler)


RECIPES = {
    "plain": {},
    "clipped": {"gradient_clip_val": 0.1},
    "clipped by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "accumulated": {"accumulate_grad_batches": 5, "gradient_clip_val": 0.1, "max_epochs": 5},
    "bf16": {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
    "fp16": {"plugins": overflowing, "gradient_clip_val": 0.1, "max_epochs": 4},
    "fp16 accumulated": {"plugins": overflowing, "accumulate_grad_batches": 2, "max_epochs": 6},
    "unchecked": {"on_nonfinite": "ignore", "gradient_clip_val": 0.1},
}


class Gan(Noisy):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.maker = layers(4, 4)

    def losses(self, batch):
        fake = self.maker(torch.randn_like(batch[0]))
        yield (F.softplus(self.net(fake.detach())) + F.softplus(-self.net(batch[0]))).float().mean()
        yield F.softplus(-self.net(fake)).float().mean()

    def training_step(self, batch, batch_idx):
        pairs = zip("dg", self.losses(batch), self.optimizers(), strict=True)
        for name, loss, optimizer in pairs:
            self.minimize(loss, optimizer)
            self.log(name, loss)

    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.net, self.maker)]


class ByHand(Noisy):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with self.toggled_optimizer(optimizer):
            optimizer.zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.1)
            optimizer.step()
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.OneCycleLR(optimizer, 0.05, 60, cycle_momentum=False)]


@pytest.mark.parametrize(
    ("make", "recipe"),
    [(Noisy, name) for name in RECIPES] + [(Gan, name) for name in RECIPES if "fp16" not in name],
)
def test_a_recipe_is_captured_whole(gpu, make, recipe):
    fitter = gpu.compare(make, **RECIPES[recipe])
    assert mostly_replayed(fitter)
    if recipe == "fp16":
        assert fitter.global_step < 44  # of 48 windows


def test_lightnings_manual_calls_are_captured_and_the_scheduler_steps_on(gpu):
    fitter = gpu.compare(ByHand)
    assert mostly_replayed(fitter)
    assert fitter.lr_scheduler_configs[0].scheduler.last_epoch == 24


class Paired(Noisy):
    def configure_optimizers(self):
        return [self.optimizer(part.parameters()) for part in (self.net[:2], self.net[2:])]


class Tagging(Noisy):
    """A mean over the labels that are not ignored."""

    def loss(self, batch):
        scores = self.net(batch[0]) * torch.arange(3, device=self.device)
        labels = torch.where(batch[0][:, 0] > 1, -100, (batch[1][:, 0] > 0).long())
        return F.cross_entropy(scores, labels)


@pytest.mark.parametrize("make", [Paired, Tagging])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_what_a_window_carries_from_batch_to_batch_stays_outside_the_graphs(gpu, make, precision):
    assert mostly_replayed(gpu.compare(make, precision=precision, **RECIPES["accumulated"]))


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 10)),
    "momentum too": lambda o: lr_scheduler.OneCycleLR(o, 0.05, 40),
    "momentum later": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.ConstantLR(o), lr_scheduler.CyclicLR(o, 0.01, 0.05, 5)], [15]
    ),
}


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_any_scheduler_reaches_the_graph(gpu, kind, schedule):
    class Scheduled(Noisy):
        def configure_optimizers(self):
            groups = [{"params": layer.parameters()} for layer in (self.net[:2], self.net[2:])]
            optimizer = self.optimizer(groups)
            return [optimizer], [{"scheduler": SCHEDULES[schedule](optimizer), "interval": "step"}]

    Scheduled.kind = kind
    fitter = gpu.compare(Scheduled, max_epochs=3)
    assert mostly_replayed(fitter)
    assert type(fitter.optimizers[0].param_groups[0]["lr"]) is float


class Counting(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                parameter.sub_(parameter.grad, alpha=group["lr"] / group["count"])


@pytest.mark.parametrize("kind", [Counting, optim.Adagrad, optim.LBFGS])
def test_other_optimizers_step_between_graphs(gpu, kind):
    options = {"max_iter": 2} if kind is optim.LBFGS else {}

    class Other(Noisy):
        def configure_optimizers(self):
            return kind(self.parameters(), 0.05, **options)

    assert mostly_replayed(gpu.compare(Other))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop"])
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_optimizers_without_a_fused_kernel_are_made_capturable(gpu, kind):
    class Other(Noisy):
        def __init__(self):
            super().__init__()
            self.net[0].bias = None  # before batch norm its gradient is rounding noise

        def configure_optimizers(self):
            return getattr(optim, kind)(self.parameters(), 0.01)

    graphed = gpu.fit(Other, "strict")
    assert mostly_replayed(graphed)
    assert_same_weights(graphed.model, gpu.fit(Other, False).model, within=1e-4)


def test_sgd_with_momentum_trains_a_layer_that_thaws_late(gpu):
    class Thawing(Noisy):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(self.global_step >= 7)

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), 0.01, momentum=0.9, dampening=0.5)

    graphed = gpu.fit(Thawing, "strict", max_epochs=3)
    assert mostly_replayed(graphed)
    assert_same_weights(graphed.model, gpu.fit(Thawing, False, max_epochs=3).model, within=1e-5)


def test_an_optimizer_step_of_the_modules_own_may_use_the_step_number(gpu):
    class WarmingUp(Noisy):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.param_groups[0]["lr"] = 0.001 * (1 + self.global_step)
            optimizer.step(closure=optimizer_closure)

    assert mostly_replayed(gpu.compare(WarmingUp))


@pytest.mark.parametrize("make", [Noisy, Gan])
def test_uneven_weights_in_a_window_need_no_further_graphs(gpu, make):
    class Weighted(make):
        def loss_weight(self, batch):
            return float(batch[0].abs().sum())

    fitter = gpu.compare(Weighted, accumulate_grad_batches=3, max_epochs=3)
    assert mostly_replayed(fitter)
    assert counts(fitter).captures <= 4


def test_a_bounded_number_of_shapes_is_captured_and_the_others_run_eagerly(gpu, monkeypatch):
    monkeypatch.setattr(steps, "MOST_GRAPHS", 2)
    data = [batch for size in (3, 4, 5, 6) for batch in loader(size * 6, size)]
    data = [data[n % 4 * 6 + n // 4] for n in range(24)]
    fitter = gpu.compare(Noisy, "strict", data, accumulate_grad_batches=1)
    assert counts(fitter).captures == 2
    assert 12 <= counts(fitter).replayed <= 24


def test_graphs_and_eager_steps_add_to_the_same_gradients(gpu):
    sizes = [4, 4, 4, 5, 4, 6, 4, 5] * 4 + [7, 4, 4, 4, 8, 4, 4, 4, 9]
    data = [next(iter(loader(size + n, size))) for n, size in enumerate(sizes)]
    assert mostly_replayed(gpu.compare(Noisy, "strict", data, accumulate_grad_batches=3))


def test_bad_batches_are_skipped_in_replays(gpu):
    data = list(loader(64))
    data[9][0][0, 0] = torch.nan
    with pytest.warns(UserWarning, match="was skipped"):
        assert mostly_replayed(gpu.compare(Noisy, "strict", data, on_nonfinite="skip"))


@pytest.mark.parametrize("make", [Noisy, Gan])
def test_a_nan_in_a_replay_is_named_by_its_step(gpu, make):
    data = list(loader(64))
    data[9][0][0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"loss .* step 9 \(epoch 0, batch 9\)"):
        gpu.fit(make, "strict", data, log_every_n_steps=50)


class Keeping(Callback):
    """Keeps what batch hooks get, without copying it."""

    def __init__(self):
        self.kept = []

    def on_train_batch_start(self, fitter, module, batch, batch_idx):
        self.kept.append((batch_idx, batch[0]))

    def on_train_batch_end(self, fitter, module, outputs, batch, batch_idx):
        grad = module.net[4].weight.grad.clone()
        self.kept.append((outputs, batch, grad, fitter.callback_metrics["loss"]))

    def on_validation_batch_end(self, fitter, module, outputs, batch, batch_idx):
        self.kept.append(outputs)


def test_batch_hooks_fire_on_every_batch_and_may_keep_what_they_get(gpu):
    class Returning(Noisy):
        def training_step(self, batch):
            batch[0].mul_(2)
            loss = super().training_step(batch, None)
            return {"loss": loss, "doubled": [loss.detach() * batch[1]], "label": 3}

        def validation_step(self, batch):
            return self.net(batch[0]), None

    kept = []
    for flag in (False, "strict"):
        fitter = gpu.fit(Returning, flag, loader(48), loader(32), callbacks=Keeping)
        kept.append(fitter.callbacks[0].kept)
    assert mostly_replayed(fitter)
    assert mostly_replayed(fitter, "validation_step")
    torch.testing.assert_close(*kept, rtol=0, atol=0)


def test_hooks_inside_the_step_are_captured(gpu):
    class Inside(Callback):
        def on_before_zero_grad(self, fitter, module, optimizer):
            module.calls[0] += 1

        def on_before_backward(self, fitter, module, loss):
            module.calls[1] += 1

        def on_after_backward(self, fitter, module):
            module.net[4].weight.grad.mul_(0.5)

        def on_before_optimizer_step(self, fitter, module, optimizer):
            module.calls[2] += 1
            module.log("norm", module.net[4].weight.grad.norm())

    class Counted(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(3))

    fitter = gpu.compare(Counted, callbacks=Inside, plugins=overflowing, max_epochs=4)
    assert mostly_replayed(fitter)
    assert fitter.model.calls.tolist() == [48, 48, fitter.global_step]


def test_evaluation_is_captured(gpu):
    fitter = gpu.compare(Validated, "strict", loader(48), loader(50), val_check_interval=0.5)
    assert mostly_replayed(fitter)
    assert mostly_replayed(fitter, "validation_step")

    class Predicting(Validated):
        def forward(self, batch):
            return self.net(batch[0])

    module, fitter = Predicting(), gpu.fitter("strict")
    results = [
        (f.validate(module, loader(50), verbose=False), f.predict(module, loader(50)))
        for f in (gpu.fitter(False), fitter)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert mostly_replayed(fitter, "predict_step")


@dataclasses.dataclass
class Pair:
    inputs: dict
    targets: torch.Tensor


def test_batches_may_be_nested_and_python_values_in_them_choose_the_graph(gpu):
    class Nested(Noisy):
        def loss(self, batch):
            return batch.inputs["factor"] * super().loss((batch.inputs["x"], batch.targets))

    data = [Pair({"x": x, "factor": 1 + n % 2}, y) for n, (x, y) in enumerate(loader(64))]
    fitter = gpu.compare(Nested, "strict", data)
    assert mostly_replayed(fitter)
    assert counts(fitter).captures == 2


class Annealed(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = lr_scheduler.CosineAnnealingLR(optimizer, 30)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def saver():
    return ModelCheckpoint("saved", "{step}", every_n_train_steps=9, save_top_k=-1)


@pytest.mark.parametrize(
    ("make", "recipe"),
    [(Annealed, "clipped"), (Annealed, "fp16 accumulated"), (Gan, "clipped"), (Gan, "accumulated")],
)
def test_a_resumed_run_ends_like_the_unbroken_one(gpu, make, recipe):
    options = RECIPES[recipe] | {"val": loader(20) if make is Annealed else None}
    unbroken = gpu.compare(make, callbacks=saver, **options)
    resumed = gpu.fit(make, "strict", ckpt_path="saved/step=9-v1.ckpt", callbacks=saver, **options)
    assert counts(resumed).replayed > 5
    assert_same_weights(resumed.model, unbroken.model)


def test_a_checkpoint_holds_the_optimizer_that_the_user_built(gpu):
    class Stock(Noisy):
        def configure_optimizers(self):
            return optim.AdamW(self.parameters(), 0.01)

    gpu.fit(Stock, "strict", callbacks=saver)
    (saved,) = torch.load("saved/step=9.ckpt")["optimizer_states"]
    assert saved["param_groups"] == Stock().configure_optimizers().state_dict()["param_groups"]
    on_the_cpu = quiet_fitter(max_epochs=2, callbacks=saver())
    on_the_cpu.fit(Stock(), loader(48), ckpt_path="saved/step=9.ckpt")
    assert on_the_cpu.optimizers[0].state_dict()["state"][0]["step"] == 24


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch hides it, unless it is an error
@pytest.mark.filterwarnings("ignore:TensorFloat32")
@pytest.mark.parametrize("make", [Validated, Gan])
def test_graphs_hold_compiled_steps(gpu, make):
    options = {} if gpu.real else {"backend": "aot_eager"}
    val = loader(32) if make is Validated else None
    fitter = gpu.compare(make, "strict", None, val, compile=options | {"dynamic": False})
    assert mostly_replayed(fitter)


def test_a_transformer_is_captured(gpu):
    class Attending(Noisy):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(7, 64)
            self.net = nn.TransformerEncoderLayer(64, 2, 32, batch_first=True)

        def loss(self, batch):
            logits = self.net(self.words(batch)) @ self.words.weight.T
            return F.cross_entropy(logits.flatten(0, 1), batch.flip(1).flatten())

    data = list(torch.randint(7, (12, 2, 8)))
    assert mostly_replayed(gpu.compare(Attending, "strict", data, precision="bf16-mixed"))


def test_the_code_of_a_large_package_is_followed_only_as_far_as_the_model_goes(gpu):
    from transformers import BertConfig, BertForMaskedLM

    class Masked(Noisy):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8}
            self.net = BertForMaskedLM(
                BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
            )

        def loss(self, batch):
            return self.net(batch, labels=batch).loss

    assert mostly_replayed(gpu.compare(Masked, "strict", list(torch.randint(7, (8, 2, 4)))))


def test_a_ready_made_task_is_captured(gpu):
    def make():
        return Supervised(
            layers(), nn.MSELoss(), lambda weights: optim.SGD(weights, 0.125, fused=True)
        )

    fitter = gpu.compare(make, "strict", None, loader(32))
    assert mostly_replayed(fitter)
    assert mostly_replayed(fitter, "validation_step")

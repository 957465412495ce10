"""Weight averaging, the accumulation schedule, freezing and the prediction writer."""

import copy
import json
import os
import weakref

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.data import DataLoader

from fitlib.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    PredictionWriter,
    UnfreezeSchedule,
    WeightAveraging,
)
from fitlib.testing.suite.oracle import WITHIN, chunks, mse, plain_loop
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
    samples,
    weights,
)
from tests.checks import SGD, assert_resumes_exactly, seeded


def plain_average(windows, due, **options):
    net, steps = network(), iter(range(len(windows)))
    average = AveragedModel(net, **options)
    plain_loop(windows, net, after_step=lambda: due(next(steps)) and average.update_parameters(net))
    return average.module, net


def saved(path, key):
    return {name.removeprefix("net."): value for name, value in torch.load(path)[key].items()}


@pytest.mark.parametrize(
    ("options", "due"),
    [
        ({}, range(9)),
        ({"update_every_n_steps": 2, "update_starting_at_step": 3}, [4, 6, 8]),
        ({"update_starting_at_epoch": 1, "device": "cpu"}, range(3, 9)),
    ],
)
def test_the_average_validates_is_saved_and_stays_while_training_is_undisturbed(on, options, due):
    module, callbacks = Regression(), [EMAWeightAveraging(decay=0.7, **options)]
    callbacks.append(ModelCheckpoint(".", save_last=True))
    fitter = on.fitter(max_epochs=3, accumulate_grad_batches=2 // on.ranks, callbacks=callbacks)
    fitter.fit(module, loader(24), loader(7))
    fitter.save_checkpoint("after.ckpt")

    windows = chunks(list(loader(24)), 2) * 3
    average, trained = plain_average(windows, due.__contains__, avg_fn=get_ema_avg_fn(0.7))
    assert_same_weights(module.net, average, within=WITHIN)
    expected = mse(average, samples(7).tensors).item()
    assert fitter.callback_metrics["val_loss"].item() == pytest.approx(expected, abs=WITHIN)
    for path in ("last.ckpt", "after.ckpt"):
        assert_same_weights(Regression.load_from_checkpoint(path).net, average, within=WITHIN)
        assert_same_weights(move(saved(path, "current_model_state")), trained, within=WITHIN)


def move(state):
    return {name: value.cpu() for name, value in state.items()}


@pytest.mark.parametrize(
    "start", [{"update_starting_at_step": 99}, {"update_starting_at_epoch": 9}]
)
def test_an_average_that_has_not_begun_leaves_the_weights_alone(start):
    module, fitter = Regression(), quiet_fitter(max_epochs=2, callbacks=EMAWeightAveraging(**start))
    fitter.fit(module, loader(), loader())
    fitter.save_checkpoint("a.ckpt")
    trained = plain_loop(chunks(list(loader()), 1) * 2)
    assert_same_weights(module.net, trained)
    assert_same_weights(saved("a.ckpt", "state_dict"), trained)
    assert fitter.callback_metrics["val_loss"].item() == pytest.approx(
        mse(trained, samples().tensors).item()
    )


class EachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize("options", [{}, {"avg_fn": get_ema_avg_fn(0.6)}])
def test_a_subclass_may_average_by_epoch(options):
    module = Regression()
    quiet_fitter(max_steps=14, callbacks=EachEpoch(**options)).fit(module, loader())
    windows = chunks(list(loader()), 1) * 3  # the fourth epoch is cut short
    expected, _ = plain_average(windows, lambda step: step % 4 == 3, **options)
    assert_same_weights(module.net, expected, within=WITHIN)


class TwoParts(Regression):
    """Has batch norm, tied weights, dropout and a scheduler."""

    def __init__(self, scheduler=None, only_trainable=True):
        super().__init__()
        self.backbone = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.backbone.append(nn.Linear(4, 4, bias=False))[2].weight = self.backbone[0].weight
        self.net, self.scheduler, self.only_trainable = network(0.2), scheduler, only_trainable

    def forward(self, inputs):
        return self.net(self.backbone(inputs))

    def configure_optimizers(self):
        optimizer = SGD(
            [p for p in self.parameters() if p.requires_grad or not self.only_trainable]
        )
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]


@pytest.mark.parametrize("use_buffers", [True, False])
def test_the_average_resumes_exactly(on, use_buffers):
    def build():
        average = EMAWeightAveraging(None, use_buffers, 0.8, update_starting_at_step=1)
        return TwoParts(), [loader(16, shuffle=True), loader(8)], [average]

    assert_resumes_exactly(on, build, every=1 if use_buffers else 5, val_check_interval=0.5)


def test_a_finished_run_goes_on_from_the_trained_weights():
    def train(steps, ckpt_path=None):
        torch.manual_seed(0)
        module, callbacks = TwoParts(), [EMAWeightAveraging(decay=0.8)]
        fitter = quiet_fitter(max_steps=steps, callbacks=callbacks)
        fitter.fit(module, loader(), loader(), ckpt_path=ckpt_path)
        fitter.save_checkpoint("end.ckpt")
        return module

    train(6)
    assert_same_weights(train(11, "end.ckpt"), train(11))


@pytest.mark.parametrize("use_buffers", [True, False])
def test_buffers_are_averaged_on_request(use_buffers):
    module, seen = TwoParts(), []
    hooks = {"on_window_end": lambda _: seen.append(module.backbone[1].running_mean.clone())}
    quiet_fitter(max_epochs=1, callbacks=[hooks, WeightAveraging(None, use_buffers)]).fit(
        module, loader()
    )
    expected = torch.stack(seen).mean(0) if use_buffers else seen[-1]
    torch.testing.assert_close(module.backbone[1].running_mean, expected)
    assert module.backbone[1].num_batches_tracked == 4


def test_an_average_of_16_bit_weights_still_moves():
    fitter = quiet_fitter(max_epochs=5, precision="bf16-true", callbacks=EMAWeightAveraging())
    first, module = [], Regression()
    module.on_window_end = lambda: first.append(module.net[0].weight.detach().float())
    fitter.fit(module, loader())
    fitter.save_checkpoint("a.ckpt")
    expected = first[0]
    for each in first[1:]:
        expected = 0.999 * expected + 0.001 * each
    assert (expected - first[0]).abs().max() > 1e-3
    torch.testing.assert_close(saved("a.ckpt", "state_dict")["0.weight"], expected)


def test_an_error_in_validation_leaves_the_trained_weights():
    def fail(fitter):
        raise KeyError

    module, callbacks = Regression(), [EMAWeightAveraging(), {"on_validation_batch_end": fail}]
    with pytest.raises(KeyError):
        quiet_fitter(max_epochs=1, num_sanity_val_steps=0, callbacks=callbacks).fit(
            module, loader(), loader()
        )
    assert_same_weights(module.net, plain_loop(chunks(list(loader()), 1)))


@pytest.mark.parametrize("callback", [EMAWeightAveraging(), UnfreezeSchedule({"net": 1})])
def test_a_strategy_that_shards_parameters_is_refused(callback):
    fitter = quiet_fitter(strategy="fsdp", accelerator="cpu", max_steps=1, callbacks=callback)
    with pytest.raises(ValueError, match="whole parameters, which FSDPStrategy shards"):
        callback.setup(fitter, Regression(), "fit")


def test_the_accumulation_schedule_sets_each_epochs_windows(on):
    module = Regression()
    fitter = on.fitter(max_epochs=4, callbacks=GradientAccumulationScheduler({1: 3, 3: 2}))
    fitter.fit(module, loader(38))

    windows = [each for size in (1, 3, 3, 2) for each in chunks(list(loader(38)), size * on.ranks)]
    assert_same_weights(module.net, plain_loop(windows), within=WITHIN)
    assert fitter.global_step == len(windows)
    assert fitter.accumulate_grad_batches == 1


def test_the_accumulation_schedule_resumes_exactly(on):
    def build():
        schedule = GradientAccumulationScheduler({0: 3, 1: 2})
        return Regression(dropout=0.2), [loader(30, shuffle=True)], [schedule]

    assert_resumes_exactly(on, build)


def test_bad_settings_are_refused():
    for build, words in [
        (lambda: GradientAccumulationScheduler({0: 0}), r"scheduling\[0\]=0"),
        (lambda: GradientAccumulationScheduler(4), "must map epochs"),
        (lambda: EMAWeightAveraging(decay=999), "from 0 to 1"),
        (lambda: PredictionWriter("out.csv"), "must end in .jsonl"),
        (lambda: UnfreezeSchedule(["net"]), "must name submodules"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            build()
    for callbacks, words in [
        (GradientAccumulationScheduler({0: 2}), "both set the window"),
        (UnfreezeSchedule({"3": 1}), 'no submodule "3".*Did you mean "net.3"'),
        (BackboneFinetuning(), "no submodule named backbone"),
        ([EMAWeightAveraging(), WeightAveraging()], "more than one"),
    ]:
        fitter = quiet_fitter(max_steps=1, accumulate_grad_batches=2, callbacks=callbacks)
        with pytest.raises(ValueError, match=words):
            fitter.fit(Regression(), loader())


def test_unfreezing_is_that_of_a_plain_loop(on):
    module = Regression()
    schedule = UnfreezeSchedule({"net.0": 1, "net": 0})
    on.fitter(max_epochs=2, callbacks=schedule).fit(module, loader(24))

    net, windows = network(), chunks(list(loader(24)), on.ranks)
    optimizer = SGD(net.parameters())
    for trainable in (False, True):
        net[0].requires_grad_(trainable)
        plain_loop(windows, net, optimizer=optimizer)
    assert_same_weights(module.net, net, within=WITHIN)


@pytest.mark.parametrize("train_bn", [False, True])
def test_frozen_layers_keep_their_weights_and_statistics(train_bn):
    module = TwoParts()
    before, schedule = weights(module.backbone), UnfreezeSchedule({"backbone": None}, train_bn)
    quiet_fitter(max_epochs=2, callbacks=schedule).fit(module, loader())
    moved = {
        n for n, value in weights(module.backbone).items() if not torch.equal(value, before[n])
    }
    assert moved == {name for name in before if train_bn and name.startswith("1.")}


@pytest.mark.filterwarnings("ignore")  # Lightning has advice on workers and on GPUs
def test_the_backbone_trains_as_under_lightning():
    import lightning
    from lightning.pytorch.callbacks import BackboneFinetuning as Theirs

    class Twin(lightning.LightningModule):
        def __init__(self, ours):
            super().__init__()
            self.backbone, self.net = copy.deepcopy(ours.backbone), copy.deepcopy(ours.net)

        def training_step(self, batch):
            return F.mse_loss(self.net(self.backbone(batch[0])), batch[1])

        def configure_optimizers(self):
            return SGD([p for p in self.parameters() if p.requires_grad])

    ours = TwoParts()
    ours.net[2].p, ours.backbone[2] = 0, nn.Tanh()
    twin, options = Twin(ours), {"unfreeze_backbone_at_epoch": 1, "backbone_initial_ratio_lr": 0.3}
    fitter = quiet_fitter(max_epochs=5, callbacks=BackboneFinetuning(**options))
    fitter.fit(ours, list(loader()))
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", callbacks=Theirs(**options), **off)
    trainer.fit(twin, loader())
    assert [group["lr"] for group in fitter.optimizers[0].param_groups] == [0.1, 0.1]
    assert_same_weights(ours, twin, within=1e-6)


class AddsAGroup(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


SCHEDULERS = {
    "lambda": lambda each: schedulers.LambdaLR(each, lambda step: 0.9**step),
    "cycle": lambda each: schedulers.OneCycleLR(each, 0.1, total_steps=20),
    "chain": lambda each: schedulers.SequentialLR(
        each, [schedulers.LinearLR(each), schedulers.CosineAnnealingLR(each, 20)], [6]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_new_group_follows_the_scheduler(name):
    fitter = quiet_fitter(max_epochs=3, callbacks=AddsAGroup())
    fitter.fit(TwoParts(SCHEDULERS[name]), loader())
    first, second = (group["lr"] for group in fitter.optimizers[0].param_groups)
    assert second == pytest.approx(first / 10)


@pytest.mark.parametrize("kind", ["group", "backbone", "schedule"])
def test_unfreezing_resumes_exactly(on, kind):
    def build():
        callback = {
            "group": AddsAGroup(),
            "backbone": BackboneFinetuning(1),
            "schedule": UnfreezeSchedule({"backbone": 1}),
        }[kind]
        scheduler = SCHEDULERS["lambda" if kind == "schedule" else "cycle"]
        return TwoParts(scheduler), [loader(16, shuffle=True)], [callback]

    assert_resumes_exactly(on, build, every=3, max_epochs=3)


class Describing(Regression):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        words = [f'ü "{int(number)}"\n' for number in batch]
        return {"word": words, "pair": (batch, batch[:, None].expand(-1, 2).bfloat16())}


def test_predictions_are_written_in_order_as_json_lines(on):
    fitter = on.fitter(callbacks=PredictionWriter("new folder/out [1].jsonl"))
    loaders = [DataLoader(range(101), 2), DataLoader(range(1), 2)]
    assert fitter.predict(Describing(), loaders, return_predictions=False) is None

    assert sorted(os.listdir("new folder")) == ["out [1]-0.jsonl", "out [1]-1.jsonl"]
    for index, count in enumerate([101, 1]):
        found = pd.read_json(f"new folder/out [1]-{index}.jsonl", lines=True).to_dict("records")
        assert found == [{"word": f'ü "{i}"\n', "pair": [i, [i, i]]} for i in range(count)]


def test_the_writer_keeps_no_prediction_in_memory_and_a_failure_keeps_the_old_file():
    alive = []

    class Counting(Regression):
        def predict_step(self, batch, batch_idx):
            assert sum(each() is not None for each in alive) <= 1
            outputs = batch * 1.5 if batch_idx < 20 else object()
            alive.extend([weakref.ref(outputs)] if batch_idx < 20 else [])
            return outputs

    fitter = quiet_fitter(callbacks=PredictionWriter("out.jsonl"))
    fitter.predict(Counting(), DataLoader(range(40), 2), return_predictions=False)
    with pytest.raises(TypeError, match="no item for each sample"):
        fitter.predict(Counting(), DataLoader(range(50), 2), return_predictions=False)
    assert os.listdir() == ["out.jsonl"]
    with open("out.jsonl") as file:
        assert list(map(json.loads, file)) == [1.5 * i for i in range(40)]

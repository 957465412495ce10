"""Freezing and thawing give the weights of a plain loop, and resume exactly."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedulers

from fitlib.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    UnfreezeSchedule,
)
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    loader,
    network,
    quiet_fitter,
    weights,
)
from tests.callbacks.two_parts import TwoParts
from tests.checks import SGD, assert_resumes_exactly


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


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="must name submodules"):
        UnfreezeSchedule(["net"])
    for callback, words in [
        (UnfreezeSchedule({"3": 1}), 'no submodule "3".*Did you mean "net.3"'),
        (BackboneFinetuning(), "no submodule named backbone"),
    ]:
        with pytest.raises(ValueError, match=words):
            quiet_fitter(max_steps=1, callbacks=callback).fit(Regression(), loader())


def by_size(module, optimizer=SGD):
    return [optimizer([p for p in module.parameters() if (p.dim() > 1) == big]) for big in (1, 0)]


#: Ways to write `configure_optimizers` that all mean one SGD over the whole module.
BUILDS = {
    "all": lambda module: SGD(module.parameters()),
    "named": lambda module: SGD(module.named_parameters()),
    "backbone first": lambda module: SGD(
        [{"params": part.parameters()} for part in (module.backbone, module.net)]
    ),
    "by size": lambda module: SGD([{"params": group} for group in by_size(module, list)]),
}


def built(build, scheduler=None):
    class Built(TwoParts):
        def configure_optimizers(self):
            optimizer = build(self)
            if scheduler is None:
                return optimizer
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": "step"}]

    module = Built()
    module.net[2].p = 0
    return module


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("kind", ["backbone", "scheduled"])
def test_thawed_layers_get_their_rate_however_the_optimizer_was_built(name, kind):
    def train(build):
        module = built(build, SCHEDULERS["lambda"] if kind == "scheduled" else None)
        callback = AddsAGroup() if kind == "scheduled" else BackboneFinetuning(1, train_bn=False)
        quiet_fitter(max_epochs=3, callbacks=callback).fit(module, loader())
        return module

    expected = train(lambda module: SGD([p for p in module.parameters() if p.requires_grad]))
    assert_same_weights(train(BUILDS[name]), expected, within=1e-6)


def test_a_backbone_that_two_optimizers_share_keeps_their_options_and_proportion():
    class Two(TwoParts):
        automatic_optimization = False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.minimize(self.loss(batch), optimizer)

        def configure_optimizers(self):
            big, small = by_size(self, list)
            return torch.optim.SGD(big, 0.1, weight_decay=0.5), torch.optim.Adam(small, 0.01)

    module, fitter = Two(), quiet_fitter(max_epochs=3, callbacks=BackboneFinetuning(1))
    fitter.fit(module, loader())
    groups = {p: g for o in fitter.optimizers for g in o.param_groups for p in g["params"]}
    layers = (module.net[0], module.backbone[0])
    rates = [groups[p]["lr"] for layer in layers for p in (layer.weight, layer.bias)]
    assert rates == pytest.approx([0.1, 0.01, 0.02, 0.002])
    assert groups[module.backbone[0].weight]["weight_decay"] == 0.5


@pytest.mark.parametrize("name", ["by size", "backbone first"])
def test_groups_that_the_thaw_has_changed_resume_exactly(on, name):
    def build():
        module = built(BUILDS[name], SCHEDULERS["cycle"])
        return module, [loader(16, shuffle=True)], [BackboneFinetuning(1)]

    assert_resumes_exactly(on, build, every=3, max_epochs=3)

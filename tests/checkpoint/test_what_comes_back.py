"""All that training has changed comes back, with no hook to write, and nothing happens twice."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from fitlib import Callback, FitDataModule, seed_everything
from fitlib.callbacks import EMAWeightAveraging, ModelCheckpoint
from fitlib.testing.suite.noisy import SaveEverywhere
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from fitlib_strategies import CheckpointError, DDPStrategy
from tests.checkpoint.runs import plain_weights
from tests.checks import also_sharded, assert_resumes_exactly
from tests.on_ranks import WHOLE


def assert_exact(on, kind, every=1, **options):
    """Resume from files of all points, and from a run that its limit has ended in mid-epoch."""
    options = {"max_epochs": 3} | options
    unbroken = assert_resumes_exactly(
        on, lambda: (kind(), [loader(8 * on.ranks), loader(4)], []), every, **options
    )
    for second_call in (False, True):
        seed_everything(0, verbose=False)
        module, data = kind(), [loader(8 * on.ranks), loader(4)]
        fitter = on.fitter(max_steps=3, **options)
        fitter.fit(module, *data)
        fitter.save_checkpoint("cut.ckpt")
        if second_call:
            fitter.max_steps = -1
            fitter.fit(module, *data)
        else:
            on.fitter(**options).fit(module := kind(), *data, ckpt_path="cut.ckpt")
        assert_same_weights(module, unbroken)
    return unbroken


class Annealed(Regression):
    def __init__(self, temperature=1.0):
        super().__init__(dropout=0.5)
        self.temperature, self.total, self.best, self.starts = temperature, 0, None, 0

    def on_fit_start(self):
        self.net[0].bias.data *= 0.5

    def on_train_start(self):
        self.starts += 1
        self.luck = torch.rand(3)  # no checkpoint holds it

    def on_train_epoch_start(self):
        self.temperature *= 0.5
        self.factors = [self.temperature, self.luck.sum().item()]

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.total = self.total + loss.detach()
        self.net[2].p *= 0.9
        return loss * sum(self.factors) / (self.starts + self.total + (self.best or 0))

    def on_validation_epoch_end(self):
        if not self.fitter.sanity_checking:
            self.best = np.float32(self.global_step)

    def on_train_epoch_end(self):
        self.total = self.total * 0.5


def test_plain_numbers_of_the_module_and_its_layers(on):
    module = assert_exact(on, Annealed, every=on.ranks)
    assert (module.temperature, module.starts, module.best) == (0.125, 1, 6)


class Staged(Regression):
    def __init__(self):
        super().__init__(dropout=0.5)
        self.net[0].requires_grad_(False)

    def on_window_end(self):
        if self.global_step == 1:
            self.net[0].requires_grad_(True)
            self.net[3].bias.requires_grad_(False)
            self.net[2].eval()


@also_sharded
def test_what_is_frozen_and_the_modes(on):
    module = assert_exact(on, Staged, every=on.ranks**2)
    assert [layer.training for layer in module.net] == [True, True, False, True]


class Thawing(Regression):
    def on_train_start(self):
        self.optimizers().add_param_group({"params": [self.net[0].bias], "lr": 0.03})

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": [self.net[0].weight], "lr": 0.02})
        for state in self.optimizers().state.values():
            state["momentum_buffer"].mul_(0.5)

    def on_train_epoch_end(self):
        for state in self.optimizers().state.values():
            state["momentum_buffer"].add_(0.1)
        self.optimizers().param_groups[0]["lr"] *= 0.5

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[3].parameters(), 0.1, momentum=0.9)


def test_what_hooks_do_to_the_optimizer(on):
    assert_exact(on, Thawing, every=on.ranks)


class Merging(nn.Linear):
    """Folds an adapter into its weight for evaluation, as LoRA layers do."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data *= 0.5 if mode else 2
        self.merged = not mode
        return super().train(mode)


def test_a_layer_that_changes_its_weights_with_its_mode(on):
    def build():
        module = Regression()
        module.net[3] = Merging(8, 1)
        return module

    assert_exact(on, build, every=on.ranks)


@pytest.mark.parametrize(
    ("to_eval", "to_train"),
    [
        ("on_validation_start", "on_validation_end"),
        ("on_validation_model_eval", "on_validation_model_train"),
        ("on_validation_start", "on_train_epoch_start"),
    ],
)
def test_a_schedule_free_optimizer(to_eval, to_train):
    from schedulefree import AdamWScheduleFree

    class Swapping(Regression):
        def on_train_start(self):
            self.optimizers().train()

        def on_train_end(self):
            self.optimizers().eval()

        def configure_optimizers(self):
            return AdamWScheduleFree(self.parameters(), 0.05)

    setattr(Swapping, to_train, Swapping.on_train_start)
    setattr(Swapping, to_eval, Swapping.on_train_end)
    assert_exact(WHOLE[0], Swapping)


class Shrinking(Regression):
    """Its closing hooks change the weights, and a list that only its saving hooks know."""

    def __init__(self):
        super().__init__()
        self.history = []

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 + len(self.history))

    def on_train_epoch_end(self):
        self.history.append(self.current_epoch)
        self.net[3].bias.data *= 0.5

    def on_train_end(self):
        self.net[0].bias.data += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = list(checkpoint["history"])


def test_closing_hooks_count_once_and_the_file_has_the_weights_as_fit_left_them(on):
    assert_exact(on, Shrinking, every=4)
    module, fitter = Shrinking(), on.fitter(max_steps=1)
    fitter.fit(module, loader())
    fitter.save_checkpoint("left.ckpt")
    loaded = Shrinking.load_from_checkpoint("left.ckpt", weights_only=True)
    assert_same_weights(loaded, module)
    assert loaded.history == [0]
    assert set(torch.load("left.ckpt")["fitlib"]["weights"]) == {"net.0.bias", "net.3.bias"}


def test_a_tensor_that_is_trained_outside_the_state_dict(on):
    class Entropy(Regression):
        def __init__(self):
            super().__init__()
            self.log_alpha = torch.randn(1, requires_grad=True)

        def loss(self, batch):
            return super().loss(batch) * self.log_alpha.exp().sum().to(self.device)

        def configure_optimizers(self):
            return torch.optim.Adam([*self.parameters(), self.log_alpha], 0.1)

    assert_exact(on, Entropy, every=4)


class Positions(nn.Module):
    """Builds a table when it first needs one, and notes its length."""

    length, table, wrap = 0, None, staticmethod(torch.clone)

    def forward(self, inputs):
        if inputs.shape[1] > self.length:
            self.length = inputs.shape[1]
            self.table = self.wrap(torch.arange(self.length, device=inputs.device))
        return inputs + self.table[-1] / 100


class PositionsInAList(Positions):
    wrap = list


class Stretching(nn.Module):
    """Replaces a buffer by one of the same shape, as dynamic rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.ones(8), persistent=False)
        self.calls, self.longest_cached = 0, 1

    def forward(self, inputs):
        self.calls += self.training
        if self.calls > 2 * self.longest_cached:
            self.longest_cached, self.scales = self.calls, self.scales / 2
        return inputs * self.scales


@pytest.mark.parametrize("kind", [Positions, PositionsInAList, Stretching])
def test_a_layer_that_notes_what_it_has_built(on, kind):
    def build():
        module = Regression()
        module.net[1] = kind()
        return module

    assert_exact(on, build, every=7)


def test_a_number_comes_back_whatever_its_name_and_a_note_with_its_tensor(on):
    class Caching(Regression):
        cache_hits, is_cached, table = 0, False, None

        def on_train_epoch_start(self):
            self.offsets = [self.table.sum().item() if self.is_cached else 0]

        def training_step(self, batch, batch_idx):
            self.cache_hits += self.is_cached
            if not self.is_cached:
                self.is_cached, self.table = True, torch.rand(3, device=self.device)
            return self.loss(batch) * self.table.sum() / (1 + self.cache_hits + self.offsets[0])

    assert assert_exact(on, Caching, every=5).cache_hits == 5


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_counter_that_rises_at_the_start_rises_once(on, as_tensor):
    class Starting(Regression):
        def __init__(self):
            super().__init__()
            self.classes = self.starts = self.net[0].offset = torch.tensor(0.0) if as_tensor else 0

        def setup(self, stage):
            self.starts, self.setups = self.starts + 1, getattr(self, "setups", 0) + 1
            if not hasattr(self, "names"):
                self.names, self.classes = ["cat", "dog"], 2
            self.share = 1 / self.classes

        def on_fit_start(self):
            self.starts, self.net[0].offset = self.starts + 1, self.net[0].offset + 10

        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (self.starts + self.setups + self.net[0].offset)

    assert assert_exact(on, Starting, every=9).starts == 2


@pytest.mark.several_ranks
def test_each_rank_gets_its_own_state(on):
    class Tally:
        def __init__(self):
            super().__init__()
            self.seen, self.total = [], 0

        def note(self, batch):
            self.seen.append(batch.item())
            self.total += batch.item()

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    class Counter(Tally, Callback):
        def on_train_batch_start(self, fitter, module, batch, batch_idx):
            self.note(batch)

    class Data(Tally, FitDataModule):
        def train_dataloader(self):
            return list(torch.tensor([[1], [100]]))

        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.note(batch)
            return batch

    class Summing(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))
            self.seen = []

        def training_step(self, batch):
            self.total += batch
            self.seen.append(batch.item())
            return self(torch.ones(4)).sum()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = self.seen

        def on_load_checkpoint(self, checkpoint):
            self.seen = list(checkpoint["seen"])

    for epochs in (1, 2, 3):
        parts = Summing(), Counter(), Data()
        callbacks = [parts[1], ModelCheckpoint("saved", save_last=True)]
        strategy = DDPStrategy(broadcast_buffers=False)
        fitter = on.fitter(strategy=strategy, max_epochs=epochs, callbacks=callbacks)
        fitter.fit(parts[0], parts[2], ckpt_path="last")
    mine = (1, 100)[on.rank]
    assert [(part.seen, part.total) for part in parts] == [([mine] * 3, 3 * mine)] * 3


def test_an_epoch_that_was_asked_to_end_stays_ended(on):
    class Short(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx, self.global_rank) == (0, 1, 0) else None

    def build():
        return Short(), [loader(16 * on.ranks)], []

    assert_resumes_exactly(on, build, accumulate_grad_batches=2)


def test_without_the_average_training_goes_on_from_the_trained_weights():
    saver = SaveEverywhere(["on_window_end"])
    first = quiet_fitter(max_steps=5, callbacks=[EMAWeightAveraging(decay=0.9), saver])
    first.fit(Regression(), loader())
    first.save_checkpoint("end.ckpt")
    for path in (saver.paths[2], "end.ckpt"):
        quiet_fitter(max_steps=8).fit(module := Regression(), loader(), ckpt_path=path)
        assert_same_weights(module, plain_weights(8))


def test_a_module_that_has_trained_further_goes_back_to_the_checkpoint():
    def train(module, path=None, **options):
        seed_everything(0, verbose=False)
        quiet_fitter(max_epochs=3, **options).fit(module, loader(), loader(4), ckpt_path=path)
        return module

    saver = SaveEverywhere(["on_window_end"])
    used = train(Annealed(), callbacks=[saver])
    assert_same_weights(train(used, saver.paths[5]), train(Annealed()))


def test_functions_in_schedulers_and_groups_come_from_the_code(on):
    class Shaped(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer):
            self.shapes = [lambda step: 0.1 / (1 + step)]
            super().__init__(optimizer)

        def get_lr(self):
            return [self.optimizer.param_groups[0]["limit"](self.shapes[0](self.last_epoch))]

    class Functional(Regression):
        def configure_optimizers(self):
            group = {"params": self.parameters(), "limit": lambda rate: max(rate, 0.04)}
            optimizer = torch.optim.SGD([group], 0.1)
            return [optimizer], [Shaped(optimizer)]

    assert_exact(on, Functional, every=5)


def test_a_masked_array_never_comes_back_without_its_mask():
    class Masking(Callback):
        scores = np.ma.array([1.0, 2.0], mask=[False, True])

        def state_dict(self):
            return {"scores": self.scores}

        def load_state_dict(self, state):
            self.loaded = state["scores"]

    with pytest.warns(UserWarning, match="MaskedArray object, so resuming will need weights_only"):
        quiet_fitter(max_steps=1, callbacks=[Masking(), ModelCheckpoint("saved")]).fit(
            Regression(), loader()
        )
    fitter = quiet_fitter(max_steps=2, callbacks=(callback := Masking()))
    fitter.fit(Regression(), loader(), ckpt_path="saved", weights_only=False)
    assert callback.loaded.tolist() == [1.0, None]


def test_state_that_could_never_come_back_is_refused_by_the_first_save():
    class Ramp(Callback):
        def state_dict(self):
            return {"shape": lambda step: step}

    fitter = quiet_fitter(max_epochs=5, callbacks=[Ramp(), ModelCheckpoint("saved")])
    with pytest.raises(CheckpointError, match=r'\["callbacks"\]\[".*Ramp"\] holds a function'):
        fitter.fit(Regression(), loader())
    assert (fitter.current_epoch, os.listdir("saved")) == (0, [])
    fitter.save_checkpoint("weights.ckpt", weights_only=True)
    assert_same_weights(Regression.load_from_checkpoint("weights.ckpt"), plain_weights(4))

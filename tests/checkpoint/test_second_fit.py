"""A second call of one Fitter: it goes on from memory, or on another module begins a new run."""

import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset, random_split

from fitlib import FitDataModule, Fitter, seed_everything
from fitlib.callbacks import BackboneFinetuning, EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from fitlib.testing.suite.noisy import Changing
from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import (
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
    samples,
    weights,
)
from fitlib_strategies import CheckpointError
from tests.callbacks.two_parts import TwoParts
from tests.checkpoint.runs import Scored, plain_weights, step_of
from tests.checks import also_sharded


def writing(**options):
    return Fitter(accelerator="cpu", enable_progress_bar=False, log_every_n_steps=1, **options)


def files():
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in Path().rglob("*") if p.is_file()}


def once_at(step, act):
    left = [act]

    def hook(fitter):
        if fitter.global_step == step and left and not fitter.sanity_checking:
            left.pop()()

    return hook


def fail():
    raise KeyError("once")


@also_sharded
def test_a_higher_limit_ends_like_the_unbroken_run(on):
    class Closing(Regression):
        def on_train_epoch_end(self):
            self.optimizers().param_groups[0]["lr"] *= 0.5

    def train(*limits):
        seed_everything(0, verbose=False)
        module, fitter = Closing(dropout=0.3), on.fitter(max_epochs=9)
        for fitter.max_steps in limits:
            fitter.fit(module, loader(shuffle=True), loader(5))
            torch.rand(())
            fitter.test(module, loader(4), verbose=False)
        return module

    assert_same_weights(train(1, 4, 7), train(7))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_window_end", "on_validation_start"])
@pytest.mark.parametrize("act", [fail, lambda: signal.raise_signal(signal.SIGINT)])
def test_after_ctrl_c_or_an_error_no_batch_and_no_validation_is_lost_or_doubled(hook, act):
    validations = []
    callbacks = {hook: once_at(6, act)}
    callbacks["on_validation_end"] = lambda fitter: validations.append(fitter.global_step)
    options = {"val_check_interval": 2, "num_sanity_val_steps": 0}
    module, fitter = Regression(), writing(max_epochs=2, callbacks=callbacks, **options)
    with pytest.raises(KeyError if act is fail else KeyboardInterrupt):
        fitter.fit(module, loader(), loader(4))
    fitter.fit(module, loader(), loader(4))
    assert_same_weights(module, plain_weights(8))
    assert validations == [2, 4, 6, 8]
    assert [path.name for path in Path("lightning_logs").iterdir()] == ["version_0"]
    assert {p.name for p in Path().rglob("*.ckpt")} == {"last.ckpt", "epoch=1-step=8.ckpt"}


class Growing(FitDataModule):
    size = 8

    def setup(self, stage):
        self.data, _ = random_split(samples(20), [16, 4])

    def train_dataloader(self):
        self.size += 2
        return DataLoader(Subset(self.data, range(self.size)), 4, shuffle=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (Changing(), Growing(), {"reload_dataloaders_every_n_epochs": 1}),
        lambda: (Changing(), loader(shuffle=True, generator=torch.Generator().manual_seed(1)), {}),
        lambda: (Changing(), iter(list(loader(64))), {}),
        lambda: (Changing(manual=True), loader(), {"precision": "16-mixed"}),
        lambda: (TwoParts(), loader(), {"callbacks": BackboneFinetuning(1)}),
    ],
)
def test_loaders_and_callbacks_that_the_first_call_has_used(build):
    def train(*limits):
        seed_everything(0, verbose=False)
        module, data, options = build()
        fitter = quiet_fitter(**options)
        for fitter.max_steps in limits:
            fitter.fit(module, data)
        return module

    assert_same_weights(train(2, 3, 4, 6, 10), train(10))


def test_a_cell_that_resumes_from_last_may_run_again_on_the_same_objects():
    def train(folder, *limits):
        seed_everything(0, verbose=False)
        module, saver = Changing(), ModelCheckpoint(folder, save_last=True)
        fitter = quiet_fitter(callbacks=[saver, EMAWeightAveraging()])
        for fitter.max_steps in limits:
            fitter.fit(module, loader(shuffle=True), loader(4), ckpt_path="last")
        return module

    assert_same_weights(train("broken", 2, 4, 9), train("unbroken", 9))


def test_forked_ranks_go_on_though_they_have_ended():
    def train(*limits):
        seed_everything(0, verbose=False)
        module = Regression(dropout=0.3)
        fitter = quiet_fitter(strategy="ddp_notebook", accelerator="cpu", devices=2)
        for fitter.max_steps in limits:
            fitter.fit(module, loader(shuffle=True))
        return module

    assert_same_weights(train(3, 5), train(5))


def test_an_average_goes_on_and_training_does_so_from_its_own_weights(on):
    def train(*limits):
        module, fitter = Regression(), on.fitter(callbacks=EMAWeightAveraging(decay=0.8))
        for fitter.max_steps in limits:
            fitter.fit(module, loader(), loader(4))
        return module

    assert_same_weights(train(3, 4, 7), train(7))


@also_sharded
def test_testing_the_best_weights_does_not_set_training_back(on):
    module, data = Scored(), loader(16, 4 // on.ranks)
    module.scores = [1, 2, 3]
    fitter = on.fitter(max_epochs=2, callbacks=ModelCheckpoint(monitor="score"), logger=True)
    fitter.fit(module, data, loader(4))
    fitter.test(dataloaders=loader(), verbose=False)
    assert_same_weights(module, plain_weights(4), WITHIN)
    fitter.max_epochs = 3
    fitter.fit(module, data, loader(4))
    assert_same_weights(module, plain_weights(12), WITHIN)
    assert "test_loss" in Path("lightning_logs/version_0/metrics.csv").read_text()


def test_what_the_user_changes_between_the_calls_stays():
    class Cooling(Regression):
        temperature = 1.0

        def on_train_batch_start(self, batch, batch_idx):
            self.seen = self.temperature, self.optimizers().param_groups[0]["lr"], weights(self)
            self.temperature /= 2

    module, fitter = Cooling(), quiet_fitter(max_steps=2, callbacks=EMAWeightAveraging())
    fitter.fit(module, loader())
    module.load_weights(plain_weights(9))
    module.temperature, module.hparams.lr, fitter.max_steps = 1.0, 0.01, 3
    fitter.fit(module)
    assert module.seen[:2] == (1.0, 0.01)
    assert_same_weights(module.seen[2], plain_weights(9))


def test_other_optimizers_start_anew_with_a_schedule_for_what_is_left(capsys):
    class Stages(Regression):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad])
            steps = self.fitter.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    module, fitter = Stages(), quiet_fitter(max_epochs=1)
    module.net[0].requires_grad_(False)
    fitter.fit(module, loader())
    module.unfreeze()
    for fitter.max_epochs, steps in ((3, 8), (4, 12)):
        fitter.fit(module)
        cycle = module.lr_schedulers()
        assert (cycle.last_epoch, cycle.total_steps, fitter.global_step) == (
            steps,
            steps,
            steps + 4,
        )
        assert [state["step"] for state in fitter.optimizers[0].state.values()] == [steps] * 4
    assert capsys.readouterr().out.count("so they start anew") == 1


@pytest.mark.parametrize("once", [False, True])
def test_what_setup_has_scaled_or_built_stays_as_it_is(once):
    class Scaling(Regression):
        factor = 0.25

        def __init__(self):
            super().__init__()
            self.table, self.size = None, 0

        def setup(self, stage):
            if self.table is None or not once:
                self.factor *= 2
            if self.table is None:
                self.table, self.size = [1, 2], 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1 * self.factor * self.size, momentum=0.5)

    module, fitter = Scaling(), quiet_fitter()
    for fitter.max_steps in (2, 4, 7):
        fitter.fit(module, loader())
    assert_same_weights(module, plain_weights(7))


def test_other_data_is_read_whole():
    module, fitter, seen = Regression(), quiet_fitter(max_epochs=1), []
    fitter.fit(module, loader())
    module.on_train_batch_start = lambda batch, batch_idx: seen.append(len(batch[0]))
    fitter.max_epochs = 2
    fitter.fit(module, loader(7, 3))
    assert seen == [3, 3, 1]


def test_a_second_fit_that_is_refused_loses_nothing():
    class Counting(Regression):
        steps = 0

        def on_window_end(self):
            self.steps += 1

    module, fitter = Counting(), quiet_fitter(max_epochs=1)
    fitter.fit(module, loader())
    fitter.max_epochs, fitter.val_check_interval = 2, 99
    with pytest.raises(ValueError, match="val_check_interval=99"):
        fitter.fit(module, loader(), loader())
    assert (module.steps, fitter.global_step) == (4, 4)
    fitter.fit(module, loader())
    assert_same_weights(module, plain_weights(8))
    assert module.steps == 8


def test_another_module_is_a_new_run_with_its_own_folder():
    fitter = writing(max_epochs=2)
    fitter.fit(Regression(lr=0.5), loader())
    first = files()
    fitter.fit(module := Regression(), loader())
    assert_same_weights(module, plain_weights(8))
    assert first.items() <= files().items()
    assert step_of("lightning_logs/version_1/checkpoints/last.ckpt") == 8


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}, {"max_epochs": 9}])
def test_a_call_that_trains_nothing_says_so_and_writes_nothing(limit, capsys, recwarn):
    def build():
        stopper = EarlyStopping("val_loss", min_delta=100, patience=2)
        return writing(callbacks=[stopper, EMAWeightAveraging()], **limit)

    module, fitter = Regression(), build()
    fitter.fit(module, loader(), loader(4))
    trained, written = weights(module), files()
    fitter.fit(module, loader(), loader(4))
    build().fit(other := Regression(), loader(), loader(4), ckpt_path="last")
    said = capsys.readouterr().out + "".join(str(each.message) for each in recwarn)
    assert said.count("Nothing was trained") == 2
    assert files() == written
    assert_same_weights(module, trained)
    assert_same_weights(other, trained)


def test_a_limit_of_zero_saves_no_untrained_weights():
    quiet_fitter(max_epochs=0, callbacks=ModelCheckpoint("out", save_last=True)).fit(
        Regression(), loader()
    )
    assert not files()


def test_a_resume_that_is_refused_leaves_the_run_as_it_was():
    class WithAdam(Regression):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    writing(max_epochs=1).fit(Regression(), loader())
    written = files()
    path = "lightning_logs/version_0/checkpoints/last.ckpt"
    with pytest.raises(CheckpointError, match="holds the state of SGD"):
        writing(max_epochs=2).fit(WithAdam(), loader(), ckpt_path=path)
    assert files() == written


def test_evaluation_never_takes_another_modules_checkpoint():
    saver = ModelCheckpoint(monitor="val_loss")
    folds = [(Regression(lr), writing(max_epochs=1, callbacks=saver)) for lr in (0.1, 0.01)]
    for module, fitter in folds:
        fitter.fit(module, loader(), loader())
    module, fitter = folds[0]
    fitter.test(dataloaders=loader(), verbose=False)
    assert_same_weights(module, plain_weights(4))
    fitter.test(untrained := Regression(), loader(), verbose=False)
    fitter.test(verbose=False)
    assert_same_weights(untrained, Regression())

"""What the user's code gives differently from the first start wins over the checkpoint."""

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from fitlib.tasks import WarmupLR
from fitlib.testing.suite.toys import Regression, loader, network, quiet_fitter
from fitlib_strategies import CheckpointError
from tests.on_ranks import WHOLE

SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "step": lambda optimizer, steps: schedules.StepLR(optimizer, steps // 4, 0.5),
    "cosine": lambda optimizer, steps: schedules.CosineAnnealingLR(optimizer, steps),
    "warmup": lambda optimizer, steps: WarmupLR(optimizer, 2, steps),
    "cycle": lambda optimizer, steps: schedules.OneCycleLR(
        optimizer, optimizer.defaults["lr"], steps
    ),
    "sequence": lambda optimizer, steps: schedules.SequentialLR(
        optimizer,
        [schedules.LinearLR(optimizer, 0.1, total_iters=2), WarmupLR(optimizer, 0, steps - 2)],
        [2],
    ),
    "chain": lambda optimizer, steps: schedules.ChainedScheduler(
        [schedules.ExponentialLR(optimizer, 0.9), schedules.PolynomialLR(optimizer, steps)]
    ),
}


class Scheduled(Regression):
    def __init__(self, schedule="none", lr=0.1, kind=torch.optim.SGD, **options):
        super().__init__(lr)
        self.schedule, self.kind, self.options, self.rates = schedule, kind, options, []

    def on_train_batch_start(self, batch, batch_idx):
        self.rates.append(self.optimizers().param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), self.hparams.lr, **self.options)
        scheduler = SCHEDULES[self.schedule](optimizer, self.fitter.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


def plain_rates(schedule, lr, steps):
    optimizer, rates = torch.optim.SGD(network().parameters(), lr), []
    scheduler = SCHEDULES[schedule](optimizer, steps)
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler and scheduler.step()
    return rates


def leg(module, path=None, build=quiet_fitter, data=None, **options):
    fitter = build(**options)
    fitter.fit(module, data or loader(16, 4 // fitter.world_size), ckpt_path=path)
    fitter.save_checkpoint("run.ckpt")
    return module


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("lr", [0.1, 0.03])
def test_another_rate_or_limit_follows_the_new_schedule_at_once(schedule, lr):
    assert_follows(WHOLE[0], schedule, lr)


@pytest.mark.several_ranks
def test_all_ranks_follow_the_new_schedule(on):
    assert_follows(on, "cycle", 0.03)


def assert_follows(on, schedule, lr):
    leg(Scheduled(schedule), build=on.fitter, max_epochs=1)
    assert leg(Scheduled(schedule, lr), "run.ckpt", on.fitter, max_epochs=2).rates == pytest.approx(
        plain_rates(schedule, lr, 8)[4:]
    )
    module, fitter = Scheduled(schedule, lr), on.fitter(max_epochs=3)
    fitter.fit(module, loader(16, 4 // on.ranks), ckpt_path="run.ckpt")
    fitter.max_epochs = 4
    fitter.fit(module)
    expected = plain_rates(schedule, lr, 12)[8:] + plain_rates(schedule, lr, 16)[12:]
    assert module.rates == pytest.approx(expected)


def test_another_kind_of_schedule_takes_over_at_this_step():
    leg(Scheduled("step"), max_epochs=1)
    rates = leg(Scheduled("cycle"), "run.ckpt", max_epochs=3).rates
    assert rates == pytest.approx(plain_rates("cycle", 0.1, 12)[4:])


@pytest.mark.parametrize(("before", "after"), [(2, 8), (8, 2)])
@pytest.mark.parametrize("stop", [{"max_epochs": 2}, {"max_epochs": 4, "max_steps": 5}])
def test_a_cycle_still_ends_with_the_run_after_a_change_of_batch_size(before, after, stop):
    leg(Scheduled("cycle"), data=loader(16, before), **stop)
    module = leg(Scheduled("cycle"), "run.ckpt", data=loader(16, after), max_epochs=4)
    cycle = module.lr_schedulers()
    assert 0 <= cycle.total_steps - cycle.last_epoch <= 1


def test_other_settings_win_too_and_leave_a_lowered_rate_alone(capsys):
    def halve(fitter):
        fitter.optimizers[0].param_groups[0]["lr"] *= 0.5

    leg(Scheduled(momentum=0.5), max_epochs=1, callbacks={"on_train_epoch_end": halve})
    module = leg(Scheduled(momentum=0.9, weight_decay=0.01), "run.ckpt", max_epochs=2)
    group = module.optimizers().param_groups[0]
    assert (group["lr"], group["momentum"], group["weight_decay"]) == (0.05, 0.9, 0.01)
    assert "momentum=0.9 (saved: 0.5)" in capsys.readouterr().out


@pytest.mark.parametrize("guarded", [False, True])
def test_on_train_start_scales_the_rate_once(guarded):
    def scale(factor):
        def hook(fitter):
            if not (guarded and fitter.global_step):
                fitter.optimizers[0].param_groups[0]["lr"] *= factor

        return {"on_train_start": hook}

    leg(Scheduled(), max_epochs=1, callbacks=scale(4))
    for epochs in (2, 3):
        assert leg(Scheduled(), "run.ckpt", max_epochs=epochs, callbacks=scale(4)).rates[0] == 0.4
    rates = leg(Scheduled(), "run.ckpt", max_epochs=4, callbacks=scale(2)).rates
    assert rates[0] == (0.4 if guarded else 0.2)


def test_a_schedule_that_follows_the_epoch_is_not_taken_for_a_changed_one():
    class ByEpoch(Scheduled):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = schedules.LambdaLR(optimizer, lambda _: 0.5**self.current_epoch)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    unbroken = leg(ByEpoch(), max_epochs=3).rates
    leg(ByEpoch(), max_epochs=2)
    assert leg(ByEpoch(), "run.ckpt", max_epochs=3).rates == unbroken[8:]


@pytest.mark.parametrize("schedule", ["none", "step", "chain"])
def test_an_optimizer_object_that_is_used_again_has_not_changed(schedule):
    class Keeping(Scheduled):
        def configure_optimizers(self):
            if "kept" not in vars(self):
                self.kept = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = SCHEDULES[schedule](self.kept, 12)
            return [self.kept], [{"scheduler": scheduler, "interval": "step"}] if scheduler else []

    module = leg(leg(Keeping(), max_epochs=1), "run.ckpt", max_epochs=3)
    assert module.rates == pytest.approx(plain_rates(schedule, 0.1, 12))


def test_a_number_or_a_frozen_layer_that_is_given_differently_wins():
    class Cooling(Regression):
        def __init__(self, temperature, frozen):
            super().__init__()
            self.temperature, self.steps = temperature, 0
            self.net[0].requires_grad_(not frozen)

        def on_window_end(self):
            self.temperature, self.steps = self.temperature / 2, self.steps + 1

    leg(Cooling(1.0, frozen=True), max_steps=2)
    module = leg(Cooling(8.0, frozen=False), "run.ckpt", max_steps=3)
    assert (module.temperature, module.steps, module.net[0].bias.requires_grad) == (4, 3, True)
    assert leg(Cooling(8.0, frozen=False), "run.ckpt", max_steps=4).temperature == 2


def without_first_start():
    """Leave a file as one of Lightning or of the first release: it does not say how it began."""
    checkpoint = torch.load("run.ckpt")
    del checkpoint["fitlib"]["first"]
    torch.save(checkpoint, "run.ckpt")


@pytest.mark.parametrize(("schedule", "lr"), [("none", 0.03), ("cycle", 0.1), ("cosine", 0.03)])
def test_changes_are_found_in_a_file_that_does_not_say_how_it_began(schedule, lr):
    leg(Scheduled(schedule), max_epochs=1)
    without_first_start()
    rates = leg(Scheduled(schedule, lr), "run.ckpt", max_epochs=2).rates
    assert rates == pytest.approx(plain_rates(schedule, lr, 8)[4:])


@pytest.mark.parametrize(
    ("old", "new", "says_how_it_began"),
    [
        ("Adam", "SGD", True),
        ("Adam", "AdamW", True),
        ("Adam", "SGD", False),
        ("SGD", "Adam", False),
    ],
)
def test_another_kind_of_optimizer_is_pointed_to_a_warm_start(old, new, says_how_it_began):
    leg(Scheduled(kind=getattr(torch.optim, old)), max_epochs=1)
    says_how_it_began or without_first_start()
    with pytest.raises(CheckpointError, match=rf"returned {new}\. .*load_weights"):
        leg(Scheduled(kind=getattr(torch.optim, new)), "run.ckpt", max_epochs=2)

"""An average of the weights validates, is saved and resumes, and leaves training alone."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from fitlib.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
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
)
from tests.callbacks.two_parts import TwoParts
from tests.checks import assert_resumes_exactly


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


def test_one_submodule_is_averaged_with_a_decay_that_warms_up_and_can_be_applied():
    module, seen = Regression(), []
    average = EMAWeightAveraging(decay=0.3, module="net.3", warmup=True)

    def look(_):
        with average.applied():
            seen.append(module.net[3].bias.item())

    quiet_fitter(max_epochs=1, callbacks=[average, {"on_window_end": look}]).fit(module, loader())
    net, biases = network(), []
    plain_loop(chunks(list(loader()), 1), net, after_step=lambda: biases.append(net[3].bias.item()))
    expected = biases[:1]
    for decay, bias in zip([2 / 11, 3 / 12, 0.3], biases[1:], strict=True):
        expected.append(decay * expected[-1] + (1 - decay) * bias)
    assert seen == pytest.approx(expected, abs=1e-6)
    assert module.net[3].bias.item() == seen[-1]
    assert_same_weights(module.net[0], net[0], WITHIN)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        EMAWeightAveraging(decay=999)
    fitter = quiet_fitter(max_steps=1, callbacks=[EMAWeightAveraging(module="nett")])
    with pytest.raises(ValueError, match='no submodule "nett" to average. Did you mean "net"'):
        fitter.fit(Regression(), loader())
    fitter = quiet_fitter(max_steps=1, callbacks=[EMAWeightAveraging(), WeightAveraging()])
    with pytest.raises(ValueError, match="more than one"):
        fitter.fit(Regression(), loader())

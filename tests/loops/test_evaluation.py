"""`validate`, `test` and `predict`, and data that comes from a FitDataModule."""

import pickle

import pytest
import torch

from fitlib import FitDataModule, FitModule
from fitlib.testing.suite.toys import Regression, loader, quiet_fitter, samples


class Data(FitDataModule):
    def __init__(self):
        self.stages = []

    def setup(self, stage):
        self.stages.append(stage)

    def train_dataloader(self):
        return loader(8)

    def val_dataloader(self):
        return loader(10)

    test_dataloader = predict_dataloader = val_dataloader


def test_a_data_module_serves_every_call_and_is_remembered():
    module, data, fitter = Regression(), Data(), quiet_fitter(max_epochs=1)
    fitter.fit(module, data)
    loss = pytest.approx(module.loss(samples(10).tensors).item())
    assert fitter.validate(module) == [{"val_loss": loss}]
    assert fitter.test() == [{"test_loss": loss}]
    torch.testing.assert_close(torch.cat(fitter.predict()), module(samples(10).tensors[0]))
    assert (data.stages, data.trainer) == (["fit", "validate", "test", "predict"], fitter)
    assert pickle.loads(pickle.dumps(data)).fitter is None


def test_the_modules_loader_gives_way_to_data_of_this_call_only():
    class Own(Regression):
        def predict_dataloader(self):
            return loader(4)

    module, fitter = Own(), quiet_fitter()
    lengths = [len(fitter.predict(module, data)) for data in (None, Data(), None, loader(8), None)]
    assert lengths == [1, 3, 1, 2, 1]


def test_results_are_printed_unless_verbose_is_off(capsys):
    quiet_fitter().test(Regression(), loader(), verbose=False)
    assert capsys.readouterr().out == ""
    (result,) = quiet_fitter().test(Regression(), loader())
    assert capsys.readouterr().out.split()[-2:] == ["test_loss", f"{result['test_loss']:.6g}"]


def test_predict_falls_back_on_forward_and_can_keep_nothing():
    class Doubling(FitModule):
        def forward(self, batch):
            return 2 * batch

    assert quiet_fitter().predict(Doubling(), [torch.tensor(1), torch.tensor(2)]) == [2, 4]
    assert quiet_fitter().predict(Doubling(), [torch.ones(1)], return_predictions=False) is None


def test_a_step_gets_the_index_of_its_batch_and_loader():
    class Indices(FitModule):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return dataloader_idx, batch_idx

    results = quiet_fitter().predict(Indices(), {"a": loader(8), "b": loader(4)})
    assert results == [[(0, 0), (0, 1)], [(1, 0)]]


@pytest.mark.parametrize("inference", [True, False])
def test_evaluation_runs_in_eval_mode_without_gradients_and_restores_modes(inference):
    class Modes(Regression):
        def predict_step(self, batch):
            return self.net.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    module = Modes()
    module.net[2].eval()
    results = quiet_fitter(inference_mode=inference).predict(module, loader(4))
    assert results == [(False, False, inference)]
    assert [layer.training for layer in module.net] == [True, True, False, True]


def test_a_module_can_train_after_it_was_tested():
    module, fitter = Regression(), quiet_fitter(max_epochs=5)
    (before,) = fitter.test(module, loader())
    fitter.fit(module, loader())
    assert fitter.test(module, loader())[0]["test_loss"] < before["test_loss"]


def test_the_fitter_tells_its_stage():
    stages = []

    def note(fitter):
        flags = ("training", "sanity_checking", "validating", "testing", "predicting", "evaluating")
        stages.append([flag for flag in flags if getattr(fitter, flag)])

    hooks = (f"on_{stage}_start" for stage in ("train", "validation", "test", "predict"))
    fitter = quiet_fitter(max_epochs=1, callbacks=dict.fromkeys(hooks, note))
    fitter.fit(Regression(), Data())
    fitter.test()
    fitter.predict()
    assert stages == [
        ["sanity_checking"],
        ["training"],
        ["validating", "evaluating"],
        ["testing", "evaluating"],
        ["predicting"],
    ]
    assert (fitter.state.finished, fitter.num_devices, fitter.is_global_zero) == (True, 1, True)

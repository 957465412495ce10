import pytest
import torch
from torch import nn

from fitlib.callbacks import ModelSummary
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter


def summary(module, capsys, depth, **options):
    quiet_fitter(max_epochs=0, callbacks=ModelSummary(depth), **options).fit(module, loader())
    lines = capsys.readouterr().out.splitlines()
    return [" ".join(line.split()) for line in lines if not line.startswith(("-", "Nothing"))]


def test_it_lists_layers_to_a_depth_and_counts_parameters(capsys):
    module = Regression()
    module.net[3].requires_grad_(False).eval()
    assert summary(module, capsys, 0) == []
    assert summary(module, capsys, 1) == [
        "Name Type Params Mode",
        "net Sequential 49 train",
        "49 parameters (40 trainable, 0.0 MB) on cpu, 32-true",
    ]
    assert "net.3 Linear 9 eval" in summary(module, capsys, -1)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"inputs": x}])
def test_an_example_gives_sizes_in_the_runs_precision(wrap, capsys):
    module = Regression()
    module.example_input_array = wrap(torch.zeros(5, 4))
    assert "net.0 Linear 40 train [5, 4] [5, 8]" in summary(module, capsys, 2, precision="64-true")


def test_shared_weights_count_once_and_lazy_ones_not_at_all(capsys):
    module = Regression()
    module.tied, module.lazy = nn.Linear(4, 8, bias=False), nn.LazyLinear(3)
    module.tied.weight = module.net[0].weight
    assert summary(module, capsys, 1)[-1].startswith("49 parameters")


def test_the_example_leaves_no_trace_in_the_run():
    class Noisy(Regression):
        example_input_array = torch.ones(3, 4)

        def __init__(self):
            super().__init__()
            self.net.insert(0, nn.BatchNorm1d(4))

        def forward(self, inputs):
            return self.net(inputs + torch.randn_like(inputs))

    def trained(enabled):
        torch.manual_seed(0)
        quiet_fitter(max_epochs=1, enable_model_summary=enabled).fit(module := Noisy(), loader())
        return module

    assert_same_weights(trained(True), trained(False))

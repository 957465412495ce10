"""Code whose meaning torch_xla would change gives under XLA what it gives on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from fitlib.callbacks import BackboneFinetuning, EMAWeightAveraging
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from fitlib_strategies.xla import operators
from tests.strategies.launch.jobs import Job
from tests.strategies.xla.probes import targets

pytestmark = pytest.mark.xla


def xla(**options):
    return quiet_fitter(strategy="xla", **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(3, affine=False, momentum=None), (5, 3)),
        (nn.BatchNorm2d(3, momentum=0.3), (2, 3, 2, 4)),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 4)),
    ],
    ids=["1d", "2d", "instance"],
)
def test_normalisation_has_torchs_outputs_gradients_and_statistics(layer, shape, training):
    def results(device):
        norm, given = copy.deepcopy(layer).to(device), inputs.to(device).detach().requires_grad_()
        outputs = norm.train(training)(given)
        (slope,) = torch.autograd.grad(outputs.sin().sum(), given, create_graph=True)
        (outputs.cos().mean() + slope.square().mean()).backward()
        found = [outputs, given.grad, *norm.buffers(), *(p.grad for p in norm.parameters())]
        return torch.cat([each.detach().flatten().float() for each in found]).cpu()

    torch.manual_seed(0)
    inputs = torch.randn(shape) * 2 + 1
    layer.running_var.fill_(4.0)
    device = xla().strategy.root_device
    with operators.as_in_torch(), torch.autograd.set_multithreading_enabled(False):
        torch.testing.assert_close(results(device), results("cpu"), rtol=1e-5, atol=WITHIN)


class Tuned(Regression):
    """Has a frozen start, batch norm and a constant buffer, none of which a step changes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3))
        self.net = nn.Linear(3, 1)
        self.register_buffer("schedule", torch.linspace(0.9, 0.1, 3))

    def forward(self, inputs):
        return self.net(self.backbone(inputs) * self.schedule)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, 0.9)


@targets("xla", "xla_fsdp")
def test_an_average_of_a_model_that_is_unfrozen_on_the_way(on):
    modules = Tuned(), Tuned()
    for module, fitter in zip(modules, (quiet_fitter, on.fitter), strict=True):
        callbacks = [BackboneFinetuning(1, train_bn=False), EMAWeightAveraging(decay=0.5)]
        fitter(max_epochs=2, callbacks=callbacks).fit(module, loader(12, 4), loader(4, 4))
    assert_same_weights(*modules, WITHIN)
    assert not torch.equal(modules[1].backbone[0].weight, Tuned().backbone[0].weight)


@pytest.mark.parametrize(
    "copy_to",
    [
        lambda target, net: target.load_state_dict(net.state_dict()),
        lambda target, net: torch._foreach_copy_([*target.parameters()], [*net.parameters()]),
    ],
    ids=["state_dict", "foreach"],
)
def test_a_target_network_and_its_source_can_each_change_after_a_copy(copy_to):
    class Following(Regression):
        @torch.no_grad()
        def on_train_epoch_end(self):
            copy_to(self.target, self.net)

        @torch.no_grad()
        def on_train_batch_start(self, batch, batch_idx):
            for parameter in self.target.parameters():
                parameter.mul_(0.5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[-1].parameters(), 0.1)

    modules = Following(), Following()
    for module, fitter in zip(modules, (quiet_fitter, xla), strict=True):
        module.target = copy.deepcopy(module.net)
        fitter(max_steps=5).fit(module, loader(12, 4), loader(4, 4))
    assert_same_weights(*modules, WITHIN)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_a_shared_buffer_stays_one(precision):
    class Counting(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].seen += 1

    module, seen = Counting(), torch.zeros(())
    for layer in (module.net[0], module.net[-1]):
        layer.register_buffer("seen", seen)
    xla(max_steps=3, precision=precision).fit(module, loader())
    assert module.net[-1].seen is module.net[0].seen
    assert module.net[-1].seen == 3


def test_the_optimizers_state_leaves_the_device_with_the_weights():
    class Adam(Regression):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    module, plain = Adam(), Adam()
    (fitter := xla(max_epochs=1)).fit(module, loader())
    optimizer = plain.configure_optimizers()
    plain_loop(chunks(list(loader()), 1), plain.net, optimizer=optimizer)
    states = [each.state_dict()["state"] for each in (fitter.optimizers[0], optimizer)]
    torch.testing.assert_close(*states, rtol=0, atol=WITHIN)  # this compares the devices too


def test_a_gru_that_is_built_after_the_fitter_is_torchs():
    code = "import fitlib, torch; fitlib.Fitter(strategy='xla'); print(torch.nn.GRU.__module__)"
    assert "torch.nn.modules.rnn" in Job("-c", code).succeed().output


def test_a_seed_within_a_run_decides_the_devices_draws_and_fork_rng_undoes_it():
    class Drawing(Regression):
        def training_step(self, batch):
            self.trained.append(torch.rand((), device=self.device))
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            with torch.random.fork_rng():
                torch.manual_seed(batch_idx)
                self.validated.append(torch.rand((), device=self.device))

    def draws(*validation):
        module = Drawing()
        module.trained, module.validated = [], []
        torch.manual_seed(1)
        xla(max_epochs=2, num_sanity_val_steps=0).fit(module, loader(8, 4), *validation)
        return list(map(float, module.trained)), list(map(float, module.validated))

    trained, validated = draws(loader(8, 4))
    assert validated[:2] == validated[2:]
    assert validated[0] != validated[1]
    assert trained == draws()[0]
    assert len(set(trained)) == 4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_activation_checkpointing_recomputes_with_the_same_dropout(precision):
    class Deep(Regression):
        def forward(self, inputs):
            hidden = F.dropout(self.way(self.blocks, self.first(inputs)), 0.2)
            return self.net(self.way(self.blocks, hidden))

    def by_keyword(blocks, inputs):
        return checkpoint(lambda given: blocks(given), use_reentrant=False, given=inputs)

    ways = [
        lambda blocks, inputs: blocks(inputs),
        lambda blocks, inputs: checkpoint(blocks, inputs, use_reentrant=True),
        lambda blocks, inputs: checkpoint_sequential(blocks, 2, inputs, use_reentrant=False),
        by_keyword,
    ]
    modules = [Deep() for _ in ways]
    for module, way in zip(modules, ways, strict=True):
        torch.manual_seed(1)
        module.first, module.way = nn.Linear(4, 4), way
        module.blocks = nn.Sequential(nn.Dropout(), nn.Linear(4, 4), nn.Dropout(), nn.Tanh())
        xla(max_steps=3, precision=precision).fit(module, loader(12, 4))
    for module in modules[1:]:
        assert_same_weights(module, modules[0], WITHIN if precision == "32-true" else 2e-3)

"""`Fitter(compile=...)`. Only one test generates kernels, which takes long."""

import pytest
import torch
from torch import nn

from fitlib import Fitter, Strategy
from fitlib.callbacks import ModelCheckpoint
from fitlib.testing.suite.toys import (
    MemoryLogger,
    Regression,
    assert_same_weights,
    loader,
    quiet_fitter,
)
from fitlib_strategies.nested import map_tensors

# torch hides this warning of its own, unless it is an error.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")


class Noting:
    """A back end that keeps the graphs that it is given, and runs them as they are."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.code)
        return graph.forward


def compare(make, compile, within=0.0, data=(), **options):
    fitters = []
    for flag in (False, compile):
        logger = MemoryLogger()
        fitter = quiet_fitter(
            max_epochs=2, log_every_n_steps=1, logger=logger, compile=flag, **options
        )
        fitter.fit(make(), *data or (loader(), loader(8)))
        fitters.append(fitter)
    plain, compiled = fitters
    assert_same_weights(compiled.model, plain.model, within)
    torch.testing.assert_close(compiled.logger.rows, plain.logger.rows, rtol=0, atol=within)
    return compiled


class Logging(Regression):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        self.log_dict({"twice": 2 * loss, "number": 3}, batch_size=(batch[1] > 0).sum())
        return {"loss": loss}


class Minimizing(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        self.minimize(self.loss(batch), self.optimizers())


def test_each_step_is_one_graph_with_its_loss_and_its_logs():
    backend = Noting()
    compare(Logging, {"backend": backend, "fullgraph": True}, accumulate_grad_batches=3)
    assert len(backend.graphs) == 2  # training and validation
    assert all("mse_loss" in code for code in backend.graphs)


def test_a_step_that_computes_with_batch_idx_is_compiled_once():
    class Numbered(Regression):
        def training_step(self, batch, batch_idx):
            self.log("batch", batch_idx)
            return self.loss(batch) * (batch_idx + 1)

    backend = Noting()
    compare(Numbered, {"backend": backend, "fullgraph": True}, data=[loader(48)])
    assert len(backend.graphs) == 1


def test_logs_keep_their_order_and_values_across_a_graph_break():
    class Breaking(Regression):
        def training_step(self, batch):
            loss = self.loss(batch)
            value = loss.detach() * 1
            self.log("before", value)
            torch._dynamo.graph_break()
            self.log("after", value.add_(1))
            return loss

    row = compare(Breaking, {"backend": "eager"}).logger.rows[0][1]
    assert list(row) == ["epoch", "before", "after"]


def test_a_manual_step_has_its_networks_compiled():
    class Gan(Regression):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.others = nn.ModuleDict({"maker": nn.PReLU()})

        def training_step(self, batch):
            fake, (critic, maker) = self.others["maker"](batch[0]), self.optimizers()
            self.minimize(self.net(fake.detach()).mean(), critic)
            self.minimize(-self.net(fake).mean(), maker)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net, self.others)]

    backend = Noting()
    fitter = compare(Gan, {"backend": backend}, data=[loader()])
    assert ["prelu" in code for code in backend.graphs] == [True, False, False]
    assert "forward" not in vars(fitter.model.net)


def test_many_fits_in_one_process_are_all_compiled():
    backend = Noting()
    for _ in range(10):  # torch gives up on a function after 8 compilations
        module = type("Module", (Regression,), {})()
        quiet_fitter(max_steps=1, compile={"backend": backend}).fit(module, loader())
    assert len(backend.graphs) == 10


@pytest.mark.filterwarnings("ignore:TensorFloat32")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generated_kernels_train_alike_and_leave_no_mark_in_a_checkpoint(device):
    fitter = compare(Regression, True, 1e-5, [loader()], strategy=device)
    fitter.save_checkpoint("compiled.ckpt")
    assert_same_weights(Regression.load_from_checkpoint("compiled.ckpt"), fitter.model)


def rounding_by_shape(graph, inputs):
    """A back end whose kernels for any shape round otherwise than those for one."""
    if not any(isinstance(each, torch.SymInt) for each in inputs):
        return graph.forward
    return lambda *args: map_tensors(graph.forward(*args), lambda t: t * 1.001)


@pytest.mark.parametrize("manual", [False, True])
def test_a_compiled_run_with_a_short_last_batch_resumes_exactly(manual):
    def fit(ckpt_path=None):
        torch.manual_seed(0)
        module = (Minimizing if manual else Logging)(dropout=0.3)
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
        fitter = quiet_fitter(max_epochs=2, callbacks=saver, compile={"backend": rounding_by_shape})
        fitter.fit(module, loader(14, shuffle=True), ckpt_path=ckpt_path)
        return module

    assert_same_weights(fit(), fit("saved/step=5.ckpt"))


def test_many_shapes_take_a_few_compilations():
    backend = Noting()
    data = [next(iter(loader(size, size))) for size in range(2, 14)]
    compare(Regression, {"backend": backend}, data=[data])
    assert len(backend.graphs) == 4


class Interpreting(Strategy):
    compilable = False


@pytest.mark.parametrize(
    ("options", "kind", "match"),
    [
        ({"compile": "max-autotune"}, TypeError, "a dict of torch.compile's"),
        ({"compile": {"mod": "default"}}, ValueError, 'Did you mean "mode"'),
        ({"compile": True, "strategy": Interpreting()}, ValueError, "cannot run compiled"),
        ({"cuda_graph": True, "strategy": "fsdp"}, ValueError, "FSDPStrategy cannot"),
        ({"cuda_graph": "yes"}, ValueError, "strict"),
        ({"cuda_graph": True}, ValueError, "needs a CUDA device"),
        ({"cuda_graph": True, "strategy": Interpreting()}, ValueError, "Interpreting cannot"),
        ({"cuda_graph": True, "detect_anomaly": True}, ValueError, "detect_anomaly"),
        ({"cuda_graph": True, "compile": {"mode": "reduce-overhead"}}, ValueError, "of its own"),
    ],
)
def test_flags_that_cannot_be_served_are_refused_at_once(options, kind, match):
    with pytest.raises(kind, match=match):
        Fitter(accelerator="cpu", **options)

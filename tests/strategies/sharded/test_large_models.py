"""Models that are sharded while they are built, and modules between calls."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from fitlib import FitModule
from fitlib.testing.suite.oracle import WITHIN
from fitlib.testing.suite.toys import assert_same_weights
from fitlib.utilities.model_summary import summarize
from tests.strategies.sharded.models import Model, new_net, text, token_loss, trained, whole_weights

sharded_weights = pytest.mark.only("fsdp", "deepspeed_stage_3")


def test_a_model_built_in_configure_model_trains_like_one_process(on):
    module, fitter = Model(late=True), on.fitter(max_epochs=2, gradient_clip_val=0.3)
    fitter.fit(module, text())
    assert_same_weights(whole_weights(fitter, module.net), trained(on.ranks, 2, clip=0.3), WITHIN)
    assert module.net.head.weight is module.net.table.weight


def test_a_layer_that_the_class_declares_as_none_is_found_once_it_is_built():
    class Late(FitModule):
        net = None

    module = Late()
    assert module.net is Late.net is None
    module.net = layer = nn.Linear(2, 2)
    assert (module.net, Late().net) == (layer, None)


def test_the_summary_counts_whole_parameters(on):
    seen = []
    callbacks = {"on_fit_start": lambda fitter: seen.append(summarize(fitter.model))}
    on.fitter(max_steps=1, callbacks=callbacks).fit(Model(late=True), text())
    count = sum(each.numel() for each in new_net().parameters())
    assert (seen[0].total_parameters, seen[0].model_size) == (count, 4 * count / 1e6)


@sharded_weights
@pytest.mark.several_ranks
def test_no_rank_ever_holds_it_whole(on):
    storages, held = weakref.WeakSet(), []

    def note(layer, *_):
        """Count the whole weights that anything still keeps, autograd included."""
        with torch._C.DisableTorchFunction():
            storages.update(each.untyped_storage() for each in layer.parameters(False))
            held.append(sum(each.nbytes() >= 64 * 64 * 4 for each in storages))

    class Noting(nn.Linear):
        def forward(self, inputs):
            note(self)
            return super().forward(inputs)

    class Deep(Model):
        def configure_model(self):
            self.net = nn.Sequential()
            for _ in range(12):
                self.net.append(Noting(64, 64))
                note(self.net[-1])
            for layer in self.net:
                nn.init.normal_(layer.weight)
                note(layer)

        def training_step(self, batch):
            return self.net(batch).tanh().mean()

    on.fitter(max_steps=3).fit(Deep(late=True), [torch.ones(2, 64)] * 6)
    assert len(held) == 5 * 12
    assert 1 <= max(held) < 12 / 2, held


@pytest.mark.several_ranks
def test_a_rank_keeps_no_spare_copy_of_its_shards(on):
    def bytes_in_tensors():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        storages = {each.untyped_storage() for each in tensors if not each.is_meta}
        return sum(each.nbytes() for each in storages)

    class Wide(Model):
        def configure_model(self):
            self.net = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))

        def training_step(self, batch):
            return self.net(batch).tanh().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_epoch_end(self):
            self.zero_grad()
            self.held = (bytes_in_tensors() - before) / (8 * 128 * 128)

    module, before = Wide(late=True), bytes_in_tensors()
    on.fitter(max_epochs=1).fit(module, [torch.ones(2, 128)] * 4)
    # Bytes per parameter: the weights, Adam's two moments, and stage 3's buffer of gradients.
    weights = {"fsdp": 4 / on.ranks, "deepspeed_stage_3": 8 / on.ranks}.get(on.strategy, 4)
    assert module.held == pytest.approx(weights + 8 / on.ranks, abs=1), module.held


@sharded_weights
@pytest.mark.several_ranks
def test_copies_conversions_loading_and_leftovers_keep_their_values(on):
    def build():
        torch.manual_seed(5)
        source, layer = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), nn.Linear(3, 3)
        net = nn.Sequential(*(copy.deepcopy(layer) for _ in range(3))).double().float()
        net[:2].load_state_dict(source[:2].state_dict())
        with torch.device("meta"):
            last = nn.Linear(3, 3)
        last.to_empty(device="cpu").reset_parameters()
        return net.append(last), source

    class Assembled(FitModule):
        def configure_model(self):
            self.net, source = build()
            self.aside = [source]

        def forward(self, batch):
            return self.net(batch)

    module, fitter = Assembled(), on.fitter()
    fitter.predict(module, [torch.ones(1, 3)])
    net, source = build()
    assert_same_weights(whole_weights(fitter, module.net), net)
    assert_same_weights(module.aside[0], source)


@sharded_weights
@pytest.mark.several_ranks
def test_it_stays_sharded_says_so_and_serves_later_calls(on):
    module, fitter = Model(late=True), on.fitter(max_epochs=1)
    fitter.fit(module, text())
    for use in (module.state_dict, lambda: module(torch.ones(1, 5, dtype=torch.long))):
        with pytest.raises(RuntimeError, match="save_checkpoint and load_from_checkpoint"):
            use()
    with module.whole_weights():
        fitter.save_checkpoint("inside.ckpt")
        assert_same_weights(module.net, trained(on.ranks), WITHIN)
    other = "fsdp" if on.strategy != "fsdp" else "deepspeed_stage_2"
    for later in (fitter, on.fitter(strategy=other)):
        predicted = torch.cat(later.predict(module, text()))
        expected = trained(on.ranks)(text().dataset.tensors[0])
        torch.testing.assert_close(predicted, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("count", [1, 7])
def test_evaluation_without_a_fit_and_with_uneven_batch_counts(on, count, late):
    data = text(1, count)
    (result,) = on.fitter().validate(Model(late), data, verbose=False)
    assert result["val_loss"] == pytest.approx(token_loss(new_net(), data.dataset[:]).item(), 1e-5)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_module_that_came_whole_goes_back_as_it_came(on, precision):
    def outline(module):
        layers = [(type(m), set(vars(m)), type(m._parameters)) for m in module.net.modules()]
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()]
        own = [
            (id(p), type(p), p.dtype, p.requires_grad, vars(p).copy()) for p in module.parameters()
        ]
        return layers, hooks, own

    module, fitter = Model(), on.fitter(max_epochs=1, precision=precision)
    before, frozen = outline(module), module.net.blocks[1].up.weight.clone()
    fitter.fit(module, text(), text())
    fitter.validate(module, text(), verbose=False)
    assert outline(module) == before
    assert torch.equal(module.net.blocks[1].up.weight, frozen)
    token_loss(copy.deepcopy(module.net), next(iter(text()))).backward()


def test_hooks_may_run_the_module_on_all_ranks(on):
    codes, seen = torch.ones(1, 5, dtype=torch.long), []

    class Sampling(Model):
        def on_train_epoch_end(self):
            with torch.no_grad():
                seen.append(self(codes.to(self.device)).cpu())

    on.fitter(max_epochs=2).fit(module := Sampling(), text())
    expected = [trained(on.ranks, epochs)(codes) for epochs in (1, 2)]
    torch.testing.assert_close(seen, expected, rtol=0, atol=1e-4)
    assert_same_weights(module.net, trained(on.ranks, 2), WITHIN)


@sharded_weights
def test_the_meta_device_is_refused_with_the_way_out(on):
    with torch.device("meta"):
        module = Model()
    with on.raises(ValueError, "meta device.*configure_model"):
        on.fitter(max_epochs=1).fit(module, text())


@pytest.mark.only("deepspeed_stage_3")
def test_a_transformers_model_takes_the_steps_of_one_process(on):
    from fitlib.tasks import TransformersTask
    from fitlib.testing.suite.toys import quiet_fitter
    from tests.tasks.test_transformers import batches, tiny

    def task():
        return TransformersTask(tiny("causal"), lambda ps: torch.optim.SGD(ps, 0.1))

    sharded, alone = task(), task()
    on.fitter(max_epochs=1).fit(sharded, batches("causal", 12, 2))
    one = quiet_fitter(max_epochs=1, devices=1, accumulate_grad_batches=on.ranks)
    one.fit(alone, batches("causal", 12, 2))
    assert_same_weights(sharded, alone, WITHIN)

"""What each of two devices really holds."""

import pytest
import torch

from fitlib.callbacks import EMAWeightAveraging
from fitlib.testing.suite.oracle import WITHIN, chunks, plain_loop
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, quiet_fitter
from tests.strategies.xla.probes import shard_shapes, targets

pytestmark = pytest.mark.xla


class Adam(Regression):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@targets("xla_spmd", "xla_fsdp")
@pytest.mark.parametrize(("count", "last_rows"), [(21, 3), (17, 1)])
def test_each_device_gets_half_of_a_batch_and_a_short_one_is_exact(on, count, last_rows):
    seen = []

    class Looking(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(shard_shapes(batch[0]))

    module, data = Looking(), loader(count, 8)
    on.fitter(max_epochs=1).fit(module, data)
    assert seen == [[(4, 4)] * 2] * 2 + [[(last_rows, 4)] * 2]
    assert_same_weights(module.net, plain_loop(chunks(list(data), 1)), WITHIN)


@targets("xla_spmd", "xla_fsdp")
def test_weights_and_optimizer_state_are_sharded_if_asked_also_after_a_resume(on):
    seen = []

    def look(fitter):
        weight = fitter.model.net[0].weight
        state = fitter.optimizers[0].state[weight]
        seen.extend(map(shard_shapes, (weight, state["exp_avg"], state["exp_avg_sq"])))
        fitter.save_checkpoint(f"{fitter.global_step}.ckpt")

    for path in (None, "1.ckpt"):
        on.fitter(max_steps=3, callbacks={"on_window_end": look}).fit(
            Adam(), loader(), ckpt_path=path
        )
    assert len(seen) >= 15
    assert seen == [[(4 if on.strategy == "xla_fsdp" else 8, 4)] * 2] * len(seen)


@targets("xla_spmd")
def test_spmd_says_what_it_uses_and_takes_no_other_count(on):
    with pytest.raises(ValueError, match="all 2 CPU device.*CPU_NUM_DEVICES=3"):
        quiet_fitter(strategy="xla_spmd", devices=3)


@targets("xla_zero1")
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad"])  # the second has state from its start
def test_zero1_keeps_a_slice_of_the_state_and_saves_all_of_it(on, kind):
    def build(net):
        groups = [{"params": net[0].parameters()}, {"params": net[1].parameters(), "lr": 0.03}]
        return getattr(torch.optim, kind)(groups, 0.01)

    def odd():
        torch.manual_seed(1)
        return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))

    class Grouped(Regression):
        def configure_optimizers(self):
            return build(self.net)

    module, fitter, plain = Grouped(), on.fitter(max_epochs=1), odd()
    module.net, optimizer = odd(), build(plain)
    fitter.fit(module, loader())
    fitter.save_checkpoint("zero.ckpt")
    plain_loop(chunks(list(loader()), 2), plain, optimizer=optimizer)

    held = [fitter.optimizers[0].state[p] for p in module.parameters()]
    name = "exp_avg" if kind == "AdamW" else "sum"
    assert [tuple(state[name].shape) for state in held] == [(6,), (2,), (2,), (1,)]
    (saved,) = torch.load("zero.ckpt", weights_only=True)["optimizer_states"]
    torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], rtol=0, atol=WITHIN)
    assert_same_weights(module.net, plain, WITHIN)


@targets("xla_zero1")
def test_gradients_are_added_across_ranks_once_for_each_window(on):
    fitter, purposes = on.fitter(max_steps=2, accumulate_grad_batches=3), []
    add = fitter.strategy.group.add
    fitter.strategy.group.add = lambda tensors, why: (purposes.append(why), add(tensors, why))
    fitter.fit(Regression(), loader(24, 2))
    assert purposes.count("the gradients") == 2


@targets("xla_zero1")
def test_zero1_refuses_an_optimizer_that_is_wrong_on_slices(on):
    class Factored(Regression):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    with on.raises(ValueError, "Adafactor may look at a parameter as a whole"):
        on.fitter(max_epochs=1).fit(Factored(), loader())


@targets("xla_fsdp")
def test_an_average_of_the_weights_is_sharded_as_they_are(on):
    def look(fitter):
        seen.append(shard_shapes(average._average["net.0.weight"]))

    average, seen = EMAWeightAveraging(), []
    on.fitter(max_epochs=1, callbacks=[average, {"on_train_epoch_end": look}]).fit(
        Regression(), loader()
    )
    assert seen == [[(4, 4)] * 2]

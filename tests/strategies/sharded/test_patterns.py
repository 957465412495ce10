"""What users do inside a step is right under sharding, or raises."""

import pytest
import torch
from torch import nn

from fitlib.testing.suite.oracle import WITHIN, chunks, joined, mse, plain_loop
from fitlib.testing.suite.test_manual import GAN, Players
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network
from fitlib_strategies import RankError
from tests.strategies.launch.jobs import Job

sharded_weights = pytest.mark.only("fsdp", "deepspeed_stage_3")


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, trust=False):
        super().__init__(parameters, {"lr": lr, "trust": trust})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5)
                p.sub_(group["lr"] * mean.tanh() * (p.norm() if group["trust"] else 1))


def with_optimizer(build):
    module = Regression()
    module.configure_optimizers = lambda: build(list(module.parameters()))
    return module


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.NAdam, Lion])
def test_any_elementwise_optimizer_trains_and_resumes(on, kind):
    fitter = on.fitter(max_epochs=1)
    fitter.fit(with_optimizer(lambda ps: kind(ps, 0.05)), loader())
    fitter.save_checkpoint("a.ckpt")
    module, plain = with_optimizer(lambda ps: kind(ps, 0.05)), network()
    on.fitter(max_epochs=2).fit(module, loader(), ckpt_path="a.ckpt")
    plain_loop(
        chunks(list(loader()), on.ranks) * 2, plain, optimizer=kind(plain.parameters(), 0.05)
    )
    assert_same_weights(module.net, plain, WITHIN)


@pytest.mark.parametrize("name", ["Adafactor", "LBFGS", "Lion"])
def test_an_optimizer_that_is_wrong_on_pieces_is_refused_and_nothing_is_lost(on, name):
    build = (lambda ps: Lion(ps, 0, trust=True)) if name == "Lion" else getattr(torch.optim, name)
    module, fitter = with_optimizer(build), on.fitter(max_epochs=1)
    with on.raises(ValueError, f"{name} does not make the same update"):
        fitter.fit(module, loader())
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1, momentum=0.5)
    on.fitter(max_epochs=1).fit(module, loader())
    assert_same_weights(module.net, plain_loop(chunks(list(loader()), on.ranks)), WITHIN)


def test_weights_that_are_clamped_by_hand_stay_so_or_it_raises(on):
    def clamp(net):
        for parameter in net.parameters():
            parameter.data.clamp_(-0.2, 0.2)

    class Clamping(Regression):
        def on_window_end(self):
            clamp(self)

    module, plain = Clamping(), network()
    if on.strategy == "deepspeed_stage_3":
        with on.raises(RuntimeError, "GatheredParameters"):
            on.fitter(max_epochs=1).fit(module, loader())
        import deepspeed

        def gathered():
            with deepspeed.zero.GatheredParameters(list(module.parameters()), modifier_rank=0):
                clamp(module)

        module = Regression()
        on.fitter(max_epochs=2, callbacks={"on_window_end": lambda _: gathered()}).fit(
            module, loader()
        )
    else:
        on.fitter(max_epochs=2).fit(module, loader())
    plain_loop(chunks(list(loader()), on.ranks) * 2, plain, after_step=lambda: clamp(plain))
    assert_same_weights(module.net, plain, WITHIN)


def test_one_generated_batch_serves_both_players(on):
    def play(players, batch, minimize):
        fake = players.generator(batch[1])
        minimize((players.critic(fake.detach()) - players.critic(batch[0])).tanh().mean(), 0)
        minimize(-players.critic(fake).tanh().mean(), 1)

    class Reusing(GAN):
        def training_step(self, batch):
            play(self.players, batch, lambda loss, i: self.minimize(loss, self.optimizers()[i]))

    module, plain = Reusing("minimize"), Players()
    on.fitter(max_epochs=2).fit(module, loader(19, 3))
    optimizers = plain.build_optimizers()

    def minimize(loss, which):
        plain.zero_grad()
        loss.backward()
        optimizers[which].step()

    for window in chunks(list(loader(19, 3)), on.ranks) * 2:
        play(plain, joined(window), minimize)
    assert_same_weights(module.players, plain, WITHIN)


def test_a_graph_through_weights_that_have_since_stepped_raises_as_in_one_process(on):
    class Stale(GAN):
        def training_step(self, batch):
            critic, generator = self.optimizers()
            score = self.players.critic(self.players.generator(batch[1])).mean()
            self.minimize(score, critic, retain_graph=True)
            self.minimize(-score, generator)

    with on.raises(RuntimeError, "modified by an inplace|same graph"):
        on.fitter(max_epochs=1).fit(Stale("minimize"), loader())


def test_a_gradient_penalty_is_right_or_raises(on):
    def loss(net, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(inputs).sum(), inputs, create_graph=True)
        return mse(net, batch) + slope.square().sum(1).mean()

    class Penalised(Regression):
        def loss(self, batch):
            return loss(self.net, batch)

    module, fitter = Penalised(), on.fitter(max_epochs=2)
    if on.strategy in ("fsdp", "deepspeed_stage_3"):
        with on.raises(RuntimeError, "torch.autograd.grad"):
            fitter.fit(module, loader())
    else:
        fitter.fit(module, loader())
        expected = plain_loop(chunks(list(loader()), on.ranks) * 2, loss=loss)
        assert_same_weights(module.net, expected, WITHIN)


def test_a_plain_backward_is_right_or_raises(on):
    class Plain(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().zero_grad()
            self.loss(batch).backward()
            self.optimizers().step()

    module, fitter = Plain(), on.fitter(max_epochs=2)
    if on.strategy in ("fsdp", "deepspeed_stage_3"):
        with on.raises(RuntimeError, "manual_backward"):
            fitter.fit(module, loader())
    else:
        fitter.fit(module, loader())
        assert_same_weights(module.net, plain_loop(chunks(list(loader()), on.ranks) * 2), WITHIN)


def test_a_batch_of_weight_zero_adds_nothing_even_if_its_loss_is_nan(on):
    class Masked(Regression):
        def loss(self, batch):
            return ((self(batch[0]) - batch[1]).square()[:, 0] * batch[2]).sum() / batch[2].sum()

        def loss_weight(self, batch):
            return batch[2].sum()

    batches = [(*b, torch.full((2,), float(i % 3 > 0))) for i, b in enumerate(loader(24, 2))]
    on.fitter(max_epochs=1).fit(module := Masked(), batches)
    windows = [[b for b in window if b[2].any()] for window in chunks(batches, on.ranks)]
    assert_same_weights(module.net, plain_loop(windows), WITHIN)


@pytest.mark.several_ranks
def test_a_loss_that_leaves_out_a_term_on_one_rank_is_right_or_raises(on):
    def loss(nets, batch):
        first, second = ((net(batch[0]) - batch[1]).square()[:, 0] for net in nets)
        return (first + second * batch[2] if batch[2].any() else first).mean()

    class Partial(Regression):
        def loss(self, batch):
            return loss(self.net, batch)

    module, plain = Partial(), nn.ModuleList([network(), network(seed=1)])
    module.net = nn.ModuleList([network(), network(seed=1)])
    batches = [(*b, torch.full((2,), i % 2)) for i, b in enumerate(loader(12, 2))]
    fitter = on.fitter(max_epochs=1, accumulate_grad_batches=2)
    if on.strategy in ("fsdp", "deepspeed_stage_3"):
        with pytest.raises(RankError, match=r'other layers on one rank.*"net\.1\.0\.weight"'):
            fitter.fit(module, batches)
    else:
        fitter.fit(module, batches)
        plain_loop(chunks(batches, 2 * on.ranks), plain, loss)
        assert_same_weights(module.net, plain, WITHIN)


@sharded_weights
@pytest.mark.several_ranks
def test_a_hook_that_runs_the_module_on_one_rank_raises(on):
    class Sampling(Regression):
        def on_window_end(self):
            if self.global_rank == 0:
                self(torch.ones(1, 4, device=self.device))

    with pytest.raises(RankError, match="only on all ranks together|same forward calls"):
        on.fitter(max_epochs=1).fit(Sampling(), loader())


def test_a_rank_that_calls_one_layer_more_ends_the_job_with_the_cause():
    script = """if True:
        from fitlib.testing.suite.toys import Regression, loader, quiet_fitter

        class Uneven(Regression):
            def loss(self, batch):
                for _ in range(self.global_rank):
                    self(batch[0])
                return super().loss(batch)

        quiet_fitter(strategy="fsdp", accelerator="cpu", devices=2).fit(Uneven(), loader())
    """
    job = Job("-c", script)
    assert job.finish() == 1
    assert "The ranks have called different layers" in job.output

"""A subgroup's collectives span its own ranks, and leave the others out."""

import pytest
import torch
from torch import nn

from fitlib.testing.suite.toys import Regression, loader
from fitlib_strategies import DDPStrategy, Group, RankError
from fitlib_strategies.distributed import replicas
from fitlib_strategies.distributed.reducer import Reducer
from fitlib_strategies.sharded.shard import even_shard, gathered
from tests.conformance.conftest import cases
from tests.conformance.targets import Target


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        metafunc.parametrize("on", cases(metafunc, [Target("ddp", 3)]))


def with_pair(on, check):
    """Give `check` the group of ranks 1 and 2, whose numbers in it are 0 and 1."""

    def start(fitter):
        group = fitter.strategy.group.subgroup([2, 1] if on.rank else [0])
        assert (group.rank, group.size) == [(0, 1), (0, 2), (1, 2)][on.rank]
        check(group) if on.rank else None

    on.fitter(max_steps=1, callbacks={"on_fit_start": start}).fit(Regression(), loader())


def test_objects_and_tensors(on):
    def check(pair):
        assert pair.sum([on.rank], "a sum") == [3]
        assert pair.broadcast(str(on.rank) * 1000, "a long message", 1) == "2" * 1000
        mine = torch.tensor(float(on.rank), requires_grad=True)
        both = pair.gather_tensor(mine, sync_grads=True)
        (both * torch.tensor([1, 10])).sum().backward()
        assert (both.tolist(), mine.grad) == ([1, 2], [2, 20][pair.rank])
        replicas.broadcast([mine], pair, "a weight")
        assert mine == 1
        assert gathered(even_shard(torch.arange(5.0), pair), pair).tolist() == [0, 1, 2, 3, 4]

    with_pair(on, check)


def test_the_reducer(on):
    def check(pair):
        weight = nn.Parameter(torch.ones(2))
        reducer = Reducer([weight], pair, 1024)
        with reducer.overlapping():
            (weight * on.rank).sum().backward()
        assert reducer.finish(on.rank) == 3
        assert weight.grad.tolist() == [1.5, 1.5]

    with_pair(on, check)


def test_ddp_averages_over_its_data_group(on):
    class Paired(DDPStrategy):
        data_group = None

        def launch(self, job):
            def paired():
                self.data_group = self.group.subgroup([1, 2] if on.rank else [0])
                return job()

            return super().launch(paired)

    def average():
        weight = nn.Parameter(torch.ones(()))
        weight.grad = torch.tensor(float(on.rank))
        return strategy.sync_gradients([weight], 1.0), float(weight.grad)

    strategy = on.fitter(strategy=Paired()).strategy
    assert strategy.launch(average) == ((2, 1.5) if on.rank else (1, 0))


def test_a_failure_ends_those_that_wait_in_a_subgroup(on):
    def check(pair):
        if on.rank == 2:
            raise ValueError("a mistake")
        pair.sum([1], "a sum")

    with pytest.raises((ValueError, RankError), match="a mistake"):
        with_pair(on, check)
    with_pair(on, lambda pair: pair.sum([1], "the same subgroup in the next call"))


def test_subsets_that_do_not_agree_are_refused(on):
    callbacks = {"on_fit_start": lambda fitter: fitter.strategy.group.subgroup([0, on.rank])}
    with pytest.raises(ValueError, match=r"\(0,\), \(0, 1\), \(0, 2\).*the same ranks"):
        on.fitter(max_steps=1, callbacks=callbacks).fit(Regression(), loader())


def test_one_process_is_its_only_subgroup():
    assert Group().subgroup([0]).size == 1
    with pytest.raises(ValueError, match="one process"):
        Group().subgroup([0, 1])

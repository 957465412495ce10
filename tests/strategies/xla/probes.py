"""torch_xla's own counters, and the choice of targets."""

import pytest

from tests.conformance.targets import TARGETS


def targets(*strategies):
    """Parametrize `on`. "xla_zero1" has two ranks, and the others have one."""
    chosen = [t for t in TARGETS if t.strategy in strategies and str(t) != "xla-xlax2"]
    cases = [pytest.param(t, id=str(t), marks=pytest.mark.xdist_group(str(t))) for t in chosen]
    assert len(cases) == len(strategies)
    return pytest.mark.parametrize("on", cases)


def count(name):
    """Count "CompileTime", "ExecuteTime" or "TransferFromDeviceTime" events so far."""
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    xla_model.wait_device_ops()
    return (metrics.metric_data(name) or [0])[0]


def shard_shapes(tensor):
    from torch_xla.core import xla_model
    from torch_xla.distributed.spmd import XLAShardedTensor

    xla_model.wait_device_ops()
    return [tuple(shard.data.shape) for shard in XLAShardedTensor(tensor).local_shards]

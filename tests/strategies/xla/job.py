"""Trains with a process for each device. JOB_MODE says how it is started and connected.

plain     as a user's script is: by torchrun or torch_xla.launch, on XLA's own collectives
own       by fitlib, with sums through gloo
stand-in  with torch_xla's ordinals and its all-reduce played by gloo, as the CPU has neither
"""

import json
import os

import torch
import torch.distributed as dist
import torch_xla
from torch_xla.core import xla_model

from fitlib import Fitter, rank_zero_only
from fitlib.testing.suite.toys import Regression, loader, weights
from fitlib_strategies import XLAStrategy


def stand_in_for_the_devices():
    """Leave what torch_xla.launch leaves: PJRT's variables and ordinals, and no RANK or address."""
    local = int(os.environ["PJRT_LOCAL_PROCESS_RANK"])
    ordinal = 1 - local  # as on a TPU, where the two need not agree
    wire = dist.ProcessGroupGloo(dist.FileStore("wire", 2), ordinal, 2)

    def all_reduce(kind, tensors):
        for tensor in tensors:
            total = tensor.cpu()
            wire.allreduce([total]).wait()
            tensor.copy_(total)

    xla_model.all_reduce = all_reduce
    torch_xla.runtime.global_ordinal = lambda: ordinal
    torch_xla._XLAC._xla_get_replication_devices_count = lambda: 2
    torch_xla.device()


def train(index=None, **options):
    module = Regression()
    fitter = Fitter(**{"strategy": "xla"} | options, max_epochs=2, enable_progress_bar=False)
    fitter.fit(module, loader(37, 3))
    (tested,) = fitter.test(module, loader(11, 2), verbose=False)
    predicted = torch.cat(fitter.predict(module, loader(11, 2)))
    result = {"weights": weights(module.net), "tested": tested, "predicted": predicted}
    torch.save(result | {"ranks": fitter.world_size}, f"result-{fitter.global_rank}.pt")
    rank_zero_only(lambda: print("done", file=open("once", "a"), flush=True))()  # noqa: SIM115


def start_own_ranks(**options):
    train(strategy=XLAStrategy(process_group_backend="gloo"), devices=2, **options)


if __name__ == "__main__":
    mode = json.loads(os.environ.get("JOB_MODE", "null"))
    if mode == "stand-in":
        stand_in_for_the_devices()
        train()
    elif mode == "own":
        start_own_ranks()
    else:
        torch_xla.launch(train)

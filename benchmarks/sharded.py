"""Per-rank memory under each stage, and a step's time against the engine's own hand-written loop.

    python benchmarks/sharded.py [--devices 2] [--precision bf16-mixed] [--only memory|time]
    python benchmarks/sharded.py --devices 4 --strategies fsdp replicas tensor_parallel

The model is the GPT of examples/gpt.py, with 101M parameters, AdamW and clipping.
"""

import argparse
import collections
import copy
import ctypes
import gc
import logging
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fitlib import FitModule, Fitter
from fitlib_strategies import FSDPStrategy
from fitlib_strategies.sharded import zero_config

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples.gpt import Transformer

LETTERS = 128
HALF = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
#: Bytes per parameter in fp32 with Adam: those that every rank has, and those that are split.
#: DDP has 4 more than the usual 16 while it accumulates, for the buckets that it sends.
PREDICTED = {"ddp": (20, 0), "deepspeed_stage_1": (8, 8), "deepspeed_stage_2": (4, 12)}
PREDICTED |= {"deepspeed_stage_3": (0, 16), "fsdp": (0, 16)}
#: These need `--devices 4` or more. Only the MLPs are split, which hold two thirds of the weights,
#: so the rest is sharded across half of the ranks.
PLAN = {"blocks.*.mlp.0": "colwise", "blocks.*.mlp.2": "rowwise"}
MESHES = {"replicas": {"replicas": 2}, "tensor_parallel": {"tensor_parallel": 2}}
PREDICTED_ON_MESH = {"replicas": (0, 2 * 16), "tensor_parallel": (0, 16 * (2 / 3 + 2 / 3))}


def loss_of(net: nn.Module, codes: torch.Tensor) -> torch.Tensor:
    logits = net(codes[:, :-1]).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), codes[:, 1:].flatten())


def adamw(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(net.parameters(), 1e-4, fused=True)


class Module(FitModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args = args

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return Transformer(LETTERS, self.args.context, self.args.width, self.args.layers)

    def configure_model(self):
        self.net = self.build()
        self.count = sum(p.numel() for p in self.parameters())

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return adamw(self)


class Measured(Module):
    """Notes the memory in use in the middle of the second window, when all three kinds exist."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 2:
            self.held = bytes_in_use(self.device)


class Timed(Module):
    """Runs the engine's own loop after each of its epochs, while the ranks are connected."""

    def on_train_start(self):
        self.ours, self.theirs, self.batches = [], [], []
        name, half = self.args.name, HALF.get(self.args.precision)
        loop = own_deepspeed_loop if name.startswith("deepspeed") else own_fsdp_loop
        self.own_step = loop(self.build().to(self.device), self.fitter.strategy, half)

    def on_train_batch_start(self, batch, batch_idx):
        self.batches = [*self.batches[:batch_idx], batch]

    def on_window_end(self):
        if self.fitter.batches_done == 1:
            self.started = self.now()
        elif self.fitter.batches_done == self.fitter.num_training_batches:
            self.ours.append(self.now() - self.started)

    def on_train_epoch_end(self):
        self.own_step(self.batches[0])
        started = self.now()
        for batch in self.batches[1:]:
            self.own_step(batch)
        self.theirs.append(self.now() - started)

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def own_fsdp_loop(net, strategy, half):
    kind = strategy.root_device.type
    sizes = {k: n for k, n in strategy.mesh.sizes(strategy.group.size).items() if n > 1}
    mesh = init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "tensor" in sizes:
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        parallelize_module(net, mesh["tensor"], {name: styles[s]() for name, s in PLAN.items()})
    for layer in [*net.blocks, net]:
        fully_shard(layer, mesh=mesh[tuple(axis for axis in sizes if axis != "tensor")])
    by_mesh = collections.defaultdict(list)  # torch takes no norm across two meshes
    for parameter in net.parameters():
        by_mesh[parameter.device_mesh].append(parameter)
    groups = [{"params": each} for each in by_mesh.values()]
    optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)
    scaler = torch.amp.GradScaler(kind, enabled=half is torch.float16)

    def step(batch):
        optimizer.zero_grad()
        with torch.autocast(kind, half, enabled=half is not None):
            loss = loss_of(net, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms = [nn.utils.get_total_norm([p.grad for p in each]) for each in by_mesh.values()]
        norm = torch.stack([each.full_tensor() for each in norms]).norm()
        for parameters in by_mesh.values():
            nn.utils.clip_grads_with_norm_(parameters, 1.0, norm)
        scaler.step(optimizer)
        scaler.update()

    return step


def own_deepspeed_loop(net, strategy, half):
    import deepspeed

    config = zero_config.for_engine(copy.deepcopy(strategy.config), net, half, strategy.group.size)
    config["gradient_clipping"], config["fp16"]["loss_scale"] = 1.0, 1024
    engine, *_ = deepspeed.initialize(model=net, optimizer=adamw(net), config=config)

    def step(batch):
        engine.backward(loss_of(engine, batch))
        engine.step()

    return step


def bytes_in_use(device: torch.device) -> int:
    gc.collect()
    if device.type != "cpu":
        return torch.accelerator.memory_allocated()
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    numbers = mallinfo().n
    return numbers[4] + numbers[7]  # in mappings of their own, and in the heap


def fit(kind: type[Module], args: argparse.Namespace, batches: int, **options) -> Module:
    mesh = dict(MESHES.get(args.name, {}))
    if split := mesh.get("tensor_parallel"):
        mesh["tensor_parallel_plan"] = {f"net.{name}": style for name, style in PLAN.items()}
    fitter = Fitter(
        strategy=FSDPStrategy(**mesh) if mesh else args.name,
        devices=args.devices,
        precision=args.precision,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    count = batches * args.devices // (split or 1)
    shape = (count, args.batch_size, args.context + 1)
    codes = torch.randint(LETTERS, shape, generator=torch.Generator().manual_seed(0))
    module = kind(args)
    module.before = bytes_in_use(fitter.strategy.root_device)
    fitter.fit(module, list(codes))
    return module


def report_memory(args: argparse.Namespace) -> None:
    small = argparse.Namespace(**vars(args) | {"width": 32, "layers": 1})
    fit(Measured, small, 4, max_epochs=1, accumulate_grad_batches=2)  # so that all is imported
    module = fit(Measured, args, 4, max_epochs=1, accumulate_grad_batches=2)
    whole, split = (PREDICTED | PREDICTED_ON_MESH)[args.name]
    module.print(
        f"{args.name:18} {(module.held - module.before) / module.count:5.1f} bytes per parameter "
        f"on a rank; fp32 predicts {whole + split / args.devices:.1f}"
    )


def report_time(args: argparse.Namespace) -> None:
    module = fit(Timed, args, args.steps + 1, max_epochs=args.turns + 1)
    ours, theirs = module.ours[1:], module.theirs[1:]
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    module.print(
        f"{args.name:18} {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) of "
        f"its own loop's {statistics.median(theirs) / args.steps * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    numbers = {"devices": 2, "width": 1024, "layers": 8, "context": 64, "batch-size": 1}
    for flag, default in (numbers | {"steps": 1, "turns": 5}).items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--precision", default="32-true", choices=["32-true", *HALF])
    parser.add_argument("--only", choices=["memory", "time"])
    names = [*PREDICTED, *MESHES]
    parser.add_argument("--strategies", nargs="+", default=list(PREDICTED), choices=names)
    args = parser.parse_args()
    logging.getLogger("fitlib").setLevel(logging.WARNING)
    for name in args.strategies if args.only != "time" else ():
        report_memory(argparse.Namespace(name=name, **vars(args)))
    for name in args.strategies if args.only != "memory" else ():
        if name != "ddp":
            report_time(argparse.Namespace(name=name, **vars(args)))


if __name__ == "__main__":
    main()

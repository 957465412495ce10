"""The strategies that the conformance suite runs on. A new one joins by adding a line."""

import os
import re
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from fitlib.testing import Target
from fitlib_strategies import FSDPStrategy, XLAStrategy


def marks_of(target):
    marks = [pytest.mark.xdist_group(str(target))]
    if target.accelerator == "cuda":
        few = torch.cuda.device_count() < target.ranks
        marks += [pytest.mark.gpu, pytest.mark.skipif(few, reason=f"needs {target.ranks} GPUs")]
    return marks


@dataclass(frozen=True)
class XLATarget(Target):
    """It runs on the device that PJRT_DEVICE names, in processes of its own."""

    accelerator: str = "xla"
    #: The starts of the tests that CI has time for.
    sample: tuple = ("test_",)

    def fitter(self, **options):
        if self.ranks == 1:
            return super().fitter(devices="auto", **options)
        on_cpu = os.environ["PJRT_DEVICE"] == "CPU"  # where XLA has no collectives
        strategy = XLAStrategy(
            shard_optimizer=self.strategy == "xla_zero1",
            process_group_backend="gloo" if on_cpu else "xla",
        )
        return super().fitter(strategy=strategy, **options)


class SplitsEveryLayer(FSDPStrategy):
    """Makes a plan for each of the suite's modules, which splits whichever side is even."""

    def setup_module(self, module):
        uses = Counter(each for _, each in module.named_parameters(remove_duplicate=False))
        self.tensor_parallel_plan = {
            name: "rowwise_split_input" if layer.out_features % 2 else "colwise_gather_output"
            for name, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear)
            and uses[layer.weight] == 1
            and layer.weight.numel() % 2 == 0
        }
        super().setup_module(module)


@dataclass(frozen=True)
class MeshTarget(Target):
    """FSDP on four processes: two replicas, or two ranks that each split their tensors in two."""

    sample: tuple = ("test_",)

    def fitter(self, **options):
        strategy = (
            SplitsEveryLayer(tensor_parallel=2) if self.split > 1 else FSDPStrategy(replicas=2)
        )
        return super().fitter(**{"strategy": strategy} | options)


# Neuron gives a process its core only if it sees torchrun's variables.
TWO_PROCESSES = {"CPU_NUM_DEVICES": 1, "TORCHELASTIC_RUN_ID": "pool", "LOCAL_WORLD_SIZE": 2}
ONE_DEVICE, TWO_DEVICES = {"CPU_NUM_DEVICES": 1}, {"CPU_NUM_DEVICES": 2}
XLA_REFUSES = {
    "test_sparse_gradients": "no sparse gradients",
    "test_lbfgs": "LBFGS branches",
    "test_a_step_with_a_closure": "LBFGS branches",
    "test_sync_batchnorm": "needs GPUs",
}
XLA_STATE = (
    "test_a_checkpoint_goes_on",
    "test_a_run_that_stopped_early",
    "test_a_last_window",
    "test_tied_frozen",
)
XLA_RANKS = (
    "test_a_mean_over_tokens",
    "test_a_step_that_gathers",
    "test_all_gather",
    "test_an_error_on_one_rank",
    "test_each_rank_and_epoch",
    "test_gradients_flow",
    "test_iterable_shards",
    "test_minimize_accumulates",
    "test_modules_that_differ",
    "test_parameters_that_some",
    "test_ranks_share",
    "test_training_and_validation_epochs",
)
SHARDED_REFUSES = {"test_sparse_gradients": "cannot shard the sparse gradients"}
SHARDED_GRADIENTS_REFUSE = {"test_a_rank_may_leave_out_a_minimize": "must make the same calls"}
SHARDED_WEIGHTS_REFUSE = SHARDED_REFUSES | {
    "test_a_rank_may_leave_out_a_minimize": "same calls|same forward calls",
    "test_batches_skipped_before_or_after_the_forward_pass_leave_the_others[before": "same forward",
    "test_parameters_that_some_or_all_ranks_leave_unused": "same forward calls",
}
ZERO_REFUSES = SHARDED_REFUSES | {
    "test_lbfgs": "fp32, bf16 or fp16",  # these two need "64-true"
    "test_a_step_with_a_closure": "fp32, bf16 or fp16",
    "test_every_precision_makes_the_same_update_to_its_accuracy[64-true": "fp32, bf16 or fp16",
}
SHARDED = {
    "fsdp": SHARDED_WEIGHTS_REFUSE,
    "deepspeed_stage_1": ZERO_REFUSES,
    "deepspeed_stage_2": ZERO_REFUSES | SHARDED_GRADIENTS_REFUSE,
    "deepspeed_stage_3": SHARDED_WEIGHTS_REFUSE | ZERO_REFUSES,
}
MESH_SAMPLE = (*XLA_STATE, "test_a_mean_over_tokens", "test_minimize_accumulates", "test_a_gan")
MESH_SAMPLE += ("test_an_error_on_one_rank", "test_training_and_validation_epochs", "test_predict")
MESH_SAMPLE += ("test_a_batch_that_processes_share",)
#: DeepSpeed chooses its device once in a process, so these get processes of their own.
ON_CUDA = {"accelerator": "cuda", "environment": {"DS_ACCELERATOR": "cuda"}}

TARGETS = [
    Target("cpu"),
    Target("ddp", 2),
    Target("ddp", 3),
    *(Target(name, 2, refuses=refused) for name, refused in SHARDED.items()),
    MeshTarget("hsdp", 4, refuses=SHARDED_WEIGHTS_REFUSE, sample=MESH_SAMPLE),
    MeshTarget("tensor_parallel", 2, split=2, refuses=SHARDED_WEIGHTS_REFUSE, sample=MESH_SAMPLE),
    Target("cuda", accelerator="cuda"),
    Target("ddp", 2, accelerator="cuda"),
    Target("fsdp", refuses=SHARDED_REFUSES, **ON_CUDA),
    *(Target(f"deepspeed_stage_{n}", refuses=ZERO_REFUSES, **ON_CUDA) for n in (1, 2, 3)),
    *(Target(name, 2, refuses=refused, **ON_CUDA) for name, refused in SHARDED.items()),
    XLATarget("xla", environment=ONE_DEVICE, refuses=XLA_REFUSES),
    XLATarget("xla_spmd", environment=TWO_DEVICES, refuses=XLA_REFUSES),
    XLATarget("xla_fsdp", environment=TWO_DEVICES, refuses=XLA_REFUSES, sample=XLA_STATE),
    XLATarget("xla", 2, environment=TWO_PROCESSES, refuses=XLA_REFUSES, sample=XLA_RANKS),
    XLATarget("xla_zero1", 2, environment=TWO_PROCESSES, refuses=XLA_REFUSES, sample=XLA_STATE),
]


#: Cases that repeat a test's subject many times over, and take seconds each on several ranks.
REPETITIVE = re.compile(
    r"test_(any_size\w+\[([3-9]|1\d)-|any_stop\w+\[([2-9]|1\d)-|from_every_point|saves_asked_for"
    r"|stopping_after_every_step|the_loss_scale_goes_on|uneven_iterable_shards_are|any_map_style"
    r"|each_rank_and_epoch|a_shard_that_fitlib_cannot|a_run_that_stopped_early)"
)
LATER_SEEDS = re.compile(r"test_any_stop\w+\[([4-9]|1\d)-")


def runs_in_ci(target, test):
    """The CPU runs all of the suite. `-m exhaustive` runs what the others leave out."""
    if getattr(target, "sample", ("test_",)) != ("test_",):
        return test.startswith(target.sample)
    if (target.strategy, target.ranks) in (("ddp", 2), ("xla", 1)):
        return not LATER_SEEDS.match(test)
    return (target.ranks == 1 and target.strategy != "xla_spmd") or not REPETITIVE.match(test)

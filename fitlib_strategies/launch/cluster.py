"""Read this process's place in a job from the variables that launchers set."""

import os
import re
from dataclasses import dataclass

__all__ = ["LOOPBACK", "Placement", "launched_placement", "node_placement", "precompiling"]

LOOPBACK = "127.0.0.1"
_INTERACTIVE_STEP = "4294967290"


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    #: The number of ranks on this machine.
    local_size: int
    node_rank: int
    #: Where rank 0 listens. Port 0 lets it choose.
    address: str
    port: int

    @property
    def one_machine(self) -> bool:
        return self.local_size == self.size

    def as_variables(self) -> dict[str, str]:
        """Return the variables that torchrun would set for this rank."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "GROUP_RANK": str(self.node_rank),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def launched_placement() -> Placement | None:
    """Return the place that torchrun, accelerate, srun or fitlib gave this process, if one did."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        local_size = _number("LOCAL_WORLD_SIZE", size if "LOCAL_RANK" in os.environ else 1)
        local_rank = _number("LOCAL_RANK", rank % local_size)
        node_rank = _number("GROUP_RANK", _number("NODE_RANK", rank // local_size))
        address, port = os.environ.get("MASTER_ADDR", ""), _number("MASTER_PORT", 0)
        return Placement(rank, size, local_rank, local_size, node_rank, address, port)
    if not _under_srun():
        return None
    size, nodes = (
        _number("SLURM_NTASKS"),
        _number("SLURM_NNODES", _number("SLURM_JOB_NUM_NODES", 1)),
    )
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    rank = _number("SLURM_PROCID")
    return Placement(
        rank,
        size,
        _number("SLURM_LOCALID", rank),
        max(size // nodes, 1),
        _number("SLURM_NODEID", 0),
        os.environ.get("MASTER_ADDR") or (LOOPBACK if nodes == 1 else first_host(hosts)),
        # Every task derives the same port, and jobs that share a machine get different ones.
        _number("MASTER_PORT", 15000 + _number("SLURM_JOB_ID", 0) % 10000),
    )


def node_placement(processes: int, num_nodes: int) -> Placement:
    """Return the place of a machine's first process, which starts the others there."""
    if num_nodes == 1:
        return Placement(0, processes, 0, processes, 0, LOOPBACK, 0)
    if missing := [n for n in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if n not in os.environ]:
        raise ValueError(
            f"num_nodes={num_nodes} needs a way to find the other machines. Start the script with "
            f"torchrun or srun, or set {', '.join(missing)} on each machine."
        )
    node = _number("NODE_RANK")
    if node >= num_nodes:
        raise ValueError(f"NODE_RANK={node} must be below num_nodes={num_nodes}.")
    address, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT")
    return Placement(node * processes, processes * num_nodes, 0, processes, node, address, port)


def precompiling() -> bool:
    """Whether `neuron_parallel_compile` runs the script only to collect its graphs.

    Every value from the device is zero then, so nothing may be saved, tracked or decided on.
    """
    return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")


def first_host(hosts: str) -> str:
    """Return the first name in a SLURM list such as `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", hosts).split(",")[0]


def _under_srun() -> bool:
    """A batch script and an interactive shell have the job's variables too, but are no tasks."""
    step = os.environ.get("SLURM_STEP_ID")
    return (
        "SLURM_PROCID" in os.environ
        and _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1)) > 1
        and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        and step != _INTERACTIVE_STEP
        and (step is not None or os.environ.get("ENVIRONMENT") != "BATCH")
    )


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not text.isdecimal():
        raise ValueError(f'The variable {name}="{text}" must be a whole number.')
    return int(text)

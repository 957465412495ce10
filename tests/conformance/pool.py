"""Real ranks that stay up from test to test. Each runs the whole test function."""

import importlib
import os
import socket
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import nullcontext
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Pool:
    def __init__(self, ranks, environment=()):
        self.processes, self.pipes = [], []
        shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= dict(environment)
        for rank in range(ranks):
            mine, theirs = Pipe()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": 1}
            self.processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.conformance.pool", str(theirs.fileno())],
                    cwd=ROOT,
                    env=os.environ | {name: str(value) for name, value in variables.items()},
                    pass_fds=[theirs.fileno()],
                )
            )
            theirs.close()
            self.pipes.append(mine)

    def run(self, module, function, arguments, refusal=None):
        """Return what went wrong on each rank, which is nothing if the test has passed."""
        for pipe in self.pipes:
            pipe.send((module, function, arguments, refusal, os.getcwd()))
        failures, waiting, deadline = [], list(self.pipes), time.monotonic() + TIME_LIMIT
        while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "The process has died."
                if failure:
                    failures.append(f"--- rank {self.pipes.index(pipe)} ---\n{failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        return failures + [f"--- rank {self.pipes.index(p)} did not finish ---" for p in waiting]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


def serve(pipe):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    while True:
        try:
            module, function, arguments, refusal, folder = pipe.recv()
        except EOFError:
            return
        try:
            os.chdir(folder)
            torch.manual_seed(0)
            refused = pytest.raises(Exception, match=refusal) if refusal else nullcontext()
            with refused:
                getattr(importlib.import_module(module), function)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))

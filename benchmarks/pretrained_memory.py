"""Measure each rank's peak memory while FSDP loads a Llama from a folder, and exports it. Linux.

It counts the process's own pages, and not those of mapped files, which the system can take back.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from fitlib import Fitter
from fitlib.tasks import TransformersTask

SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 10,
    "vocab_size": 4096,
}


def own_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


@contextlib.contextmanager
def peak(name: str, start: float) -> Iterator[None]:
    seen, done = [own_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"Rank {os.environ.get('RANK', 0)}, {name}: {max(seen) - start:.0f} MB", flush=True)


def measure(folder: str, ranks: int) -> None:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    sizes = [sum(p.nbytes for p in m.parameters()) / 1e6 for m in (model, model.model.layers[0])]
    loading = contextlib.ExitStack()

    class Measured(TransformersTask):
        def setup(self, stage: str) -> None:
            import torch.distributed.fsdp  # noqa: F401

            self.print("The model has {:.0f} MB, and a layer {:.0f} MB.".format(*sizes))
            self.start = own_megabytes()
            loading.enter_context(peak("loading", self.start))

        def on_test_start(self) -> None:
            loading.close()
            with peak("exporting", self.start):
                self.save_pretrained(os.path.join(folder, "export"))

    fitter = Fitter(
        strategy="fsdp", accelerator="cpu", devices=ranks, logger=False, enable_progress_bar=False
    )
    tokens = torch.ones(1, 2, dtype=torch.long)
    fitter.test(Measured(model), [{"input_ids": tokens, "labels": tokens}] * ranks, verbose=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", help="measure this model, and not a random one")
    flags = parser.parse_args()
    if flags.folder:
        measure(flags.folder, flags.ranks)
        return
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.LlamaConfig(**SIZES)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        command = [sys.executable, __file__, "--folder", folder, "--ranks", str(flags.ranks)]
        # With this, malloc returns large blocks as soon as they are freed.
        subprocess.run(command, check=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})


if __name__ == "__main__":
    main()

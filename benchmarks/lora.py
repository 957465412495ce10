"""Time the updates of examples/lora.py beside the Transformers Trainer's, on the same batches."""

import argparse
import contextlib
import io
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from fitlib import Fitter, seed_everything
from fitlib.tasks import TransformersTask

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))
EXAMPLE = runpy.run_path(str(EXAMPLES / "lora.py"))


def with_fitlib(model: torch.nn.Module, samples: list) -> None:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    fitter = Fitter(
        strategy="cpu", max_epochs=1, gradient_clip_val=1.0, enable_checkpointing=False, **quiet
    )
    fitter.fit(TransformersTask(model, lr=EXAMPLE["RATE"]), EXAMPLE["packed"](samples))


def with_trainer(model: torch.nn.Module, samples: list) -> None:
    class InOrder(transformers.Trainer):
        def get_train_dataloader(self) -> torch.utils.data.DataLoader:
            return EXAMPLE["packed"](samples)

    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder, learning_rate=EXAMPLE["RATE"], num_train_epochs=1, **quiet
        )
        InOrder(model, arguments, train_dataset=samples).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=4)
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()
    samples = EXAMPLE["read_paragraphs"](EXAMPLE["MODEL"])[0]
    seconds: dict[str, list[float]] = {"fitlib": [], "Trainer": []}
    for count in [1] + [flags.updates * EXAMPLE["BATCH_SIZE"]] * flags.turns:  # the first warms up
        for name, train in zip(seconds, (with_fitlib, with_trainer), strict=True):
            seed_everything(0, verbose=False)
            model, start = EXAMPLE["build_model"](EXAMPLE["MODEL"]), time.process_time()
            train(model, samples[:count])
            seconds[name] += [time.process_time() - start] if count > 1 else []
    for name, turns in seconds.items():
        print(f"{name}: {statistics.median(turns) / flags.updates:.2f} CPU seconds an update")
    ratios = sorted(ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
    print(f"Ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()

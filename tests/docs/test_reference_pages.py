"""The manual has an entry for every hook, attribute and argument, in the section on its owner."""

import re

import pytest

from fitlib import FitModule, Fitter, callbacks, loggers, tasks
from fitlib.callback import CALLBACK_HOOKS
from fitlib.tuner import Tuner, dry_run
from tests.docs.pages import arguments, documented, read, section

MONITORS = ["ThroughputMonitor", "GradientNormMonitor", "WeightHistograms", "DeviceStatsMonitor"]
MONITORS += ["TextReport"]
#: Bases, a theme, and the callback that has a page of its own.
ELSEWHERE = {"Callback", "Checkpoint", "ProgressBar", "RichProgressBarTheme", "ModelCheckpoint"}
CALLBACKS = [name for name in callbacks.__all__ if name not in ELSEWHERE]
TRACKERS = [name for name in loggers.__all__ if re.fullmatch(r"(?!Dummy)\w+Logger", name)]
COMMON = ("tasks.md", "What all of them take")

#: Each function or class, and the sections that share its arguments: a page and a heading's words.
SUBJECTS = {
    Fitter: [("fitter.md", "Arguments")],
    FitModule.log: [("logging.md", "self.log")],
    callbacks.ModelCheckpoint: [("checkpoints.md", "Checkpoints")],
    tasks.Supervised: [("tasks.md", "Supervised"), COMMON],
    tasks.Seq2Seq: [("sequences.md", "Seq2Seq"), COMMON],
    tasks.TruncatedBPTT: [("sequences.md", "Truncated backpropagation"), COMMON],
    tasks.TransformersTask: [("transformers.md", "Transformers"), COMMON],
    tasks.TokenBatchSampler: [("sequences.md", "A token budget")],
    tasks.NoamLR: [("sequences.md", "Warm-up")],
    tasks.WarmupLR: [("sequences.md", "Warm-up")],
    tasks.sharded_cross_entropy: [("sequences.md", "A loss in shards")],
    Tuner.scale_batch_size: [("tuning.md", "Batch size"), ("fitter.md", "Methods")],
    Tuner.lr_find: [("tuning.md", "Learning rate"), ("fitter.md", "Methods")],
    dry_run: [("tuning.md", "Dry run")],
    **{
        getattr(callbacks, name): [("monitors.md" if name in MONITORS else "callbacks.md", name)]
        for name in CALLBACKS
    },
}


def assert_documented(names, text):
    assert names, "There is nothing to look for."
    assert sorted(names - documented(text)) == []


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.__name__)
def test_every_argument_has_an_entry(subject):
    text = "\n\n".join(section(read(page), title) for page, title in SUBJECTS[subject])
    assert not arguments(subject) - documented(text)


def test_every_trackers_arguments_are_in_its_rows():
    rows, owners = {name: ["| class | argument |", "|-|-|"] for name in TRACKERS}, []
    for row in re.findall(r"(?m)^\| .*", section(read("trackers.md"), "Arguments"))[1:]:
        first = row.split("|")[1].strip()
        owners = TRACKERS if first == "all" else re.findall(r"\w+", first) or owners
        for name in owners:
            rows[name].append(row)
    assert len(rows) >= 6
    for name in TRACKERS:
        assert_documented(arguments(getattr(loggers, name)), "\n".join(rows[name]))


def test_every_member_of_the_fitter_has_an_entry():
    assert_documented({name for name in dir(Fitter()) if name[0] != "_"}, read("fitter.md"))


def test_every_hook_is_in_the_order_of_hooks():
    hooks = {name for name in CALLBACK_HOOKS if not re.match("on_(test|predict)", name)}
    assert_documented(hooks, read("hooks.md"))


def test_every_call_of_the_loggers_has_an_entry_with_its_arguments():
    rows = section(read("loggers.md"), "What can be logged").splitlines()
    calls = {name for name in dir(loggers.Loggers) if name.startswith("log_")}
    assert "log_image" in calls
    for name in calls:
        row = next((row for row in rows if row.startswith(f"| `{name}(")), "")
        assert_documented({name, *arguments(getattr(loggers.Loggers, name))}, row.strip("|"))


def test_only_an_entry_documents_a_name():
    page = """\
# `heading`

A word, `mention` and `signature(first, second=value)`.

```python
example(keyword=1)
```

| option | argument | meaning |
|---|---|---|
| `row`, plain | `column` | `cell` |
"""
    assert documented(page) == {"heading", "signature", "first", "second", "row", "column"}

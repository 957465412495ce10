"""A mistake names its file, line and key, with no traceback."""

import sys
from pathlib import Path

import pytest
import torch

from fitlib.cli import FitCLI
from tests.cli.parts import Net


class Stack(Net):
    def __init__(
        self,
        layers: list[torch.nn.Module] | None = None,
        heads: dict[str, torch.nn.Module] | None = None,
    ):
        super().__init__()


class Odd(torch.optim.SGD):
    def __init__(self, params, lr: bool = False):
        super().__init__(params)


DATA = "parts.Data\n"
CALLBACK = "fitter.callbacks[1]"
#: What is replaced, by what, and how the message goes on after the file's name.
IN_A_FILE = [
    ("max_epochs", "max_epoch", ':2: fitter.max_epoch: There is no such argument. Did you mean "m'),
    ("epochs: 2", "epochs: 2.5", ":2: fitter.max_epochs: It takes an integer or null, but got 2.5"),
    ("epochs: 2", "epochs: -5", ":2: fitter.max_epochs: max_epochs=-5 must be -1 or more."),
    ("accelerator: cpu", "strategy: dpp", ':3: fitter.strategy: strategy="dpp" is unknown. Did'),
    ("patience: 50", "patience: x", f":13: {CALLBACK}.init_args.patience: It takes an integer"),
    ("patience", "patiense", f":13: {CALLBACK}.init_args.patiense: There is no such argument. Did"),
    ("patience: 50", "mode: mini", f':13: {CALLBACK}.init_args.mode: mode="mini" is unknown.'),
    ("        monitor: val_loss\n", "", f":10: {CALLBACK}: It needs a value for monitor"),
    (
        "EarlyStopping",
        "EarlyStop",
        f":10: {CALLBACK}.class_path: fitlib.callbacks has no EarlyStop.",
    ),
    (
        "fitlib.callbacks.ModelCheckpoint",
        "torch.nn.Tanh",
        ":8: fitter.callbacks[0].class_path: torch.nn.Tanh is no Callback.",
    ),
    ("max_epochs", "max epochs", ":2: fitter.max epochs: A key has no spaces."),
    ("fitter:", "fitter: 3\nother:", ":1: fitter: It takes keys with values."),
    ("tests.cli.parts.Net", "5", ":15: model.class_path: It takes the name of a class"),
    (DATA, f"{DATA}  init_args: 4\n", ":21: data.init_args: It takes keys with values."),
    ("data:\n  class_path: tests.cli.parts.Data", "data: 5", ":19: data: It takes a FitDataModule"),
    ("model:", "modle:", ':14: modle: There is no such argument. Did you mean "model"?'),
    ("tests.cli.parts.Net", "nope.Net", ":15: model.class_path: There is no module nope."),
    ("parts.Net", "parts.Data", ":15: model.class_path: tests.cli.parts.Data is no FitModule."),
    ("parts.Data", "parts.Net", ":20: data.class_path: tests.cli.parts.Net is no FitDataModule."),
    (
        "  class_path: tests.cli.parts.Net\n",
        "",
        ":16: model.init_args.lr: There is no such argument. Choose the class first",
    ),
    ("1e-2", "0,01", ':17: model.init_args.lr: It takes a number, but got "0,01".'),
    ("lr: 1e-2", "lr:", ":17: model.init_args.lr: It needs a value for lr."),
    ("lr: 1e-2", "note: no", ":17: model.init_args.note: It takes text or null, but got false. If"),
    (DATA, f"{DATA}  count: 4\n", ":21: data.count: It cannot stand beside class_path."),
    (DATA, f"{DATA}  init_args: {{count: -40}}\n", ":21: data.init_args.count: Cannot make -40"),
    (DATA, f"{DATA}ckpt_path: lost.ckpt\n", ":21: ckpt_path: There is no checkpoint at"),
    (
        DATA,
        f"{DATA}devices: 1\n",
        ':21: devices: There is no such argument. Did you mean "fitter.d',
    ),
    (DATA, f"{DATA}trainer: {{}}\n", ":21: trainer: It is another name for fitter."),
    (DATA, f"{DATA}lr_scheduler: ConstantLR\n", ":21: lr_scheduler: lr_scheduler needs an optim"),
    (DATA, f"{DATA}config: config.yaml\n", ":21: config: Configs build on others past the limit"),
    (DATA, f"{DATA}5: 6\n", ":21: 5: There is no such argument."),
]


@pytest.mark.parametrize(("old", "new", "message"), IN_A_FILE)
def test_a_mistake_in_a_file(fitlib, config, old, new, message):
    config.write_text(config.read_text().replace(old, new, 1))
    error = fitlib.exits("fit config.yaml", 2)
    assert error.startswith(f"config.yaml{message}"), error
    assert "\n" not in error


ASSEMBLED = "fit --model tests.cli.parts.Assembled"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "fit config.yaml --model.lrr 3",
            "command line: model.lrr: There is no such argument. Did",
        ),
        ("fit config.yaml --model.lr x", 'command line: model.lr: It takes a number, but got "x"'),
        ("fit config.yaml --trainer.max_epochs x", "command line: trainer.max_epochs: It takes"),
        ("fit config.yaml --fitter.max_epochs", "command line: argument --fitter.max_epochs: exp"),
        (f"{ASSEMBLED} --model.activation Tanh", "command line: model: It needs a value for width"),
        ("fit config.yaml --model.lr null", "command line: model.lr: It needs a value for lr."),
        (
            "fit config.yaml --data tests.cli.parts.Net",
            "command line: data: tests.cli.parts.Net is no FitDataModule.",
        ),
        (
            "fit config.yaml --optimizer Adam --optimizer.lr 0,1",
            "command line: optimizer.lr: It takes a number",
        ),
        (
            "fit config.yaml model.lr=1",
            "command line: unrecognized arguments: model.lr=1. Write a setting as --key value",
        ),
        ("fit --model Nett", 'command line: model: No class "Nett" is known.'),
        (
            "fit config.yaml --fitter.callbacks.patiense 3",
            'command line: fitter.callbacks.patiense: There is no such argument. Did you mean "pat',
        ),
        ("fit config.yaml --fitter.epochs 3", "command line: fitter.epochs: There is no such arg"),
        (
            "fit config.yaml --fitter.callbacks [Timer,Stop]",
            'command line: fitter.callbacks[1]: No class "Stop" is known.',
        ),
        ("fit", "There is no model."),
        ("fit lost.yaml", "lost.yaml: There is no such config or run folder."),
        ("fit list.yaml", "list.yaml: A config has keys such as"),
        ("fit --config .", ".: Cannot read the config: Is a directory."),
        ("fti", 'There is no command "fti". Did you mean "fit"?'),
        ("--model.lr 3 fit", "A command must come first."),
    ],
)
def test_a_mistake_on_the_command_line(fitlib, config, line, message):
    Path("list.yaml").write_text("- 1\n")
    assert fitlib.exits(line, 2).startswith(message)


def test_of_two_objects_with_one_argument_the_one_that_refuses_it_is_named(fitlib, config):
    config.write_text(config.read_text().replace("save_last: true", "patience: 50"))
    assert fitlib.exits("fit config.yaml", 2).startswith("config.yaml:9: fitter.callbacks[0].init")


def test_of_two_objects_of_one_class_the_one_whose_constructor_refuses_is_named(fitlib):
    item = "  - {{class_path: torch.nn.Dropout, init_args: {{p: {}}}}}\n"
    for first, second, line in ((0.5, 7, 3), (7, 0.5, 2)):
        Path("c.yaml").write_text(f"model.layers:\n{item.format(first)}{item.format(second)}")
        error = fitlib.exits(f"fit --model {__name__}.Stack -c c.yaml", 2)
        assert error.startswith(f"c.yaml:{line}: model.layers[{line - 2}]"), error


def test_an_object_in_a_dict_has_the_line_of_its_argument(fitlib):
    Path("c.yaml").write_text(
        "model.heads:\n  a:\n    class_path: torch.nn.Dropout\n    init_args:\n      p: x\n"
    )
    error = fitlib.exits(f"fit --model {__name__}.Stack -c c.yaml", 2)
    assert error.startswith("c.yaml:5: model.heads.a.init_args.p: It takes a number"), error


def test_a_value_that_another_class_has_only_dropped_is_not_named(fitlib, config):
    Path("sgd.yaml").write_text("optimizer: {class_path: SGD, init_args: {lr: 0.1}}")
    Path("other.yaml").write_text(f"optimizer: {{class_path: {__name__}.Odd}}")
    error = fitlib.exits("fit config.yaml -c sgd.yaml -c other.yaml --seed 1", 2)
    assert error.startswith("command line: seed: There is no such argument.")


def test_an_object_in_a_scripts_config_is_named():
    options = {"parser_kwargs": {"exit_on_error": False}, "run": False}
    with pytest.raises(ValueError, match="args: model.note: A config cannot hold a Tanh object"):
        FitCLI(Net, args={"model": {"note": torch.nn.Tanh()}}, **options)


def test_a_release_of_jsonargparse_with_other_parts_speaks_for_itself(fitlib, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonargparse._required", None)
    assert "Expected a <class 'float'>" in fitlib.exits("fit config.yaml --model.lr x", 2)


def test_the_file_that_has_the_mistake_is_named_among_several(fitlib, config):
    Path("parts").mkdir()
    Path("parts/more.yaml").write_text("model: model.json\n")
    Path("parts/model.json").write_text('{"init_args":\n  {"lr": "fast"}}')
    error = fitlib.exits("fit config.yaml -c parts/more.yaml", 2)
    assert error.startswith("parts/model.json:2: model.init_args.lr: It takes a number")


@pytest.mark.filterwarnings("ignore:EarlyStopping", "ignore:The config's optimizer")
def test_a_mistake_that_shows_only_in_training(fitlib, config):
    error = fitlib.exits("fit config.yaml --optimizer Adam --optimizer.lr -1e-3", 2)
    assert error.startswith("command line: optimizer.lr: Invalid learning rate: -0.001")
    more = (
        "--model.width 2 --model.activation Tanh --data tests.cli.parts.Data --fitter.max_epochs 1"
    )
    error = fitlib.exits(f"{ASSEMBLED} {more} --model.optimizer Adam --model.optimizer.eps -3.5", 2)
    assert error.startswith("command line: model.optimizer.eps: Invalid epsilon value")
    config.write_text(config.read_text().replace("    monitor: val_loss", "    monitor: val_los"))
    assert fitlib.exits("fit config.yaml", 2).startswith(
        f"config.yaml:12: {CALLBACK}.init_args.mon"
    )


def test_a_bug_in_the_users_code_keeps_its_traceback(fitlib):
    with pytest.raises(ValueError, match="a bug") as caught:
        fitlib(
            "fit --model tests.cli.parts.Buggy --data tests.cli.parts.Data --fitter.max_epochs 1"
        )
    assert caught.traceback[-1].name == "training_step"


def test_a_variable_shows_the_traceback_of_a_mistake(fitlib, monkeypatch):
    monkeypatch.setenv("FITLIB_TRACEBACK", "1")
    with pytest.raises(ValueError, match="There is no model"):
        fitlib("fit")

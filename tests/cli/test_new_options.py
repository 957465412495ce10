"""A run that goes on from its folder takes the new options, and its records name what was used."""

from pathlib import Path

import yaml

from tests.cli.test_runs import RUN, last, saved


def test_a_new_rate_is_used_and_recorded_once_there_is_something_to_train(fitlib, config):
    def rates():
        hparams = yaml.safe_load(Path(RUN, "hparams.yaml").read_text())
        group = last()["optimizer_states"][0]["param_groups"][0]
        used = group.get("initial_lr", group["lr"])
        return used, saved()["model"]["init_args"]["lr"], hparams["lr"]

    fitlib("fit config.yaml")
    assert "Nothing was trained" in fitlib(f"fit {RUN} --model.lr 0.002")
    assert rates() == (0.01,) * 3
    fitlib(f"fit {RUN} --model.lr 0.002 --fitter.max_epochs 3")
    assert rates() == (0.002,) * 3

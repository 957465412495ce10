"""The code in the pages on several processes runs, on the conformance suite's ranks."""

import json
import re
from pathlib import Path

import pytest

import fitlib
from fitlib.testing.suite.toys import Regression, assert_same_weights, loader, network
from tests.paths import ROOT


@pytest.mark.several_ranks
@pytest.mark.only("fsdp")
@pytest.mark.parametrize("page", ["ddp.md", "sharding.md"])
def test_the_code_trains(on, page):
    Path(f"{on.rank}.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    Path(f"{on.rank}.json").replace("zero.json")
    names = vars(fitlib) | {"module": Regression(), "loader": loader()}
    text = (ROOT / "docs" / page).read_text("utf-8")
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", text)), names)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(names["module"].net, network(), 1e-3)

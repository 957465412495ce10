"""Let jsonargparse check a list in time proportional to its length.

For each item it makes a deep copy of its options, which hold the whole list as it was given and as
it was before. The check of an item changes neither, so the copies may share them. There is no
public way to that (tried with jsonargparse 4.55).
"""

import copy
from typing import Any

from jsonargparse import _typehints

__all__ = ["share_between_items"]


def share_between_items() -> None:
    vars(_typehints)["deepcopy"] = _copy


def _copy(value: Any) -> Any:
    shared = []
    if isinstance(value, dict) and value.keys() >= {"orig_val", "prev_val"}:
        shared = [value["orig_val"], isinstance(value["prev_val"], list) and value["prev_val"]]
    return copy.deepcopy(value, {id(each): each for each in shared})

"""Configs as people save them, and the limits."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fitlib.cli.config_file import dump, load, read_config
from fitlib.cli.mistakes import ConfigError

VALUES = {"data": {"folder": "données/été 😀", "lr": 0.001, "sizes": [1, 2]}}
YAML = "# réglages\ndata:\n  folder: données/été 😀\n  lr: 1e-3\n  sizes:\n  - 1\n  - 2\n"


def read(data, name="réglages.yaml"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(name)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_what_editors_save_with_any_line_ending(encoding, ending):
    mark = "\ufeff" * encoding.startswith("utf-16")
    file = read((mark + YAML.replace("\n", ending)).encode(encoding))
    assert file.values == VALUES
    assert file.place(("data", "lr")) == "réglages.yaml:4"
    text = json.dumps(VALUES, indent="\t").replace("0.001", "1e-3").replace("\n", ending)
    file = read((mark + text).encode(encoding), "c.json")
    assert file.values == VALUES
    assert file.place(("data", "lr")) == "c.json:4"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-1E-3", -0.001),
        ("1.5e3", 1500.0),
        (".5", 0.5),
        ("1.0", 1.0),
        ("1e0", 1.0),
        ("1e5", 100_000),
        ("10_000", 10_000),
        ("'1e-3'", "1e-3"),
        ("!!str 5", "5"),
        ("!!float 5", 5.0),
        ("010", "010"),
        ("1:00:00:00", "1:00:00:00"),
        ("2024-01-02", "2024-01-02"),
        ("True", True),
        ("no", False),
        ("~", None),
        (r"C:\new\table", r"C:\new\table"),
    ],
)
def test_scalars(text, value):
    found = read(f"key: {text}  # a comment\n").values["key"]
    assert (found, type(found)) == (value, type(value))


def test_anchors_and_merges_give_what_pyyaml_gives_but_share_nothing():
    text = "---\na: &a {x: 1, y: [2]}\nb: &b {x: 3, z: 4}\nc: {<<: [*a, *b], z: 5}\nd: *a\n...\n"
    values = read(text).values
    assert values == yaml.safe_load(text)
    assert values["d"]["y"] is not values["a"]["y"]


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
)
LEAVES |= st.sampled_from(["1e-3", "1e5", "010", "no", "nULL", "{epoch}", "# 1", "a: b", "\x85"])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.text("abn1.e", max_size=3), LEAVES | st.lists(LEAVES), max_size=4))
def test_what_is_written_reads_back_the_same_here_and_in_pyyaml(values):
    text = dump(values)
    assert load(text)[0] == yaml.safe_load(text) == values


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
REFUSED = {
    "size": ("#" * 2**20 + "\n", "c.yaml: It is larger than the limit of 1048576 bytes"),
    "nesting": ("a: " + "[" * 500_000, ":1: .*It nests deeper than the limit of 32 levels"),
    "json nesting": ('{"a":' * 100_000, ":1: It nests deeper than the limit of 32 levels"),
    "nesting by aliases": (TOWER, ":32: It nests deeper than the limit of 32 levels"),
    "aliases": (BOMB, ":5: It has more than the limit of 50000 values with its aliases"),
    "aliases of long text": (f"a: &a {'x' * 400_000}\nb: [*a, *a]\n", ":2: .* bytes with its"),
    "alias of itself": ("a: &a [*a]\n", ":1: It nests deeper than the limit of 32 levels"),
    "text like an alias": ("a: 1\nb: *png\n", ":2: .* undefined alias.* in quotes"),
    "template": ("a: {{epoch}}\n", ":1: A key must be a word"),
    "tag of another kind": ("a: !!int [1]\n", ":1: The tag !!int is not supported"),
    "doubled key": ("a: 1\nb: 2\na: 3\n", ":3: a is given twice, here and in line 1"),
    "doubled json key": ('{"a": 1,\n"a": 3}', ":2: a is given twice"),
    "python tag": ("a: !!python/object/apply:os.getcwd []\n", ":1: The tag !!python/object"),
    "two documents": ("a: 1\n---\nb: 2\n", ":3: A second document"),
    "tab": ("a:\n\tb: 1\n", ":2: .* Indent with spaces"),
    "no-break space": ("a:\n\xa0\xa0b: 1\n", ":2: This line has a no-break space"),
    "empty": ("\n", ":1: The file is empty"),
    "fence": ("```yaml\na: 1\n```\n", ":1: This is not valid YAML"),
    "tight colon": ("a:\n  b:1\n  c: 2\n", ":3: .* colon in the line above has an ordinary space"),
    "open quote": ("a: 'x\nb: 1\nc: 2\n", ":1: This is not valid YAML"),
    "backslash": ('a: 1\nb: "C:\\data"\n', ":2: .* single quotes"),
    "control character": ("a: 1\nb: \0\n", ":2: .* characters are not allowed"),
    "code page": ("a: 1\nb: été\n".encode("cp1252"), ":2: .* Save the file as UTF-8"),
    "UTF-32": ("a: 1\n".encode("utf-32"), ":1: .* Save the file as UTF-8"),
    "UTF-16 with no mark": ("a: 1\n".encode("utf-16-le"), ":1: .* Save the file as UTF-8"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_line_and_the_cause(case):
    text, message = REFUSED[case]
    with pytest.raises(ConfigError, match=message):
        read(text, "c.yaml")


def test_a_config_at_the_limits_is_read():
    assert read("a: " + "[" * 32 + "]" * 32).values
    assert read("a: 1\n" + "#" * (2**20 - 5)).values == {"a": 1}


def test_keys_are_words_and_a_last_marker_is_harmless():
    assert read("on: off\nnull: <<\n1: 2\n---\n").values == {"on": False, "null": "<<", 1: 2}


def test_json_that_is_no_yaml_is_read_as_json():
    file = read('{"a": "\\ud83d\\ude00 \u2028 \x7f",\n"b"\n: 1}', "c.json")
    assert file.values == {"a": "😀 \u2028 \x7f", "b": 1}
    assert file.place(("b",)) == "c.json:2"
    with pytest.raises(ConfigError, match="c.json: .* Save the file as UTF-8"):
        read('{"a": "été"}'.encode("cp1252"), "c.json")


def test_invalid_json_names_its_line():
    with pytest.raises(ConfigError, match="c.json:2: This is not valid JSON"):
        read('{"a": 1,\n// why\n"b": 2}', "c.json")

"""Turn jsonargparse's account of an error into one sentence about one setting.

This is the one place that reads its messages (tried with jsonargparse 4.54). A message that is
not understood is passed on whole.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from fitlib.cli.mistakes import ConfigError, Setting, plain_names
from fitlib_strategies.advice import did_you_mean

__all__ = ["explain", "unknown_key"]

_LEVEL = re.compile(
    r"""^(?P<indent>[ -]*)(?:Parser key "(?P<key>[^"]+)"(?: element \d+)?:"""
    r"""|Problem with given class_path '(?P<owner>[^']+)':"""
    r"""|Type .* expects a function or a callable class:"""
    r"""|Invalid subclass spec given as value for type \S+:) *"""
)
_UNKNOWN = re.compile(
    r"^(?:Group '(?P<group>[^']+)' does not accept option|Option) '(?P<key>[^']+)'"
    r"|^unrecognized arguments: --(?P<option>[^= ]+)"
)
_OF_A_CLASS = ("class_path", "init_args", "dict_kwargs", "prior_init_args")
_TYPES = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "NoneType": "null",
    "list": "a list",
    "tuple": "a list",
    "set": "a list",
    "collections.abc.Sequence": "a list",
    "collections.abc.Iterable": "a list",
    "dict": "keys with values",
    "collections.abc.Mapping": "keys with values",
}


def unknown_key(message: str, known: Iterable[str]) -> str:
    """Add the closest name to a complaint about a key, in the parser that knows the names."""
    if (found := _UNKNOWN.match(message)) is None:
        return message
    key = found["option"] or ".".join(filter(None, [found["group"], found["key"]]))
    parts, names = key.split("."), [name.rstrip("+").split(".") for name in known]
    depth = 0
    while depth < len(parts) - 1 and any(name[: depth + 1] == parts[: depth + 1] for name in names):
        depth += 1
    beside = {name[depth] for name in names if name[:depth] == parts[:depth] and name[depth:]}
    hint = did_you_mean(parts[depth], beside)
    if homes := [".".join(name) for name in names if name[-1] == parts[depth] and name != parts]:
        hint = f' Did you mean "{homes[0]}"?'
    elif parts[depth] in ("class_path", "init_args"):
        hint = " The class is fixed here, so give its arguments directly."
    return f'Parser key "{".".join(parts[: depth + 1])}":\n  There is no such argument.{hint}'


def explain(message: str, settings: Sequence[Setting], files: Sequence[str]) -> ConfigError:
    keys, owner, cause = _innermost(message)
    names = plain_names([key for key in keys if key != "config"])
    if missing := re.match(r"the following arguments are required: (.*)", cause):
        cause = f"It needs a value for {missing[1].replace('--', '')}."
        if missing[1] == "model":
            cause = "There is no model. Give --model CLASS_PATH, or a config with a `model` key."

    for each in settings:
        if each.names[:1] == (names or each.names)[:1] and (flaw := _flaw(each, cause)):
            return each.mistake(flaw)

    def fit(each: Setting) -> tuple[int, ...]:
        """The setting itself is best, then one inside it, then the closest that holds it."""
        own = each.names
        if is_about_class and own[-1:] == ("class_path",):
            own = own[:-1]
        shared = min(len(own), len(names))
        related = shared > 0 and own[:shared] == names[:shared]
        is_its = owner is not None and each.belongs_to(owner)
        chooses = is_about_class and isinstance(each.value, str)
        closeness = related * (2 * shared - (len(own) > shared))
        return (
            closeness,
            _is_shown(each, cause) and not is_about_class,
            is_its,
            chooses,
            -len(each.key[1:]) * is_outer,
        )

    is_about_class = bool(re.search(r"(?i)import path|No module named|has no attribute", cause))
    is_outer = not is_about_class and len(names) == 1
    setting = max(reversed(settings), key=fit, default=None)
    if setting is not None and fit(setting)[0]:
        return setting.mistake(_reworded(cause, setting))
    on_line = cause.startswith(("argument ", "unrecognized "))
    place = ["command line" if on_line else ", ".join(files), ".".join(names)]
    return ConfigError(": ".join(filter(None, [*place, _reworded(cause, None)])))


def _flaw(setting: Setting, cause: str) -> str | None:
    """Find what is wrong with the form of a setting. jsonargparse does not name the key then."""
    name, value = setting.key[-1], setting.value
    if cause == f'Spaces not allowed in keys: "{name}".':
        return "A key has no spaces."
    if name == "class_path" and not isinstance(value, str):
        return "It takes the name of a class, as in package.module.Class."
    if name == "init_args" and not isinstance(value, dict | None):
        return "It takes keys with values."
    if setting.beside_class_path and name not in _OF_A_CLASS:
        hint = did_you_mean(name, ["init_args"]) or " Arguments go under init_args."
        return f"It cannot stand beside class_path.{hint}"
    return None


def _innermost(message: str) -> tuple[list[str], str | None, str]:
    """Follow the nested message to its deepest level: the keys there, the class and the cause."""
    lines = message.splitlines() or [""]
    trail: list[tuple[int, str | None, str | None]] = []
    deepest, start, rest = list(trail), 0, lines[0]
    for number, line in enumerate(lines):
        indent = len(line) - len(line.lstrip(" -"))
        if _LEVEL.match(line):
            trail = [level for level in trail if level[0] < indent]
        while found := _LEVEL.match(line):  # several levels may share a line
            trail.append((indent, found["key"], found["owner"]))
            line = line[found.end() :]
            if len(trail) > len(deepest):
                deepest, start, rest = list(trail), number, line
    below: list[str] = []
    for line in lines[start + 1 :]:
        if deepest and len(line) - len(line.lstrip(" -")) <= deepest[-1][0] and (below or rest):
            break
        below.append(line.strip())
    owners = [owner for _, _, owner in deepest if owner]
    cause = "\n".join([rest, *below]).strip()
    return [key for _, key, _ in deepest if key], next(reversed(owners), None), cause


def _is_shown(setting: Setting, cause: str) -> bool:
    return bool(re.search(rf"(?m)value: {re.escape(str(setting.value)[:200])}$", cause))


def _reworded(cause: str, setting: Setting | None) -> str:
    if found := re.search(r"module '([\w.]+)' has no attribute '(\w+)'", cause):
        known = dir(sys.modules.get(found[1])) + getattr(sys.modules.get(found[1]), "__all__", [])
        return f"{found[1]} has no {found[2]}.{did_you_mean(found[2], known)}"
    if found := re.search(r"No module named '([\w.]+)'", cause):
        return (
            f"There is no module {found[1]}. Start in the folder that holds it, or install it."
            f"{did_you_mean(found[1], sys.modules) if '.' in found[1] else ''}"
        )
    if found := re.search(r"Expected a dot import path string: (.*)", cause):
        return f'No class "{found[1]}" is known. Give its class path, as in package.module.Class.'
    if found := re.search(r"Import path (\S+) does not correspond to a subclass of (\w+)", cause):
        theirs = (kind.__module__ for kind in getattr(_imported(found[1]), "__mro__", ()))
        foreign = any(name.startswith(("lightning.", "pytorch_lightning.")) for name in theirs)
        hint = " It is built on Lightning's class: import fitlib's in its place." * foreign
        return f"{found[1]} is no {found[2]}.{hint}"
    kinds = [_TYPES.get(name, name) for name in re.findall(r"Expected a <class '([\w.]+)'>", cause)]
    kinds += [f"one of {each}" for each in re.findall(r"Expected a typing.Literal\[(.*)\]", cause)]
    if found := re.search(r"Not a valid subclass of (\w+)", cause):
        kinds.insert(0, f"a {found[1]} (class_path, with its arguments under init_args)")
    if setting is None or not kinds:
        return cause
    shown, hint = json.dumps(setting.value, ensure_ascii=False, default=repr), ""
    if "text" in kinds and isinstance(setting.value, (int, float, dict)):
        hint = " If it is text, put it in quotes."
    elif "null" in kinds and str(setting.value).lower() == "none":
        hint = " For Python's None, write null."
    shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
    return f"It takes {' or '.join(dict.fromkeys(kinds))}, but got {shown}.{hint}"


def _imported(class_path: str) -> object:
    module, _, name = class_path.rpartition(".")
    return getattr(sys.modules.get(module), name, None)

"""Write docs/api.md from the packages' `__all__`, signatures and docstrings."""

import importlib
import inspect
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {
    "fitlib": "[Fitter](fitter.md), [Hooks](hooks.md), [Logging](logging.md) and "
    "[Results](results.md)",
    "fitlib.callbacks": "[Callbacks](callbacks.md) and [Monitors](monitors.md)",
    "fitlib.loggers": "[Loggers](loggers.md) and [Trackers](trackers.md)",
    "fitlib.tasks": "[Ready-made modules](tasks.md) and [Sequences](sequences.md)",
    "fitlib.tuner": "[Tuning and debugging](tuning.md)",
    "fitlib.cli": "[Command line](cli.md)",
    "fitlib.utilities": "[From Lightning](lightning.md)",
    "fitlib.testing": "[Conformance suite](conformance.md)",
    "fitlib_strategies": "[Strategies](strategies.md)",
}
WITH_METHODS = ("FitModule", "Strategy")


def entry(name, thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception's constructor is written in C
        parameters = []
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    simple = (type(None), bool, int, float, str, tuple)
    shown = [
        each.replace(default=...)
        if each.default is not each.empty and not isinstance(each.default, simple)
        else each
        for each in bare
    ]
    call = f"{name}{inspect.Signature(shown)}".replace("Ellipsis", "...")
    summary = " ".join((thing.__doc__ or "").partition("\n\n")[0].split())
    return f"- `{call}`" + (f"<br>{summary}" if summary else "")


def own_members(kind):
    """A FitModule's steps are in its first base. Its hooks have a page of their own."""
    return vars(kind.__base__) | vars(kind)


def page():
    lines = [
        "# API reference",
        "",
        "Every exported name. `python scripts/api_page.py` writes this.",
    ]
    for name, pages in PACKAGES.items():
        package, classes = importlib.import_module(name), []
        lines += ["", f"## `{name}`", "", f"See {pages}.", ""]
        for exported in package.__all__:
            thing = getattr(package, exported)
            if not (inspect.isclass(thing) or inspect.isfunction(thing)):
                continue
            if thing.__name__ != exported:
                lines.append(f"- `{exported}`<br>The same as `{thing.__name__}`.")
            else:
                lines.append(entry(exported, thing))
                classes += [thing] if exported in WITH_METHODS and name == "fitlib" else []
        for kind in classes:
            methods = [(k, v) for k, v in own_members(kind).items() if inspect.isfunction(v)]
            lines += ["", f"### Methods of `{kind.__name__}`", ""]
            lines += [entry(key, method) for key, method in methods if not key.startswith("_")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    (ROOT / "docs" / "api.md").write_text(page(), encoding="utf-8")

"""Take an engine's changes out of a module again."""

from torch import nn

__all__ = ["ModuleSnapshot"]

_HOOKS = [name for name, value in vars(nn.Module()).items() if name.endswith(("hooks", "kwargs"))]
_HOOKS += ["_forward_hooks_always_called"]


class ModuleSnapshot:
    """A module as it was. What is changed between now and `mark` is what `restore` undoes."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [
            (layer, type(layer), dict(vars(layer)), dict(layer._parameters), _hooks(layer))
            for layer in module.modules()
        ]
        # Names only: a parameter that is set aside has its shard among the values.
        self._parameters = [(each, set(vars(each))) for each in module.parameters()]
        self._added: list[tuple[set[str], set[tuple[str, int]]]] | None = None

    def mark(self) -> None:
        self._added = [
            (vars(layer).keys() - attributes.keys(), _hooks(layer) - hooks)
            for layer, _, attributes, _, hooks in self._layers
        ]

    def restore(self, later_names: tuple[str, ...] = ()) -> None:
        """Undo the changes, and remove attributes that start with one of `later_names`."""
        if self._added is None:
            self.mark()
        assert self._added is not None
        for (layer, kind, attributes, parameters, _), (names, hooks) in zip(
            self._layers, self._added, strict=True
        ):
            layer.__class__ = kind
            for name in vars(layer).keys() - attributes.keys():
                if name in names or str(name).startswith(later_names):
                    del vars(layer)[name]
            for table, key in hooks:
                getattr(layer, table).pop(key, None)
            if "forward" in attributes:
                vars(layer)["forward"] = attributes["forward"]
            layer._parameters = attributes["_parameters"]
            for name, parameter in parameters.items():
                if parameter is not None:
                    setattr(layer, name, parameter)  # an RNN also updates its list of weights
        for parameter, names in self._parameters:
            for name in vars(parameter).keys() - names:
                del vars(parameter)[name]


def _hooks(layer: nn.Module) -> set[tuple[str, int]]:
    return {(table, key) for table in _HOOKS for key in getattr(layer, table)}

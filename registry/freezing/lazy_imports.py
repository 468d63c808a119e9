"""Python 3.15's `lazy import`, which leaves a placeholder among the globals until the name is first used."""

import types
from contextlib import suppress
from typing import Any

PLACEHOLDER = getattr(types, "LazyImportType", None)

# Placeholders whose import fails here, by id, each with a statement that makes it again.
_failed: dict[int, tuple[Any, str]] = {}


def resolved(namespace: dict[str, Any], name: str) -> Any:
    """A global, imported now if it is lazy, so that code is the same before and after its first call."""
    value = namespace[name]
    if type(value) is PLACEHOLDER and id(value) not in _failed:
        try:
            value = namespace[name] = value.resolve()
        except Exception:  # the nodes may have it, or the code may never come to it
            _failed[id(value)] = value, _statement(value, name)
    return value


def load_if_promised(package: types.ModuleType, name: str) -> None:
    """After `lazy import a.b`, the submodule is loaded only when the package is asked for it."""
    if PLACEHOLDER and "__path__" in vars(package) and not {name, "__getattr__"} & vars(package).keys():
        with suppress(Exception):  # the job that comes to it will say so
            getattr(package, name)


def statement_of(placeholder: Any) -> str:
    if id(placeholder) in _failed:
        return _failed[id(placeholder)][1]
    return _statement(placeholder, "")


def make_placeholder(statement: str) -> Any:
    """Stored pickles call this by name."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(statement, namespace)
    return list(namespace.values())[-1]


def _statement(placeholder: Any, name: str) -> str:
    target = repr(placeholder).split("'")[1]
    parent, _, last = target.rpartition(".")
    if parent and target.partition(".")[0] != name:
        return f"lazy from {parent} import {last}"
    return f"lazy import {target}"

"""Noticing that calls have changed a `const` or a global, which later calls in this process then see."""

import enum
import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from registry.freezing import lazy_imports, origins
from registry.values.tags import ATOMS
from registry.worker.child.contents import Contents

_FREE_SECONDS = 0.1  # that looking may take in any child
_SHARE = 0.02  # of the child's life that it may take beyond that


@dataclass
class _Scope:
    """Variables that outlast a call."""

    owner: object  # kept, so that its id stays taken
    label: Callable[[str], str]
    read: Callable[[], Mapping[str, Any]]
    digests: dict[str, object] = field(default_factory=dict)


class Changes:
    """The one place that knows whether calls change anything: `names` is empty if none was seen to by the last `look`.

    It watches const, the globals of the user's modules, and the variables of their functions and classes. A module that
    a call imports is watched from the next look on.
    """

    def __init__(self, fn: object, const: Mapping[str, Any]) -> None:
        self.names: tuple[str, ...] = ()  # a const's own name, or a label such as "global COUNT"
        self._contents = Contents()
        self._scopes: dict[int, _Scope] = {}
        self._module_count = 0
        with warnings.catch_warnings(action="ignore"):  # some objects warn of being pickled
            self._watch(const, lambda key: key if key.isidentifier() else f"const {key!r}", lambda: const)
            self._watch(self, lambda _: "object that is called", lambda: {"fn": fn})
            self._watch_new_code()
        self._born, self._looked, self._spent = time.perf_counter(), -math.inf, 0.0

    def look_if_due(self, *, is_task_over: bool) -> None:
        """Large values are looked at less often."""
        now = time.perf_counter()
        allowed = _FREE_SECONDS + _SHARE * (now - self._born)
        if self._spent < allowed if is_task_over else self._spent < allowed / 2 and now - self._looked > 1:
            self.look()
            self._looked = time.perf_counter()
            self._spent += self._looked - now

    def look(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            for scope in self._scopes.values():
                for key, value in _variables(scope):
                    label = scope.label(key)
                    if label not in self.names and self._digest(value) != scope.digests.get(key):
                        self.names += (label,)
            self._watch_new_code()

    def _digest(self, value: Any) -> object:
        if type(value) in ATOMS and value == value:
            return type(value), value
        return self._contents.digest(value)

    def _watch(self, owner: object, label: Callable[[str], str], read: Callable[[], Mapping[str, Any]]) -> None:
        if id(owner) not in self._scopes:
            scope = self._scopes[id(owner)] = _Scope(owner, label, read)
            scope.digests = {key: self._digest(value) for key, value in _variables(scope)}

    def _watch_new_code(self) -> None:
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for module in filter(origins.is_user_module, list(sys.modules.values())):
                namespace = object.__getattribute__(module, "__dict__")
                if "__file__" in namespace or "__thawed__" in namespace:  # and so not one that Cython made up
                    self._watch_globals(namespace)
        while self._contents.code:
            code = self._contents.code.pop()
            if isinstance(code, FunctionType):
                self._watch_function(code)
            elif id(code) not in self._scopes and origins.is_user_class(code) and not issubclass(code, enum.Enum):
                self._watch_class(code)

    def _watch_globals(self, namespace: dict[str, Any]) -> None:
        module = namespace.get("__name__", "__main__")
        prefix = "" if module in origins.SCRIPTS else f"{module}."
        promised = {key for key, value in namespace.items() if type(value) is lazy_imports.PLACEHOLDER}

        def read() -> dict[str, Any]:
            """Without what an import binds."""
            items = list(namespace.items())
            return {key: item for key, item in items if key not in promised and not issubclass(type(item), ModuleType)}

        self._watch(namespace, lambda key: f"global {prefix}{key}", read)

    def _watch_function(self, function: FunctionType) -> None:
        if id(function) in self._scopes:
            return
        if origins.is_user_namespace(function.__globals__):
            self._watch(function, lambda key: f"{key} of {function.__name__}", lambda: _variables_of(function))
            self._watch_globals(function.__globals__)
        elif isinstance(wrapped := vars(function).get("__wrapped__"), FunctionType):
            self._watch_function(wrapped)

    def _watch_class(self, cls: type) -> None:
        self._watch(cls, lambda key: f"attribute {cls.__name__}.{key}", lambda: vars(cls))
        self._contents.code += cls.__bases__


def _variables(scope: _Scope) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in list(scope.read().items()) if not str(key).startswith("__")]


def _variables_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    found = {f"default {key}": value for key, value in (defaults | (function.__kwdefaults__ or {})).items()}
    found |= {f"attribute {key}": value for key, value in vars(function).items()}
    for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[f"variable {key}"] = cell.cell_contents
    return found

"""Whether calls keep anything for later ones, in which case what they read may be used without being opened again."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from registry.freezing.byvalue import CACHED
from registry.freezing.describe import origins
from registry.freezing.describe.uses import closure_of
from registry.values.tags import ATOMS

_MOST_VALUES = 5000
_MOST_ITEMS = 64  # of one container


class Keeping:
    """A cache grows a container or binds a variable anew. So sizes and identities tell, and nothing is hashed."""

    def __init__(self, fn: Any, const: Mapping[str, Any]) -> None:
        self._roots = [fn, const]
        self._module_count, self._namespaces = len(sys.modules), _user_namespaces()
        for function in [each for each in self.values() if type(each) is FunctionType]:
            if origins.is_user_namespace(function.__globals__):  # as of a function that `exec` made
                self._namespaces.setdefault(id(function.__globals__), function.__globals__)
        self._first = self._outline()
        self.is_seen = False

    def look(self) -> bool:
        if not self.is_seen and len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for key, namespace in _user_namespaces().items():
                if key not in self._namespaces:  # the call that imported it may have filled a cache in it already
                    self.is_seen |= any(map(_could_keep, _variables(namespace)))
        self.is_seen = self.is_seen or self._outline() != self._first
        return self.is_seen

    def values(self) -> Iterator[Any]:
        """All that outlasts a call, but for numbers and text; the nearest first."""
        waiting = deque([*self._roots, *(value for each in self._namespaces.values() for value in _variables(each))])
        met = set[int]()
        while waiting and len(met) < _MOST_VALUES:
            if id(value := waiting.popleft()) not in met and type(value) not in ATOMS:
                met.add(id(value))
                yield value
                waiting.extend(_inside(value))

    def _outline(self) -> list[Any]:
        marks: list[Any] = [list(map(id, _variables(each))) for each in self._namespaces.values()]
        for value in self.values():
            size = value.cache_info().currsize if type(value) is CACHED else _size(value)
            marks.append((size, list(map(id, _inside(value)))))
        return marks


def _user_namespaces() -> dict[int, dict[str, Any]]:
    modules = filter(origins.is_user_module, list(sys.modules.values()))
    namespaces = (object.__getattribute__(module, "__dict__") for module in modules)
    return {id(each): each for each in namespaces if "__file__" in each or "__thawed__" in each}


def _variables(namespace: Mapping[str, Any]) -> list[Any]:
    items = list(namespace.items())
    return [value for key, value in items if key[:2] != "__" and not issubclass(type(value), ModuleType)]


def _could_keep(value: Any) -> bool:
    if type(value) is CACHED:
        return bool(value.cache_info().currsize)
    return not (type(value) in ATOMS or type(value) is tuple or callable(value))


def _size(value: Any) -> int:
    is_container = issubclass(type(value), dict | list | set | deque) or "Cache" in type(value).__name__
    return len(value) if is_container and hasattr(type(value), "__len__") else 0


def _inside(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))
    if kind in (list, tuple):
        return list(value[:_MOST_ITEMS])
    if kind is FunctionType:
        cells = closure_of(value).values()
        return [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in (staticmethod, classmethod, CACHED):
        return [value.__wrapped__]
    if issubclass(kind, type):
        return _variables(vars(value)) if origins.is_user_class(value) else []
    is_ours = str(kind.__module__).startswith("registry.adapters.callers")
    if origins.is_user_class(kind) or kind.__name__ == "SimpleNamespace" or is_ours:
        return [kind, *_attributes(value)]
    return []


def _attributes(value: Any) -> list[Any]:
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]

"""Tells whether the script has changed anything that some code leads to, much sooner than freezing it again would."""

import functools
import hashlib
import operator
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self

from registry.freezing import byvalue
from registry.freezing.describe import origins
from registry.freezing.describe.fingerprint import SCALARS, UsedGlobal, Walk, is_plain
from registry.freezing.describe.uses import Namespace, closure_of

# All that these hold is looked at in its own right.
_CODE = (
    *(type, ModuleType, FunctionType, byvalue.CACHED),
    *(staticmethod, classmethod, property, functools.cached_property),
)

Check = Callable[[Any], None]  # raises for an object that no call may get


class LiveCode(NamedTuple):
    """The driver's own objects that a walk has met."""

    globals: list[tuple[Namespace, str]]
    functions: list[FunctionType]
    classes: list[type]
    held: list[Any]
    imports: list[str]  # the modules that its functions import when they are called

    @classmethod
    def of(cls, walk: Walk, used: Iterable[UsedGlobal]) -> Self:
        places = [(part.namespace, part.key) for part in used if part.namespace is not None]
        held = [value for _, value, _ in walk.held]
        return cls(places, walk.functions, walk.classes, held, [item.module for item in walk.imports])

    def with_constants(self, modules: Iterable[ModuleType]) -> Self:
        """Also the plain globals of these modules, which travel with the code even if only an argument reads them."""
        places = [
            (vars(module), key)
            for module in modules
            for key, value in vars(module).items()
            if not key.startswith("_") and is_plain(value)
        ]
        values = [namespace[key] for namespace, key in places]
        return self._replace(globals=self.globals + places, held=self.held + values)

    def bindings(self) -> list[Any]:
        """All that an assignment could replace."""
        found = [namespace.get(key, origins.MISSING) for namespace, key in self.globals]
        found += map(sys.modules.get, self.imports)
        for function in self.functions:
            found += function.__code__, function.__defaults__, *vars(function).values()
            if function.__kwdefaults__:
                found += function.__kwdefaults__.values()
            if function.__closure__:
                found += closure_of(function).values()
        for cls in self.classes:
            found += vars(cls).values()
        return found

    def undefined(self) -> list[tuple[Namespace, set[str]]]:
        """The names in the code that are no globals, but would be read if the script came to define them."""
        names = {name for function in self.functions for name in _names_in(function.__code__)}
        namespaces = [function.__globals__ for function in self.functions]
        for value in [*(namespace.get(key) for namespace, key in self.globals), *map(sys.modules.get, self.imports)]:
            if origins.is_user_module(value):
                namespaces.append(vars(value))
        return [(namespace, names - namespace.keys()) for namespace in {id(ns): ns for ns in namespaces}.values()]


class Moment:
    """A time in which none of the user's code runs, so that each value need be read only once."""

    def __init__(self, check: Check | None = None) -> None:
        self.check = check
        self._digests: dict[int, tuple[Any, bytes]] = {}  # with the value, so that its id stays taken

    def digest(self, value: Any) -> bytes:
        """Of all the data in a value. It means something only in this process."""
        if id(value) not in self._digests:
            hasher = hashlib.sha256()
            _DataPickler(hasher.update, self.check).dump(value)
            self._digests[id(value)] = value, hasher.digest()
        return self._digests[id(value)][1]


class LiveChanges:
    """Sees every assignment, and every change inside a value."""

    def __init__(self, live: LiveCode, moment: Moment) -> None:
        self._live, self._bindings, self._undefined = live, live.bindings(), live.undefined()
        self._data = [value for value in live.held if _is_data(value)]
        self._digests = list(map(moment.digest, self._data))
        self._last_same = weakref.ref(moment)

    def are_any(self, moment: Moment) -> bool:
        if self._last_same() is moment:
            return False
        bindings = self._live.bindings()
        if len(bindings) != len(self._bindings) or any(map(operator.is_not, bindings, self._bindings)):
            return True
        if not all(namespace.keys().isdisjoint(names) for namespace, names in self._undefined):
            return True
        if any(map(operator.ne, map(moment.digest, self._data), self._digests)):
            return True
        self._last_same = weakref.ref(moment)
        return False


class _DataPickler(pickle.Pickler):
    """Writes what nobody will load. So it never fails: code goes in by its id, and a lock or the like by its type."""

    def __init__(self, write: Callable[[Any], None], check: Check | None) -> None:
        import cloudpickle

        def write_buffer(buffer: pickle.PickleBuffer) -> None:
            write(buffer.raw())

        super().__init__(SimpleNamespace(write=write), 5, buffer_callback=write_buffer)
        self._check, self._reducers = check, cloudpickle.Pickler.dispatch_table

    def reducer_override(self, value: Any) -> Any:  # never called for plain data
        kind = type(value)
        if value is id:
            return NotImplemented
        if issubclass(kind, _CODE):
            return id, (id(value),)
        if self._check:
            self._check(value)
        try:
            reducer = self._reducers.get(kind)
            form = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            return id, (id(kind),)
        if isinstance(form, str):
            return id, (form,)
        make, arguments, state, items, pairs = (*form, None, None, None)[:5]
        if hasattr(kind, "__array_finalize__"):  # NumPy leaves out the attributes of a subclass
            state = state, getattr(value, "__dict__", None)
        # A bound method holds data. Any other maker may be a new object each time.
        return id, (id(kind), getattr(make, "__self__", None), arguments), state, items, pairs


def _is_data(value: Any) -> bool:
    return type(value) not in SCALARS and not issubclass(type(value), _CODE)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # it may be a formula
            yield from re.findall(r"\w+", constant)

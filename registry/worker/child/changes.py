"""Noticing that calls have changed a `const` or a global, which later calls in this process then see.

A fingerprint reads source and sorts, and is many times slower. This pickles into a hash, without code, and without
what libraries keep for themselves when a value is only read.
"""

import copyreg
import enum
import functools
import hashlib
import math
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from registry.freezing import lazy_imports
from registry.freezing.describe import origins
from registry.freezing.describe.content import Hashed, content_of, lasting_state
from registry.freezing.describe.origins import functions_in
from registry.values.tags import ATOMS

_LARGE = 1 << 20  # bytes
_ROW = 1021  # words; a prime, so that no usual shape lines up with it
_CONTAINERS = ("builtins", "collections", "functools", "types")
# Nothing changes what these hold. Arrow's arrays are not among them, since others make them on the way.
_FIXED = {"pyarrow": ("Table", "RecordBatch", "Schema"), "sklearn": ("KDTree", "BallTree")}
_FREE_SECONDS = 0.1  # that looking may take in any child
_SHARE = 0.02  # of the child's life that it may take beyond that


class Contents:
    def __init__(self) -> None:
        self.code: list[Any] = []  # the functions and classes met, which have variables of their own
        self._live: dict[int, object] = {}
        self._unread: dict[int, _Unread] = {}

    def digest(self, value: Any) -> object:
        if id(value) in self._live:
            return id(value)
        pickler = _Pickler(sink := _Sink(), self.code, self._unread)
        try:
            pickler.dump(value)
        except Exception:
            return id(value)
        if pickler.met_unpicklable and _is_of_library(type(value)):  # a client or the like, which changes with use
            self._live[id(value)] = value
            return id(value)
        return sink.state.digest()


class _Sink:
    def __init__(self) -> None:
        self.state = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.state.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Pickler(pickle.Pickler):
    def __init__(self, sink: _Sink, code: list[Any], unread: dict[int, "_Unread"]) -> None:
        super().__init__(sink, 5)
        self.met_unpicklable = False
        self._code, self._unread = code, unread

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        try:
            return tuple, (), self._parts(value)
        except Exception:
            self.met_unpicklable = True
            return tuple, (), id(type(value))

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is Hashed:
            return value.digest
        if kind is FunctionType or issubclass(kind, type):
            self._code.append(value)
            return id(value)
        library = str(kind.__module__).partition(".")[0]
        is_fixed = library in origins.OURS or kind.__name__ in _FIXED.get(library, ())
        if is_fixed or issubclass(kind, ModuleType) or origins.per_process_name(value):
            return id(value)
        if callable(value) and not origins.is_user_class(kind) and (wrapped := functions_in(value)):
            return wrapped  # a cache or a compiler
        if library == "numpy" and kind.__name__ in ("ndarray", "memmap") and value.nbytes >= _LARGE:
            return _large_array(value) or content_of(value)
        if library == "xarray" and kind.__name__ in ("Dataset", "DataArray", "Variable", "IndexVariable"):
            return self._xarray(value)
        if library == "scipy" and hasattr(value, "has_canonical_format"):
            return _sparse(value)
        return content_of(value) or _reduced(value)

    def _xarray(self, value: Any) -> Any:
        if hasattr(type(value), "data_vars"):
            return dict(value.variables), value.attrs
        if hasattr(type(value), "coords"):
            return value.name, value.variable, dict(value.coords.variables)
        if id(value) not in self._unread and not value._in_memory:
            self._unread[id(value)] = _Unread(value)
        unread = self._unread.get(id(value))
        return value.dims, value.attrs, unread.change() if unread else value.data


class _Unread:
    """A variable of xarray's whose values were still in their file. Loading them is no change."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._original = variable, variable.copy(deep=True)
        self._stored: object = None

    def change(self) -> object:
        variable = self._variable
        is_assigned_to = getattr(getattr(variable._data, "array", None), "_copied", False)
        if not variable._in_memory and not is_assigned_to:
            return None
        self._stored = self._stored or content_of(self._original.copy(deep=True).values)
        now = content_of(variable.values)
        return None if now == self._stored else now


def _large_array(array: Any) -> Any:
    """Sums by row and by column see items move as well as change, and are several times quicker than a hash."""
    np, base = sys.modules["numpy"], array
    while isinstance(base, np.ndarray) and not base.flags.writeable:
        base = base.base
    if not isinstance(base, np.ndarray) or isinstance(array, np.memmap):  # it can't be written to, or is a file
        return array.shape, array.ctypes.data
    if array.dtype.hasobject or not array.flags.forc:
        return None
    data = array.ravel("A").view(np.uint8)
    whole = len(data) - len(data) % (8 * _ROW)
    rows = data[:whole].view(np.uint64).reshape(-1, _ROW)
    sums = [rows.sum(axis=0), rows.sum(axis=1), data[whole:]]
    return array.shape, str(array.dtype), [part.tobytes() for part in sums]


def _sparse(matrix: Any) -> Any:
    if not matrix.has_canonical_format:  # reading it may put it in order
        matrix = matrix.copy()
        matrix.sum_duplicates()
    places = (matrix.row, matrix.col) if matrix.format == "coo" else (matrix.indices, matrix.indptr)
    return matrix.shape, matrix.data, places


def _reduced(value: Any) -> Any:
    kind = type(value)
    reducer = copyreg.dispatch_table.get(kind)
    form: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(form, str):
        return form
    _, arguments, state, items, pairs = (*form, None, None, None)[:5]
    if type(state) is dict and _is_of_library(kind):
        state = {key: item for key, item in lasting_state(value, state).items() if not _is_cache(kind, key)}
        state = state or None
    return kind, arguments, state, list(items or ()), list(pairs or ())


def _is_cache(kind: type, key: str) -> bool:
    is_cached_property = isinstance(getattr(kind, key, None), functools.cached_property)
    return is_cached_property or (key.startswith("_") and "cache" in key)


def _is_of_library(kind: type) -> bool:
    return kind.__module__ not in _CONTAINERS and not origins.is_user_class(kind)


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

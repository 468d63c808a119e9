"""Digests of what live values hold, to be compared within one process.

A fingerprint reads source and sorts, and is many times slower. This pickles into a hash, without code, and without
what libraries keep for themselves when a value is only read.
"""

import copyreg
import functools
import hashlib
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from registry.freezing import origins
from registry.freezing.content import Hashed, content_of, lasting_state
from registry.freezing.members import functions_in

_LARGE = 1 << 20  # bytes
_ROW = 1021  # words; a prime, so that no usual shape lines up with it
_CONTAINERS = ("builtins", "collections", "functools", "types")
# Nothing changes what these hold. Arrow's arrays are not among them, since others make them on the way.
_FIXED = {"pyarrow": ("Table", "RecordBatch", "Schema"), "sklearn": ("KDTree", "BallTree")}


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

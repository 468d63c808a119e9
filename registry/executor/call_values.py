"""An executor's arguments, taken as they are at the moment of the call. Large ones are stored once."""

import enum
import hashlib
import pickle
import weakref
from collections.abc import Hashable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import pyarrow as pa

from registry.base import secrets
from registry.base.caches import BoundedCache
from registry.freezing import byvalue, pickled_secrets, pickles, shared_values
from registry.freezing.describe.fingerprint import SCALARS, Walk
from registry.freezing.describe.reach import Reach
from registry.freezing.live_code import LiveChanges, LiveCode, Moment
from registry.store.storage.objects import Objects
from registry.values.cells import Cell, CellWriter, refusal
from registry.values.fields.outline import fields_of
from registry.values.identity import encoding, identity, python_scalar
from registry.values.labels import with_label
from registry.values.names import IDENTITY
from registry.values.tags import ATOMS

_LARGE = 64 << 10  # bytes
_LONGEST_KEY = 64
_MOST_REMEMBERED = 1024
_MOST_CLASSES = 64
_SHORT = frozenset(ATOMS - {str, bytes})
_TABLE_LIBRARIES = frozenset({"numpy", "pandas", "polars", "pyarrow", "scipy"})
_UNCHANGING_LIBRARIES = frozenset({"datetime", "decimal", "pathlib", "re", "zoneinfo"})
_UNCHANGING = (*ATOMS, complex, tuple, frozenset, range, enum.Enum, type, FunctionType, BuiltinFunctionType, ModuleType)


class Keyed(NamedTuple):
    """An argument that holds something which differs on each run and doesn't matter. `key` is the rest of it."""

    value: Any
    key: Any


class Captured(NamedTuple):
    cell: Cell
    # Tells apart values that are the same job to `map`: two orders of a dict, or 1 and np.int8(1).
    variant: bytes
    objects: tuple[str, ...] = ()  # of the registry, which the cell names


class StoredOnce:
    """The registry's objects, without writing one again that this executor has written."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._names = objects, set[str]()

    def put(self, data: bytes | memoryview) -> str:
        name = hashlib.sha256(data).hexdigest()
        if name not in self._names:
            self._names.add(self._objects.put(data))
        return name

    def get(self, name: str) -> memoryview:
        return self._objects.get(name)


class CallValues:
    def __init__(self, objects: StoredOnce) -> None:
        self._objects = objects
        self._writer = CellWriter(objects.put, arguments=True)
        self._known = BoundedCache[Hashable, Captured](_MOST_REMEMBERED)  # by what a value pickles to
        self._classes: dict[type, LiveChanges] = {}  # pickling remembers each class, with its methods' globals
        self._without_secrets: set[bytes] = set()  # digests of pickles
        self._moment = Moment()
        # What has been read in this moment.
        self._read = BoundedCache[tuple[int, bool], tuple[Any, Captured, dict[int, Any]]](_MOST_REMEMBERED)  # by id
        self._names: dict[Hashable, tuple[weakref.ref[Any], str]] = {}  # by where an array lies in memory

    def begin(self, moment: Moment) -> None:
        """Before each call."""
        if moment is self._moment:
            return
        self.end()
        self._moment = moment
        if len(self._classes) > _MOST_CLASSES or any(changes.are_any(moment) for changes in self._classes.values()):
            self._classes.clear()
            self._known.clear()

    def end(self) -> None:
        """After a moment's last call, so that none of the user's values is kept alive."""
        self._moment, self._names = Moment(), {}
        self._read.clear()

    def concealed(self, value: Any) -> Any:
        """For what a function brings along, such as a default or `self`: a secret in it goes by name, as a global's."""
        if is_plain(value) and not (isinstance(value, str | bytes) and secrets.current().name_in(value)):
            return value
        pickled = hashlib.sha256(pickles.dumps_apart(value, _LARGE).data).digest()
        if pickled in self._without_secrets:
            return value
        reach = Reach(value, {}, closely=True, exactly=True, conceals=True)
        used = reach.with_strings()
        if not reach.walk.saw_secret:
            if len(self._without_secrets) >= _MOST_REMEMBERED:
                self._without_secrets.clear()
            self._without_secrets.add(pickled)
            return value
        pickles.forget()
        digests = [reach.digests[0][1], *sorted(part.digest for part in used)]
        return Keyed(byvalue.Call(pickle.loads, pickled_secrets.concealed(pickles.dumps(value))), b"".join(digests))

    def capture(self, values: Sequence[Any]) -> list[Any] | None:
        """Each as itself if it is plain, and else Captured. None if two share a part, which storing them would undo."""
        row, seen = list(values), dict[int, Any]()
        others = [at for at, value in enumerate(values) if not is_plain(value)]
        for at in others:
            row[at], parts = self._capture(values[at], wants_parts=len(others) > 1)
            if any(_can_change(parts[key][1]) for key in parts.keys() & seen.keys()):
                return None
            seen |= parts
        return row

    def capture_together(self, values: Sequence[Any]) -> Captured:
        whole: Any = tuple(value.value if type(value) is Keyed else value for value in values)
        if Keyed in map(type, values):
            whole = Keyed(whole, tuple(value.key if type(value) is Keyed else value for value in values))
        return self._capture(whole, wants_parts=False)[0]

    def _capture(self, given: Any, *, wants_parts: bool) -> tuple[Captured, dict[int, Any]]:
        """Also returns the objects that the value is made of, as in the memo of a pickler."""
        place = id(given), wants_parts
        if place not in self._read:
            self._read[place] = given, *self._capture_anew(given, wants_parts=wants_parts)
        return self._read[place][1:]

    def _capture_anew(self, given: Any, *, wants_parts: bool) -> tuple[Captured, dict[int, Any]]:
        value, key = given if type(given) is Keyed else (given, given)
        if python_scalar(key) is not key:
            return Captured(self._writer.cell(value), value.dtype.char.encode()), {}
        if self._moment.check:
            self._moment.check(value)
        is_table = _library(type(value)) in _TABLE_LIBRARIES and not callable(value)
        pickled, place = self._pickle(value)
        if place not in self._known:
            variant, walk = _described(key)
            if self._moment.check and variant:  # reading them is what checks them
                Moment(self._moment.check).digest([value, *(held for _, held, _ in walk.held)])
            if fresh := [cls for cls in walk.classes if cls not in self._classes]:
                pickles.forget()
                self._classes |= {cls: _changes_of(cls, self._moment) for cls in fresh}
                pickled, place = self._pickle(value)
            self._known[place] = self._captured(value, key, pickled.data, place[1], variant)
        self._known.move_to_end(place)
        parts = {id(value): (0, value)} if is_table or not wants_parts else pickled.memo.copy()
        return self._known[place], parts

    def _pickle(self, value: Any) -> tuple[pickles.Apart, tuple[bytes, tuple[str, ...]]]:
        """Also returns the digests of the pickle and of its large arrays, which are stored."""
        pickled = pickles.dumps_apart(value, _LARGE)
        if variable := next(filter(None, map(pickled_secrets.name_in_buffer, pickled.buffers)), None):
            raise refusal("An argument", variable)
        names = tuple(self._store_buffer(buffer.raw()) for buffer in pickled.buffers)
        return pickled, (hashlib.sha256(pickled.data).digest(), names)

    def _captured(self, value: Any, key: Any, data: bytes, names: tuple[str, ...], variant: bytes) -> Captured:
        if not names and len(data) < _LARGE:
            cell = self._writer.cell(value)
            return Captured(cell if key is value else Cell({**cell, IDENTITY: identity(key)}), variant)
        if variable := pickled_secrets.name_in(data):  # `map` would see only the reference
            raise refusal("An argument", variable)
        stored = data if len(data) < _LARGE else self._objects.put(data)
        reference = pickle.dumps(byvalue.Call(shared_values.load, stored, names), 5)
        cell = Cell({"pickle": with_label(reference, value), **fields_of(value), IDENTITY: identity(key)})
        return Captured(cell, variant, (*names, stored) if isinstance(stored, str) else names)

    def _store_buffer(self, view: memoryview) -> str:
        place = pa.py_buffer(view).address, len(view)
        known = self._names.get(place)
        if known and known[0]() is not None:
            return known[1]
        name, owner = self._objects.put(view), view.obj
        while getattr(owner, "base", None) is not None:
            owner = owner.base  # type: ignore[attr-defined]
        if type(owner).__weakrefoffset__:
            self._names[place] = weakref.ref(owner), name
        return name


def is_plain(value: Any) -> bool:
    """Whether it goes into its column as it is."""
    return type(value) in _SHORT or (type(value) in ATOMS and len(value) < _LARGE)


def value_key(value: Any) -> Hashable:
    """Equal for captured values of one identity. It is short, since the process keeps it."""
    if type(value) is int or (type(value) is str and len(value) <= _LONGEST_KEY):
        return value
    if type(value) is Captured:
        cell = value.cell
        return cell[IDENTITY] if IDENTITY in cell else value_key(next(iter(cell.values())))
    encoded = encoding(value)
    return encoded if len(encoded) <= _LONGEST_KEY else hashlib.sha256(encoded).digest()


def _described(value: Any) -> tuple[bytes, Walk]:
    """Its variant, and a walk that has met the user's code in it."""
    walk = Walk(exactly=True)
    if type(value).__name__ == "ndarray" and _library(type(value)) == "numpy" and not value.dtype.hasobject:
        return b"", walk
    if type(value) in (list, tuple) and SCALARS.issuperset(map(type, value)):
        return b"", walk
    words = [walk.digest(value)]
    if walk.functions:
        reach = Reach(value, {}, closely=True, exactly=True)
        used = reach.with_strings()
        walk, words = reach.walk, [*words, *sorted(part.digest for part in used)]
    return hashlib.sha256(b"".join(words)).digest()[:8], walk


def _changes_of(cls: type, moment: Moment) -> LiveChanges:
    reach = Reach(cls, {}, closely=True)
    used = reach.with_strings()
    return LiveChanges(LiveCode.of(reach.walk, used), moment)


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _can_change(part: Any) -> bool:
    if _library(type(part)) == "numpy":
        return type(part).__name__ in ("ndarray", "MaskedArray", "Generator", "RandomState")
    return not isinstance(part, _UNCHANGING) and _library(type(part)) not in _UNCHANGING_LIBRARIES

"""What a function returns, as columns, and back."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from registry.base.caches import BoundedCache
from registry.values import arrays
from registry.values.cells import ATOMS, Cell, CellWriter
from registry.values.decode import GetObject, decode
from registry.values.foreign import column_cells, frame_columns
from registry.values.frames import frame_kind
from registry.values.names import FRAME, KEY, MAX_COLUMNS, RESULT, WIDE, by_name, is_text, named

SHAPE = "job_shape"  # JSON: the keys of a dict in their order, and the class of a record
ROWS = "job_rows"  # how many rows a data frame has

ResultColumns = dict[str, pa.Array]  # by physical name

_FORM, _WHOLE = attrgetter("keys", "stored_class"), attrgetter("whole")
_TEXT = frozenset({str})
_MOST_SHAPES = 4096
_MOST_CLASSES = 8  # a function that makes a new class in each call must not cost a file for each


class _Record(NamedTuple):
    keys: tuple[str, ...]
    values: list[Any]
    stored_class: str | None  # of a dataclass or named tuple
    whole: Cell | None  # the object itself, where its keys don't tell all


class _Frame(NamedTuple):
    columns: dict[str, dict[str, pa.Array]]
    rows: int
    whole: Cell


class ResultWriter:
    """`capture` each result as it is returned, and turn many of them into `columns` later."""

    def __init__(self, put: Callable[[bytes], str], *, keeps_scalars: bool = False) -> None:
        self._put = put
        self._cells = CellWriter(put, keeps_scalars=keeps_scalars)
        self._keys: set[str] = set()
        self._classes: dict[type, str] = {}

    @property
    def stored_classes(self) -> Iterable[str]:
        return self._classes.values()

    def note_keys(self, keys: Iterable[str]) -> None:
        """Keys that are columns already, and so count towards the limit."""
        self._keys.update(keys)

    def capture(self, value: Any) -> Any:
        """A copy that later changes to `value` don't reach. Raises if the value can't be stored."""
        kind = type(value)
        if kind is dict:
            if ATOMS.issuperset(map(type, value.values())) and (self._keys.issuperset(value) or self._takes(value)):
                return value.copy()
            if self._keys.issuperset(value) and _TEXT.issuperset(map(type, value)):
                return _Record(tuple(value), list(map(self._cells.capture, value.values())), None, None)
        elif kind is tuple or kind is list:
            return value[:] if ATOMS.issuperset(map(type, value)) else self._cells.cell(value)
        elif kind in ATOMS:
            return value
        if isinstance(value, dict):
            return self._record(value, value, None, is_plain=kind is dict)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            fields = dict(zip(kind._fields, value, strict=True))
            return self._record(value, fields, kind, is_plain=not getattr(value, "__dict__", None))
        if dataclasses.is_dataclass(kind):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
            is_plain = kind.__new__ is object.__new__ and getattr(value, "__dict__", {}).keys() <= fields.keys()
            return self._record(value, fields, kind, is_plain=is_plain)
        return self._frame(value) if frame_kind(value) else self._cells.capture(value)

    def _takes(self, keys: Mapping[Any, Any]) -> bool:
        """Whether these keys can be columns."""
        if self._keys.issuperset(keys):
            return True
        if not all(map(_is_key, keys)) or len(self._keys | keys.keys()) > MAX_COLUMNS:
            return False
        self._keys.update(keys)
        return True

    def _record(self, value: Any, fields: Mapping[Any, Any], kind: type | None, *, is_plain: bool) -> Any:
        if not all(map(_is_key, fields)):
            return self._cells.cell(value)
        if not self._takes(fields):
            return self._cells.pickled(value, WIDE, "large")
        is_plain = is_plain and set(map(type, fields)) <= {str}
        if kind and is_plain and kind not in self._classes:
            from registry.freezing.pickles import dumps

            if len(self._classes) < _MOST_CLASSES:
                self._classes[kind] = self._put(dumps(kind))
            is_plain = kind in self._classes
        return _Record(
            tuple(map(str.__str__, fields)),
            list(map(self._cells.capture, fields.values())),
            self._classes[kind] if kind and is_plain else None,
            None if is_plain else self._cells.pickled(value),
        )

    def _frame(self, frame: Any) -> Any:
        columns: dict[str, Any] = {}
        for label, column in frame_columns(frame, with_labels=True):
            name = "_".join(str(part) for part in label if part != "") if isinstance(label, tuple) else str(label)
            while name in columns:
                name += "_"
            columns[name] = column
        if not self._takes(columns):
            return _Frame({}, len(frame), self._cells.pickled(frame, WIDE, "large"))
        # The arrays may be views of the frame, which the next call could change.
        cells = {
            name: {tag: pa.concat_arrays([array]) for tag, array in column_cells(column, self._cells).items()}
            for name, column in columns.items()
        }
        return _Frame(cells, len(frame), self._cells.pickled(frame))

    def columns(self, captured: Sequence[Any], kind: type | None = None) -> ResultColumns:
        """`kind` is the type of all the captured values, if that is known."""
        kinds = {kind} if kind else set(map(type, captured))
        if kinds.isdisjoint((dict, _Record, _Frame)):
            return named(RESULT, "", self._cells.columns(captured, *kinds if len(kinds) == 1 else ()))
        keys = list(chain.from_iterable(captured if kinds == {dict} else (v for v in captured if type(v) is dict)))
        if not set(map(type, keys)) <= {str}:  # such as a StrEnum, which passes for the text that it equals
            return self.columns([self._record(v, v, None, is_plain=True) if type(v) is dict else v for v in captured])
        if kinds == {dict} and keys and keys == list(captured[0]) * len(captured):
            return self.alike(tuple(captured[0]), None, _transposed(captured, captured[0]))
        if (
            kinds == {_Record}
            and captured[0].keys
            and len(set(map(_FORM, captured))) == 1
            and not any(map(_WHOLE, captured))
        ):
            names, stored_class = _FORM(captured[0])
            return self.alike(names, stored_class, _transposed([r.values for r in captured], range(len(names))))
        by_kind: dict[type, list[int]] = {}
        for position, value in enumerate(captured):
            by_kind.setdefault(_Record if type(value) is dict else type(value), []).append(position)
        records, frames = by_kind.pop(_Record, []), by_kind.pop(_Frame, [])
        columns = self._records(captured, records) if records else {}
        if frames:
            for name, column in self._frames([captured[position] for position in frames]).items():
                columns[name] = arrays.spread(column, frames, len(captured))
        wholes = {position: captured[position] for position in chain.from_iterable(by_kind.values())}
        wholes |= {at: whole for at in chain(records, frames) if (whole := getattr(captured[at], "whole", None))}
        if positions := sorted(wholes):
            columns |= named(RESULT, "", self._spread([wholes[at] for at in positions], positions, len(captured)))
        return columns

    def alike(
        self, keys: tuple[str, ...], stored_class: str | None, by_key: list[list[Any]], kinds: Sequence[type] = ()
    ) -> ResultColumns:
        """Records with the same keys, of which there are some. `kinds` has the type of each key's values, if known."""
        columns = {SHAPE: pa.repeat(arrays.texts([_shape(keys, stored_class)])[0], len(by_key[0]))}
        for key, values, kind in zip_longest(keys, by_key, kinds):
            columns |= named(KEY, key, self._cells.columns(values, kind))
        return columns

    def _records(self, captured: Sequence[Any], positions: list[int]) -> ResultColumns:
        """The dicts and records at these positions. The work follows the values that exist, however the keys vary."""
        found: dict[str, tuple[list[int], list[Any]]] = {}
        shapes = []
        for position in positions:
            record = captured[position]
            if type(record) is dict:
                record = _Record(tuple(record), list(record.values()), None, None)
            shapes.append(_shape(record.keys, record.stored_class))
            for key, value in zip(record.keys, record.values, strict=True):
                if key not in found:
                    found[key] = ([], [])
                found[key][0].append(position)
                found[key][1].append(value)
        columns = {SHAPE: arrays.spread(arrays.texts(shapes), positions, len(captured))}
        for key, (at, values) in found.items():
            columns |= named(KEY, key, self._spread(values, at, len(captured)))
        return columns

    def _spread(self, values: list[Any], positions: list[int], length: int) -> ResultColumns:
        return {tag: arrays.spread(column, positions, length) for tag, column in self._cells.columns(values).items()}

    def _frames(self, frames: Sequence[_Frame]) -> ResultColumns:
        columns = {ROWS: arrays.integers([frame.rows for frame in frames])}
        found: dict[str, dict[int, Any]] = {}
        for position, frame in enumerate(frames):
            for name, cells in frame.columns.items():
                for column, array in named(FRAME, name, cells).items():
                    found.setdefault(column, {})[position] = array
        for column, parts in found.items():
            rows = arrays.lists(list(parts.values()), pa.concat_arrays(list(parts.values())))
            columns[column] = arrays.spread(rows, list(parts), len(frames))
        return columns


def _transposed(rows: Sequence[Any], slots: Iterable[str | int]) -> list[list[Any]]:
    return [list(map(itemgetter(slot), rows)) for slot in slots]


def _is_key(key: Any) -> bool:
    return isinstance(key, str) and is_text(str.__str__(key))


@functools.lru_cache(maxsize=256)
def _shape(keys: tuple[str, ...], stored_class: str | None) -> str:
    return json.dumps({"keys": keys, "class": stored_class} if stored_class else {"keys": keys})


class ResultReader:
    def __init__(self, get: GetObject) -> None:
        self._get = get
        self._classes: dict[str, type] = {}
        self._makers = BoundedCache[str, tuple[list[str], Callable[[Iterable[tuple[str, Any]]], Any]]](_MOST_SHAPES)

    def values(self, table: pa.Table) -> list[Any]:
        columns, length = arrays.columns_of(table), len(table)
        values = list(decode(by_name(columns, RESULT).get("", {}), length, self._get))
        if SHAPE in columns:
            keys = {key: self._by_row(cells, length) for key, cells in by_name(columns, KEY).items()}
            for row, shape in enumerate(columns[SHAPE].to_pylist()):
                if shape and values[row] is None:
                    names, make = self._makers.get(shape) or self._maker(shape)
                    values[row] = make([(name, keys[name][row]) for name in names])
        return values

    def _by_row(self, cells: Mapping[str, pa.Array], length: int) -> Sequence[Any] | Mapping[int, Any]:
        """One key's values. If few rows have the key, only those cost anything."""
        if 4 * sum(length - column.null_count for column in cells.values()) > length:
            return decode(cells, length, self._get)
        import pyarrow.compute as pc

        rows = pc.indices_nonzero(functools.reduce(pc.or_, (column.is_valid() for column in cells.values())))
        values = decode({tag: column.take(rows) for tag, column in cells.items()}, len(rows), self._get)
        return dict(zip(rows.to_pylist(), values, strict=True))

    def _maker(self, shape: str) -> tuple[list[str], Callable[[Iterable[tuple[str, Any]]], Any]]:
        from registry.freezing.pickles import loads

        facts = json.loads(shape)
        if "class" in facts and facts["class"] not in self._classes:
            self._classes[facts["class"]] = loads(self._get(facts["class"]))
        kind: Any = self._classes.get(facts.get("class"))

        def make_record(fields: Iterable[tuple[str, Any]]) -> Any:
            if issubclass(kind, tuple):
                return tuple.__new__(kind, [value for _, value in fields])
            record = object.__new__(kind)
            for name, value in fields:
                object.__setattr__(record, name, value)
            return record

        self._makers[shape] = (facts["keys"], make_record if kind else dict)
        return self._makers[shape]

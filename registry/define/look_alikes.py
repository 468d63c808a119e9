"""New arguments that a person would take for ones that the map has, such as 0.0 beside 0."""

import dataclasses
import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from registry.base.errors import warn
from registry.define.stored_rows import JobRows, key_columns
from registry.store.format.maps import Map, Part
from registry.store.store import Store
from registry.values import arrays
from registry.values.decode import decode
from registry.values.identity import python_scalar
from registry.values.names import ARGUMENT, IDENTITY, by_name, named

# Only samples are compared, so that the cost does not grow with the map.
_NUMBERS, _OBJECTS = 4096, 64
_LARGE = 1 << 16  # bytes a row


def warn_of_look_alikes(store: Store, map_: Map, added: Part) -> None:
    earlier = map_.parts[:1] + map_.parts[1:][-1:]  # the first and the last
    axes = [axis for part in (*earlier, added) for axis in part.axes if axis.row_bytes < _LARGE]
    for name, tags in by_name({column: None for axis in axes for column in axis.columns}, ARGUMENT).items():
        if IDENTITY in tags or len(tags.keys() & {"bool", "int", "float"}) > 1:
            for new, old in _twins(store, map_, earlier, added, name):
                why = "its class has changed since" if repr(old) == repr(new) else "their types differ"
                warn(
                    f"Map {map_.name!r} gets new jobs with {name}={new!r:.60}, beside those that it has with "
                    f"{name}={old!r:.60}. They are not the same jobs, because {why}, so both count in its answers. "
                    "Give the value as it was first given, or remove the jobs that you don't mean."
                )
                return


def _twins(store: Store, map_: Map, earlier: Sequence[Part], added: Part, name: str) -> list[tuple[Any, Any]]:
    try:
        old = dict(value for part in earlier for value in _sample(store, part, map_, name))
        looks = {_look(value): value for value in old.values()}
        new = (value for key, value in _sample(store, added, None, name) if key not in old)
        return [(value, looks[look]) for value in new if (look := _look(value)) in looks]
    except Exception:  # an old value may no longer load, and is then like no new one
        return []


def _sample(store: Store, part: Part, map_: Map | None, name: str) -> Iterator[tuple[Hashable, Any]]:
    """Some distinct values of one argument, each with what identifies it."""
    (axis,) = (axis for axis in part.axes if name in by_name(dict.fromkeys(axis.columns), ARGUMENT))
    rows = JobRows.of(store.files, [axis], axis.rows)
    if map_ and part.jobs - map_.jobs:
        rows = JobRows(store.files, [part], part.jobs & map_.jobs)
    table = next(rows.tables(rows.jobs.slice(0, min(len(rows.jobs), _NUMBERS))))
    cells = by_name(arrays.columns_of(table), ARGUMENT)[name]
    keys = key_columns(arrays.table_of(named(ARGUMENT, name, cells)))
    first: dict[Hashable, int] = {}
    for row, key in enumerate(zip(*(column.to_pylist() for column in keys.values()), strict=True)):
        first.setdefault(frozenset(pair for pair in zip(keys, key, strict=True) if pair[1] is not None), row)
    at: pa.Array = arrays.integers(list(first.values())[: _OBJECTS if IDENTITY in cells else None])
    values = decode({tag: column.take(at) for tag, column in cells.items()}, len(at), store.objects.get)
    return zip(first, values, strict=False)


def _look(value: Any) -> Hashable:
    """Equal for values that people take for the same."""
    value = python_scalar(value)
    if isinstance(value, enum.Enum):
        return type(value).__qualname__, value.name
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_look, value))
    if isinstance(value, dict):
        return frozenset((_look(key), _look(item)) for key, item in value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__qualname__, _look(vars(value))
    return object()

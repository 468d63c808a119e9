"""Typed Arrow columns back to the Python values that were stored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from registry.values import arrays
from registry.values.identity import encoding
from registry.values.names import EXACT, EXACT_LARGE, FIELDS, IDENTITY, ORDER, WIDE
from registry.values.tags import MICROSECOND, PLAIN_TAGS

GetObject = Callable[[str], Any]

PICKLED_TAGS = ("pickle", "large", WIDE, EXACT, EXACT_LARGE)
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "none": lambda _: None,
    "bigint": int,
    "timedelta": lambda micros: micros * MICROSECOND,
}


def decode(cells: Mapping[str, pa.Array], length: int, get: GetObject) -> Sequence[Any]:
    """One name's values, from its columns by tag."""
    used = {
        tag: column
        for tag, column in cells.items()
        if tag not in (IDENTITY, ORDER) and not tag.startswith(FIELDS) and column.null_count < length
    }
    if len(used) == 1:
        ((tag, column),) = used.items()
        if tag in ("int", "float") and not column.null_count:
            return arrays.view(arrays.whole(column), "q" if tag == "int" else "d")
        return _values(tag, arrays.whole(column), get)
    values: list[Any] = [None] * length
    for tag in sorted(used, key=lambda tag: tag in (EXACT, EXACT_LARGE)):  # the exact value goes on top
        column = arrays.whole(used[tag])
        for position, (valid, value) in enumerate(zip(_validity(column), _values(tag, column, get), strict=True)):
            if valid:
                values[position] = value
    return values


def _validity(column: pa.Array) -> list[bool]:
    return column.is_valid().to_pylist() if column.null_count else [True] * len(column)


def _values(tag: str, column: pa.Array, get: GetObject) -> list[Any]:
    if tag in PICKLED_TAGS:
        from registry.freezing.pickles import loads

        fetch = get if tag.endswith("large") else bytes
        return [None if data is None else loads(fetch(data), get) for data in column.to_pylist()]
    container, _, item_tag = tag.rpartition(":")
    if container == "array":
        return _numpy_arrays(column)
    values: list[Any] = column.to_pylist()
    if convert := _CONVERTERS.get(item_tag):
        if container:
            values = [items and _converted(convert, items) for items in values]
        else:
            values = _converted(convert, values)
    return _converted(tuple, values) if container == "tuple" else values


def _converted(convert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in values]


def _numpy_arrays(column: pa.Array) -> list[Any]:
    import numpy

    items, ends = column.values, column.offsets.to_pylist()
    if str(items.type) == "bool":
        data = numpy.array(items.to_pylist(), bool)
    else:
        name = {"float": "float32", "double": "float64"}.get(str(items.type), str(items.type))
        data = numpy.frombuffer(items.buffers()[1] or b"", name, items.offset + len(items))[items.offset :]
    return [data[ends[row] : ends[row + 1]].copy() for row in range(len(column))]


def argument_encodings(cells: Mapping[str, pa.Array], length: int, prefix: bytes = b"") -> list[bytes]:
    """What one argument adds to each job's seed, after its name. Nothing is unpickled for it."""
    plain = decode({tag: column for tag, column in cells.items() if tag in PLAIN_TAGS}, length, str)
    identities = cells[IDENTITY].to_pylist() if IDENTITY in cells else [None] * length
    return [prefix + (b"k" + key if key else encoding(value)) for key, value in zip(identities, plain, strict=True)]

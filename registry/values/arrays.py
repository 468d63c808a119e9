"""Arrow arrays built straight from buffers.

`pa.array` guesses types, changes values to fit them, and imports pandas; nothing here does.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

BATCH_BYTES = 64 << 20
_DIGITS = bytes.maketrans(b"\0\1", b"01")


class BatchTooBig(Exception):
    """These values need more than one array; try half of them."""


def _packed(code: str, kind: Any, values: Sequence[Any]) -> Any:
    data = struct.Struct(f"{len(values)}{code}").pack(*values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def integers(values: Sequence[int]) -> Any:
    return _packed("q", pa.int64(), values)


def floats(values: Sequence[float]) -> Any:
    return _packed("d", pa.float64(), values)


def runs(values: Iterable[int], lengths: Sequence[int]) -> Any:
    """Each integer, repeated."""
    data = pa.allocate_buffer(8 * sum(lengths))  # Arrow reuses its memory, where malloc would map it anew
    rest = memoryview(data).cast("B")
    for value, length in zip(values, lengths, strict=True):
        rest[: 8 * length] = struct.pack("q", value) * length
        rest = rest[8 * length :]
    return pa.Array.from_buffers(pa.int64(), len(data) // 8, [None, data])


def number(value: int) -> Any:
    """An integer as an Arrow scalar."""
    return integers([value])[0]


def _bits(flags: Iterable[bool]) -> Any:
    digits = bytes(flags).translate(_DIGITS)[::-1]
    return pa.py_buffer(int(digits or b"0", 2).to_bytes((len(digits) + 7) // 8, "little"))


def booleans(values: Sequence[bool]) -> Any:
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, _bits(values)])


def _offsets(values: Sequence[Any]) -> Any:
    ends = list(accumulate(map(len, values), initial=0))
    if ends[-1] > BATCH_BYTES and len(values) > 1:
        raise BatchTooBig
    return _packed("i", pa.int32(), ends)


def binaries(values: Sequence[bytes], kind: Any = None) -> Any:
    buffers = [None, _offsets(values).buffers()[1], pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(kind or pa.binary(), len(values), buffers)


def cut(data: bytearray, width: int) -> Any:
    """Binary values of one length."""
    if len(data) > BATCH_BYTES and len(data) > width:
        raise BatchTooBig
    offsets = _packed("i", pa.int32(), range(0, len(data) + 1, width))
    return pa.Array.from_buffers(pa.binary(), len(data) // width, [None, offsets.buffers()[1], pa.py_buffer(data)])


def texts(values: Sequence[str]) -> Any:
    offsets, joined = _offsets(values), "".join(values)
    if not joined.isascii():
        return binaries(list(map(str.encode, values)), pa.string())
    return pa.Array.from_buffers(pa.string(), len(values), [None, offsets.buffers()[1], pa.py_buffer(joined.encode())])


def lists(values: Sequence[Any], items: Any) -> Any:
    """`items`, cut into lists as long as each of `values`."""
    return pa.ListArray.from_arrays(_offsets(values), items)


def spread(array: Any, positions: Sequence[int], length: int) -> Any:
    """An array of `length` with the values of `array` at `positions`, and nulls between."""
    if len(positions) == length:
        return array
    sources, present = bytearray(8 * length), bytearray(length)
    slots = memoryview(sources).cast("q")
    for source, position in enumerate(positions):
        slots[position], present[position] = source, 1
    validity = _bits(present)  # type: ignore[arg-type]
    return array.take(pa.Array.from_buffers(pa.int64(), length, [validity, pa.py_buffer(sources)]))


def with_nulls(build: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
    """What `build` makes of the values, with a null for each None."""
    present = [position for position, value in enumerate(values) if value is not None]
    dense = values if len(present) == len(values) else [values[position] for position in present]
    return spread(build(dense), present, len(values))


def whole(column: Any) -> Any:
    """A column in one piece."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def view(array: Any, code: str) -> memoryview:
    """The 8-byte values of an array without nulls. Iterating this is far faster than `to_pylist`."""
    data = memoryview(array.buffers()[1] or b"").cast("B")
    return data[8 * array.offset : 8 * (array.offset + len(array))].cast(code)  # type: ignore[call-overload,no-any-return]


def table_of(columns: dict[str, Any]) -> Any:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def columns_of(table: Any) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns, strict=True))


def stack(tables: Sequence[Any]) -> Any:
    """Tables one after another, with nulls where one lacks a column."""
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")


def conform(table: Any, schema: Any) -> Any:
    """A table with exactly the columns of `schema`."""
    have = columns_of(table)
    columns = [have[field.name] if field.name in have else pa.nulls(len(table), field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def to_ipc(table: Any, *, compressed: bool = False) -> Any:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False) if compressed else None
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def from_ipc(data: Any) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()

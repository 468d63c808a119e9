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
_BLOCK = 4096  # integers, which stay in the processor's cache


class BatchTooBig(Exception):
    """These values need more than one array; try half of them."""


def _packed(code: str, kind: pa.DataType, values: Sequence[Any]) -> pa.Array:
    data = struct.Struct(f"{len(values)}{code}").pack(*values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def integers(values: Sequence[int]) -> pa.Array:
    return _packed("n", pa.int64(), values)  # of the codes for 8 bytes, the quickest by far


def floats(values: Sequence[float]) -> pa.Array:
    return _packed("d", pa.float64(), values)


def runs(values: Iterable[int], lengths: Sequence[int]) -> pa.Array:
    """Each integer, repeated."""
    data = pa.allocate_buffer(8 * sum(lengths))  # Arrow reuses its memory, where malloc would map it anew
    rest = memoryview(data).cast("B")
    for value, length in zip(values, lengths, strict=True):
        block = memoryview(struct.pack("q", value) * min(length, _BLOCK))
        for start in range(0, length, _BLOCK):
            size = 8 * min(_BLOCK, length - start)
            rest[:size], rest = block[:size], rest[size:]
    return pa.Array.from_buffers(pa.int64(), len(data) // 8, [None, data])


def number(value: int) -> pa.Scalar:
    """An integer as an Arrow scalar."""
    return integers([value])[0]


def _bits(flags: Iterable[bool]) -> pa.Buffer:
    digits = bytes(flags).translate(_DIGITS)[::-1]
    return pa.py_buffer(int(digits or b"0", 2).to_bytes((len(digits) + 7) // 8, "little"))


def booleans(values: Sequence[bool]) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, _bits(values)])


def _offsets(values: Sequence[Any]) -> pa.Array:
    ends = list(accumulate(map(len, values), initial=0))
    if ends[-1] > BATCH_BYTES and len(values) > 1:
        raise BatchTooBig
    return _packed("i", pa.int32(), ends)


def binaries(values: Sequence[bytes], kind: pa.DataType | None = None) -> pa.Array:
    buffers = [None, _offsets(values).buffers()[1], pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(kind or pa.binary(), len(values), buffers)


def texts(values: Sequence[str]) -> pa.Array:
    offsets, joined = _offsets(values), "".join(values)
    if not joined.isascii():
        return binaries(list(map(str.encode, values)), pa.string())
    return pa.Array.from_buffers(pa.string(), len(values), [None, offsets.buffers()[1], pa.py_buffer(joined.encode())])


def lists(values: Sequence[Any], items: pa.Array, width: int = 0) -> pa.Array:
    """`items`, cut into lists as long as each of `values`. `width` is that length, if they all have one."""
    is_even = width and len(items) <= BATCH_BYTES
    offsets = _packed("i", pa.int32(), range(0, len(items) + 1, width)) if is_even else _offsets(values)
    return pa.ListArray.from_arrays(offsets, items)


def spread(array: pa.Array, positions: Sequence[int], length: int) -> pa.Array:
    """An array of `length` with the values of `array` at `positions`, and nulls between."""
    if len(positions) == length:
        return array
    sources, present = bytearray(8 * length), bytearray(length)
    slots = memoryview(sources).cast("q")
    for source, position in enumerate(positions):
        slots[position], present[position] = source, 1
    validity = _bits(present)  # type: ignore[arg-type]
    return array.take(pa.Array.from_buffers(pa.int64(), length, [validity, pa.py_buffer(sources)]))


def with_nulls(build: Callable[[Sequence[Any]], pa.Array], values: Sequence[Any]) -> pa.Array:
    """What `build` makes of the values, with a null for each None."""
    present = [position for position, value in enumerate(values) if value is not None]
    dense = values if len(present) == len(values) else [values[position] for position in present]
    return spread(build(dense), present, len(values))


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column in one piece."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def view(array: pa.Array, code: str) -> memoryview:
    """The 8-byte values of an array without nulls. Iterating this is far faster than `to_pylist`."""
    data = memoryview(array.buffers()[1] or b"").cast("B")
    return data[8 * array.offset : 8 * (array.offset + len(array))].cast(code)  # type: ignore[call-overload,no-any-return]


def table_of(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def columns_of(table: pa.Table) -> dict[str, pa.Array]:
    return dict(zip(table.column_names, table.columns, strict=True))


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables one after another, with nulls where one lacks a column."""
    if len(tables) == 1:
        return tables[0]
    schemas = [table.schema for table in tables]
    if all(map(schemas[0].equals, schemas)):
        return pa.concat_tables(tables)
    schema, gaps = pa.unify_schemas(schemas), _Gaps(max(map(len, tables)))
    return pa.concat_tables([_padded(table, schema, gaps) for table in tables])


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """A table with exactly the columns of `schema`."""
    return _padded(table, schema, _Gaps(len(table)))


class _Gaps(dict[Any, Any]):
    """Nulls of each type. Missing columns share them, and so take no memory of their own."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __missing__(self, kind: pa.DataType) -> pa.Array:
        self[kind] = pa.nulls(self._length, kind)
        return self[kind]


def _padded(table: pa.Table, schema: pa.Schema, gaps: _Gaps) -> pa.Table:
    have, length = columns_of(table), len(table)
    columns = [have[field.name] if field.name in have else gaps[field.type].slice(0, length) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def to_ipc(table: pa.Table, *, compressed: bool = False) -> pa.Buffer:
    if compressed:
        sink = pa.BufferOutputStream()
        _write_ipc(table, sink, pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False))
        return sink.getvalue()
    # Measured first, since a buffer that grows is copied and mapped anew several times.
    measure = pa.MockOutputStream()
    _write_ipc(table, measure)
    data = pa.allocate_buffer(measure.size())
    _write_ipc(table, pa.FixedSizeBufferWriter(data))
    return data


def _write_ipc(table: pa.Table, sink: pa.NativeFile, options: pa.ipc.IpcWriteOptions | None = None) -> None:
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)


def from_ipc(data: bytes | memoryview | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()

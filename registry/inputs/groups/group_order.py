"""Find the groups of a table, and bring each one's rows together, in bounded memory."""

import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.errors import StorageError

SORT_BYTES = 32 << 20  # the rows that are sorted at once
FAN_OUT = 128  # more parts than about this are made in several passes, or their pieces would be tiny
NUMBER = "\0group"

# Ranges of groups with their rows: one table for several groups, or any number of tables for one group.
Ranges = Iterator[tuple[int, int, Iterable[pa.Table]]]


class GroupKeys:
    """The distinct keys, in order, with nulls last. A group's number is its position among them."""

    def __init__(self, tables: Iterable[pa.Table], names: list[str]) -> None:
        self._names = names
        labels = [str(position) for position in range(len(names))]
        counted: list[pa.Table] = []
        waiting = 0
        for table in tables:
            keys = pa.table(self._keys_of(table), names=labels)
            counted.append(_tally(keys, labels, ([], "count_all")))
            waiting += len(counted[-1])
            if waiting > max(1 << 18, 2 * len(counted[0])):
                counted, waiting = [_tally(pa.concat_tables(counted), labels, ("rows", "sum"))], 0
        self.keys: list[pa.Array] = []
        self.bounds = [0]  # of each group's rows, once they are in order
        if not counted:
            return
        found = _tally(pa.concat_tables(counted), labels, ("rows", "sum"))
        found = found.sort_by([(label, "ascending") for label in labels])
        self.keys = [found[label].combine_chunks() for label in labels]
        self.bounds += accumulate(found["rows"].to_pylist())
        self._values = [pc.unique(key) for key in self.keys]
        self._pairs: list[pa.Array] = []
        self._numbers(self.keys)

    def numbered(self, table: pa.Table) -> pa.Table:
        return table.append_column(NUMBER, self._numbers(self._keys_of(table)))

    def are_in_order(self, tables: Iterable[pa.Table]) -> bool:
        last = 0
        for table in filter(len, tables):
            numbers = self._numbers(self._keys_of(table))
            if numbers[0].as_py() < last or not _ascends(numbers):
                return False
            last = numbers[-1].as_py()
        return True

    def _numbers(self, keys: list[pa.Array]) -> pa.Array:
        """Number the first key, then each distinct pair of that number and the next key, and so on."""
        numbers = pc.index_in(keys[0], self._values[0])
        for level, (key, values) in enumerate(zip(keys[1:], self._values[1:], strict=True)):
            pairs = pc.add(pc.multiply(numbers.cast(pa.int64()), len(values)), pc.index_in(key, values))
            if level == len(self._pairs):
                self._pairs.append(pc.unique(pairs))
            numbers = pc.index_in(pairs, self._pairs[level])
        return numbers

    def _keys_of(self, table: pa.Table) -> list[pa.Array]:
        return [comparable(name, table[name].combine_chunks()) for name in self._names]


def _tally(table: pa.Table, labels: list[str], how: tuple[object, str]) -> pa.Table:
    tally = table.group_by(labels, use_threads=False).aggregate([how])
    (total,) = set(tally.column_names) - set(labels)
    return tally.select([*labels, total]).rename_columns([*labels, "rows"])


def comparable(name: str, key: pa.Array) -> pa.Array:
    if isinstance(key.type, pa.BaseExtensionType):
        key = key.storage
    if pa.types.is_dictionary(key.type):
        key = key.dictionary_decode()
    if pa.types.is_nested(key.type):
        raise TypeError(f"Can't group by {name!r}, of type {key.type}. Group by columns of plain values.")
    if pa.types.is_null(key.type):
        return key.cast(pa.bool_())
    if pa.types.is_floating(key.type):
        # Arrow groups by bits, which would part -0.0 from 0.0 and one NaN from another.
        key = key.cast(pa.float64())
        return pc.if_else(pc.is_nan(key), float("nan"), pc.add(key, 0.0))
    return key


def as_they_are(tables: Iterator[pa.Table], bounds: list[int]) -> Ranges:
    """Cut up rows that are in order already."""
    ahead = next(tables)

    def take(rows: int) -> Iterator[pa.Table]:
        nonlocal ahead
        while rows > len(ahead):
            rows -= len(ahead)
            yield ahead
            ahead = next(tables)
        yield ahead.slice(0, rows)
        ahead = ahead.slice(rows)

    first = 0
    while first < len(bounds) - 1:
        while not len(ahead):
            ahead = next(tables)
        stop = max(first + 1, bisect_right(bounds, bounds[first] + len(ahead)) - 1)
        yield first, stop, take(bounds[stop] - bounds[first])
        first = stop


def in_order(
    tables: Iterable[pa.Table], size: int, bounds: list[int], first: int, stop: int, *, measured: bool = False
) -> Ranges:
    """Sort numbered rows of about `size` bytes, which are those of the groups `first` to `stop`, stably."""
    if stop - first == 1:
        yield first, stop, tables
        return
    if measured and size <= 2 * SORT_BYTES:
        yield first, stop, [_sorted(list(tables))]
        return
    rows = bounds[stop] - bounds[first]
    edges = cut(bounds, first, stop, max(rows * SORT_BYTES // max(size, 1), rows // FAN_OUT))
    # Without a name, so it goes however this process ends.
    with tempfile.TemporaryFile(buffering=0, prefix="batchreg-") as spill:
        parts = _distribute(tables, edges, spill)
        for (low, high), pieces in zip(pairwise(edges), parts, strict=True):
            part_size = sum(piece[2] for piece in pieces)
            yield from in_order(_read_back(spill, pieces), part_size, bounds, low, high, measured=True)


def cut(bounds: list[int], first: int, stop: int, rows: int) -> list[int]:
    """The edges of ranges of groups, each a single group or at most so many rows."""
    edges = [first]
    while edges[-1] < stop:
        low = edges[-1]
        edges.append(max(low + 1, bisect_right(bounds, bounds[low] + rows, low, stop + 1) - 1))
    return edges


def _sorted(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    numbers = table[NUMBER].combine_chunks()
    return table if _ascends(numbers) else table.take(pc.sort_indices(numbers))


def _ascends(numbers: pa.Array) -> bool:
    return not pc.greater(numbers[:-1], numbers[1:]).true_count


def _distribute(tables: Iterable[pa.Table], edges: list[int], spill: IO[bytes]) -> list[list[tuple[int, int, int]]]:
    """Spill the rows. Returns, for each range of groups, the offset, length and size in memory of its pieces."""
    parts: list[list[tuple[int, int, int]]] = [[] for _ in edges[1:]]
    for run in _runs(tables):
        table = _sorted(run)
        run.clear()
        numbers = table[NUMBER].combine_chunks()
        view = memoryview(numbers.buffers()[1]).cast("B")[4 * numbers.offset :][: 4 * len(numbers)].cast("i")
        starts = [bisect_right(view, edge - 1) for edge in edges]
        for pieces, (start, stop) in zip(parts, pairwise(starts), strict=True):
            if start < stop:
                piece, offset = table.slice(start, stop - start), spill.tell()
                _spill(piece, spill)
                pieces.append((offset, spill.tell() - offset, piece.nbytes))
    return parts


def _spill(table: pa.Table, spill: IO[bytes]) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    view = memoryview(sink.getvalue())
    try:
        while view:
            view = view[spill.write(view) :]
    except OSError as error:
        raise StorageError(
            f"Could not sort the groups in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with room for the whole table, uncompressed.",
            error.errno,
        ) from error


def _runs(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    run: list[pa.Table] = []
    size = 0
    for table in tables:
        run.append(table)
        size += table.nbytes
        if size >= SORT_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _read_back(spill: IO[bytes], pieces: list[tuple[int, int, int]]) -> Iterator[pa.Table]:
    for offset, length, _ in pieces:
        spill.seek(offset)
        yield pa.ipc.open_stream(spill.read(length)).read_all()

"""Reading the arguments of jobs from their parts."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa

from registry.base.caches import BoundedCache
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Part
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import ParquetReader, write_parquet
from registry.values import arrays

ROW = "job_row"  # a row's position in its axis
REPEAT = "job_repeat"  # how many equal rows came before it; absent if none did
GROUP, GROUP_DIGEST = "job_group", "job_group_digest"

_WINDOW_ROWS = 1 << 17
_WINDOW_BYTES = 16 << 20
_CACHE_BYTES = 64 << 20


class ArgumentReader:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._readers = BoundedCache[str, ParquetReader](16)
        self._cache: dict[tuple[str, int], pa.Table] = {}
        self._cached_bytes = 0

    def windows(self, map_: Map, jobs: IdSet) -> Iterator[tuple[IdSet, pa.Table]]:
        """These jobs in order, a bounded table at a time: `job_id` and the argument columns."""
        for part in map_.parts_around(jobs):
            for ids in (jobs & part.jobs).windows(window_rows(part)):
                table = self.read(part, ids)
                if map_.groups:
                    table = table.append_column(GROUP, self.groups(map_, ids)[GROUP])
                yield ids, table

    def read(self, part: Part, ids: IdSet) -> pa.Table:
        columns = {"job_id": ids.to_arrow()}
        if len(part.axes) == 1 and ids.is_span():
            return arrays.table_of(columns | self._slice(part.axes[0], ids.start - part.first, ids.stop - part.first))
        import pyarrow.compute as pc

        offsets = pc.subtract(columns["job_id"], arrays.number(part.first))
        for axis, stride in zip(part.axes, part.strides(), strict=True):
            rows = pc.divide(offsets, arrays.number(stride))
            offsets = pc.subtract(offsets, pc.multiply(rows, arrays.number(stride)))
            columns |= self._take(axis, rows)
        return arrays.table_of(columns)

    def groups(self, map_: Map, jobs: IdSet) -> pa.Table:
        """The place and the digest of each of these jobs' groups, in job order."""
        tables = []
        for index in map_.groups:
            reader, here = self._reader(index.index), index.jobs & jobs
            for group in range(len(reader)):
                if here & IdSet.span(*reader.id_bounds(group)):
                    tables.append(here.keep_rows(self._row_group(index.index, group)))
        return pa.concat_tables(tables).sort_by("job_id")

    def listed(self, ref: FileRef, start: int, stop: int) -> pa.Array:
        """A slice of a file that lists job ids."""
        axis = Axis(stop, ("job_id",), files=(ref,), file_rows=(stop,))
        return arrays.whole(self._slice(axis, start, stop)["job_id"])

    def _slice(self, axis: Axis, start: int, stop: int) -> dict[str, pa.Array | pa.ChunkedArray]:
        if not axis.files:
            first = axis.start + start * axis.step
            return {axis.columns[0]: pa.arange(first, first + (stop - start) * axis.step, axis.step)}
        tables = [
            self._row_group(ref, group).slice(max(0, start - low), stop - max(start, low))
            for ref, group, low, _ in self._row_groups(axis, start, stop)
        ]
        return _columns_of(axis, arrays.stack(tables))

    def _take(self, axis: Axis, rows: pa.Array) -> dict[str, pa.Array | pa.ChunkedArray]:
        import pyarrow.compute as pc

        if not axis.files:
            return {axis.columns[0]: pc.add(pc.multiply(rows, arrays.number(axis.step)), arrays.number(axis.start))}
        distinct = rows.unique().sort()
        values, tables = arrays.view(distinct, "q"), []
        for ref, group, low, high in self._row_groups(axis, values[0], values[-1] + 1):
            if len(here := distinct[bisect_left(values, low) : bisect_left(values, high)]):
                tables.append(self._row_group(ref, group).take(pc.subtract(here, arrays.number(low))))
        return _columns_of(axis, arrays.stack(tables).take(pc.index_in(rows, distinct)))

    def _row_groups(self, axis: Axis, start: int, stop: int) -> Iterator[tuple[FileRef, int, int, int]]:
        """The row groups that hold some of these rows, each with its own range of rows."""
        for ref, rows, end in zip(axis.files, axis.file_rows, accumulate(axis.file_rows), strict=True):
            low = end - rows
            if low < stop and start < end:
                reader = self._reader(ref)
                for group in range(len(reader)):
                    high = low + reader.rows_in(group)
                    if low < stop and start < high:
                        yield ref, group, low, high
                    low = high

    def _reader(self, ref: FileRef) -> ParquetReader:
        if ref["path"] not in self._readers:
            self._readers[ref["path"]] = ParquetReader(self._files, ref)
        return self._readers[ref["path"]]

    def _row_group(self, ref: FileRef, group: int) -> pa.Table:
        key = (ref["path"], group)
        if key in self._cache:
            table = self._cache.pop(key)
        else:
            table = self._reader(ref).read(group)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= _memory_of(self._cache.pop(next(iter(self._cache))))
            self._cached_bytes += _memory_of(table)
        self._cache[key] = table
        return table


def _columns_of(axis: Axis, table: pa.Table) -> dict[str, pa.Array | pa.ChunkedArray]:
    renamed = axis.renamed
    return {renamed.get(name, name): column for name, column in arrays.columns_of(table).items() if name != ROW}


def _memory_of(table: pa.Table) -> int:
    """With its own overhead, since a warm worker reads a tiny table for each round."""
    return int(table.get_total_buffer_size()) + 4096 * int(table.num_columns)


def window_rows(part: Part) -> int:
    return max(1, min(_WINDOW_ROWS, _WINDOW_BYTES // max(1, sum(axis.row_bytes for axis in part.axes))))


def write_id_list(files: Files, path: str, ids: pa.Array) -> FileRef:
    table = arrays.table_of({"job_id": ids, ROW: pa.arange(0, len(ids))})
    return write_parquet(files, path, table.schema, [table])

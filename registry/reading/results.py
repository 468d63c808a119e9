"""Results as the Python values that the calls returned, alone or with their arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.store.arguments import ArgumentReader
from registry.store.format.ids import IdSet
from registry.store.format.records import read_records
from registry.store.format.result_files import ResultFile
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files, side_by_side
from registry.store.storage.objects import Objects
from registry.values import arrays
from registry.values.arrays import columns_of
from registry.values.cells import PLAIN_TAGS
from registry.values.decode import decode
from registry.values.names import ARGUMENT, KEY, RESULT, by_name
from registry.values.results import SHAPE, ResultReader

_WINDOW_ROWS = 1 << 18
_WINDOW_BYTES = 32 << 20
Completed = tuple[dict[str, Any], Any]

_PLAIN_ROWS_AT_ONCE = 8192


def stream_results(
    files: Files, snapshot: Snapshot, jobs: IdSet, order: pa.Array | None, missing: Callable[[int], Any]
) -> Iterator[Any]:
    """`order` lists the ids, if they aren't wanted ascending. `missing` gives the value of a job that isn't done."""
    result_files = snapshot.files_with_results_of(jobs)
    row_bytes = max((result_file.file["size"] // result_file.rows for result_file in result_files), default=0)
    # A key that few results have is small on disk, but takes room in every row once it is read.
    row_bytes = max(row_bytes, 8 * len({name for result_file in result_files for name in result_file.columns}))
    size = max(1, min(_WINDOW_ROWS, _WINDOW_BYTES // (row_bytes + 1)))
    at_once = 1 if any(name.endswith("large") for result_file in result_files for name in result_file.columns) else 8192
    reader = ResultReader(Objects(files).get)
    for start in range(0, len(jobs), size):
        window = jobs.slice(start, start + size) if order is None else IdSet.from_arrow(order[start : start + size])
        ids = window.to_arrow() if order is None else order[start : start + size]
        tables = _read(files, result_files, window)
        if not tables:
            yield from map(missing, ids.to_pylist())
            continue
        table = arrays.stack(tables)
        if not ids.equals(stored := arrays.whole(table["job_id"])):
            table = table.take(pc.index_in(ids, stored))
        for offset in range(0, len(ids), at_once):
            part = table.slice(offset, at_once)
            values = reader.values(part)
            if not part["job_id"].null_count:
                yield from values
                continue
            wanted = ids[offset : offset + at_once].to_pylist()
            for job_id, found, value in zip(wanted, part["job_id"].to_pylist(), values, strict=True):
                yield missing(job_id) if found is None else value


def _read(files: Files, result_files: list[ResultFile], window: IdSet) -> list[pa.Table]:
    def read(result_file: ResultFile) -> list[pa.Table]:
        columns = [
            name for name in result_file.columns if name in ("job_id", SHAPE) or name[:2] in (f"{KEY}-", f"{RESULT}-")
        ]
        return list(read_records(files, result_file, result_file.done & window, columns))

    return [table for tables in side_by_side(read, [p for p in result_files if p.done & window]) for table in tables]


def with_arguments(files: Files, snapshot: Snapshot, jobs: IdSet, default: Any) -> Iterator[Completed]:
    """The arguments and the result of each job, map by map. `default` stands for the result of one that isn't done."""
    reader, get = ArgumentReader(files), Objects(files).get
    for map_ in snapshot.state.maps.values():
        if own := map_.jobs & jobs:
            for ids, table in reader.windows(map_, own):
                results = stream_results(files, snapshot, ids, None, lambda job_id: default)
                yield from zip(_arguments(map_.arguments, table, get), results, strict=True)


def _arguments(names: Sequence[str], table: pa.Table, get: Callable[[str], Any]) -> Iterator[dict[str, Any]]:
    cells = by_name(columns_of(table), ARGUMENT)
    # An object may be large, so it is loaded only when its turn comes.
    is_plain = all(cells[name].keys() <= set(PLAIN_TAGS) for name in names)
    size = _PLAIN_ROWS_AT_ONCE if is_plain else 1
    for start in range(0, len(table), size):
        count = min(size, len(table) - start)
        columns = [
            decode({tag: array.slice(start, count) for tag, array in cells[name].items()}, count, get) for name in names
        ]
        for row in zip(*columns, strict=True) if columns else [()] * count:
            yield dict(zip(names, row, strict=True))

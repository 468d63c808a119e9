"""Putting a table of large values in job order, within bounded memory.

DuckDB counts rows and not their bytes: its sort holds thousands at once, however large they are. So we sort a few
jobs at a time into a local file, and the query reads that.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, cast

import duckdb
import pyarrow as pa

from registry.base.errors import StorageError
from registry.query.quoting import identifier, refuse
from registry.query.session import Session
from registry.query.tables.columns import ValueColumn
from registry.query.tables.views import SqlTable, Views
from registry.store.format.ids import IdSet
from registry.store.format.result_files import result_files_within
from registry.values.names import split_column

BLOCK_BYTES = 16 << 20
_GROWTH = 16
_SMALL_FILES = 128 << 10  # bytes that unpack to 32 MB at the most
_SHORT_TEXT = 256  # bytes a row, on disk
_MOST_SKEW = 64  # a few large rows among very many small ones must not make all blocks tiny


def sort_if_large(session: Session, name: str, table: SqlTable) -> float:
    """Replaces the table's view if its rows may be large, and then returns the bytes to allow for each. Else 0."""
    views = cast(Views, table.selection)
    described = session.run(lambda: session.connection.sql(table.select))
    types = dict(zip(described.columns, described.types, strict=True))
    if not views.jobs or not _may_be_large(views, [column for column in table.values if column.name in types]):
        return 0
    # These fail only if the query uses them.
    refused = {column.name: column.refusal for column in table.values if _is_refused(column, types)}
    stored = ", ".join(identifier(column) for column in types if column not in refused)

    def sorted_rows(jobs: IdSet) -> pa.Table:
        window = f"{table.select} WHERE job_id BETWEEN {jobs.start} AND {jobs.stop - 1}"
        if len(jobs) > 1 or table.order != "job_id":  # one row alone may be too large to sort
            window += f" ORDER BY {table.order}"
        return session.connection.sql(f"SELECT {stored} FROM ({window})").to_arrow_table()

    session.check_files()
    file = _SortedFile(session.scratch_path())
    session.run(lambda: file.write(_windows(views.jobs, sorted_rows)))
    source = f"job_sorted_{name}"
    session.connection.register(source, file)
    shown = {column: f"CAST({identifier(column)} AS {kind})" for column, kind in types.items()}
    shown |= {column: refuse(reason) for column, reason in refused.items()}
    columns = ", ".join(f"{sql} AS {identifier(column)}" for column, sql in shown.items())
    # The offset keeps DuckDB from handing filters to Arrow, which compares in its own way.
    session.view(name, f"SELECT {columns} FROM (FROM {identifier(source)} OFFSET 0)")
    return file.row_bytes


def _is_refused(column: ValueColumn, types: dict[str, Any]) -> bool:
    return column.name in types and not column.is_open and bool(column.refusal)


def _may_be_large(views: Views, columns: list[ValueColumn]) -> bool:
    tags = {split_column(physical).tag for column in columns for physical in column.physical}
    files = [(each.file["size"], each.rows) for each in result_files_within(views.snapshot.result_files, views.jobs)]
    axes = [axis for map_ in views.maps for part in map_.parts for axis in part.axes]
    heavy = {column for axis in axes if axis.row_bytes * len(views.jobs) > BLOCK_BYTES for column in axis.heavy}
    if any(heavy.intersection(column.physical) for column in columns):
        return True
    if sum(size for size, _ in files) <= _SMALL_FILES:
        return False
    if any(":" in tag or tag in ("pickle", "bytes") for tag in tags):
        return True  # their size on disk tells little, since zeros take next to none
    return "str" in tags and any(size > _SHORT_TEXT * rows + _SMALL_FILES for size, rows in files)


def _windows(jobs: IdSet, sorted_rows: Callable[[IdSet], pa.Table]) -> Iterator[pa.Table]:
    """The rows of as many jobs at a time as make a block, to judge by the jobs before them."""
    position, count = 0, 1
    while position < len(jobs):
        window = jobs.slice(position, position + count)
        try:
            rows = sorted_rows(window)
        except duckdb.OutOfMemoryException:
            if len(window) == 1:
                raise
            count = max(1, len(window) // _GROWTH)
            continue
        yield rows
        position += len(window)
        count = max(1, min(_GROWTH * count, BLOCK_BYTES * count // (rows.nbytes + 1)))


class _SortedFile:
    """An Arrow stream that DuckDB can scan any number of times."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.row_bytes = 0.0

    def write(self, tables: Iterator[pa.Table]) -> None:
        first = next(tables)
        rows = size = 0
        widest = 0.0
        try:
            with pa.ipc.new_stream(self._path, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
                    rows, size = rows + len(table), size + table.nbytes
                    widest = max(widest, table.nbytes / max(1, len(table)))
        except OSError as error:
            raise StorageError(
                f"A stage's rows can't be written to {self._path} ({error}). Set TMPDIR to a folder with more room."
            ) from error
        self.row_bytes = min(widest, _MOST_SKEW * size / max(1, rows))

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.ipc.open_stream(pa.OSFile(self._path)).__arrow_c_stream__(requested_schema)

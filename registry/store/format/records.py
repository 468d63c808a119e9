"""Outcome records: one row for each job, with its state and its result together."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from registry.store.buffer import counted_frames
from registry.store.format.documents import document, parse_document
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import ParquetReader, write_parquet
from registry.values import arrays
from registry.values.names import IN_RUNS

ERROR_COLUMNS = ("job_error_kind", "job_error", "job_error_place", "job_traceback")
WARNINGS = "job_warnings"  # a list of "Category: message"; null where the call gave none
EXCEPTION = "job_exception"  # pickled, where it is small
_REQUIRED = ("job_id", "job_started", "job_nanos")  # never null, and quicker to write when Parquet knows it
_RUNS_KEY = b"batchreg.runs"
_SHORTEST_RUN = 32  # rows, on average; shorter runs are stored as columns
_MOST_ROWS_AS_COLUMNS = 4096

Runs = dict[str, list[tuple[int, int]]]  # by column: each value, and how many rows in turn have it


class Records(NamedTuple):
    """As a worker holds them."""

    table: pa.Table
    runs: Runs

    def whole(self) -> pa.Table:
        spelled_out = {name: arrays.runs(*zip(*runs, strict=True)) for name, runs in self.runs.items()}
        return arrays.table_of(arrays.columns_of(self.table) | spelled_out)


def have_long_runs(held: Sequence[Records]) -> bool:
    rows, bursts = sum(len(each.table) for each in held), sum(len(each.runs["job_started"]) for each in held)
    return rows > max(_MOST_ROWS_AS_COLUMNS, _SHORTEST_RUN * bursts)


def write_with_runs(files: Files, path: str, schema: pa.Schema, held: Sequence[Records]) -> FileRef:
    runs = {name: [run for each in held for run in each.runs[name]] for name in held[0].runs}
    schema = pa.schema(field for field in schema if field.name not in runs)
    return write_parquet(files, path, schema, (each.table for each in held), notes={_RUNS_KEY: document(runs)})


def read_runs(files: Files, result_file: ResultFile, reader: ParquetReader | None = None) -> Runs:
    notes = (reader or ParquetReader(files, result_file.file)).metadata.metadata or {}
    runs: Runs = parse_document(notes.get(_RUNS_KEY, b""), files.where(result_file.file["path"]))
    return runs


def _within(runs: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    ends = accumulate(length for _, length in runs)
    cut = ((value, min(end, stop) - max(end - length, start)) for (value, length), end in zip(runs, ends, strict=True))
    return [(value, length) for value, length in cut if length > 0]


def record_schema(schemas: Iterable[pa.Schema], full: Iterable[str] = ()) -> pa.Schema:
    """The columns of all these, with `job_id` first. `full` are further ones that are known to have no nulls."""
    types, required = dict.fromkeys(_REQUIRED, pa.int64()), {*_REQUIRED, *full}
    for schema in schemas:
        types.update(zip(schema.names, schema.types, strict=True))
    return pa.schema([pa.field(name, kind, nullable=name not in required) for name, kind in types.items()])


def read_records(
    files: Files, result_file: ResultFile, jobs: IdSet | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """The records of a result file that count, or those of `jobs` among them, a bounded table at a time."""
    wanted = result_file.jobs if jobs is None else result_file.jobs & jobs
    for table in _tables(files, result_file, wanted, columns):
        if len(kept := table if len(wanted) == result_file.rows else wanted.keep_rows(table)):
            yield kept


def _tables(files: Files, result_file: ResultFile, wanted: IdSet, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    if result_file.frames:
        for frame in counted_frames(files, result_file):
            if frame.result_file and frame.result_file.jobs & wanted:
                table = arrays.from_ipc(frame.records)
                yield table if columns is None else table.select([c for c in columns if c in table.column_names])
        return
    reader = ParquetReader(files, result_file.file)
    names = [name for name in IN_RUNS if result_file.has_runs and (columns is None or name in columns)]
    runs, stop = read_runs(files, result_file, reader) if names else {}, 0
    for group in range(len(reader)):
        start, stop = stop, stop + reader.rows_in(group)
        if wanted & IdSet.span(*reader.id_bounds(group)):
            own = {name: _within(runs[name], start, stop) for name in names if name in runs}
            yield Records(reader.read(group, columns), own).whole()


def schema_and_records(files: Files, result_file: ResultFile) -> tuple[pa.Schema, Iterable[pa.Table]]:
    """For writing a buffer as Parquet. Its frames can each have other columns."""
    if result_file.file["size"] <= 32 << 20:
        tables = list(read_records(files, result_file))
        return record_schema(table.schema for table in tables), tables
    schema = record_schema(table.schema for table in read_records(files, result_file))
    return schema, read_records(files, result_file)


def find_record(
    files: Files, result_files: Iterable[ResultFile], job_id: int, columns: Sequence[str]
) -> dict[str, Any]:
    """Some columns of one job's record; none if it has no record."""
    for result_file in result_files:
        if job_id in result_file.done or job_id in result_file.failed:
            for table in read_records(files, result_file, IdSet.of([job_id]), ["job_id", *columns]):
                return dict(table.to_pylist()[0])
    return {}


class StoredFailure(NamedTuple):
    job_id: int
    kind: str
    error: str
    traceback: str
    exception: bytes | None


def failures_of(files: Files, result_files: Iterable[ResultFile], jobs: IdSet) -> Iterator[StoredFailure]:
    """Of those among `jobs` that have failed."""
    columns = ("job_id", "job_error_kind", "job_error", "job_traceback", EXCEPTION)
    for result_file in result_files:
        if failed := result_file.failed & jobs:
            for table in read_records(files, result_file, failed, columns):
                yield from (StoredFailure(*map(row.get, columns)) for row in table.to_pylist())

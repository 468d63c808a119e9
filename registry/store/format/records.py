"""Outcome records: one row for each job, with its state and its result together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from registry.store.buffer import counted_frames
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.storage.files import Files
from registry.store.storage.parquet import ParquetReader
from registry.values import arrays

ERROR_COLUMNS = ("job_error_kind", "job_error", "job_error_place", "job_traceback")
WARNINGS = "job_warnings"  # a list of "Category: message"; null where the call gave none
EXCEPTION = "job_exception"  # pickled, where it is small
_REQUIRED = ("job_id", "job_started", "job_nanos")  # never null, and quicker to write when Parquet knows it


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
    for group in range(len(reader)):
        if wanted & IdSet.span(*reader.id_bounds(group)):
            yield reader.read(group, columns)


def schema_and_records(
    files: Files, result_file: ResultFile, jobs: IdSet | None = None
) -> tuple[pa.Schema, Iterable[pa.Table]]:
    """For rewriting a result file. The frames of a buffer can each have other columns."""
    if result_file.file["size"] <= 32 << 20:
        tables = list(read_records(files, result_file, jobs))
        return record_schema(table.schema for table in tables), tables
    schemas = (table.schema for table in read_records(files, result_file, jobs))
    schema = record_schema(schemas if result_file.frames else [ParquetReader(files, result_file.file).schema])
    return schema, read_records(files, result_file, jobs)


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

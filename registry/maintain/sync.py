"""`sync`: many small files of outcomes become a few large ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import pyarrow as pa

from registry.base.units import show_bytes, show_count
from registry.dispatch.closing import close
from registry.maintain.summary import Progress, Summary
from registry.store.format import layout
from registry.store.format.commits import SyncCommit
from registry.store.format.documents import document, read_document
from registry.store.format.ids import IdSet
from registry.store.format.records import read_records, record_schema
from registry.store.format.result_files import ResultFile, jobs_of, result_files_within
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.storage.files import FileRef, Files, random_name, side_by_side
from registry.store.storage.parquet import write_parquet
from registry.store.store import Store
from registry.values import arrays
from registry.values.names import MAX_COLUMNS, lacks_fields

TARGET_BYTES = 512 << 20
_SMALL_ROWS, _SMALL_BYTES = 1 << 16, 1 << 20  # of a result file that is read ahead, beside others


def by_target(result_files: Sequence[ResultFile]) -> Iterator[list[ResultFile]]:
    """Those that go into one file: of one map and version, in job order, and bounded in bytes and columns."""
    sources: list[ResultFile] = []
    size, columns = 0, set[str]()
    for result_file in sorted(result_files, key=lambda each: (_shared_facts(each), each.jobs.start)):
        size, columns = size + result_file.file["size"], columns | result_file.columns.keys()
        is_full = size > TARGET_BYTES or len(columns) > 3 * MAX_COLUMNS
        if sources and (is_full or _shared_facts(result_file) != _shared_facts(sources[0])):
            yield sources
            sources, size, columns = [], result_file.file["size"], set(result_file.columns)
        sources.append(result_file)
    if sources:
        yield sources


def _shared_facts(result_file: ResultFile) -> tuple[object, ...]:
    """What the log says of a whole file, and must stay true of each of its records."""
    kinds = result_file.has_warnings_recorded, result_file.ran_once, lacks_fields(result_file.columns)
    return result_file.map, result_file.version, *kinds


def rewrite(
    source: Files,
    result_files: Sequence[ResultFile],
    target: Files,
    map_number: int,
    advance: Callable[[int], object],
    renumber: Callable[[pa.Table], pa.Table] = lambda table: table,
) -> ResultFile:
    """One pass finds the columns that are in use and meets any damage; only then does another write."""
    done, failed, values, schemas = [], [], dict[str, int](), {}
    for table in map(renumber, _records(source, result_files, advance)):
        has_failed = "job_error_kind" in table.column_names and table["job_error_kind"].is_valid()
        failed.append(IdSet.from_arrow(table["job_id"].filter(has_failed)) if has_failed is not False else IdSet())
        done.append(IdSet.from_arrow(table["job_id"]) - failed[-1])
        for field, column in zip(table.schema, table.columns, strict=True):
            if count := len(column) - column.null_count:
                values[field.name], schemas[field.name] = values.get(field.name, 0) + count, field
    schema = record_schema([pa.schema(schemas.values())])
    tables = map(renumber, _records(source, result_files, lambda size: None))
    all_done, all_failed = IdSet.union(done), IdSet.union(failed)
    bare = (replace(each, done=IdSet(), failed=IdSet(), columns={}, objects=()) for each in result_files)
    return replace(
        reduce(ResultFile.followed_by, bare),
        map=map_number,
        origin=random_name(),
        file=write_parquet(target, layout.new_results_file(map_number), schema, tables),
        frames=0,
        has_runs=False,
        host=None,
        chunk=None,
        rows=len(all_done) + len(all_failed),
        done=all_done,
        failed=all_failed,
        columns={name: count == len(all_done) for name, count in values.items()},
        objects=tuple(dict.fromkeys(name for result_file in result_files for name in result_file.objects)),
        seconds=sum(result_file.seconds * len(result_file.jobs) / result_file.rows for result_file in result_files),
    )


def _records(files: Files, result_files: Sequence[ResultFile], advance: Callable[[int], object]) -> Iterator[pa.Table]:
    def read_ahead(result_file: ResultFile) -> Iterable[pa.Table]:
        if result_file.rows <= _SMALL_ROWS and result_file.file["size"] <= _SMALL_BYTES:
            return list(read_records(files, result_file))
        if not result_file.frames:
            files.check(result_file.file)  # page checksums don't cover the footer
        return read_records(files, result_file)

    for start in range(0, len(result_files), 16):
        some = result_files[start : start + 16]
        for result_file, tables in zip(some, side_by_side(read_ahead, some), strict=True):
            for table in tables:
                if result_file.host is not None:
                    table = table.append_column("job_host", pa.repeat(arrays.texts([result_file.host])[0], len(table)))
                if result_file.chunk is not None:
                    table = table.append_column("job_chunk", arrays.runs([result_file.chunk], [len(table)]))
                yield table
            advance(result_file.file["size"])


def sync(store: Store, progress: Progress, *, dry_run: bool = False) -> Summary:
    if not dry_run:
        store.check_writable("sync")
        snapshot = store.snapshot()
        for key, run in snapshot.runs.items():
            if not run.left(snapshot.state):
                close(store, key)
    snapshot = store.snapshot()
    work = [sources for sources in by_target(_untidy(snapshot)) if len(sources) > 1 or not _is_merged(sources[0])]
    result_files = [result_file for sources in work for result_file in sources]
    size, jobs = sum(result_file.file["size"] for result_file in result_files), len(jobs_of(result_files))
    if not work:
        return Summary("Nothing to merge.")
    what = f"{show_count(len(result_files), 'file')} ({show_bytes(size)}, {show_count(jobs, 'job')}) into {len(work):,}"
    if dry_run:
        return Summary(f"Would merge {what}.", len(result_files), size, jobs)
    with progress("sync", size) as advance:
        merged = [rewrite(store.files, sources, store.files, sources[0].map, advance) for sources in work]
    old_histories, history = _merge_histories(store.files, snapshot.state)

    def decide(now: Snapshot) -> tuple[SyncCommit | None, None]:
        # A job that was reset or merged by another meanwhile no longer counts in its old file, so not in ours either.
        counting: dict[str, IdSet] = {}
        for each in now.result_files:  # a file is there twice if part of it was set aside, and has come back
            counting[each.file["path"]] = counting.get(each.file["path"], IdSet()) | each.jobs
        kept: list[ResultFile] = []
        for sources, result_file in zip(work, merged, strict=True):
            kept += result_files_within(
                [result_file], IdSet.union(counting.get(old.file["path"], IdSet()) & old.jobs for old in sources)
            )
        histories = None
        if history and all(ref in now.state.histories for ref in old_histories):
            histories = (history, *(ref for ref in now.state.histories if ref not in old_histories))
        return SyncCommit(tuple(kept), now.maybe_started & jobs_of(kept), histories) if kept else None, None

    store.transact(decide, since=snapshot.state.number)
    return Summary(f"Merged {what}. `clean` deletes the old ones.", len(result_files), size, jobs)


def _untidy(snapshot: Snapshot) -> list[ResultFile]:
    """All that no worker is adding to, but for files that are large enough already."""
    growing = {buffer.path for run in snapshot.runs.values() for buffer in run.buffers.values()}
    return [
        result_file
        for result_file in snapshot.result_files
        if result_file.file["path"] not in growing
        and not (_is_merged(result_file) and result_file.file["size"] > TARGET_BYTES // 4)
    ]


def _is_merged(result_file: ResultFile) -> bool:
    return result_file.host is None and result_file.chunk is None and result_file.is_whole


def _merge_histories(files: Files, state: State) -> tuple[list[FileRef], FileRef | None]:
    small = [ref for ref in state.histories if ref["size"] < 1 << 20][:64]
    if len(small) < 2:
        return [], None
    histories = []
    for ref in small:
        with files.needed(ref["path"]):
            histories += read_document(files, ref["path"])
    return small, files.receive(layout.new_history_file(), [document(histories)])

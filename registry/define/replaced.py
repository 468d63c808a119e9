"""Rows that leave a map because a call has replaced them. Each function gives jobs that the call did not name."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from registry.define.call_rows import CallRows
from registry.define.matching import find_twins, row_keys
from registry.define.stored_rows import JobRows
from registry.freezing import pickles
from registry.store.format.commits import MapCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map
from registry.values import arrays
from registry.values.names import ARGUMENT, EXACT, by_name, has_order, parse_column


def with_edited_code(rows: CallRows, map_: Map, others: IdSet) -> dict[str, IdSet]:
    """By its name: the jobs that hold a function or class which these rows hold only in another version."""
    given: dict[tuple[str, str], set[bytes]] = {}
    for axis in rows.axes:
        for _, column in _pickles(JobRows.of(rows.files, [axis], axis.rows)):
            for module, name, digest in rows.named_code:
                if pc.match_substring(column.cast(pa.large_binary()), digest).true_count:
                    given.setdefault((module, name), set()).add(digest)
    if not given:
        return {}
    found: dict[str, list[int]] = {}
    for ids, column in _pickles(JobRows(rows.store.files, map_.parts, others)):
        for (module, name), digests in given.items():
            is_suspect = pc.match_substring(column, name.encode())
            for digest in digests:
                is_suspect = pc.and_not(is_suspect, pc.match_substring(column, digest))
            suspects = column.filter(is_suspect).unique().to_pylist()
            holding = [data for data in suspects if any(each[:2] == (module, name) for each in pickles.code_in(data))]
            found.setdefault(name, []).extend(ids.filter(pc.is_in(column, arrays.binaries(holding))).to_pylist())
    return {name: IdSet.of(ids) for name, ids in found.items() if ids}


def _pickles(rows: JobRows) -> Iterator[tuple[pa.Array, pa.Array]]:
    def holds_objects(column: str) -> bool:
        return (parsed := parse_column(column)) is not None and parsed.tag in ("pickle", EXACT)

    parts = [part for part in rows.parts if any(map(holds_objects, part.columns))]
    for table in JobRows(rows.files, parts, rows.jobs).tables():
        for name in filter(holds_objects, table.column_names):
            yield arrays.whole(table["job_id"]), arrays.whole(table[name])


def in_another_order(rows: CallRows, map_: Map, others: IdSet) -> IdSet:
    """The jobs that are one of these rows, but for the order of a dict."""
    if not any(has_order(axis.columns) for axis in rows.axes):
        return IdSet()
    return find_twins(rows.numbered, rows.store.files, replace(map_, jobs=map_.all_jobs), others, rows.config)


def with_other_values(rows: CallRows, map_: Map, others: IdSet) -> IdSet:
    """The jobs that the code can't be called for, since it is no longer given an argument in which they differ."""
    old = JobRows(rows.store.files, map_.parts, others)
    return IdSet.union(_lacking(rows, axis, old) for axis in rows.axes[-len(rows.filled) :])


def with_sheets(
    commit: MapCommit, rows: CallRows, map_: Map, sheets: Mapping[str, Axis], named: IdSet, others: IdSet
) -> tuple[MapCommit, dict[str, IdSet]]:
    """Notes which jobs these parameter files give. Also returns, by file, those that only it gave and now lacks."""
    origins, lacking = {}, {}
    # The same wherever the script is started, and in a copy of the project.
    start = os.path.realpath(rows.store.files.folder or ".")
    names = {path: os.path.relpath(os.path.realpath(path), start) for path in sheets}
    elsewhere = IdSet.union(jobs for name, jobs in map_.origins.items() if name not in names.values())
    for path, axis in sheets.items():
        given = map_.origins.get(names[path], IdSet())
        if (gone := given & others) and len(rows.axes) > 1:
            gone = _lacking(rows, axis, JobRows(rows.store.files, map_.parts, gone))
        lacking[path] = gone - elsewhere
        if (now := (given - gone) | named) != given:
            origins[names[path]] = now
    if not map_.origins and map_.tells_order and map_.all_jobs:  # of an older map, we can't tell what gave its rows
        origins[""] = map_.all_jobs
    return replace(commit, origins=origins or None), lacking


def _lacking(rows: CallRows, axis: Axis, old: JobRows) -> IdSet:
    """The jobs that are in no row of one axis, going by its own columns."""
    names = list(by_name(dict.fromkeys(axis.columns), ARGUMENT))

    def keys(tables: Iterable[pa.Table]) -> Iterator[tuple[object, int]]:
        for table in tables:
            yield from zip(row_keys(_only(table, names)), table["job_id"].to_pylist(), strict=True)

    there = {key for key, _ in keys(JobRows.of(rows.files, [axis], axis.rows).tables())}
    if not there:
        return old.jobs
    return IdSet.of(job_id for key, job_id in keys(old.tables()) if key not in there)


def _only(table: pa.Table, names: Sequence[str]) -> pa.Table:
    return table.select(
        [each for each in table.column_names if (parsed := parse_column(each)) and parsed.name in names]
    )

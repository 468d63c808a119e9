"""SQL that reads outcome records, whatever their layout.

A record may repeat its arguments or leave them to its part, and its times may be columns or runs. Either costs a join,
so a query says which of them it needs, and gets no others.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from registry.query.quoting import identifier, text
from registry.query.session import Session
from registry.query.tables import sources
from registry.query.tables.sources import is_visible, union
from registry.store.format.maps import Map, Part
from registry.store.format.result_files import ResultFile, jobs_of
from registry.store.storage.files import side_by_side
from registry.values.names import IN_RUNS, is_argument, split_column

_MOST_SCANS = 32
_MOST_PARTS = 8  # each reads the files that have some of its jobs, so more parts share one join
_BLOCK_BITS = 8  # runs are joined by blocks of rows, since a join on ranges alone would sort the records


class Wanted(NamedTuple):
    arguments: frozenset[str] = frozenset()  # by name
    in_runs: tuple[str, ...] = ()  # those of IN_RUNS
    origins: bool = False  # each record's host and version


class _Located(NamedTuple):
    result_file: ResultFile
    path: str


class MapRecords:
    """The records that count in some result files of one map."""

    def __init__(self, session: Session, map_: Map, result_files: Sequence[ResultFile]) -> None:
        self._session, self._map = session, map_
        sealed = [each for each in result_files if not each.frames]
        session.fetch(each.file for each in sealed)
        located = side_by_side(lambda each: _locate(session, each), [each for each in result_files if each.frames])
        located += [_Located(each, session.path_of(each.file)) for each in sealed]
        if former := map_.shape.former_names:
            located = [_Located(_without_arguments(result_file, former), path) for result_file, path in located]
        self._located = sorted(located, key=lambda each: each.result_file.jobs.start)
        self._jobs = jobs_of(result_files)

    def select(self, wanted: Wanted) -> str:
        session, result_files = self._session, [each.result_file for each in self._located]
        names = wanted.arguments.intersection(self._map.arguments)
        lacking = _lacking(session, names, result_files, lambda: self._rows(self._located, Wanted(names)))
        repeated = wanted._replace(arguments=names - lacking)
        parts = [part for part in self._map.parts if part.jobs & self._jobs] if lacking else []

        def is_joined(column: str) -> bool:
            return is_visible(column) and split_column(column).name in lacking

        axes = (axis for part in parts for axis in part.axes if any(map(is_joined, axis.columns)))
        session.fetch(ref for axis in axes for ref in axis.files)
        if not parts:
            select = self._rows(self._located, repeated)
        elif len(parts) > _MOST_PARTS or all(map(sources.is_list, parts)):
            given = union([sources.part_rows(session, part, part.jobs & self._jobs, is_joined) for part in parts])
            select = f"FROM ({self._rows(self._located, repeated)}) LEFT JOIN ({given}) USING (job_id)"
        else:
            select = union([sources.joined_to_axes(session, p, self._rows_of(p, repeated), is_joined) for p in parts])
        return f"SELECT *, {text(self._map.name)} AS job_map FROM ({select})"

    def _rows_of(self, part: Part, wanted: Wanted) -> str:
        located = [each for each in self._located if each.result_file.jobs & part.jobs]
        rows = self._rows(located, wanted)
        has_others = any(each.result_file.jobs - part.jobs for each in located)
        return f"FROM ({rows}) WHERE {self._session.among(part.jobs)}" if has_others else rows

    def _rows(self, located: Sequence[_Located], wanted: Wanted) -> str:
        """With those of the wanted arguments that the records have."""
        # Files with the same columns share a scan, which then has to open only one of them to bind.
        by_name = len({frozenset(each.result_file.columns) for each in located}) > _MOST_SCANS
        scans: dict[object, list[_Located]] = {}
        for each in located:
            result_file = each.result_file
            key = (
                by_name or frozenset(result_file.columns),
                result_file.version,
                result_file.chunk is None,
                result_file.host is None,
                result_file.has_runs,
                result_file.is_whole or result_file.origin,
            )
            scans.setdefault(key, []).append(each)
        return union([self._scan(scan, wanted, by_name=by_name) for scan in scans.values()])

    def _scan(self, scan: list[_Located], wanted: Wanted, *, by_name: bool) -> str:
        def is_read(column: str) -> bool:
            if is_argument(column):
                return is_visible(column) and split_column(column).name in wanted.arguments
            return column not in IN_RUNS or column in wanted.in_runs

        session, result_files = self._session, [each.result_file for each in scan]
        first = result_files[0]
        names = list(filter(is_read, dict.fromkeys(name for each in result_files for name in each.columns)))
        columns = [f"{identifier(name)} AS {identifier(sources.as_read(self._map, name))}" for name in names]
        if wanted.origins:
            columns.append(f"{text(first.version)} AS job_version")
            if first.host is not None:
                columns.append(f"{_of_file(text(each.host or '') for each in result_files)} AS job_host")
        if "job_chunk" in wanted.in_runs and first.chunk is not None:
            columns.append(f"{_of_file(str(each.chunk) for each in result_files)}::BIGINT AS job_chunk")
        source = f"{session.scan([each.path for each in scan], by_name=by_name)} AS job_file"
        if first.has_runs and (in_runs := [name for name in names if name in IN_RUNS]):
            source += _joins_of_runs(session, result_files, in_runs)
        where = "" if first.is_whole else f" WHERE {session.among(jobs_of(result_files))}"
        return f"SELECT {', '.join(columns)} FROM {source}{where}"


def _of_file(values: Iterable[str]) -> str:
    return f"[{', '.join(values)}][job_file.file_index::INTEGER + 1]"


def _joins_of_runs(session: Session, result_files: Sequence[ResultFile], names: Sequence[str]) -> str:
    from registry.store.format.records import read_runs
    from registry.values import arrays

    by_file, joins = side_by_side(lambda each: read_runs(session.files, each), result_files), ""
    for name in names:
        tables = []
        for position, runs in enumerate(by_file):
            values, lengths = zip(*runs[name], strict=True)
            bounds = list(accumulate(lengths, initial=0))
            columns = {"file": [position] * len(values), "start": bounds[:-1], "stop": bounds[1:], name: values}
            tables.append(arrays.table_of({key: arrays.integers(column) for key, column in columns.items()}))
        blocks = f"unnest(range(start >> {_BLOCK_BITS}, ((stop - 1) >> {_BLOCK_BITS}) + 1)) AS block"
        alias, row = f"{name}_runs", "job_file.file_row_number"
        joins += (
            f" JOIN (SELECT *, {blocks} FROM {session.scan([session.spool(tables[0].schema, tables)])}) AS {alias}"
            f" ON {alias}.file = job_file.file_index::BIGINT AND {alias}.block = {row} >> {_BLOCK_BITS}"
            f" AND {alias}.start <= {row} AND {row} < {alias}.stop"
        )
    return joins


def _without_arguments(result_file: ResultFile, names: Sequence[str]) -> ResultFile:
    """Under a name that has been another argument's, a record may hold either. So those are read from the parts."""
    unsure = {column for column in result_file.columns if is_argument(column) and split_column(column).name in names}
    return replace(
        result_file, columns={name: full for name, full in result_file.columns.items() if name not in unsure}
    )


def _lacking(
    session: Session, names: Iterable[str], result_files: Sequence[ResultFile], rows: Callable[[], str]
) -> set[str]:
    """Those of these arguments that some record does not repeat."""
    columns: dict[str, list[str]] = {name: [] for name in names}
    for column in dict.fromkeys(column for result_file in result_files for column in result_file.columns):
        if is_argument(column) and is_visible(column) and split_column(column).name in columns:
            columns[split_column(column).name].append(column)
    lacking, unsure = set(), []
    for name, own in columns.items():
        if any(result_file.columns.keys().isdisjoint(own) for result_file in result_files):
            lacking.add(name)
        elif any(each.failed or not any(map(each.columns.get, own)) for each in result_files):
            unsure.append(name)  # a file tells only of single columns, and only for its done jobs
    if unsure:
        gaps = (" AND ".join(f"{identifier(column)} IS NULL" for column in columns[name]) for name in unsure)
        (found,) = session.probe(f"SELECT {', '.join(f'bool_or({gap})' for gap in gaps)} FROM ({rows()})")
        lacking.update(name for name, has_gap in zip(unsure, found, strict=True) if has_gap)
    return lacking


def _locate(session: Session, result_file: ResultFile) -> _Located:
    """DuckDB can't read a buffer, so what counts of one is written out here as Parquet."""
    from registry.store.format.records import schema_and_records

    schema, tables = schema_and_records(session.files, result_file)
    columns = {name: result_file.columns.get(name, False) for name in schema.names}
    return _Located(replace(result_file, rows=len(result_file.jobs), columns=columns), session.spool(schema, tables))

"""SQL that reads the physical columns: arguments from the parts, and outcomes from the result files."""

from collections.abc import Sequence
from dataclasses import replace

from registry.query.quoting import identifier, text
from registry.query.session import Session
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Part
from registry.store.format.result_files import ResultFile, jobs_of
from registry.store.storage.files import side_by_side
from registry.values.names import ARGUMENT, FRAME, KEY, column_name, is_fields, is_hidden, parse_column, split_column

RENAMED = "\0\0"
_MOST_SCANS = 32


def is_visible(column: str) -> bool:
    parsed = parse_column(column)
    return parsed is not None and not is_hidden(parsed.tag)


def is_in_rows(column: str) -> bool:
    """Records don't repeat the hidden columns of arguments, so those are looked up by the queries that need them."""
    return not column.startswith(f"{ARGUMENT}-") or is_visible(column)


def as_read(map_: Map, column: str) -> str:
    """A key that can't have its own name in SQL is read under another, which RENAMED tells from any real key."""
    parsed = parse_column(column)
    if parsed and parsed.role in (KEY, FRAME):
        name = parsed.name
        if name in map_.arguments or name.lower().startswith("job_") or not name:
            return column_name(parsed.role, f"{RENAMED}result_{name}", parsed.tag)
    return column


def as_stored(column: str) -> str:
    """Undoes `as_read`."""
    role, name, tag = split_column(column)
    return column_name(role, name.removeprefix(f"{RENAMED}result_"), tag)


def union(selects: Sequence[str]) -> str:
    if len(selects) > 64:  # DuckDB limits how deep an expression goes
        return union([f"FROM ({union(selects[start : start + 64])})" for start in range(0, len(selects), 64)])
    return "\nUNION ALL BY NAME\n".join(f"({select})" for select in selects)


def arguments(session: Session, map_: Map, jobs: IdSet, *, with_hidden: bool = False) -> list[str]:
    """A SELECT of `job_id` and the argument columns for each part that has some of these jobs."""
    parts = [part for part in map_.parts if part.jobs & jobs]
    session.fetch(ref for part in parts for axis in part.axes for ref in axis.files)
    return [_part(session, part, part.jobs & jobs, with_hidden=with_hidden) for part in parts]


def _part(session: Session, part: Part, jobs: IdSet, *, with_hidden: bool) -> str:
    def is_read(column: str) -> bool:
        return is_visible(column) or (with_hidden and parse_column(column) is not None and not is_fields(column))

    columns, joins = [], []
    source = f"(SELECT range AS job_id FROM range({jobs.start}, {jobs.stop}))"
    for number, (axis, stride) in enumerate(zip(part.axes, part.strides(), strict=True)):
        row = f"(job_id - {part.first}) // {stride} % {axis.rows}"
        if not axis.files:
            columns.append(f"{axis.start} + {row} * {axis.step} AS {identifier(axis.columns[0])}")
            continue
        columns += [identifier(column) for column in axis.columns if is_read(column)]
        scan = axis_scan(session, axis)
        if len(part.axes) == 1:
            source = f"(SELECT job_row + {part.first} AS job_id, * FROM {scan})"
        else:
            joins.append(f" JOIN {scan} AS axis{number} ON axis{number}.job_row = {row}")
    return f"SELECT {', '.join(['job_id', *columns])} FROM {source}{''.join(joins)} WHERE {session.among(jobs)}"


def axis_scan(session: Session, axis: Axis) -> str:
    scan = session.scan([session.path_of(ref) for ref in axis.files], by_name=True)
    renames = ", ".join(f"{identifier(old)} AS {identifier(new)}" for old, new in axis.renamed.items())
    return f"(SELECT * RENAME ({renames}) FROM {scan})" if renames else scan


def records(session: Session, map_: Map, result_files: Sequence[ResultFile], *, origins: bool) -> str:
    """The records that count in one map's result files. `origins` adds the host, chunk and version of each."""
    session.fetch(result_file.file for result_file in result_files if not result_file.frames)
    located = side_by_side(
        lambda result_file: _locate(session, result_file),
        [result_file for result_file in result_files if result_file.frames],
    )
    located += [
        (result_file, session.path_of(result_file.file)) for result_file in result_files if not result_file.frames
    ]
    if former := map_.shape.former_names:
        located = [(_without_arguments(result_file, former), path) for result_file, path in located]
    located.sort(key=lambda entry: entry[0].jobs.start)
    # Files with the same columns share a scan, which then has to open only one of them to bind.
    by_name = len({frozenset(result_file.columns) for result_file, _ in located}) > _MOST_SCANS
    scans: dict[object, list[tuple[ResultFile, str]]] = {}
    for result_file, path in located:
        key = (
            by_name or frozenset(result_file.columns),
            result_file.version,
            result_file.chunk is None,
            result_file.host is None,
            result_file.is_whole or result_file.origin,
        )
        scans.setdefault(key, []).append((result_file, path))

    def rows_without(skipped: set[str]) -> str:
        return union([_scan(session, map_, scan, skipped, by_name=by_name, origins=origins) for scan in scans.values()])

    jobs = jobs_of(result_files)
    lacking = _lacking(session, map_, [result_file for result_file, _ in located], rows_without(set()))
    stored = dict.fromkeys(column for part in map_.parts if part.jobs & jobs for column in part.columns)
    joined = [column for column in stored if is_visible(column) and split_column(column).name in lacking]
    select = rows_without(set(joined))
    if joined:
        parts = f"SELECT job_id, {', '.join(map(identifier, joined))} FROM ({union(arguments(session, map_, jobs))})"
        select = f"FROM ({select}) LEFT JOIN ({parts}) USING (job_id)"
    return f"SELECT *, {text(map_.name)} AS job_map FROM ({select})"


def _without_arguments(result_file: ResultFile, names: Sequence[str]) -> ResultFile:
    """Under a name that has been another argument's, a record may hold either. So those are read from the parts."""
    unsure = {
        column
        for column in result_file.columns
        if column.startswith(f"{ARGUMENT}-") and split_column(column).name in names
    }
    return replace(
        result_file, columns={name: full for name, full in result_file.columns.items() if name not in unsure}
    )


def _lacking(session: Session, map_: Map, result_files: Sequence[ResultFile], rows: str) -> set[str]:
    """The arguments that some record does not repeat, since they were heavy in the map as it was at the time."""
    columns: dict[str, list[str]] = {name: [] for name in map_.arguments}
    for column in dict.fromkeys(column for result_file in result_files for column in result_file.columns):
        if column.startswith(f"{ARGUMENT}-") and is_visible(column):
            columns.setdefault(split_column(column).name, []).append(column)
    lacking, unsure = set(), []
    for name, own in columns.items():
        if any(result_file.columns.keys().isdisjoint(own) for result_file in result_files):
            lacking.add(name)
        elif any(each.failed or not any(map(each.columns.get, own)) for each in result_files):
            unsure.append(name)  # a file tells only of single columns, and only for its done jobs
    if unsure:
        gaps = (" AND ".join(f"{identifier(column)} IS NULL" for column in columns[name]) for name in unsure)
        (found,) = session.probe(f"SELECT {', '.join(f'bool_or({gap})' for gap in gaps)} FROM ({rows})")
        lacking.update(name for name, has_gap in zip(unsure, found, strict=True) if has_gap)
    return lacking


def _locate(session: Session, result_file: ResultFile) -> tuple[ResultFile, str]:
    """DuckDB can't read a buffer, so what counts of one is written out here as Parquet."""
    from registry.store.format.records import schema_and_records

    schema, tables = schema_and_records(session.files, result_file)
    columns = {name: result_file.columns.get(name, False) for name in schema.names}
    return replace(result_file, rows=len(result_file.jobs), columns=columns), session.spool(schema, tables)


def _scan(
    session: Session, map_: Map, scan: list[tuple[ResultFile, str]], skipped: set[str], *, by_name: bool, origins: bool
) -> str:
    result_files = [result_file for result_file, _ in scan]
    names = dict.fromkeys(name for result_file in result_files for name in result_file.columns if name not in skipped)
    read = filter(is_in_rows, names)
    columns = [f"{identifier(name)} AS {identifier(as_read(map_, name))}" for name in read]
    if origins:
        columns.append(f"{text(result_files[0].version)} AS job_version")
        if result_files[0].host is not None:
            columns.append(
                f"[{', '.join(text(p.host or '') for p in result_files)}][file_index::INTEGER + 1] AS job_host"
            )
        if result_files[0].chunk is not None:
            columns.append(
                f"[{', '.join(str(p.chunk) for p in result_files)}][file_index::INTEGER + 1]::BIGINT AS job_chunk"
            )
    where = "" if result_files[0].is_whole else f" WHERE {session.among(jobs_of(result_files))}"
    return f"SELECT {', '.join(columns)} FROM {session.scan([path for _, path in scan], by_name=by_name)}{where}"

"""SQL that reads the physical columns of arguments from their parts, and the names that columns are read under."""

from collections.abc import Callable, Sequence

from registry.query.quoting import identifier
from registry.query.session import Session
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Part
from registry.values.names import (
    FRAME,
    KEY,
    column_name,
    is_argument,
    is_fields,
    is_hidden,
    parse_column,
    split_column,
)

RENAMED = "\0\0"


def is_visible(column: str) -> bool:
    parsed = parse_column(column)
    return parsed is not None and not is_hidden(parsed.tag)


def is_in_rows(column: str) -> bool:
    """Records don't repeat the hidden columns of arguments, so those are looked up by the queries that need them."""
    return not is_argument(column) or is_visible(column)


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

    def is_read(column: str) -> bool:
        return is_visible(column) or (with_hidden and parse_column(column) is not None and not is_fields(column))

    parts = [part for part in map_.parts if part.jobs & jobs]
    session.fetch(ref for part in parts for axis in part.axes for ref in axis.files)
    return [part_rows(session, part, part.jobs & jobs, is_read) for part in parts]


def part_rows(session: Session, part: Part, jobs: IdSet, is_read: Callable[[str], bool]) -> str:
    if is_list(part):
        columns = ", ".join(["job_id", *(identifier(column) for column in part.columns if is_read(column))])
        rows = f"SELECT job_row + {part.first} AS job_id, * FROM {axis_scan(session, part.axes[0])}"
        return f"SELECT {columns} FROM ({rows}) WHERE {session.among(jobs)}"
    ids = f"SELECT range AS job_id FROM range({jobs.start}, {jobs.stop}) WHERE {session.among(jobs)}"
    return joined_to_axes(session, part, ids, is_read)


def is_list(part: Part) -> bool:
    return len(part.axes) == 1 and bool(part.axes[0].files)


def joined_to_axes(session: Session, part: Part, rows: str, is_read: Callable[[str], bool]) -> str:
    """Rows of a part's jobs, with the columns that their ids tell. Only the axes that have those are read."""
    columns, joins = ["job_rows_of_part.*"], []
    for number, (axis, stride) in enumerate(zip(part.axes, part.strides(), strict=True)):
        row = f"(job_id - {part.first})"
        row += f" // {stride}" if stride > 1 else ""
        row += f" % {axis.rows}" if number else ""
        wanted = [identifier(column) for column in axis.columns if is_read(column)]
        if wanted and axis.files:
            columns += [f"axis{number}.{column}" for column in wanted]
            joins.append(f" JOIN {axis_scan(session, axis)} AS axis{number} ON axis{number}.job_row = {row}")
        elif wanted:
            columns.append(f"{axis.start} + {row} * {axis.step} AS {wanted[0]}")
    return f"SELECT {', '.join(columns)} FROM ({rows}) AS job_rows_of_part{''.join(joins)}"


def axis_scan(session: Session, axis: Axis) -> str:
    scan = session.scan([session.path_of(ref) for ref in axis.files], by_name=True)
    renames = ", ".join(f"{identifier(old)} AS {identifier(new)}" for old, new in axis.renamed.items())
    return f"(SELECT * RENAME ({renames}) FROM {scan})" if renames else scan

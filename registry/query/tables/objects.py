"""The distinct objects among a map's arguments, each found by its identity."""

from collections.abc import Iterable, Iterator, Sequence

from registry.query.quoting import identifier
from registry.query.session import Session
from registry.query.tables import sources
from registry.store.format.maps import Axis, Map
from registry.values.names import ARGUMENT, FIELDS, IDENTITY, NOTES, column_name


def field_columns(maps: Iterable[Map], argument: str) -> list[str]:
    prefix = column_name(ARGUMENT, argument, FIELDS)
    return list(dict.fromkeys(name for axis in _axes(maps) for name in axis.columns if name.startswith(prefix)))


def fields_table(session: Session, maps: Sequence[Map], argument: str, rows: str) -> str:
    """A table of the objects in `rows`, with their fields, whichever `map` call stored those."""
    key, outline, notes, pickle, large = (
        identifier(column_name(ARGUMENT, argument, tag)) for tag in (IDENTITY, FIELDS, NOTES, "pickle", "large")
    )
    stored = [f"SELECT NULL::BLOB AS {key}, NULL::VARCHAR AS {outline}, NULL::VARCHAR AS {notes} WHERE false"]
    for axis in _axes(maps):
        if columns := [name for name in field_columns(maps, argument) if name in axis.columns]:
            stored.append(f"SELECT {key}, {', '.join(map(identifier, columns))} FROM {_scan(session, axis)}")
    rows = sources.union([f"SELECT NULL::BLOB AS {pickle}, NULL::VARCHAR AS {large} WHERE false", rows])
    objects = f"SELECT {key}, min(job_id) AS job_id FROM ({rows}) WHERE {pickle} IS NOT NULL OR {large} IS NOT NULL"
    # Rather those with notes. DISTINCT ON and row_number() would turn -0.0 in a list into 0.0.
    first = f"lag(1) OVER (PARTITION BY {key} ORDER BY {notes} IS NULL) IS NULL"
    known = f"FROM ({sources.union(stored)}) WHERE {outline} IS NOT NULL QUALIFY {first}"
    return session.keep(f"FROM ({objects} GROUP BY 1) LEFT JOIN ({known}) USING ({key})")


def first_pickles(session: Session, arguments: Iterable[tuple[Map, str]]) -> str | None:
    """Equal objects can have different pickles. For those that do, a table of the one that was stored first."""
    selects = []
    for map_, argument in arguments:
        key, pickle = (column_name(ARGUMENT, argument, tag) for tag in (IDENTITY, "pickle"))
        selects += [
            f"SELECT {identifier(key)} AS job_identity, {identifier(pickle)} AS job_pickle, "
            f"{part.first} + job_row AS job_rank FROM {_scan(session, axis)} WHERE job_pickle IS NOT NULL"
            for part in map_.parts
            for axis in part.axes
            if pickle in axis.columns
        ]
    if not selects:
        return None
    stored = f"({sources.union(selects)})"
    varying = session.keep(
        f"SELECT job_identity FROM {stored} GROUP BY 1 HAVING min(hash(job_pickle)) <> max(hash(job_pickle))"
    )
    if not session.probe(f"FROM {varying} LIMIT 1"):
        return None
    return session.keep(
        f"SELECT job_identity, arg_min(job_pickle, job_rank) AS job_pickle FROM {stored} "
        f"SEMI JOIN {varying} USING (job_identity) GROUP BY 1"
    )


def _axes(maps: Iterable[Map]) -> Iterator[Axis]:
    for map_ in maps:
        yield from (axis for part in map_.parts for axis in part.axes)
        yield from (axis for description in map_.descriptions for axis in description.axes)


def _scan(session: Session, axis: Axis) -> str:
    session.fetch(axis.files)
    return sources.axis_scan(session, axis)

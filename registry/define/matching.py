"""Which of a call's rows a map already has. Arrow and DuckDB do the work, but for a small map."""

import hashlib
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.config import Config
from registry.define.stored_rows import JobRows, key_columns, without_orders, write_axis
from registry.query.quoting import identifier
from registry.store.arguments import REPEAT
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Part
from registry.store.storage.files import Files, random_name, side_by_side
from registry.values import arrays
from registry.values.names import has_order, parse_column

_MOST_NEW = 4096
_MOST_KNOWN = 1 << 16
_LONGEST_CELL = 64


class _KnownRows:
    def __init__(self) -> None:
        self.parts: Sequence[Part] = ()
        self.ids: dict[Hashable, int] = {}
        self.twins: dict[Hashable, list[int]] = {}  # of the rows with dicts, by their keys without the orders


_known: WeakKeyDictionary[Files, dict[int, _KnownRows]] = WeakKeyDictionary()
_lock = threading.Lock()


def is_small(rows: JobRows, map_: Map) -> bool:
    return len(rows.jobs) <= _MOST_NEW and len(map_.jobs) <= _MOST_KNOWN


def find_rows(rows: JobRows, files: Files, map_: Map) -> list[int | None]:
    """For each row, the id of its job if the map has it."""
    with _lock:
        known = _known_rows(files, map_)
        found = [known.ids.get(key) for table in rows.tables() for key in row_keys(table)]
    return [job_id if job_id is not None and job_id in map_.jobs else None for job_id in found]


def find_twins(rows: JobRows, files: Files, map_: Map, among: IdSet, config: Config) -> IdSet:
    """The jobs that are one of these rows if the order of dicts does not count."""
    rows = rows.without_orders()
    if not is_small(rows, map_):
        return IdSet.from_arrow(_joined(rows, JobRows(files, map_.parts, among).without_orders(), config).drop_null())
    with _lock:
        twins = _known_rows(files, map_).twins
        keys = (key for table in rows.tables() for key in row_keys(table))
        return IdSet.of(job_id for key in keys for job_id in twins.get(key, ())) & among


def _known_rows(files: Files, map_: Map) -> _KnownRows:
    def read(part: Part) -> list[pa.Table]:
        rows = JobRows(files, [part], part.jobs & map_.jobs)
        names = {"job_id", *rows.key_names()}  # the values themselves may be gigabytes
        return [table.select([name for name in table.column_names if name in names]) for table in rows.tables()]

    known = _known.setdefault(files, {}).setdefault(map_.number, _KnownRows())
    if known.parts != map_.parts[: len(known.parts)]:
        known.parts, known.ids, known.twins = (), {}, {}
    for table in chain.from_iterable(side_by_side(read, map_.parts[len(known.parts) :])):
        known.ids.update(_with_ids(table))
        for key, job_id in _with_ids(without_orders(table)) if has_order(table.column_names) else ():
            known.twins.setdefault(key, []).append(job_id)
    known.parts = map_.parts
    return known


def _with_ids(table: pa.Table) -> Iterator[tuple[Hashable, int]]:
    return zip(row_keys(table), table["job_id"].to_pylist(), strict=True)


def row_keys(table: pa.Table) -> Iterator[Hashable]:
    columns = dict(sorted(key_columns(table).items()))
    for cells in zip(*(column.to_pylist() for column in columns.values()), strict=True):
        yield tuple((name, _short(cell)) for name, cell in zip(columns, cells, strict=True) if cell is not None)


def _short(cell: Hashable) -> Hashable:
    """A long text is known by its digest, so that memory doesn't grow with the size of the arguments."""
    if isinstance(cell, str | bytes) and len(cell) > _LONGEST_CELL:
        return (hashlib.sha256(cell.encode() if isinstance(cell, str) else cell).digest(),)
    return cell


def with_repeats(rows: JobRows, spool_files: Files, config: Config, distinct: Collection[Axis]) -> JobRows:
    """The same rows, each numbered among those equal to it. The `distinct` axes are known to have none such."""
    (part,) = rows.parts
    numbers = []
    for axis in part.axes:
        alone = JobRows.of(spool_files, [axis], axis.rows).without_orders()
        if axis.files and axis not in distinct and not _are_few_and_distinct(alone):
            numbers.append(_repeats(alone, spool_files, config))
    if not any(map(len, numbers)):
        return rows
    repeats = numbers[0] if len(part.axes) == 1 else _repeats(rows.without_orders(), spool_files, config)

    def numbered() -> Iterator[pa.Table]:
        repeated, start = IdSet.from_arrow(repeats["job_id"]), 0
        for table in rows.tables():
            ids = arrays.whole(table["job_id"])
            here = repeats.slice(start, len(repeated & IdSet.span(ids[0].as_py(), ids[-1].as_py() + 1)))
            start += len(here)
            column = here[REPEAT].take(pc.index_in(ids, arrays.whole(here["job_id"])))
            yield table.drop_columns("job_id").append_column(REPEAT, column)

    axis = write_axis(numbered(), spool_files, lambda: f"{random_name()}.parquet")
    objects = tuple(name for each in part.axes for name in each.objects)
    return JobRows.of(spool_files, [replace(axis, objects=objects)], part.count)


def _are_few_and_distinct(rows: JobRows) -> bool:
    """Without DuckDB, which takes long to start."""
    if len(rows.jobs) > 2048:
        return False
    names = rows.key_names()  # the values themselves may be gigabytes
    keys = [table.select([name for name in table.column_names if name in names]) for table in rows.tables()]
    columns = [column.to_pylist() for column in key_columns(arrays.stack(keys)).values()]
    return len(set(zip(*columns, strict=True))) == len(rows.jobs)


def _repeats(rows: JobRows, spool_files: Files, config: Config) -> pa.Table:
    """The rows that repeat an earlier one, in order, each with its number."""
    from registry.query.session import Session

    with Session(spool_files, config) as session:
        scan, columns = _spooled(session, rows)
        keys = ", ".join(map(identifier, columns))
        twins = f"SELECT hash({keys}) FROM {scan} GROUP BY ALL HAVING count(*) > 1"
        number = f"row_number() OVER (PARTITION BY {keys} ORDER BY job_id) - 1 AS {REPEAT}"
        return session.table(
            f"SELECT job_id, {number} FROM {scan} WHERE hash({keys}) IN ({twins}) QUALIFY {REPEAT} > 0 ORDER BY job_id"
        )


def match(rows: JobRows, files: Files, map_: Map, config: Config) -> tuple[IdSet, pa.Array | None]:
    """The jobs that are the first rows in turn, and for each later row its job's id or null."""
    if not map_.jobs:
        return IdSet(), None
    if is_small(rows, map_) and rows.has_orders:
        ids = find_rows(rows, files, map_)
        return IdSet(), arrays.with_nulls(arrays.integers, ids) if ids.count(None) < len(ids) else None
    known = JobRows(files, map_.parts, map_.jobs, has_orders=rows.has_orders)
    start, found = _in_place(rows, known)
    prefix = map_.jobs.slice(0, start)
    rest, others = IdSet.span(start, len(rows.jobs)), map_.jobs - prefix
    if found is not None:
        rest = IdSet.from_arrow(rest.to_arrow().filter(found.is_null()))
        others -= IdSet.from_arrow(found.drop_null())
    if not rest or not others:
        return prefix, found
    moved = _joined(rows.only(rest), known.only(others), config)
    return prefix, moved if found is None else pc.replace_with_mask(found, found.is_null(), moved)


def _in_place(rows: JobRows, known: JobRows) -> tuple[int, pa.Array | None]:
    """Compares each row with the map's job at the same position. Extending or editing a study is mostly this.

    Returns how many rows from the first on are the same, and for each later row its job's id or null.
    """
    start, position, found = 0, 0, list[pa.Array]()
    for old in known.tables(known.jobs.slice(0, min(len(rows.jobs), len(known.jobs)))):
        new = arrays.stack(list(rows.tables(IdSet.span(position, position + len(old)))))
        position += len(old)
        is_same = _same_rows(key_columns(new), key_columns(old))
        if not is_same.true_count:
            break
        if found or is_same.false_count:
            found.append(pc.if_else(is_same, arrays.whole(old["job_id"]), pa.nulls(len(old), pa.int64())))
        else:
            start = position
    beyond = len(rows.jobs) - start - sum(map(len, found))
    return start, pa.concat_arrays([*found, pa.nulls(beyond, pa.int64())]) if found else None


def _same_rows(left: dict[str, pa.Array], right: dict[str, pa.Array]) -> pa.Array:
    """A column that one side lacks is all null there."""
    alone = (column.is_null() for name, column in (left | right).items() if name not in left or name not in right)
    shared = (
        pc.coalesce(pc.equal(column, right[name]), pc.and_(column.is_null(), right[name].is_null()))
        for name, column in left.items()
        if name in right
    )
    return reduce(pc.and_, chain(alone, shared))


def _joined(rows: JobRows, known: JobRows, config: Config) -> pa.Array:
    from registry.query.session import Session

    with Session(known.files, config) as session:
        (new, new_columns), (old, old_columns) = _spooled(session, rows), _spooled(session, known)
        equal = " AND ".join(
            f"{f'new.{identifier(name)}' if name in new_columns else 'NULL'} IS NOT DISTINCT FROM "
            f"{f'old.{identifier(name)}' if name in old_columns else 'NULL'}"
            for name in {*new_columns, *old_columns}
        )
        found = session.table(
            f"SELECT old.job_id FROM {new} AS new LEFT JOIN {old} AS old ON {equal} ORDER BY new.job_id"
        )
    return arrays.whole(found["job_id"])


def _spooled(session: Any, rows: JobRows) -> tuple[str, list[str]]:
    def tables() -> Iterable[pa.Table]:
        return (arrays.table_of({"job_id": table["job_id"]} | key_columns(table)) for table in rows.tables())

    kinds = {
        name: _key_type(parsed.tag if (parsed := parse_column(name)) else "int") for name in sorted(rows.key_names())
    }
    schema = pa.schema([("job_id", pa.int64()), *kinds.items()])
    return session.scan([session.spool(schema, tables())]), list(kinds)


def _key_type(tag: str) -> pa.DataType:
    return {
        "none": pa.bool_(),
        "bool": pa.bool_(),
        "str": pa.string(),
        "bigint": pa.string(),
        "bytes": pa.binary(),
        "identity": pa.binary(),
        "order": pa.binary(),
        "date": pa.date32(),
        "time": pa.time64("us"),
        "datetime": pa.timestamp("us"),
    }.get(tag, pa.int64())

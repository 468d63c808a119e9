"""The rows of a small map, kept in memory, so that adding a few more costs the same however often it is done."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from weakref import WeakKeyDictionary

import pyarrow as pa

from registry.define.job_rows import JobRows, key_columns
from registry.store.files import Files, side_by_side
from registry.store.maps import Map, Part

_MOST_NEW = 4096
_MOST_KNOWN = 1 << 16
_LONGEST_CELL = 64


class _KnownRows:
    def __init__(self) -> None:
        self.parts: Sequence[Part] = ()
        self.ids: dict[Hashable, int] = {}


_known: WeakKeyDictionary[Files, dict[int, _KnownRows]] = WeakKeyDictionary()
_lock = threading.Lock()


def is_small(rows: JobRows, map_: Map) -> bool:
    return len(rows.jobs) <= _MOST_NEW and len(map_.jobs) <= _MOST_KNOWN


def find_rows(rows: JobRows, files: Files, map_: Map) -> list[int | None]:
    """For each row, the id of its job if the map has it."""

    def read(part: Part) -> list[pa.Table]:
        rows = JobRows(files, [part], part.jobs & map_.jobs)
        names = {"job_id", *rows.key_names()}  # the values themselves may be gigabytes
        return [table.select([name for name in table.column_names if name in names]) for table in rows.tables()]

    with _lock:
        known = _known.setdefault(files, {}).setdefault(map_.number, _KnownRows())
        if known.parts != map_.parts[: len(known.parts)]:
            known.parts, known.ids = (), {}
        for tables in side_by_side(read, map_.parts[len(known.parts) :]):
            for table in tables:
                known.ids.update(_with_ids(table))
        known.parts = map_.parts
        found = [known.ids.get(key) for table in rows.tables() for key in _keys(table)]
    return [job_id if job_id is not None and job_id in map_.jobs else None for job_id in found]


def _with_ids(table: pa.Table) -> Iterator[tuple[Hashable, int]]:
    return zip(_keys(table), table["job_id"].to_pylist(), strict=True)


def _keys(table: pa.Table) -> Iterator[Hashable]:
    columns = dict(sorted(key_columns(table).items()))
    for cells in zip(*(column.to_pylist() for column in columns.values()), strict=True):
        yield tuple((name, _short(cell)) for name, cell in zip(columns, cells, strict=True) if cell is not None)


def _short(cell: Hashable) -> Hashable:
    """A long text is known by its digest, so that memory doesn't grow with the size of the arguments."""
    if isinstance(cell, str | bytes) and len(cell) > _LONGEST_CELL:
        return (hashlib.sha256(cell.encode() if isinstance(cell, str) else cell).digest(),)
    return cell

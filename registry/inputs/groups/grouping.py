"""Rewrite a table so that a worker can read one group's rows and no others.

One pass over the key columns finds the groups. A second sorts the rows by group if need be, through a temporary
file, and writes them to the registry with a digest for each group.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from registry.inputs.arguments import is_answer
from registry.inputs.groups.group_parquet import ParquetSource
from registry.inputs.groups.group_sources import ArrowSource, GroupTable, PandasSource, PolarsSource
from registry.store.group_rows import GroupWriter
from registry.store.storage.files import FileRef, Files
from registry.values.frames import frame_kind

BLOCK_BYTES = 256 << 10  # smaller groups share a block


class Split(NamedTuple):
    digest: str  # of the whole input
    keys: dict[str, pa.Array | list[Any]]  # this and the next two have a row for each group
    digests: list[str]
    places: list[str]
    files: list[FileRef]
    objects: tuple[str, ...] = ()  # that its rows refer to


def split_groups(source: Any, by: list[str], files: Files, folder: str, known: Callable[[str], bool]) -> Split | str:
    """Write the groups of `source` below `folder`; or only return its digest, if that is `known`."""
    rows = _source_of(source, by)
    digest = rows.digest()
    if known(digest):
        return digest
    # Slow to import, and an unchanged input can do without.
    from registry.inputs.groups.group_order import GroupKeys, as_they_are, in_order

    rows.open()
    groups = GroupKeys(rows.tables(rows.key_columns), rows.key_columns)
    if not groups.keys:
        return Split(digest, {name: [] for name in by}, [], [], [])
    keys = {name: rows.key_values(position, groups.keys[position]) for position, name in enumerate(by)}
    bounds = groups.bounds
    digests: list[str] = []
    places: list[str] = []
    if groups.are_in_order(rows.tables(rows.key_columns)):
        ranges = as_they_are(rows.tables(), bounds)
    else:
        ranges = in_order(map(groups.numbered, rows.tables()), rows.size, bounds, 0, len(bounds) - 1)
    with GroupWriter(files, folder, rows.kind, rows.schema) as writer:
        for first, stop, tables in ranges:
            if stop - first == 1:
                places += writer.write_block(_digesting(rows, tables, digests), [bounds[stop] - bounds[first]])
            else:
                (table,) = tables
                own_bounds = [bound - bounds[first] for bound in bounds[first : stop + 1]]
                places += _write_groups(rows, table, own_bounds, writer, digests)
    return Split(digest, keys, digests, places, writer.refs, rows.objects)


def _source_of(source: Any, by: list[str]) -> GroupTable:
    if not by or len(set(by)) < len(by):
        raise ValueError(f"by must name one or more columns, each once, not {by!r}")
    if isinstance(source, GroupTable):
        return source
    if is_answer(source):
        from registry.inputs.groups.group_answers import AnswerSource

        return AnswerSource(source.to_arrow(), by)
    if isinstance(source, str | os.PathLike):
        return ParquetSource(os.fsdecode(source), by)
    if kind := frame_kind(source):
        return {"arrow": ArrowSource, "pandas": PandasSource, "polars": PolarsSource}[kind](source, by)
    raise TypeError(
        "groups takes an Arrow, pandas or Polars table, a Table or a Query, "
        f"or the path, folder or glob of Parquet files, not a {type(source).__name__}"
    )


def _digesting(rows: GroupTable, tables: Iterable[pa.Table], digests: list[str]) -> Iterator[pa.Table]:
    """Pass on the rows of one group, which may not fit in memory, and then add its digest."""
    from registry.inputs.groups.group_digests import RowDigest

    digest = RowDigest(rows.heading)
    for table in tables:
        digest.add(table.select(rows.digest_columns))
        yield _stored(rows, table)
    digests.append(digest.text())


def _write_groups(
    rows: GroupTable, table: pa.Table, bounds: list[int], writer: GroupWriter, digests: list[str]
) -> list[str]:
    from registry.inputs.groups.group_digests import run_digests
    from registry.inputs.groups.group_order import cut

    table = table.combine_chunks()
    digests += run_digests(rows.heading, table.select(rows.digest_columns), bounds)
    # Every block repeats the schema and the dictionaries, which must not outweigh its rows.
    repeated = rows.schema.serialize().size + table.slice(0, 1).nbytes
    block_rows = len(table) * max(BLOCK_BYTES, 4 * repeated) // max(table.nbytes, 1)
    places = []
    for first, stop in pairwise(cut(bounds, 0, len(bounds) - 1, block_rows)):
        block = _stored(rows, table.slice(bounds[first], bounds[stop] - bounds[first]))
        places += writer.write_block([block], [high - low for low, high in pairwise(bounds[first : stop + 1])])
    return places


def _stored(rows: GroupTable, table: pa.Table) -> pa.Table:
    table = table.select(rows.schema.names)
    return table if table.schema == rows.schema else table.cast(rows.schema)

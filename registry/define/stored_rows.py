"""Rows of arguments in files: spooling those of a call, and reading those of jobs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.base import secrets
from registry.inputs.arguments import ArgumentSource, BadValue, Cells, Columns
from registry.store.arguments import REPEAT, ROW, ArgumentReader, window_rows
from registry.store.format.ids import MAX_JOBS, IdSet
from registry.store.format.maps import LONG_AXIS, Axis, Part
from registry.store.storage.files import Files, random_name
from registry.store.storage.parquet import write_parquet
from registry.values import arrays
from registry.values.carrying import objects_in
from registry.values.cells import PLAIN_TAGS, CellWriter, find_secret, refusal
from registry.values.foreign import column_cells, slice_column
from registry.values.names import ARGUMENT, IDENTITY, ORDER, by_name, is_fields, is_order, named, parse_column

_BLOCK_ROWS = 1 << 16
_BLOCK_BYTES = 8 << 20
_HEAVY = 256  # bytes a row; a larger column is not repeated beside the results
_NAN_BITS = 0x7FF8 << 48


def is_identifying(column: str) -> bool:
    parsed = parse_column(column)
    return parsed is not None and parsed.tag in (*PLAIN_TAGS, IDENTITY, ORDER)


def spool(
    source: ArgumentSource,
    spool_files: Files,
    put: Callable[[bytes], str],
    tells_order: bool,
    repeats: Sequence[int] | None = None,
    watch: Callable[[pa.Table], None] = lambda table: None,
) -> tuple[Axis, bytes]:
    """An axis whose files are in `spool_files`, and a digest of its rows. `watch` sees each table of them."""
    objects: dict[str, None] = {}
    digest = hashlib.blake2b()

    def tables() -> Iterator[pa.Table]:
        numbers = iter(repeats or ())
        for table in _encoded(source, CellWriter(put, arguments=True, orders=tells_order)):
            for cells in by_name(arrays.columns_of(table), ARGUMENT).values():
                objects.update(dict.fromkeys(objects_in(cells)))
            if any(here := list(islice(numbers, len(table)))):
                table = table.append_column(REPEAT, arrays.with_nulls(arrays.integers, [n or None for n in here]))
                digest.update(repr(here).encode())
            digest.update(arrays.to_ipc(table.select(sorted(filter(is_identifying, table.column_names)))))
            watch(table)
            yield table

    axis = write_axis(tables(), spool_files, lambda: f"{random_name()}.parquet")
    return replace(axis, objects=tuple(objects)), digest.digest()


def _encoded(source: ArgumentSource, writer: CellWriter) -> Iterator[pa.Table]:
    count, position = 16, 0

    def encode(block: Columns, first: int) -> Iterator[pa.Table]:
        length = len(block[source.names[0]])
        try:
            cells = [named(ARGUMENT, name, _cells(values, writer)) for name, values in block.items()]
        except Exception as error:
            if length == 1:
                raise _refusal(_culprit(block, writer), first, error) from error
            # Too large for one array, or one value is bad: halving finds out which.
            for start, stop in ((0, length // 2), (length // 2, length)):
                yield from encode({name: slice_column(v, start, stop) for name, v in block.items()}, first + start)
        else:
            yield arrays.table_of({name: column for named_cells in cells for name, column in named_cells.items()})

    while True:
        try:
            block = source.take(count, writer.capture)
        except BadValue as bad:
            raise _refusal(bad.name, position + bad.offset, bad.__cause__) from bad.__cause__
        if not (length := len(block[source.names[0]])):
            return
        size = 0
        for table in encode(block, position):
            size += table.nbytes
            yield table
        position += length
        if position > MAX_JOBS:
            raise ValueError(f"The arguments go on past {MAX_JOBS:,} rows, which is all that a registry can hold.")
        count = max(1, min(_BLOCK_ROWS, 8 * count, _BLOCK_BYTES * length // max(1, size)))


def _cells(values: Any, writer: CellWriter) -> dict[str, pa.Array]:
    if isinstance(values, Cells):
        used = {tag: column for tag, column in values.by_tag.items() if column.null_count < len(column)}
        return {tag: column for tag, column in used.items() if tag != ORDER or writer.tells_order}
    return column_cells(values, writer)


def _culprit(row: Columns, writer: CellWriter) -> str:
    for name, values in row.items():
        try:
            _cells(values, writer)
        except Exception:
            return name
    return next(iter(row))


def _refusal(name: str, position: int, error: BaseException | None) -> Exception:
    from registry.base.errors import RegistryError

    if isinstance(error, RegistryError):
        return error
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
    return TypeError(
        f"The value of {name!r} at position {position} can't be stored: {cause}. Nothing was registered. "
        "Pass something that can be pickled, such as a path in place of an open file."
    )


def refuse_secrets(tables: Iterable[pa.Table]) -> None:
    if secrets.current():
        for table in tables:
            if found := find_secret(table):
                column = parse_column(found[0])
                raise refusal(f"The argument {column.name if column else found[0]!r}", found[1])


def write_axis(tables: Iterable[pa.Table], files: Files, new_path: Callable[[], str]) -> Axis:
    """A Parquet file has one schema, so a row with a new type starts a new file."""
    stream, refs, file_rows = iter(tables), [], []
    schema = pa.schema([(ROW, pa.int64())])
    sizes: dict[str, float] = {}
    rows = 0
    grouping: tuple[str, ...] | None = None
    waiting = next(stream, None)

    def alike() -> Iterator[pa.Table]:
        nonlocal waiting, rows, grouping
        while waiting is not None and set(waiting.column_names) <= set(schema.names):
            for name, column in arrays.columns_of(waiting).items():
                sizes[name] = max(sizes.get(name, 0), column.nbytes / len(waiting))
            if grouping is None and len(waiting) >= LONG_AXIS:
                grouping = _with_few_values(waiting.slice(0, LONG_AXIS))
            yield waiting.append_column(ROW, pa.arange(rows, rows + len(waiting)))
            rows += len(waiting)
            waiting = next(stream, None)

    while waiting is not None:
        schema, before = pa.schema(_distinct(chain(schema, waiting.schema))), rows
        refs.append(write_parquet(files, new_path(), schema, alike(), overlaps=True))
        file_rows.append(rows - before)
    heavy = tuple(name for name, size in sizes.items() if size > _HEAVY or is_fields(name))
    axis = Axis(rows, tuple(sizes), 0, 1, tuple(refs), tuple(file_rows), heavy, int(sum(sizes.values())) + 1)
    return replace(axis, grouping=grouping or ())


def _with_few_values(sample: pa.Table) -> tuple[str, ...]:
    plain = (name for name in sample.column_names if (parsed := parse_column(name)) and parsed.tag in PLAIN_TAGS)
    return tuple(name for name in plain if 2 * len(sample[name].unique()) < len(sample))


def _distinct(fields: Iterable[pa.Field]) -> Sequence[pa.Field]:
    return list({field.name: field for field in fields}.values())


class JobRows:
    """Jobs of some parts, by ascending id."""

    def __init__(self, files: Files, parts: Sequence[Part], jobs: IdSet, *, has_orders: bool = True) -> None:
        self.parts, self.jobs, self.files, self.has_orders = parts, jobs, files, has_orders
        self._reader = ArgumentReader(files)

    @classmethod
    def of(cls, files: Files, axes: Sequence[Axis], count: int) -> "JobRows":
        """A call's rows, whose ids are their positions."""
        return cls(files, [Part(0, count, tuple(axes))], IdSet.span(0, count))

    def only(self, jobs: IdSet) -> "JobRows":
        return JobRows(self.files, self.parts, jobs, has_orders=self.has_orders)

    def without_orders(self) -> "JobRows":
        """So that rows are the same if they differ only in the order of a dict."""
        return JobRows(self.files, self.parts, self.jobs, has_orders=False)

    def tables(self, jobs: IdSet | None = None) -> Iterator[pa.Table]:
        for part in self.parts:
            for ids in ((self.jobs if jobs is None else jobs) & part.jobs).windows(window_rows(part)):
                table = self._reader.read(part, ids)
                yield table if self.has_orders else without_orders(table)

    def key_names(self) -> set[str]:
        names = {name for part in self.parts for name in part.columns if is_identifying(name) or name == REPEAT}
        return {name for name in names if self.has_orders or not is_order(name)}


def without_orders(table: pa.Table) -> pa.Table:
    return table.drop_columns(list(filter(is_order, table.column_names)))


def key_columns(table: pa.Table) -> dict[str, pa.Array]:
    """Columns that are equal for the same job. Floats compare by their bits, so that -0.0 is not 0.0 and NaN is NaN."""
    keys = {}
    for name, column in arrays.columns_of(table).items():
        if (is_identifying(name) or name == REPEAT) and column.null_count < len(column):
            column = arrays.whole(column)
            if column.type == pa.float64():
                column = pc.if_else(pc.is_nan(column), arrays.number(_NAN_BITS), column.view(pa.int64()))
            keys[name] = column
    return keys

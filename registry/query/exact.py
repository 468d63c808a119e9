"""A query's rows for a stage: a column or field that it passes on unchanged comes with the exact values."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.errors import QueryError
from registry.query.large_rows import BLOCK_BYTES, sort_if_large
from registry.query.passed_fields import PassedFields
from registry.query.reduce import ParsedQuery
from registry.query.session import Session
from registry.query.tables.columns import CELL, TOKEN, VALUE
from registry.query.tables.views import Views
from registry.store.storage.objects import Objects
from registry.values import arrays
from registry.values.carrying import as_argument
from registry.values.decode import GetObject
from registry.values.table import distinct_names

CellColumns = dict[str, dict[str, pa.Array]]  # by name, and then by tag

_ROWS = 1 << 16
_ROWS_WITH_OBJECTS = 2048


@contextmanager
def exact_rows(
    session: Session, query: ParsedQuery, views: Views
) -> Iterator[tuple[list[str], Iterator[tuple[pa.Table, CellColumns]]]]:
    """Prepares and runs it. Gives the names of its columns, but for `job_*`, and its rows in blocks.

    A block has what SQL shows, and the cells of an argument for each column of which that is not the whole truth.
    Every table is read in job order.
    """
    query.prepare(views, exact=True)
    columns = [column for table in query.read_tables.values() for column in table.values]
    has_objects = any(column.has_objects for column in columns)
    fields = PassedFields(session, (field for column in columns for field in column.passed_fields()))
    get = Objects(session.files).get
    row_bytes = sum(sort_if_large(session, name, table) for name, table in query.read_tables.items())
    rows = min(_ROWS_WITH_OBJECTS if has_objects else _ROWS, 1 + int(BLOCK_BYTES / (row_bytes + 1)))
    with session.stream(query.sql, query.params, rows) as reader:
        names = distinct_names(reader.schema.names)
        kept = {name: slot for slot, name in enumerate(names) if not name.lower().startswith("job_")}

        def blocks() -> Iterator[tuple[pa.Table, CellColumns]]:
            for batch in reader:
                shown, cells = {}, {}
                for name, slot in kept.items():
                    shown[name] = column = batch.column(slot)
                    if pa.types.is_struct(column.type) and column.type.names[0] == VALUE:
                        shown[name], cells[name] = _opened(column, fields, get)
                    elif has_objects and query.may_hold_pickles(slot):
                        _refuse_pickles(name, column)
                yield arrays.table_of(shown), cells

        yield list(kept), blocks()


def _opened(column: pa.StructArray, fields: PassedFields, get: GetObject) -> tuple[pa.Array, dict[str, pa.Array]]:
    members = dict(zip(column.type.names, column.flatten(), strict=True))
    cells = {
        name.removeprefix(CELL): member.cast(_as_stored(member.type))
        for name, member in members.items()
        if name.startswith(CELL) and member.null_count < len(member)
    }
    has_tokens = TOKEN in members and members[TOKEN].null_count < len(column)
    if has_tokens:
        for tag, leaves in cells.items():
            cells[tag] = pc.if_else(members[TOKEN].is_null(), leaves, pa.nulls(len(column), leaves.type))
    if column.null_count:
        cells["none"] = pc.if_else(column.is_null(), column.is_null(), pa.nulls(len(column), pa.bool_()))
    cells = as_argument(cells, len(column), get)
    if has_tokens:
        for tag, taken in fields.cells(members[TOKEN]).items():
            cells[tag] = pc.coalesce(cells[tag], taken) if tag in cells else taken
    return members[VALUE], cells


def _as_stored(kind: pa.DataType) -> pa.DataType:
    """DuckDB gives a list's items another name than Arrow does."""
    return pa.list_(_as_stored(kind.value_type)) if pa.types.is_list(kind) else kind


def _refuse_pickles(name: str, column: pa.Array) -> None:
    """For a column that is computed from pickles. Other bytes may be made of those, such as a digest."""
    if pa.types.is_struct(column.type):
        for member in column.flatten():
            _refuse_pickles(name, member)
    elif pa.types.is_nested(column.type) and hasattr(column, "values"):
        _refuse_pickles(name, column.values)
    elif column.type == pa.binary() and pc.starts_with(column, b"\x80\x05").true_count:
        raise QueryError(
            f"Column {name!r} is computed from objects, so it would arrive as the bytes of their pickles. Select an "
            "object's column as it is, or pick one with arg_max, arg_min, first or any_value; for a list of them, "
            "use groups()."
        )

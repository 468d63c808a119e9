"""A query's rows with the cells of their values, so that a value passes from one map to the next with no code run."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from registry.values import arrays
from registry.values.cells import result_identity
from registry.values.data_pickles import HasObjects, load_data
from registry.values.decode import PICKLED_TAGS, GetObject, decode
from registry.values.identity import identity, order_digest, pickle_identity
from registry.values.names import ARGUMENT, FIELDS, IDENTITY, NOTES, ORDER, by_name, is_hidden, named
from registry.values.tags import PLAIN_TAGS

if TYPE_CHECKING:
    from registry.values.table import Table

CELL = "job_cell "  # before the name of a physical column

CellsByName = Mapping[str, Mapping[str, pa.Array]]
_Digests = list[bytes | None]
_OF_A_PATH = " =str#1 "


def join_cells(shown: pa.Table, cells: CellsByName) -> pa.Table:
    physical = {CELL + column: array for name in cells for column, array in named(ARGUMENT, name, cells[name]).items()}
    return arrays.table_of(arrays.columns_of(shown) | physical)


def split_cells(table: pa.Table) -> tuple[pa.Table, dict[str, dict[str, pa.Array]]]:
    hidden = [name for name in table.column_names if name.startswith(CELL)]
    return table.drop_columns(hidden), by_name({name.removeprefix(CELL): table[name] for name in hidden}, ARGUMENT)


def objects_in(cells: Mapping[str, pa.Array]) -> Iterator[str]:
    """The objects that hold the values too large for their cells."""
    for tag, column in cells.items():
        if tag.endswith("large"):
            yield from column.drop_null().to_pylist()


def as_table(table: pa.Table, get: GetObject) -> "Table":
    """For a call. This unpickles."""
    from registry.values.table import Table

    shown, cells = split_cells(table)
    return Table._exact(shown, {name: list(decode(own, len(table), get)) for name, own in cells.items()})


def as_argument(cells: Mapping[str, pa.Array], length: int, get: GetObject) -> dict[str, pa.Array]:
    """One name's columns by tag, as `map` would store the same values. Those of an argument come back as they are."""
    used = {tag: arrays.whole(column) for tag, column in cells.items() if column.null_count < length}
    if used.keys() <= set(PLAIN_TAGS):
        return used
    if IDENTITY not in used or used[IDENTITY].null_count:
        for tag, digests in zip((IDENTITY, ORDER), _identities(used, length, get), strict=True):
            if any(digests):
                used[tag] = arrays.with_nulls(arrays.binaries, digests)
    return _paths_as_text(used, length) if f"{FIELDS}:str" in used else used


def _identities(cells: Mapping[str, pa.Array], length: int, get: GetObject) -> tuple[_Digests, _Digests]:
    """Of each value, and of the order of its dicts.

    Workers store those of an object. Those of mere data are left until here, so that quick calls stay quick.
    """
    found: _Digests = cells[IDENTITY].to_pylist() if IDENTITY in cells else [None] * length
    of_order: _Digests = cells[ORDER].to_pylist() if ORDER in cells else [None] * length
    for tag in PICKLED_TAGS:
        for row, stored in enumerate(cells[tag].to_pylist() if tag in cells else ()):
            if stored is not None and found[row] is None and not _is_numpy_scalar(cells, row):
                data = bytes(get(stored)) if tag.endswith("large") else stored
                orders: list[bytes] = []
                try:
                    found[row] = result_identity(load_data(data), data, orders)
                    of_order[row] = order_digest(orders) if orders else None
                except HasObjects:  # stored in format 1
                    found[row] = pickle_identity(data)
    for tag, column in cells.items():
        if tag not in (*PLAIN_TAGS, *PICKLED_TAGS) and not is_hidden(tag):
            for row, value in enumerate(decode({tag: column}, length, get)):
                if found[row] is None and column[row].is_valid:
                    found[row] = identity(value)
    return found, of_order


def _is_numpy_scalar(cells: Mapping[str, pa.Array], row: int) -> bool:
    """Its plain column is its identity, although it has a pickle too."""
    return any(tag in cells and cells[tag][row].is_valid for tag in ("bool", "int", "bigint", "float", "str", "bytes"))


def _paths_as_text(cells: dict[str, pa.Array], length: int) -> dict[str, pa.Array]:
    """SQL shows a path as its text if it is an argument, and as a pickle if it is a result."""
    import pyarrow.compute as pc

    is_path = pc.coalesce(pc.equal(cells[FIELDS], arrays.texts([_OF_A_PATH])[0]), arrays.booleans([False])[0])
    if not is_path.true_count:
        return cells
    rows = pc.indices_nonzero(is_path).to_pylist()
    moved = {"str": cells[f"{FIELDS}:str"].filter(is_path).flatten(), "exact": cells["pickle"].filter(is_path)}
    for tag in cells.keys() & {"pickle", FIELDS, NOTES, f"{FIELDS}:str"}:
        cells[tag] = pc.if_else(is_path, pa.nulls(length, cells[tag].type), cells[tag])
    for tag, values in moved.items():
        column = arrays.spread(values, rows, length)
        cells[tag] = pc.coalesce(cells[tag], column) if tag in cells else column
    return {tag: column for tag, column in cells.items() if column.null_count < length}

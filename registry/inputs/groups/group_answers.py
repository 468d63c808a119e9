"""The answer to a query as a table to split. Its groups arrive as Tables."""

from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.inputs.arguments import Cells
from registry.inputs.groups.group_order import comparable
from registry.inputs.groups.group_sources import ArrowSource, check_keys, workable
from registry.values import arrays
from registry.values.carrying import CELL, objects_in, split_cells
from registry.values.decode import argument_encodings
from registry.values.duck_types import plain_column, python_values
from registry.values.identity import argument_prefix
from registry.values.names import ARGUMENT, ORDER, column_name

_ROWS_AT_ONCE = 1 << 16


class AnswerSource(ArrowSource):
    kind = "table"

    def __init__(self, table: pa.Table, by: list[str], *, tells_order: bool = False) -> None:
        """`table` may have cells beside its columns. Those columns are compared by their values' identities."""
        shown, self._cells = split_cells(table)
        check_keys(by, shown.column_names)
        self.schema, self._by = table.schema, by
        self.objects = tuple({name: None for cells in self._cells.values() for name in objects_in(cells)})
        compared = {name: f"job_identity {name}" if name in self._cells else name for name in shown.column_names}
        for name, cells in self._cells.items():
            table = table.append_column(compared[name], _identities(cells, len(table)))
        orders = (CELL + column_name(ARGUMENT, name, ORDER) for name, cells in self._cells.items() if ORDER in cells)
        self.digest_columns = [*compared.values(), *(orders if tells_order else ())]
        self.key_columns = [name if _sorts_by_value(shown[name].type) else compared[name] for name in by]
        described = [(name, name in self._cells or str(shown[name].type)) for name in shown.column_names]
        self.heading = sha256(repr((self.kind, described)).encode()).digest()
        self._table, self.size = workable(table), table.nbytes

    def digest(self) -> str:
        return self._digest_of(self._table.select(self.digest_columns), self._by)

    def key_values(self, position: int, keys: pa.Array) -> Any:
        cells = self._cells.get(self._by[position])
        if cells is None:
            return python_values(keys) if pa.types.is_decimal(keys.type) else plain_column(keys)
        name = self.key_columns[position]
        first = pc.index_in(keys, comparable(name, self._table[name].combine_chunks()))
        return Cells({tag: arrays.whole(column.take(first)) for tag, column in cells.items()}, len(keys))


def _sorts_by_value(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _identities(cells: dict[str, pa.Array], length: int) -> pa.ChunkedArray:
    def block(start: int) -> pa.Array:
        own = {tag: column.slice(start, _ROWS_AT_ONCE) for tag, column in cells.items()}
        return arrays.binaries(argument_encodings(own, min(_ROWS_AT_ONCE, length - start), argument_prefix("")))

    return pa.chunked_array(map(block, range(0, length, _ROWS_AT_ONCE)), pa.binary())

"""The answer to a query."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from registry.base.errors import suggest
from registry.base.terminal import printable, table_html, table_text
from registry.base.units import show_count, to_count

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_SHOWN = 40
_CELL_WIDTH = 60
_ARROW_HOLDS = frozenset({type(None), bool, int, float, str, bytes})


class Table:
    """Rows and named columns, held in memory. `reduce` and `errors` return one, and `map` takes one."""

    __module__ = "registry"
    _exact_values: Mapping[str, list[Any]] = {}

    def __init__(self, table: "pa.Table") -> None:
        from registry.values.arrays import table_of
        from registry.values.duck_types import is_number, plain_column

        self._names, self._length = distinct_names(table.column_names), len(table)
        self._table = table_of(dict(zip(self._names, map(plain_column, table.columns), strict=True)))
        self._is_number = list(map(is_number, self._table.schema.types))
        self._lists: list[tuple[list[Any], type]] | None = None

    @classmethod
    def _of_rows(cls, names: list[str], kinds: Sequence[type], rows: Sequence[tuple[Any, ...]]) -> "Table":
        """A small answer stays as it is until Arrow is asked for, whose import takes longer than most queries."""
        table = cls.__new__(cls)
        table._names, table._length = distinct_names(names), len(rows)
        table._is_number = [kind in (int, float) for kind in kinds]
        table._lists = [([row[slot] for row in rows], kind) for slot, kind in enumerate(kinds)]
        return table

    @classmethod
    def _exact(cls, table: "pa.Table", values: Mapping[str, list[Any]]) -> "Table":
        """For some columns, Python gets these values, of which Arrow has only what SQL shows."""
        made = cls(table)
        made._exact_values = values
        return made

    @cached_property
    def _table(self) -> "pa.Table":
        from registry.values.arrays import table_of
        from registry.values.duck_types import column_of

        return table_of({name: column_of(*held) for name, held in zip(self._names, self._lists or (), strict=True)})

    def _values(self, slot: int, rows: slice = slice(None)) -> list[Any]:
        if self._names[slot] in self._exact_values:
            return self._exact_values[self._names[slot]][rows]
        if self._lists is not None:
            return self._lists[slot][0][rows]
        from registry.values.duck_types import python_values

        return python_values(self._table.column(slot)[rows])

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._names)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, column: str) -> list[Any]:
        if not isinstance(column, str):
            raise TypeError(f"A Table is indexed by a column's name, not by {column!r}. For rows, use to_pylist().")
        if column not in self.columns:
            raise KeyError(f"There is no column {column!r}. {suggest(column, self.columns)}")
        return self._values(self._names.index(column))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A dict for each row, which is also how `pandas.DataFrame(table)` reads it."""
        return iter(self.to_pylist())

    def head(self, n: int = 5) -> "Table":
        """The first `n` rows."""
        n = to_count(n, "n", minimum=0)
        return Table._exact(self._table[:n], {name: values[:n] for name, values in self._exact_values.items()})

    def item(self) -> Any:
        """The only value of a table with one row and one column."""
        if (len(self), len(self._names)) != (1, 1):
            shape = f"{show_count(len(self), 'row')} and {show_count(len(self.columns), 'column')}"
            raise ValueError(f"item() needs one row and one column, but this table has {shape}. Use to_pylist().")
        return self[self.columns[0]][0]

    def to_pylist(self) -> list[dict[str, Any]]:
        """A dict for each row."""
        names = self.columns
        return [dict(zip(names, row, strict=True)) for row in zip(*map(self.__getitem__, names), strict=True)]

    def to_arrow(self) -> Any:
        """As a pyarrow.Table."""
        return self._table

    def to_pandas(self) -> Any:
        """As a pandas.DataFrame. Integers with gaps stay integers."""
        import pandas

        from registry.values.arrays import columns_of
        from registry.values.duck_types import HUGE

        frame = self._table.to_pandas(integer_object_nulls=True)
        for name, column in columns_of(self._table).items():
            if column.type == HUGE or not _ARROW_HOLDS.issuperset(map(type, self._exact_values.get(name, ()))):
                frame[name] = pandas.Series(self[name], dtype=object)
            elif column.type == "int64" and column.null_count:
                frame[name] = pandas.array(self[name], dtype="Int64")
        return frame

    def to_polars(self) -> Any:
        """As a polars.DataFrame."""
        import polars

        return polars.from_arrow(self._table)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.__arrow_c_stream__(requested_schema)

    def _cells(self) -> list[list[str]]:
        """The header and the rows as text; of a long table, both ends."""
        half = _ROWS_SHOWN // 2
        ends = [slice(None)] if len(self) <= _ROWS_SHOWN else [slice(half), slice(-half, None)]
        lines = [[printable(name) for name in self.columns]]
        for number, end in enumerate(ends):
            lines += [["…"] * len(self.columns)] * number
            columns = [self._values(slot, end) for slot in range(len(self._names))]
            lines += [list(map(_cell, row)) for row in zip(*columns, strict=True)]
        return lines

    def __repr__(self) -> str:
        header, *rows = self._cells()
        text = table_text(header, self._is_number, rows)
        return text if 0 < len(self) <= _ROWS_SHOWN else f"{text}\n({show_count(len(self), 'row')})"

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        return f"{table_html(header, rows)}<p>{show_count(len(self), 'row')}</p>"


def distinct_names(wanted: list[str]) -> list[str]:
    """A query can give two columns one name."""
    names = list(wanted)
    for position, name in enumerate(wanted):
        while names[position] in names[:position]:
            names[position] = f"{name}_{position}" if names[position] == name else names[position] + "_"
    return names


def _cell(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return repr(value) if len(repr(value)) <= 9 else f"{value:.7g}"
    from registry.values.labels import readable

    text = printable(readable(value)[: 2 * _CELL_WIDTH])
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 1] + "…"

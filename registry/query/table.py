"""The answer to a query."""

import datetime as dt
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from registry.base.errors import suggest
from registry.base.units import show_count
from registry.values import arrays

_HUGE = pa.decimal128(38, 0)  # how DuckDB hands over a sum of integers
_ROWS_SHOWN = 40
_CELL_WIDTH = 60


class Table:
    """Rows and named columns, held in memory. `reduce` and `errors` return one, and `map` takes one."""

    __module__ = "registry"

    def __init__(self, table: Any) -> None:
        names = distinct_names(table.column_names)
        self._table = pa.Table.from_arrays([plain_column(column) for column in table.columns], names=names)

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._table.column_names)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, column: str) -> list[Any]:
        if not isinstance(column, str):
            raise TypeError(f"A Table is indexed by a column's name, not by {column!r}. For rows, use to_pylist().")
        if column not in self.columns:
            raise KeyError(f"There is no column {column!r}. {suggest(column, self.columns)}")
        return python_values(self._table[column])

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("Say what to iterate over: table.to_pylist() for the rows, or table['name'] for a column.")

    def item(self) -> Any:
        """The only value of a table with one row and one column."""
        if self._table.shape != (1, 1):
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

        frame = self._table.to_pandas(integer_object_nulls=True)
        for name, column in arrays.columns_of(self._table).items():
            if column.type == _HUGE:
                frame[name] = pandas.Series(self[name], dtype=object)
            elif column.type == pa.int64() and column.null_count:
                frame[name] = pandas.array(self[name], dtype="Int64")
        return frame

    def to_polars(self) -> Any:
        """As a polars.DataFrame."""
        import polars

        return polars.from_arrow(self._table)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self._table.__arrow_c_stream__(requested_schema)

    def _cells(self, most: int) -> list[list[str]]:
        """The header and the rows as text; of a long table, both ends."""
        half = most // 2
        ends = [self._table] if len(self) <= most else [self._table[:half], self._table[-half:]]
        lines = [[_printable(name) for name in self.columns]]
        for number, end in enumerate(ends):
            lines += [["…"] * len(self.columns)] * number
            lines += [list(map(_cell, row)) for row in zip(*map(python_values, end.columns), strict=True)]
        return lines

    def _text(self, most: int = _ROWS_SHOWN) -> str:
        lines = self._cells(most)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.rjust if is_number(field.type) else str.ljust for field in self._table.schema]
        lines.insert(1, ["─" * width for width in widths])
        text = [
            "  ".join(pad(cell, width) for cell, width, pad in zip(line, widths, pads, strict=True)).rstrip()
            for line in lines
        ]
        return "\n".join(text if 0 < len(self) <= most else [*text, f"({show_count(len(self), 'row')})"])

    def __repr__(self) -> str:
        return self._text()

    def _repr_html_(self) -> str:
        from html import escape

        header, *rows = self._cells(_ROWS_SHOWN)
        head = "".join(f"<th>{escape(name)}</th>" for name in header)
        body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
        return (
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>{show_count(len(self), 'row')}</p>"
        )


def distinct_names(wanted: list[str]) -> list[str]:
    """A query can give two columns one name."""
    names = list(wanted)
    for position, name in enumerate(wanted):
        while names[position] in names[:position]:
            names[position] = f"{name}_{position}" if names[position] == name else names[position] + "_"
    return names


def plain_column(column: Any) -> Any:
    """DuckDB's own types as ordinary ones, where no value changes by it."""
    if column.type == _HUGE or (pa.types.is_list(column.type) and column.type.value_type == _HUGE):
        if column.type == _HUGE and len(column) < 100 and not column.null_count:  # spares importing Arrow's casts
            values = [int(value) for value in column.to_pylist()]
            return arrays.integers(values) if all(abs(value) < 2**63 for value in values) else column
        try:
            return column.cast(pa.int64() if column.type == _HUGE else pa.list_(pa.int64()))
        except pa.ArrowInvalid:
            return column
    if column.type == pa.month_day_nano_interval():
        spans = column.to_pylist()
        if not any(span and span.months for span in spans):
            return pa.array([_without_duck_types(span) for span in spans], pa.duration("us"))
    return column


def python_values(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    kind = str(column.type)
    return list(map(_without_duck_types, values)) if str(_HUGE) in kind or "month_day_nano" in kind else values


def _without_duck_types(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_duck_types, value))
    if isinstance(value, dict):
        return {key: _without_duck_types(item) for key, item in value.items()}
    if isinstance(value, pa.MonthDayNano) and not value.months:
        return dt.timedelta(days=value.days, microseconds=value.nanoseconds // 1000)
    return int(value) if isinstance(value, Decimal) and value.as_tuple().exponent == 0 else value


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _cell(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return repr(value) if len(repr(value)) <= 9 else f"{value:.7g}"
    if isinstance(value, bytes) and len(value) > 16:
        return f"<{len(value):,} bytes>"
    text = _printable(str(value[:_CELL_WIDTH] if isinstance(value, list) else value)[: 2 * _CELL_WIDTH])
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 1] + "…"


def _printable(text: str) -> str:
    """Control characters would act on the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

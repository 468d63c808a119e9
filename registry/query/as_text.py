"""Arrow rows as JSON and as CSV, with every value exact.

Numbers, booleans and most text are converted a column at a time; only the rest goes through Python.
"""

import datetime as dt
import json
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.errors import QueryError
from registry.values import arrays

BATCH_ROWS = 2048  # the fewest that DuckDB hands over at once; a row may be large

# With the controls that JSON allows but a terminal obeys, and the line ends that only some readers know.
_UNSAFE_IN_JSON = "[\x7f-\x9f\u2028\u2029]"
_FORMULA = "^(?:[\t\r\n]|[ \t\r\n]*[=+@\uff1d\uff0b\uff0d\uff20-])"
_HARMLESS = r"^ *[+-](?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)?$"  # a sign, or a signed number


def json_rows(names: Sequence[str], batch: Any) -> Any:
    """An object for each row."""
    parts = []
    for position, (name, column) in enumerate(zip(names, batch.columns, strict=True)):
        parts += [f"{', ' if position else '{'}{to_json(name)}: ", pc.coalesce(_json_cells(column), _scalar("null"))]
    return _join(*parts, "}")


def _json_cells(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        return _float_cells(column, '"NaN"', '"Infinity"', '"-Infinity"')
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.large_string())
    if column.type == pa.string() and not _any(
        pc.match_substring_regex(column, f'["\\\\\\x00-\\x1f]|{_UNSAFE_IN_JSON}')
    ):
        return _join('"', column.cast(pa.large_string()), '"')
    return _each(column, to_json)


def to_json(value: Any) -> str:
    """Valid JSON for any value that a query can give."""
    if isinstance(value, list | tuple) and not isinstance(value, pa.MonthDayNano):
        return f"[{', '.join(map(to_json, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(key)}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else f'"{json.dumps(value)}"'
    if value is None or isinstance(value, int):
        return json.dumps(value)
    if isinstance(value, Decimal) or (isinstance(value, pa.MonthDayNano) and not value.months):
        return to_text(value)
    text = json.dumps(to_text(value), ensure_ascii=False)
    return re.sub(_UNSAFE_IN_JSON, lambda found: f"\\u{ord(found[0]):04x}", text)


def to_text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"  # as PostgreSQL writes them; base64 could pass for a number or a formula
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, pa.MonthDayNano):
        days = 0 if value.months else value.days
        seconds = f"{Decimal(days * 86400 * 10**9 + value.nanoseconds).scaleb(-9).normalize():f}"
        return f"P{value.months}M{value.days}DT{seconds}S" if value.months else seconds
    if isinstance(value, Decimal):
        return f"{value:f}"
    return to_json(value) if isinstance(value, list | dict | bool) else str(value)


class CsvRows:
    """Text is always quoted and NULL never is, which tells an empty text from none."""

    def __init__(self, *, verbatim: bool) -> None:
        self._verbatim = verbatim
        self.escaped = 0

    def header(self, names: Sequence[str]) -> str:
        return ",".join(self._quoted(arrays.texts(names).cast(pa.large_string())).to_pylist())

    def rows(self, batch: Any) -> Any:
        # Many readers skip an empty line, and would lose the row.
        null = '""' if batch.num_columns == 1 and batch.schema.types[0] != pa.string() else ""
        cells = [pc.coalesce(self._cells(column), _scalar(null)) for column in batch.columns]
        return pc.binary_join_element_wise(*cells, _scalar(","))

    def _cells(self, column: Any) -> Any:
        kind = column.type
        if pa.types.is_floating(kind):
            return _float_cells(column, "NaN", "inf", "-inf")
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            return column.cast(pa.large_string())
        if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
            return _each(column, to_text)
        return self._quoted(column.cast(pa.large_string()) if kind == pa.string() else _each(column, to_text))

    def _quoted(self, texts: Any) -> Any:
        if not self._verbatim and _any(suspect := pc.match_substring_regex(texts, _FORMULA)):
            is_formula = pc.and_not(suspect, pc.match_substring_regex(texts, _HARMLESS))
            self.escaped += is_formula.true_count
            texts = pc.if_else(is_formula, _join("'", texts), texts)
        return _join('"', pc.replace_substring(texts, '"', '""'), '"')


def joined(lines: Any, ending: str) -> memoryview:
    """The bytes of these texts, each followed by `ending`."""
    _, offsets, data = _join(lines, ending).buffers()
    return memoryview(data or b"")[: memoryview(offsets).cast("B").cast("q")[len(lines)]]


def cell_values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except OverflowError:
        raise QueryError("A date is infinite or outside the years 1 to 9999. Cast its column: x::VARCHAR.") from None


def _float_cells(column: Any, nan: str, infinity: str, minus_infinity: str) -> Any:
    texts = column.cast(pa.large_string())
    texts = pc.if_else(pc.match_substring_regex(texts, r"^-?\d+$"), _join(texts, ".0"), texts)  # so it stays a float
    if pc.is_finite(column).false_count:
        for old, new in (("nan", nan), ("inf", infinity), ("-inf", minus_infinity)):
            texts = pc.if_else(pc.equal(texts, _scalar(old)), _scalar(new), texts)
    return texts


def _each(column: Any, convert: Callable[[Any], str]) -> Any:
    return pa.array([None if value is None else convert(value) for value in cell_values(column)], pa.large_string())


def _join(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*(_scalar(p) if isinstance(p, str) else p for p in parts), _scalar(""))


def _any(flags: Any) -> bool:
    return bool(flags.true_count)


@cache
def _scalar(text: str) -> Any:
    """Not pa.scalar, which would import pandas."""
    return arrays.texts([text]).cast(pa.large_string())[0]

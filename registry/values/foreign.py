"""Columns of NumPy, pandas, Polars and Arrow, as the cells that their Python scalars would make."""

import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from registry.values import arrays
from registry.values.cells import CellWriter
from registry.values.frames import frame_kind
from registry.values.tags import from_numpy, plain_scalar


def is_a(value: Any, module: str, *names: str) -> bool:
    """`isinstance`, without importing the library."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def is_column(value: Any) -> bool:
    return (
        isinstance(value, pa.Array | pa.ChunkedArray)
        or (is_a(value, "numpy", "ndarray") and value.ndim == 1)
        or is_a(value, "pandas", "Series", "Index")
        or is_a(value, "polars", "Series")
    )


def slice_column(column: Any, start: int, stop: int) -> Any:
    return column.iloc[start:stop] if is_a(column, "pandas", "Series") else column[start:stop]


def frame_columns(frame: Any, *, with_labels: bool = False) -> list[tuple[Any, Any]]:
    """Names and columns. A named pandas index counts, and `with_labels` also an unnamed one that is not of integers."""
    kind = frame_kind(frame)
    if kind == "arrow":
        return list(zip(frame.schema.names, frame.columns, strict=True))
    if kind == "polars":
        return [(column.name, column) for column in frame.get_columns()]
    index = []
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and with_labels and values.dtype.kind not in "iu":
            name = "index" if frame.index.nlevels == 1 else f"level_{level}"
        if name is not None and name not in frame.columns:
            index.append((name, values))
    return [*index, *frame.items()]


def column_cells(column: Any, writer: CellWriter) -> dict[str, pa.Array]:
    simple = _simplify(with_one_type(column))
    if isinstance(simple, pa.Array):
        if (cells := _arrow_cells(simple)) is not None:
            return cells
        if pa.types.is_time64(simple.type):
            simple = simple.cast(pa.time64("us"))  # raises where Python's time would drop nanoseconds
        simple = [plain_scalar(value) for value in simple.to_pylist()]
    return writer.columns(simple)


def with_one_type(column: Any) -> Any:
    """If some of a column's times are too fine for Python's, a list of them all in their library's type."""
    if is_a(column, "polars", "Series") and getattr(column.dtype, "time_unit", None) == "ns":
        column = column.to_arrow()
    if isinstance(column, pa.Array | pa.ChunkedArray):
        if (pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type)) and column.type.unit == "ns":
            import pyarrow.compute as pc

            nanoseconds = column.cast(pa.int64())
            if pc.any(pc.not_equal(pc.multiply(pc.divide(nanoseconds, 1000), 1000), nanoseconds)).as_py():
                return column.to_pylist()
    elif is_a(column, "pandas", "Series", "Index") and column.dtype.kind in "mM":
        if "[ns" in str(column.dtype) and _has_fine_times(column.dropna().to_numpy(f"{column.dtype.kind}8[ns]")):
            return [None if gap else value for value, gap in zip(column.tolist(), column.isna(), strict=True)]
    elif is_a(column, "numpy", "ndarray") and column.dtype.kind in "mM" and _has_fine_times(column):
        numpy = sys.modules["numpy"]
        return [None if value is numpy.ma.masked or numpy.isnat(value) else value for value in column]
    return column


def _has_fine_times(array: Any) -> bool:
    numpy = sys.modules["numpy"]
    if numpy.datetime_data(array.dtype)[0] not in ("ns", "ps", "fs", "as"):
        return False
    return bool(((array.astype(f"{array.dtype.kind}8[us]") != array) & ~numpy.isnat(array)).any())


def numpy_values(array: Any) -> list[Any]:
    """What a loop over it gives, with Python's scalars for NumPy's, and None for what is masked."""
    ma = sys.modules["numpy"].ma
    if type(array) is ma.MaskedArray and array.ndim == 1 and array.dtype.kind not in "mMV":
        return list(array.tolist())  # the same, but far quicker
    return [None if value is ma.masked else plain_scalar(value) for value in array]


def _simplify(column: Any) -> Any:
    """An Arrow array where that changes no value, else a list."""
    if is_a(column, "polars", "Series"):
        column = column.to_list() if str(column.dtype) in ("Object", "Int128", "UInt128") else column.to_arrow()
    elif is_a(column, "pandas", "Series", "Index"):
        if is_a(column.dtype, "numpy", "dtype"):
            column = column.to_numpy()
        elif hasattr(column.array, "__arrow_array__") and _is_plain_in_arrow(column.dtype):
            column = column.array.__arrow_array__()
        else:
            return [None if gap else plain_scalar(v) for v, gap in zip(column.tolist(), column.isna(), strict=True)]
    if is_a(column, "numpy", "ndarray"):
        numpy = sys.modules["numpy"]
        if type(column) not in (numpy.ndarray, numpy.memmap):  # it may have a unit, or a mask
            return numpy_values(column)
        if column.dtype.kind in "SUV" and not column.dtype.names:
            return column.tolist()
        if column.dtype.kind in "biuf" and column.itemsize <= 8:
            return from_numpy(column)
        return column.tolist() if column.dtype == "complex128" else [plain_scalar(value) for value in column]
    return arrays.whole(column) if isinstance(column, pa.ChunkedArray | pa.Array) else column


def _arrow_cells(array: pa.Array) -> dict[str, pa.Array] | None:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary.cast(_layout(array.dictionary.type)).take(array.indices)
    kind, is_ = array.type, pa.types
    choices: Sequence[tuple[bool, str, pa.DataType]] = (
        (is_.is_boolean(kind), "bool", pa.bool_()),
        (is_.is_integer(kind), "int", pa.int64()),
        (is_.is_floating(kind), "float", pa.float64()),
        (_layout(kind) == pa.large_string(), "str", pa.string()),
        (_layout(kind) == pa.large_binary(), "bytes", pa.binary()),
        (is_.is_date32(kind), "date", pa.date32()),
        (is_.is_timestamp(kind) and kind.tz is None, "datetime", pa.timestamp("us")),
    )
    for matches, tag, target in choices:
        if matches:
            try:
                cells = {tag: array if kind == target else array.cast(target)} if array.null_count < len(array) else {}
            except pa.ArrowInvalid:  # it does not fit: a uint64 past 2**63, or nanoseconds
                return None
            if array.null_count:
                cells["none"] = _true_or_null(array.is_null())
            return cells
    return None


def _layout(kind: pa.DataType) -> pa.DataType:
    """One type for the three layouts of text, and one for those of bytes."""
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) else kind


def _true_or_null(flags: pa.Array) -> pa.Array:
    bits = flags.buffers()[1]
    return pa.Array.from_buffers(pa.bool_(), len(flags), [bits, bits], offset=flags.offset)


def _is_plain_in_arrow(dtype: Any) -> bool:
    """Of pandas' own dtypes. Periods and intervals would become Arrow's extension types, and come back as numbers."""
    return dtype.kind in "biufOU" and not dtype.name.startswith(("period", "interval"))

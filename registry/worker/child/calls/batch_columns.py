"""From stored arguments to the arrays that a batch's call gets, and from what it returns to a result for each row."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import pyarrow as pa

from registry.base.units import show_count
from registry.store.format.maps import Version
from registry.store.storage.files import Files
from registry.store.storage.objects import Objects
from registry.values import arrays
from registry.values.cells import ATOMS, CellWriter
from registry.values.decode import decode
from registry.values.foreign import column_cells, frame_columns, is_a, is_column, numpy_values, slice_column
from registry.values.frames import frame_kind
from registry.values.names import ARGUMENT, EXACT, KEY, RESULT, by_name, named
from registry.values.results import SHAPE
from registry.values.tags import classify, plain_scalar
from registry.worker.child.calls.batch_order import Arguments, LostOrder, in_row_order
from registry.worker.child.outcomes import UnsentOutcomes

# By tag: the dtype that Arrow's buffer has, and the one that the function gets.
_DTYPES = {
    "int": ("i8", "i8"),
    "float": ("f8", "f8"),
    "date": ("i4", "M8[D]"),
    "datetime": ("M8[us]", "M8[us]"),
    "timedelta": ("m8[us]", "m8[us]"),
}
_ADVICE = "With batch=, return a value for each row: an array, list or series, or a dict of those or a data frame."

Column = Any  # a list, or an array or series whose first axis is the rows
Returned = Column | dict[Any, Column]


class BatchArguments:
    def __init__(self, files: Files, version: Version, table: pa.Table) -> None:
        cells = by_name(arrays.columns_of(table), ARGUMENT)
        self._columns, self._get = [cells[name] for name in version.arguments], Objects(files).get

    def slice(self, start: int, count: int) -> list[Any]:
        """New arrays each time, so that a call may change them."""
        return [
            self._array({tag: column.slice(start, count) for tag, column in cells.items()}, count)
            for cells in self._columns
        ]

    def _array(self, cells: Mapping[str, pa.ChunkedArray], count: int) -> Any:
        # The dtype follows from the types that the argument has at all, and not from those in this batch.
        if len(cells) == 1:
            ((tag, chunks),) = cells.items()
            column = arrays.whole(chunks)
            data, start, stop = column.buffers()[1], column.offset, column.offset + count
            if tag in _DTYPES:
                stored, given = _DTYPES[tag]
                return numpy.frombuffer(data, stored, stop)[start:].astype(given)
            if tag == "bool":
                bits = numpy.frombuffer(data, "u1")[start // 8 :]
                return numpy.unpackbits(bits, count=start % 8 + count, bitorder="little")[start % 8 :].view(bool)
        values = decode(cells, count, self._get)
        if cells.keys() <= {"int", "float", EXACT} and all(map(_is_number, values)):
            if "float" not in cells:
                return numpy.array(values, "i8")
            if all(isinstance(value, float) or float(value) == int(value) for value in values):
                return numpy.array(values, "f8")
        return numpy.fromiter(values, object, count)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, numpy.int64, numpy.float64)


class WrongShape(Exception):
    """The return does not have one value for each row. Smaller batches might hide that, so none are tried."""

    def __init__(self, what: str, length: int | None = None) -> None:
        super().__init__(f"the function returned {what}. {_ADVICE}")
        self.length = length


def checked(returned: Any, rows: int, arguments: Arguments) -> Returned:
    if is_a(returned, "astropy.table", "Table"):
        returned = dict(returned.columns)  # as an array it would lose its units
    if frame_kind(returned):
        pairs = frame_columns(_in_order(returned, rows, arguments))
        if frame_kind(returned) == "pandas":  # its index has been followed
            pairs = [(label, _without_index(column)) for label, column in pairs]
        returned = {str(label): column for label, column in pairs}
        if len(returned) < len(pairs):
            raise WrongShape("a data frame in which two columns have one name")
    if not isinstance(returned, Mapping):
        return _column(returned, rows, arguments, "")
    if not returned:
        raise WrongShape("no columns")
    return {key: _column(value, rows, arguments, f" under {key!r}") for key, value in returned.items()}


def _in_order(value: Any, rows: int, arguments: Arguments) -> Any:
    try:
        return in_row_order(value, rows, arguments)
    except LostOrder as lost:
        raise WrongShape(
            f"its rows in another order, under an index of {lost} that has equal labels, so they can't be put back; "
            "keep the index that the frame was made with"
        ) from None


def _without_index(column: Any) -> Any:
    return column.reset_index(drop=True) if is_a(column, "pandas", "Series") else column


def _column(value: Any, rows: int, arguments: Arguments, where: str) -> Column:
    if is_a(value, "xarray", "DataArray"):
        value = value.to_series() if value.ndim == 1 and not _has_unit(value.data) else value.data
    value = _in_order(value, rows, arguments)
    if isinstance(value, tuple) and any(isinstance(item, list | numpy.ndarray) or is_column(item) for item in value):
        raise WrongShape(f"a tuple of arrays{where}, which could be rows or columns")
    if isinstance(value, tuple | range):
        value = list(value)
    elif "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].api.extensions.ExtensionArray):
        value = sys.modules["pandas"].Series(value)
    elif _has_unit(value) and not isinstance(value, numpy.ndarray):
        value = list(value) if value.ndim else value
    elif hasattr(value, "__array__") and not (is_column(value) or isinstance(value, numpy.ndarray | numpy.generic)):
        value = numpy.asarray(value)  # a tensor, or the like
    if not (isinstance(value, list) or is_column(value) or (isinstance(value, numpy.ndarray) and value.ndim)):
        raise WrongShape(f"{'None' if value is None else f'one {type(value).__name__}'}{where}")
    if len(value) != rows:
        what = f"the wrong length{where}: {show_count(len(value), 'value')} for {show_count(rows, 'row')}"
        raise WrongShape(what, len(value))
    return value


def _has_unit(value: Any) -> bool:
    """As pint's quantities have, which NumPy would strip of it."""
    return hasattr(type(value), "units") and hasattr(value, "ndim")


def is_square(returned: Any, rows: int) -> bool:
    """Whether it would have the right length also if the rows were along another of its axes."""
    if isinstance(returned, Mapping):
        return any(is_square(column, rows) for column in returned.values())
    if len(shape := _shape(returned)) > 1:
        return rows in shape[1:]
    first = returned[0] if isinstance(returned, list | tuple) and returned else None
    if isinstance(first, list | tuple):
        return len(first) == rows or is_square(first, rows)
    return rows in _shape(first)


def _shape(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", None)
    return shape if isinstance(shape, tuple) else ()


def values_of(returned: Returned) -> list[Any]:
    """A Python value for each row."""
    if isinstance(returned, dict):
        return [dict(zip(returned, row, strict=True)) for row in zip(*map(values_of, returned.values()), strict=True)]
    if isinstance(returned, list):
        return returned
    if isinstance(returned, numpy.ndarray):
        if type(returned) is numpy.ndarray and returned.ndim == 1 and returned.dtype.kind not in "mMV":
            return list(returned.tolist())
        return numpy_values(returned)
    return list(map(plain_scalar, returned.to_pylist() if hasattr(returned, "to_pylist") else returned.to_list()))


def hold(returned: Returned, rows: int, unsent: UnsentOutcomes) -> None:
    """Raises, with nothing held, if some value can't be stored."""
    if isinstance(returned, dict):
        is_text = all(type(key) is str for key in returned)
        is_columnar = is_text and type(unsent.writer.capture(dict.fromkeys(returned))) is dict  # not too many keys
    else:
        is_columnar = not _may_hold_records(returned)
    if is_columnar:
        unsent.add_tables(_tables(returned, 0, rows, unsent))
    else:
        unsent.add_values(_captured(values_of(returned), unsent.writer.capture))


def _captured(values: list[Any], capture: Callable[[Any], Any]) -> list[Any]:
    return values if ATOMS.issuperset(map(type, values)) else list(map(capture, values))


def _may_hold_records(column: Column) -> bool:
    """Whether its values may be dicts or the like, whose keys become columns."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return bool(pa.types.is_struct(column.type))
    return isinstance(column, list) or str(column.dtype).lower().startswith(("object", "struct"))


def _tables(returned: Returned, start: int, stop: int, unsent: UnsentOutcomes) -> list[pa.Table]:
    try:
        if not isinstance(returned, dict):
            return [arrays.table_of(named(RESULT, "", _cells(slice_column(returned, start, stop), unsent.cells)))]
        shape = unsent.writer.columns([dict.fromkeys(returned)])[SHAPE]
        columns = {SHAPE: pa.repeat(shape[0], stop - start)}
        for key, column in returned.items():
            columns |= named(KEY, key, _cells(slice_column(column, start, stop), unsent.cells))
        return [arrays.table_of(columns)]
    except arrays.BatchTooBig:
        return _tables(returned, start, (start + stop) // 2, unsent) + _tables(
            returned, (start + stop) // 2, stop, unsent
        )


def _cells(column: Column, writer: CellWriter) -> dict[str, pa.Array]:
    """By tag. They share no memory with `column`, which the next call may write to."""
    if type(column) is numpy.ndarray and column.ndim == 2:
        if column.nbytes > arrays.BATCH_BYTES and len(column) > 1:
            raise arrays.BatchTooBig
        tag, _, is_exact = classify(column[0])
        if tag and tag.startswith("array:") and is_exact:
            ends = numpy.arange(len(column) + 1, dtype="i4") * column.shape[1]
            return {tag: pa.ListArray.from_arrays(_to_arrow(ends), _to_arrow(column.flatten()))}
    elif type(column) is numpy.ndarray and column.ndim == 1:
        for tag, kinds, dtype in (("float", "f", "f8"), ("int", "iu", "i8"), ("bool", "b", "?")):
            if column.dtype.kind in kinds and numpy.can_cast(column.dtype, dtype):
                return {tag: _to_arrow(column.astype(dtype))}
    if is_column(column) and not _may_hold_records(column):
        return {tag: pa.concat_arrays([array]) for tag, array in column_cells(column, writer).items()}
    return writer.columns(_captured(values_of(column), writer.capture))


def _to_arrow(array: Any) -> pa.Array:
    data = numpy.packbits(array, bitorder="little") if array.dtype.kind == "b" else array
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(data)])

"""From columns of stored arguments to the NumPy arrays that a batch's call gets."""

from collections.abc import Mapping
from typing import Any

import numpy
import pyarrow as pa

from registry.store.files import Files
from registry.store.maps import Version
from registry.store.objects import Objects
from registry.values import arrays
from registry.values.decode import decode
from registry.values.names import ARGUMENT, EXACT, by_name

# By tag: the dtype that Arrow's buffer has, and the one that the function gets.
_DTYPES = {
    "int": ("i8", "i8"),
    "float": ("f8", "f8"),
    "date": ("i4", "M8[D]"),
    "datetime": ("M8[us]", "M8[us]"),
    "timedelta": ("m8[us]", "m8[us]"),
}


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

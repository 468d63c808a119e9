"""Proving that no two rows of an axis are equal, as they go by. That is so for most, and spares them a search."""

import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.define.stored_rows import key_columns, without_orders
from registry.values import arrays

_MOST_HASHED = 1 << 24  # rows, which take 8 bytes each
_ODD = 0x9E3779B97F4A7C15


class Distinctness:
    """Either of two proofs will do: a column rises from each row to the next, or the numbers' hashes all differ."""

    def __init__(self) -> None:
        self._rows = 0
        self._rising: dict[str, Any] = {}  # the last value of each such column
        self._hashed: list[str] = []  # the columns
        self._hashes: list[Any] = []

    def watch(self, table: pa.Table) -> None:
        if self._rows and not self._rising and not self._hashed:
            return
        keys = {name: column for name, column in key_columns(without_orders(table)).items() if not column.null_count}
        self._rising = {name: column[-1].as_py() for name, column in keys.items() if self._rises(name, column)}
        numbers = sorted(name for name, column in keys.items() if column.type == pa.int64())
        is_as_before = not self._rows or numbers == self._hashed
        self._rows += len(table)
        if numbers and is_as_before and self._rows <= _MOST_HASHED and "numpy" in sys.modules:
            self._hashed = numbers
            self._hashes.append(_hashes([keys[name] for name in numbers]))
        else:
            self._hashed, self._hashes = [], []

    def _rises(self, name: str, column: pa.Array) -> bool:
        if self._rows and not (name in self._rising and self._rising[name] < column[0].as_py()):
            return False
        return len(column) == 1 or bool(pc.all(pc.less(column[:-1], column[1:])).as_py())

    def is_proven(self) -> bool:
        """It frees the hashes, so a second answer may be a needless no."""
        blocks, self._hashes = self._hashes, []
        if self._rising or not blocks:
            return bool(self._rising)
        hashes = sys.modules["numpy"].concatenate(blocks)
        blocks.clear()
        hashes.sort()
        return not (hashes[1:] == hashes[:-1]).any()


def _hashes(columns: list[pa.Array]) -> Any:
    numpy = sys.modules["numpy"]
    hashes = numpy.zeros(len(columns[0]), "u8")
    for column in columns:
        hashes += numpy.frombuffer(arrays.view(column, "q"), "u8")
        hashes ^= hashes >> numpy.uint64(32)
        hashes *= numpy.uint64(_ODD)
    return hashes

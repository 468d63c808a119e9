"""A pandas result's index may tell that the call has reordered its rows, by their positions or by an argument."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy

Arguments = Callable[[], Mapping[str, Any]]  # the batch's arrays by name, as they were before the call


class UnclearOrder(Exception):
    """The index can be read in two ways. That is chance, which a smaller batch ends."""


class LostOrder(Exception):
    """The rows are reordered, and the index can't tell them apart. It names the argument that labels them."""


def in_row_order(value: Any, rows: int, arguments: Arguments) -> Any:
    """Anything but a pandas series or frame of that many rows comes back as it is."""
    pandas = sys.modules.get("pandas")
    if not pandas or not isinstance(value, pandas.Series | pandas.DataFrame) or len(value) != rows or rows == 1:
        return value
    index, positions = value.index, pandas.RangeIndex(rows)
    if isinstance(index, pandas.RangeIndex) and index.name is None and index.equals(positions):
        return value
    columns = {name: column for name, column in arguments().items() if _can_label(column)}
    if index.nlevels > 1 and not set(index.names) <= columns.keys():
        index = index.get_level_values(-1)  # groupby().apply() puts the group's keys before the row's own label
    readings = _readings(index, columns)
    orders = [order for labels in readings.values() if (order := _order(index, labels)) is not None]
    if any(not numpy.array_equal(order, orders[0]) for order in orders[1:]):
        raise UnclearOrder
    if orders:
        return value.iloc[orders[0]]
    for name, labels in readings.items():
        if _counts(index) == _counts(labels):
            raise LostOrder(name)
    return value


def _can_label(column: Any) -> bool:
    return bool(column.dtype != object) or all(map(sys.modules["pandas"].api.types.is_hashable, column))


def _readings(index: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the index may have been before any reordering."""
    pandas = sys.modules["pandas"]
    if index.nlevels > 1:
        return {", ".join(index.names): pandas.MultiIndex.from_arrays([arguments[name] for name in index.names])}
    readings = {name: pandas.Index(column, tupleize_cols=False) for name, column in arguments.items()}
    if index.name in readings:
        return {index.name: readings[index.name]}
    return readings | {"": pandas.RangeIndex(len(index))}


def _order(index: Any, labels: Any) -> Any:
    """Where each label is in the index; None unless that is a reordering of them."""
    if index.equals(labels):
        return numpy.arange(len(labels))
    if not (index.is_unique and labels.is_unique):
        return None
    order = index.get_indexer(labels)
    return order if (order >= 0).all() else None


def _counts(index: Any) -> dict[Any, int]:
    return dict(index.value_counts(dropna=False).items())

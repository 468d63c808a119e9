"""A pandas frame as Arrow columns and back, exactly.

Arrow's own conversion turns object columns of integers into floats and lists into arrays, and refuses mixed ones.
Here the labels and dtypes travel beside the columns, and a cell that Arrow has no type for is pickled.
"""

import datetime
import decimal
import pickle
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

_LAYOUT = b"pandas_layout"
# Equal values of these types have equal pickles.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, datetime.date, decimal.Decimal}


def parts_of(frame: Any) -> list[Any]:
    """The columns, then the levels of the index."""
    columns = [frame.iloc[:, position] for position in range(frame.shape[1])]
    return columns + [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]


def pack(frame: Any) -> pa.Table:
    """A column for each of `parts_of`, named by its position."""
    import cloudpickle

    parts = parts_of(frame)
    layout = (
        frame.iloc[:0].reset_index(drop=True),
        [part.dtype for part in parts],
        list(frame.index.names),
        isinstance(frame.index, pd.MultiIndex),
    )
    columns = {str(position): _pack_part(part) for position, part in enumerate(parts)}
    return pa.table(columns, metadata={_LAYOUT: cloudpickle.dumps(layout)})


def unpack(table: pa.Table) -> Any:
    empty, dtypes, level_names, multi = pickle.loads(table.schema.metadata[_LAYOUT])
    parts = [pd.Series(_unpack_part(*pair), dtype=pair[1]) for pair in zip(table.columns, dtypes, strict=True)]
    width = empty.shape[1]
    levels = [
        pd.Index(part, dtype=part.dtype, name=name, tupleize_cols=False)
        for part, name in zip(parts[width:], level_names, strict=True)
    ]
    frame = pd.DataFrame(dict(enumerate(parts[:width])), index=range(len(table)), copy=False)
    frame.columns = empty.columns
    frame.index = pd.MultiIndex.from_arrays(levels) if multi else levels[0]
    return empty._constructor(frame).__finalize__(empty)


def is_pickled(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind not in "biufmM" or dtype.itemsize > 8 or not dtype.isnative
    return not isinstance(dtype, pd.CategoricalDtype) and not hasattr(dtype, "__from_arrow__")


def fingerprint(cell: object) -> bytes:
    """Bytes that are equal for equal cells, in any process. The pickle of a set, for one, is not."""
    if type(cell) in _PLAIN:
        return pickle.dumps(cell, 5)
    import joblib

    try:
        return str(joblib.hash(cell)).encode()
    except pickle.PicklingError:  # a lambda or a local class
        return _pickled(cell)


def _pickled(cell: object) -> bytes:
    if type(cell) in _PLAIN:
        return pickle.dumps(cell, 5)
    import cloudpickle

    return bytes(cloudpickle.dumps(cell))


def _pack_part(part: Any) -> Any:
    if isinstance(part.dtype, pd.CategoricalDtype):
        return pa.array(part.array.codes)
    if is_pickled(part.dtype):
        try:
            return pa.array(map(_pickled, part), pa.large_binary(), size=len(part))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"Column {part.name!r} can't be stored: {error}. Leave that column out.") from error
    return pa.array(part.to_numpy() if isinstance(part.dtype, np.dtype) else part.array)


def _unpack_part(column: pa.ChunkedArray, dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical.from_codes(np.array(column.to_numpy()), dtype=dtype)
    if is_pickled(dtype):
        return np.fromiter(map(pickle.loads, column.to_pylist()), object, len(column))
    if isinstance(dtype, np.dtype):
        return np.require(column.to_numpy(), requirements="W")
    return dtype.__from_arrow__(column).copy()  # Arrow's memory is read-only

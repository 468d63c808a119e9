"""What arrays and tables hold, apart from how they lie in memory.

A library is imported here only once a value of its own has turned up, so it is loaded already.
"""

import functools
import hashlib
import os
import re
import sys
from typing import Any, NamedTuple

_BLOCK = 1 << 20
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class Hashed(NamedTuple):
    """Stands for so many bytes."""

    digest: bytes
    size: int


def module_name(value: object) -> str:
    """Of its class. SymPy's undefined functions have None."""
    return str(type(value).__module__)


def content_of(value: Any) -> tuple[Any, ...] | None:
    """Simpler values that describe an array or a table. None for anything else."""
    library = module_name(value).partition(".")[0]
    describe = _LIBRARIES.get(library)
    return describe(value, sys.modules[library]) if describe and library in sys.modules else None


def _numpy(value: Any, np: Any) -> tuple[Any, ...] | None:
    if isinstance(value, np.generic):
        return "numpy scalar", np.asarray(value)
    if isinstance(value, np.dtype):
        return "dtype", str(value)
    if isinstance(value, np.ma.MaskedArray if "numpy.ma" in sys.modules else ()):
        return "masked array", np.ma.getmaskarray(value), value.compressed()
    if not isinstance(value, np.ndarray):
        return None
    kind = "array" if type(value) in (np.ndarray, np.memmap) else type(value).__name__
    array = np.asarray(value)
    if array.dtype.names:  # a field at a time: the padding between them holds anything
        return kind, array.shape, [(name, array[name]) for name in array.dtype.names]
    if array.dtype.kind in "OT":
        return kind, array.shape, array.dtype.kind, array.ravel().tolist()
    if array.dtype.char in "gG":  # padded too
        return kind, array.shape, array.dtype.char, [str(item) for item in array.flat]
    dtype, state = array.dtype.newbyteorder("<"), hashlib.sha256()
    rows = array.reshape(-1) if array.flags.c_contiguous else array
    step = max(1, _BLOCK * len(rows) // max(1, array.size))
    for start in range(0, len(rows) if array.nbytes else 0, step):
        block = np.ascontiguousarray(rows[start : start + step], dtype).reshape(-1)
        if dtype.kind == "f" and (gaps := np.isnan(block)).any():
            block = block.copy()
            block[gaps] = np.nan
        state.update(block.view(np.uint8))
    return kind, array.shape, dtype.str, Hashed(state.digest(), array.nbytes)


def _pandas(value: Any, pd: Any) -> tuple[Any, ...] | None:
    if isinstance(value, pd.DataFrame):
        return (
            "pandas frame",
            value.columns,
            value.index,
            [_cells(cells, pd) for _, cells in value.items()],
            value.attrs,
        )
    if isinstance(value, pd.Series):
        return "pandas series", value.name, value.index, _cells(value, pd), value.attrs
    if isinstance(value, pd.Index):
        levels = [_cells(value.get_level_values(level), pd) for level in range(value.nlevels)]
        return "pandas index", list(value.names), levels, getattr(value, "freqstr", None)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return "pandas array", _cells(pd.Series(value), pd)
    return None


def _cells(column: Any, pd: Any) -> Any:
    cells = column.array
    if not isinstance(column.dtype, pd.api.extensions.ExtensionDtype):
        return column.to_numpy()
    if isinstance(cells, pd.Categorical):
        return "category", cells.categories, cells.ordered, cells.codes
    if hasattr(cells, "asi8"):
        return str(column.dtype), cells.asi8
    if hasattr(cells, "__arrow_array__") and not isinstance(column.dtype, pd.IntervalDtype):
        try:
            return str(column.dtype), cells.__arrow_array__()
        except ValueError:  # text that isn't valid Unicode
            pass
    return str(column.dtype), list(cells)


def _polars(value: Any, pl: Any) -> tuple[Any, ...] | None:
    if isinstance(value, pl.DataFrame):
        return "polars frame", value.get_columns()
    if isinstance(value, pl.Series):
        simple = value.dtype not in (pl.Object, pl.Int128)
        return "polars series", value.name, str(value.dtype), value.to_arrow() if simple else value.to_list()
    return None


def _arrow(value: Any, pa: Any) -> tuple[Any, ...] | None:
    if isinstance(value, pa.Table | pa.RecordBatch):
        return "arrow table", value.schema.names, value.columns
    if not isinstance(value, pa.Array | pa.ChunkedArray):
        return None
    kind = value.type
    if pa.types.is_dictionary(kind):
        chunks = value.chunks if isinstance(value, pa.ChunkedArray) else [value]
        plain = pa.large_string() if pa.types.is_string_view(kind.value_type) else kind.value_type
        return "arrow", str(kind), pa.chunked_array([c.dictionary.cast(plain).take(c.indices) for c in chunks], plain)
    if str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        value = value.cast(pa.large_binary())
    elif pa.types.is_boolean(kind):
        value = value.cast(pa.uint8())
    elif not pa.types.is_primitive(kind) or pa.types.is_null(kind):
        return "arrow", str(kind), value.to_pylist()
    gaps = _packed(value.is_null().cast(pa.uint8()), pa) if value.null_count else None
    return "arrow", str(kind), len(value), gaps, _packed(value.drop_null(), pa)


def _packed(column: Any, pa: Any) -> Hashed | None:
    if not len(column):
        return None
    # Joining also drops what lies outside a slice.
    array = pa.concat_arrays(column.chunks if isinstance(column, pa.ChunkedArray) else [column])
    buffers = [memoryview(buffer or b"").cast("B") for buffer in array.buffers()[1:]]
    if len(buffers) == 2:
        offsets = buffers[0][: 8 * (len(array) + 1)]
        buffers = [offsets, buffers[1][: offsets.cast("q")[-1]]]
    else:
        buffers = [buffers[0][: len(array) * array.type.bit_width // 8]]
    return Hashed(b"".join(hashlib.sha256(buffer).digest() for buffer in buffers), sum(map(len, buffers)))


def _torch(value: Any, torch: Any) -> tuple[Any, ...] | None:
    if not isinstance(value, torch.Tensor):
        return None
    # A tensor's pickle holds a memory address.
    dense = value.detach().cpu().to_dense()
    return "tensor", str(value.dtype), (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()


_LIBRARIES = {"numpy": _numpy, "pandas": _pandas, "polars": _polars, "pyarrow": _arrow, "torch": _torch}


def subclass_state(value: Any) -> Any:
    """What a subclass of NumPy's array holds beside its items, such as a unit."""
    np = sys.modules.get("numpy")
    if np and isinstance(value, np.ndarray) and not module_name(value).startswith("numpy"):
        return type(value), getattr(value, "__dict__", None)
    return None


def finer_points(value: Any) -> Any:
    """What two arrays with equal content can still differ in."""
    if type(value).__name__ == "MaskedArray":
        return value.data, value.fill_value
    return value.requires_grad if module_name(value).startswith("torch") else None


def lasting_state(value: object, state: Any) -> Any:
    """An object's state without the timings, random names and cached flags that differ between two equal ones."""
    module, name = module_name(value), type(value).__name__
    if name == "SerializableLock" and module.startswith(("xarray.", "dask.")) and re.fullmatch(_UUID, str(state)):
        return None
    if name == "CachingFileManager" and module.startswith("xarray."):
        # Its last item is a random name. The values are still in the file, so the file's bytes stand for them.
        return state[:-1], [_file_digest(path) for path in state[1] if isinstance(path, str | os.PathLike)]
    if type(state) is not dict:
        return state
    if module.startswith("scipy.sparse"):
        return {key: item for key, item in state.items() if not key.startswith("_has_")}
    if module.startswith("sklearn."):
        state = {key: item for key, item in state.items() if key not in ("refit_time_", "_sklearn_version")}
        if isinstance(results := state.get("cv_results_"), dict):
            state["cv_results_"] = {key: item for key, item in results.items() if not key.endswith("_time")}
    return state


def _file_digest(path: "str | os.PathLike[str]") -> bytes | None:
    if not os.path.isfile(path):  # a URL
        return None
    stat = os.stat(path)
    return _read_digest(os.path.abspath(path), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=4096)
def _read_digest(path: str, _stamp: tuple[int, ...]) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def assumptions_of(cls: type) -> dict[str, Any] | None:
    """What tells two of SymPy's undefined functions of one name apart. None for any other class."""
    is_undefined = type(cls).__name__ == "UndefinedFunction" and module_name(cls).startswith("sympy.")
    return vars(cls).get("_kwargs") if is_undefined else None

"""Tags: the name under which each kind of Python value is stored, and its Arrow column."""

import datetime as dt
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa

from registry.values import arrays
from registry.values.identity import python_scalar
from registry.values.names import EXACT, EXACT_LARGE, FIELDS, IDENTITY, NOTES, ORDER, WIDE, is_text

LARGE = 256 << 20  # a larger value is an object of its own
MICROSECOND = dt.timedelta(microseconds=1)
_EPOCH = dt.datetime(1970, 1, 1)
_DECIMAL_PLACES = 18

ATOM_TAGS = {
    type(None): "none",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    bytes: "bytes",
    dt.date: "date",
    dt.time: "time",
    dt.datetime: "datetime",
    dt.timedelta: "timedelta",
}
ATOMS = frozenset(ATOM_TAGS)  # immutable, so a later call can't change them
PLAIN_TAGS = (*ATOM_TAGS.values(), "bigint")  # these columns are their own identity
ALWAYS_FIT = {"none", "bool", "float", "date"}
_ARRAY_KINDS = {"bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_BARE_ARRAYS = {("numpy", "ndarray"), ("torch", "Tensor"), ("jaxlib", "ArrayImpl"), ("xarray", "DataArray")}


def _micros(values: Sequence[dt.timedelta]) -> pa.Array:
    return arrays.integers([value // MICROSECOND for value in values])


def _since_midnight(value: dt.time) -> dt.timedelta:
    return dt.datetime.combine(_EPOCH, value) - _EPOCH


_BUILDERS: dict[str, Callable[[Sequence[Any]], pa.Array]] = {
    "none": lambda values: arrays.booleans([True] * len(values)),
    "bool": arrays.booleans,
    "int": arrays.integers,
    "float": arrays.floats,
    "int64": arrays.integers,
    "float64": arrays.floats,
    "str": arrays.texts,
    "bigint": lambda values: arrays.texts(list(map(str, values))),
    "date": lambda values: (
        arrays.integers([(v - _EPOCH.date()).days for v in values]).cast(pa.int32()).view(pa.date32())
    ),
    "time": lambda values: _micros(list(map(_since_midnight, values))).view(pa.time64("us")),
    "datetime": lambda values: _micros([value - _EPOCH for value in values]).view(pa.timestamp("us")),
    "instant": lambda values: _micros([v - _EPOCH.replace(tzinfo=dt.UTC) for v in values]).view(
        pa.timestamp("us", "UTC")
    ),
    "timedelta": _micros,
    "decimal": lambda values: pa.array(values, pa.decimal128(38, _DECIMAL_PLACES)),
    **dict.fromkeys(("large", EXACT_LARGE, FIELDS, NOTES), arrays.texts),
    **dict.fromkeys(("bytes", "pickle", EXACT, IDENTITY, ORDER, WIDE), arrays.binaries),
}


def build(tag: str, payloads: Sequence[Any]) -> pa.Array:
    """The column of a tag, from what `classify` says that SQL sees."""
    if tag in _BUILDERS:
        return _BUILDERS[tag](payloads)
    container, _, item_tag = tag.partition(":")
    if container == FIELDS:
        return arrays.lists(payloads, build(item_tag, list(chain.from_iterable(payloads))))
    if container == "array":
        if len(payloads) > 1 and sum(payload.nbytes for payload in payloads) > arrays.BATCH_BYTES:
            raise arrays.BatchTooBig
        return arrays.lists(payloads, from_numpy(sys.modules["numpy"].concatenate(payloads)))
    return arrays.lists(payloads, arrays.with_nulls(_BUILDERS[item_tag], list(chain.from_iterable(payloads))))


def from_numpy(array: Any) -> pa.Array:
    """A 1-D array of numbers or bools."""
    if array.dtype.kind == "b":
        return arrays.booleans(array.tolist())
    data = sys.modules["numpy"].ascontiguousarray(array, array.dtype.newbyteorder("="))
    return pa.Array.from_buffers(pa.from_numpy_dtype(data.dtype), len(data), [None, pa.py_buffer(data)])


def classify(value: Any) -> tuple[str | None, Any, bool]:
    """The tag under which SQL sees a value, what it sees, and whether that is the whole truth."""
    kind = type(value)
    if tag := ATOM_TAGS.get(kind):
        return _classify_atom(value, tag)
    if kind is list or kind is tuple:
        return _classify_sequence(value, kind.__name__)
    if kind is Decimal:
        fits = value.is_finite() and value.adjusted() < 38 - _DECIMAL_PLACES
        return (
            ("decimal", value, False) if fits and value.as_tuple().exponent >= -_DECIMAL_PLACES else (None, None, False)
        )
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray and value.ndim == 1 and value.nbytes <= LARGE:
        if value.dtype.isnative and (name := _dtype_name(value.dtype)) in _ARRAY_KINDS:
            return f"array:{name}", value.copy(), True
        if value.dtype.kind != "V":
            return *_classify_sequence(list(value), "list")[:2], False
    elif (plain := plain_scalar(value)) is not value:
        return *classify(plain)[:2], False
    return None, None, False


def lone_number(value: Any) -> bool | int | float | None:
    """The number in an array of no dimensions. None for anything else, such as a subclass that adds a unit."""
    kind = type(value)
    if (str(kind.__module__).partition(".")[0], kind.__name__) not in _BARE_ARRAYS or value.ndim:
        return None
    number = value.item() if getattr(value.dtype, "kind", "f") in "biuf" else None
    return number if type(number) in (bool, float) or (type(number) is int and number < 2**63) else None


def _dtype_name(dtype: Any) -> str:
    # dtype.name is computed in Python, and takes microseconds.
    return "bool" if dtype.kind == "b" else f"{dict(i='int', u='uint', f='float').get(dtype.kind)}{dtype.itemsize * 8}"


def _classify_atom(value: Any, tag: str) -> tuple[str | None, Any, bool]:
    if tag == "int" and not -(2**63) <= value < 2**63:
        return ("bigint" if abs(value) < 10**38 else None), value, True
    if tag == "datetime" and value.tzinfo and value.year in (dt.MINYEAR, dt.MAXYEAR):
        return None, None, False  # in UTC it may be no date at all
    if tag == "datetime" and (value.tzinfo or value.fold):
        return ("instant", value, False) if value.utcoffset() is not None else (tag, value.replace(tzinfo=None), False)
    unfit = (
        (tag == "str" and (len(value) > LARGE // 4 or not is_text(value)))
        or (tag == "bytes" and len(value) > LARGE)
        or (tag == "time" and (value.tzinfo or value.fold))
        or (tag == "timedelta" and abs(value.days) >= 10**8)
    )
    return (None if unfit else tag), value, True


def _classify_sequence(value: Sequence[Any], container: str) -> tuple[str | None, Any, bool]:
    kinds = set(map(type, value)) - {type(None)}
    if len(value) > LARGE // 8:
        return None, None, False
    if kinds <= {float} or kinds == {bool}:
        return f"{container}:{ATOM_TAGS[kinds.pop()] if kinds else 'none'}", list(value), True
    if any(kind in (list, tuple) or kind.__name__ == "ndarray" for kind in kinds):
        return None, None, False
    items = [classify(item) for item in value]
    tags = {tag for tag, _, _ in items} - {"none"}
    shown, is_exact = [item for _, item, _ in items], all(exact for _, _, exact in items)
    if tags == {"int", "bigint"}:
        tags = {"bigint"}
    elif tags == {"int", "float"} and all(type(item) is not int or abs(item) <= 2**53 for item in shown):
        tags, is_exact = {"float"}, False
    if len(tags) > 1 or None in tags or (tags <= {"str", "bytes"} and sum(map(len, filter(None, shown))) > LARGE // 4):
        return None, None, False
    return f"{container}:{tags.pop() if tags else 'none'}", shown, is_exact


def plain_scalar(value: Any) -> Any:
    """The Python scalar for one of NumPy's or pandas', if none of it is lost. Anything else comes back as it is."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.datetime64 | numpy.timedelta64):
        if numpy.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
            coarse = value.astype(f"{value.dtype.kind}8[us]")
            item = coarse.item() if coarse == value or numpy.isnat(value) else 0
        else:
            item = value.item()
        return value if type(item) is int else item
    if pandas:
        if value is pandas.NA or value is pandas.NaT:
            return None
        if type(value) is pandas.Timestamp and not value.nanosecond:
            return value.to_pydatetime()
        if type(value) is pandas.Timedelta and not value.nanoseconds:
            return value.to_pytimedelta()
    return python_scalar(value)

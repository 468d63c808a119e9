"""No value is changed on its way to a function, or back from it."""

import collections
import dataclasses
import datetime as dt
import enum
import http
import itertools
import math
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry import Registry, grid, rows

Point = collections.namedtuple("Point", "x y")


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Fit:
    slope: float
    notes: list


def echo(value):
    return value


def describe(value):
    """Equal only for values that are equal, and of the same type at every depth."""
    if isinstance(value, dict):
        return type(value).__name__, [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(describe, value))
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, repr(value.tolist())
    return type(value).__name__, hex(value) if type(value) is int else repr(value)


NAIVE = dt.datetime(2024, 3, 31, 2, 30, 0, 5)
AWKWARD = [
    *(None, True, 1, 1.0, -0.0, 0.0, math.nan, math.inf, 2**53 + 1, 2**63, -(2**63), 2**70, 10**38, 7**9000),
    *("", "NA", "é\0", "\ud800", b"", b"\xff", bytearray(b"x"), 1 + 2j, Fraction(1, 3), Colour.RED),
    *(Decimal("1.50"), Decimal("NaN"), Decimal("1e-30"), dt.date.min, dt.datetime.max, NAIVE, NAIVE.replace(fold=1)),
    *(
        NAIVE.replace(tzinfo=ZoneInfo("Europe/Oslo")),
        NAIVE.replace(tzinfo=dt.UTC),
        dt.time(1, 2),
        dt.time(1, tzinfo=dt.UTC),
    ),
    *(dt.timedelta(-1, 5), dt.timedelta.max, dt.datetime.min.replace(tzinfo=dt.timezone(dt.timedelta(hours=5)))),
    *([], (), [None], ["a"], [1, 2.5], [2.5, True], ["a", b"b"], (1, 2), (1, 2.7), [1, None], [2**70, 1], [[1], [2.0]]),
    *([NAIVE, NAIVE.date()], [dt.timedelta(1), None], [2**60 + 1, 0.5], ["\ud800"], {1, 2}, frozenset("a"), range(3)),
    *(
        {},
        {"a": 1, "b": None},
        {"b": 2.5, "a": "x"},
        {"n": 1, "N": 2},
        {1: 2},
        {"": 0, "a.b c\"'": [1], "job_id": {"x": 1}},
    ),
    *(
        {"GET": 1},
        {http.HTTPMethod.GET: 1},
        collections.OrderedDict(a=1),
        collections.Counter("aab"),
        Point(1, [2]),
        Fit(0.5, ["ok"]),
    ),
    *(np.arange(3, dtype="float32"), np.arange(6)[::2], np.array([], "uint8"), np.array([True]), np.eye(2)),
    *(np.array(["a", "bc"]), np.array([2**64 - 1], "uint64"), np.arange(2, dtype=">i4"), np.array([1], "M8[ns]")),
    *(np.ones(2, "float16"), pd.Timestamp(1), pd.Timestamp("2024-01-01"), np.datetime64("2024-01-01"), pd.NA),
]


@pytest.mark.parametrize("chunks", [1, 7])
def test_awkward_values_as_arguments_and_as_results(reg, chunks):
    expected = list(map(describe, AWKWARD))
    assert list(reg.map(describe, AWKWARD).submit(chunks=chunks).results()) == expected
    jobs = reg.map(echo, AWKWARD).submit(chunks=chunks)
    assert list(map(describe, jobs.results())) == expected
    assert len(reg.map(echo, AWKWARD[::-1])) == len(reg["echo"]) == len(AWKWARD)
    reg.sync()
    assert list(map(describe, reg.map(echo, AWKWARD[::-1]).results())) == expected[::-1]


def test_many_of_one_awkward_value_in_a_batch(reg):
    jobs = reg.map(lambda index, rep: AWKWARD[index], grid(index=range(len(AWKWARD)), rep=range(20)), name="pick")
    values = jobs.submit(chunk_size=20).results()
    assert list(map(describe, values)) == [describe(value) for value in AWKWARD for _ in range(20)]


@pytest.mark.parametrize("kind", [tuple, list])
def test_rows_of_ints_and_floats_keep_each_type(reg, kind):
    floats = [-0.0, math.nan, math.inf, 5e-324, 3.0]

    def row(i):
        return kind((i - 500, floats[i % 5], (-1) ** i * 2**53, i / 7))

    jobs = reg.map(row, range(5000)).submit(chunks=2)
    assert list(map(describe, jobs.results())) == [describe(row(i)) for i in range(5000)]
    assert jobs.reduce("sum(result[1])").item() == sum(range(-500, 4500))


atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.none() | st.timezones()),
    st.timedeltas(),
    st.decimals(),
)
nested = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2) | st.integers(), inner)
    ),
    max_leaves=6,
)
names = itertools.count()


@pytest.mark.filterwarnings("ignore:SQL ignores")
@settings(max_examples=12)
@given(st.lists(nested, min_size=30, max_size=60), st.sampled_from([1, 3, 30]))
def test_any_nested_value_comes_back_as_it_went(values, chunks):
    jobs = Registry(f"reg{next(names)}").map(echo, values).submit(chunks=chunks, workers=1)
    assert list(map(describe, jobs.results())) == list(map(describe, values))
    assert jobs.reduce("count(*)").item() == len(values)


def test_a_result_that_is_changed_in_place_later_keeps_its_value(reg):
    def reuse(x, kind, kept):
        if not kept:
            kept.update(list=[0], array=np.zeros(1), dict={"v": 0}, deep={"v": [0]}, frame=pd.DataFrame({"v": [0]}))
        kept["list"][0] = kept["array"][0] = kept["dict"]["v"] = kept["deep"]["v"][0] = kept["frame"].iloc[0, 0] = x
        return kept[kind]

    reads = {"list": "result[1]", "array": "result[1]", "dict": "v", "deep": "v[1]", "frame": "v"}
    for kind, read in reads.items():
        jobs = reg.map(reuse, range(200), const={"kind": kind, "kept": {}}, name=kind).submit(chunks=1)
        assert jobs.reduce(f"{read} AS v")["v"] == list(range(200))


def test_an_argument_that_is_changed_in_place_reaches_no_other_job(reg):
    def counter():
        row = {"items": [0]}
        for row["items"][0] in range(50):
            yield row

    def grow(items, rep=0):
        items.append("x")
        return items

    assert list(reg.map(grow, rows(counter())).submit().results()) == [[n, "x"] for n in range(50)]
    jobs = reg.map(grow, grid(items=[[]], rep=range(50)), name="grid").submit(chunks=1)
    assert list(jobs.results()) == [["x"]] * 50


COLUMNS = [
    (np.array([1, 2], "int8"), [1, 2]),
    (np.array([0.5, np.nan], "float32"), [0.5, math.nan]),
    (np.array([2**64 - 1], "uint64"), [2**64 - 1]),
    (np.array(["a", "bc"]), ["a", "bc"]),
    (np.array(["2024-01-02T03"], "M8[ns]"), [dt.datetime(2024, 1, 2, 3)]),
    (np.array([1, "a"], object), [1, "a"]),
    (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    (pd.Series([1.5, np.nan], index=[5, 3]), [1.5, math.nan]),
    (pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, None]),
    (pd.Series(["a", None], dtype="string"), ["a", None]),
    (pd.Series(["b", "a", None], dtype="category"), ["b", "a", None]),
    (pd.Series(pd.to_datetime(["2024-01-02", None])), [dt.datetime(2024, 1, 2), None]),
    (pl.Series([True, None]), [True, None]),
    (pl.Series(["b", None, "a"], dtype=pl.Categorical), ["b", None, "a"]),
    (pl.Series([[1], [2, 3]]), [[1], [2, 3]]),
    (pa.chunked_array([[1], [None, 3]]), [1, None, 3]),
    (pa.array([None, None]), [None, None]),
    (pa.array([Decimal("1.25")]), [Decimal("1.25")]),
    (pa.array([{"a": 1}]), [{"a": 1}]),
]


def test_cells_of_arrays_arrive_as_python_scalars_and_are_the_same_jobs(reg):
    for number, (column, cells) in enumerate(COLUMNS):
        reg.map(describe, column, name=str(number))
        assert len(reg.map(describe, cells, name=str(number))) == len(reg[str(number)]), column
    assert list(reg.submit(workers=1).results()) == [describe(cell) for _, cells in COLUMNS for cell in cells]


def test_numpy_scalars_in_a_list_keep_their_type_but_are_the_jobs_of_python_scalars(reg):
    values = [np.float32(0.5), np.int8(3), np.bool_(True), np.str_("a")]
    assert list(reg.map(describe, values).submit().results()) == list(map(describe, values))
    reg.map(describe, [0.5, 3, True, "a"])
    assert len(reg) == 4


def test_data_frames_come_back_with_their_index_and_types(reg):
    frames = [
        pd.DataFrame({"a": pd.Categorical(["x", "y"]), "b": [1, 2]}, index=[7, 3]),
        pl.DataFrame({"a": ["z"], "b": pl.Series([3], dtype=pl.Int8)}),
        pa.table({"a": ["w"], "b": [4.5]}),
    ]
    back = list(reg.map(lambda i: frames[i], range(3), name="frames").submit(chunks=1).results())
    pd.testing.assert_frame_equal(back[0], frames[0])
    assert (back[1].equals(frames[1]), back[1].schema, back[2]) == (True, frames[1].schema, frames[2])
    assert reg.reduce("a, b").to_pylist() == [{"a": a, "b": b} for a, b in zip("xyzw", (1, 2, 3, 4.5), strict=True)]


@pytest.mark.huge
def test_an_array_of_more_than_two_gigabytes(reg):
    reg.map(lambda n: {"n2": 2 * n, "big": np.arange(n, dtype="float64")}, [330_000_000], name="big").submit()
    assert reg.reduce("sum(n2)").item() == 660_000_000
    big = reg.result(0)["big"]
    assert (big.nbytes, big[-1]) == (2_640_000_000, 329_999_999)

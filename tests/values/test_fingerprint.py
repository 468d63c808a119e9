"""Equal values have one fingerprint in every process, and others have another."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading
from collections import Counter, OrderedDict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from registry.freezing.describe.fingerprint import fingerprint
from registry.freezing.pickles import dumps, loads


@dataclasses.dataclass(frozen=True)
class Point:
    x: object


def adder(n):
    return lambda x: x + n


def padded(fill):
    array = np.full(32, fill, np.uint8).view(np.dtype([("a", "u1"), ("b", "f8")], align=True))
    array["a"], array["b"] = 1, 2.0
    return array


def cycle(item):
    value = [item]
    value.append(value)
    return value


SQUARE = np.arange(12.0).reshape(3, 4)
WORDS = pa.array(["a", None, "bc", "", "d"])


def test_how_a_value_lies_in_memory_does_not_count():
    text = "shared text"
    pairs = [
        ([text, text] * 20, [" ".join(["shared", "text"]) for _ in range(40)]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Counter("ab"), Counter("ba")),
        ([float("nan")] * 40, [-float("nan")] * 40),
        (SQUARE, np.asfortranarray(SQUARE)),
        (SQUARE[:, ::2], SQUARE[:, ::2].astype(">f8")),
        (np.array([np.nan]), -np.array([np.nan])),
        (padded(0), padded(255)),
        (pd.DataFrame(SQUARE), pd.DataFrame({i: SQUARE[:, i] for i in range(4)})),
        (pd.Series(["a", "b", "c"])[1:], pd.Series(["b", "c"], index=[1, 2])),
        (WORDS[1:4], pa.chunked_array([[None, "bc"], [""]], pa.string())),
        (pa.array([True, False, True])[1:], pa.array([False, True])),
        (
            pl.DataFrame({"a": [1, 2], "b": ["x", "y"]}),
            pl.concat([pl.DataFrame({"a": [i], "b": [t]}) for i, t in [(1, "x"), (2, "y")]]),
        ),
        (cycle(1), cycle(1)),
        (adder(1), adder(1)),
    ]
    assert [index for index, (a, b) in enumerate(pairs) if fingerprint(a) != fingerprint(b)] == []


def test_different_values_differ():
    values = [
        *(1, 1.0, True, "1", b"1", None, 10**5000, [1], (1,), {1}, frozenset({1}), {1: None}, [[1], []], [[], [1]]),
        *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), cycle(1), cycle(2), Point(1), Point(1.0), Point),
        *(SQUARE, SQUARE.T, SQUARE.ravel(), SQUARE.astype("f4"), SQUARE.view("i8"), np.zeros(0), np.zeros((0, 2))),
        *(np.ma.masked_less(SQUARE, 1), np.ma.masked_less(SQUARE, 2), np.float32(1), np.array([{}, 1])),
        *(pd.DataFrame(SQUARE), pd.DataFrame(SQUARE, index=[2, 1, 0]), pd.DataFrame(SQUARE, columns=list("abcd"))),
        *(pd.Series([1, None], dtype="Int64"), pd.Series([None, 1], dtype="Int64"), pd.Categorical(["a", "b"])),
        *(pd.date_range("2020", periods=2), pd.date_range("2020", periods=2, tz="UTC"), pd.interval_range(0, 2)),
        *(WORDS, pa.array(["ab", None, "c", "", "d"]), pa.array([None, "a", "bc", "", "d"]), WORDS.dictionary_encode()),
        *(pa.array([[1], [2]]), pa.array([[1, 2], []]), pa.table({"a": [1]}), pa.table({"b": [1]}), pa.array([""])),
        *(pl.Series(["a"], dtype=pl.Categorical), pl.Series(["b"], dtype=pl.Categorical), pl.Series([[1]])),
        *(lambda x: x + 1, lambda x: x + 2, lambda: lambda: 1, (lambda: lambda: 1)(), lambda x=1: x, lambda x=2: x),
        *(adder(1), adder(2), [adder(1), adder(2)], [adder(2), adder(1)], functools.cache(adder(1))),
        *(np.vectorize(adder(1)), np.vectorize(adder(2)), np.sum, np.ma.sum),
        *(functools.partial(max, 1), functools.partial(max, 2), functools.partial(min, 1), "a".upper, "b".upper),
        *(Point(1).__eq__, Point(2).__eq__, np.random.normal, np.random.uniform),
    ]  # fmt: skip
    seen = {}
    for index, value in enumerate(values):
        assert seen.setdefault(fingerprint(value), index) == index


PINNED = """
import dataclasses, enum, functools, typing
from registry.freezing.describe.fingerprint import fingerprint

RATE = {"a", "b", 2.5}
class Kind(enum.Enum):
    A = 1
class Pair(typing.NamedTuple):
    a: int
    b: int = 2
@dataclasses.dataclass
class Model:
    kind: Kind = Kind.A
    def fit(self, x):
        return [f"{x:>{len(RATE)}} {item!r}" for item in RATE]
values = [RATE, list(range(40)), Kind.A, Pair(1), Model(), lambda x: Model().fit(x), functools.partial(max, 1)]
print(*(fingerprint(value).hex()[:8] for value in values))
"""


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_fingerprints_are_pinned_because_seeds_depend_on_them(hash_seed):
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", PINNED], env=environment, text=True)
    assert printed.strip() == "c0f5e6fc 30ee905c aebeb2b2 01632909 b078f26b a4cf56e8 c3bdf896"


def test_a_function_is_told_by_the_globals_that_it_uses(monkeypatch):
    def total():
        return SQUARE.sum()

    before = fingerprint(total)
    monkeypatch.setitem(globals(), "WORDS", None)
    assert fingerprint(total) == before
    monkeypatch.setitem(globals(), "SQUARE", SQUARE + 1)
    assert fingerprint(total) != before


def test_what_cannot_be_pickled_is_refused():
    with pytest.raises(TypeError, match="lock can't be pickled"):
        fingerprint(Point(threading.Lock()))
    with pytest.raises(TypeError, match="nested too deeply"):
        fingerprint(functools.reduce(lambda inner, _: [inner], range(5000), []))


def test_loading_uses_our_own_classes_and_leaves_them_alone():
    def make(n):
        @dataclasses.dataclass
        class Local:
            def get(self):
                return n

        return Local

    one, two = make(1), make(2)
    method = one.get
    values = [Point(1), one(), two(), one, adder, np.random.normal, os, type(adder)]
    assert loads(dumps(values)) == values
    assert type(loads(dumps(lambda: one()))()) is one
    assert one.get is method

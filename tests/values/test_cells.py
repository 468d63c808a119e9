"""What is stored beside a value: its identity, its fields and its label."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import pickle
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from registry.freezing.pickles import dumps
from registry.values.carrying import as_argument
from registry.values.cells import CellWriter
from registry.values.decode import decode
from registry.values.identity import encoding, identity
from registry.values.labels import blob_text


class Opt(enum.Enum):
    SGD = "sgd"


@dataclasses.dataclass
class Config:
    lr: float
    opt: Opt = Opt.SGD


Point = collections.namedtuple("Point", "x y")


def relu(x):
    return max(x, 0)


def containing_itself():
    value = {"n": 1}
    value["self"] = value
    return value


VALUES = [
    *(None, 0, 0.0, "a", 2**70, 10**40, [1, 2], (1, 2.5), [], [np.float64(1)], {1, 2}, np.arange(3.0), np.eye(2)),
    *({"a": {"b": 1}}, {"a": np.float32(0.5)}, Config(0.1), Opt.SGD, relu, Path("a/b"), Decimal("1.50")),
    *(dt.datetime(2024, 1, 2, tzinfo=dt.UTC), np.datetime64("2024-01-02"), containing_itself()),
]


@pytest.mark.parametrize("values", [VALUES, [(1, 2.5), (2, 0.5)], [[1.0], [2.0]], [Path("a")], [1, 2]])
def test_a_results_cells_become_those_that_it_would_have_as_an_argument(values):
    results = CellWriter(str)
    carried = as_argument(results.columns(values), len(values), str)
    direct = CellWriter(str, arguments=True, orders=True).columns(values)
    assert carried.keys() == direct.keys()
    assert all(carried[tag].equals(direct[tag]) for tag in direct.keys() - {"exact"})
    assert list(map(repr, decode(carried, len(values), str))) == list(map(repr, values))
    assert as_argument(direct, len(values), str) == direct


def test_the_encoding_of_containers_is_the_formats():
    assert encoding({"b": [1, (None,)], "a": {2, 1}}) == b"m27:s1:ae6:i1;i2;s1:bl7:i1;u1:N"
    deep = functools.reduce(lambda inner, _: [inner], range(2000), [])
    assert identity(deep) != identity([deep])
    assert identity(containing_itself()) == identity(containing_itself())


def test_a_result_whose_parts_are_shared_without_end_is_stored():
    shared = functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(80), {"opt": Opt.SGD})
    back = decode(CellWriter(str).columns([shared]), 1, str)[0]
    assert back["a"] is back["b"]


@pytest.mark.parametrize(
    ("value", "label"),
    [
        ({"lr": 0.1, "on": [True, None], "s": {1}}, "{'lr': 0.1, 'on': [True, None], 's': {1}}"),
        (Opt.SGD, "Opt.SGD"),
        (relu, "relu"),
        (np.sqrt, "sqrt"),
        (Config, "Config"),
        (Config(0.1), "Config(lr=0.1, opt=Opt.SGD)"),
        (Point(1, 2), "Point(x=1, y=2)"),
        (functools.partial(relu, x=2), "partial(relu, x=2)"),
        (np.eye(2), "ndarray(2 x 2)"),
        (Fraction(1, 3), "Fraction(1, 3)"),
        (containing_itself(), "{'n': 1, 'self': {'n': 1, 'self': {"),
        ({str(n): n for n in range(5000)}, "{'0': 0, '1': 1, "),
    ],
)
def test_a_pickle_shows_as_its_value(value, label):
    data = CellWriter(str).cell(value)["pickle"]
    assert type(pickle.loads(data)) is type(value)
    assert blob_text(data).startswith(label)
    assert blob_text(dumps(value)).startswith(label if type(value) is dict else "a value of ")  # as in format 1
    assert len(blob_text(data)) <= 120


def test_bytes_that_are_no_pickle_show_as_bytes():
    assert blob_text(b"\x80\x05\xff") == r"b'\x80\x05\xff'"

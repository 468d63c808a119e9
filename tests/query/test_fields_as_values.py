"""A field is the value that was stored: to a stage, and to SQL. Seeded values are checked against plain Python."""

import dataclasses
import datetime as dt
import enum
import functools
import random
from collections import Counter, OrderedDict
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from registry import Registry, RegistryError, groups
from registry.values import cells
from registry.values.fields import outline
from registry.values.identity import identity
from registry.values.names import NOTES

DRIVEN = {"workers": 1, "unattended": False}


class Opt(enum.StrEnum):
    SGD = "sgd"


@dataclasses.dataclass
class Box:
    item: object


def decay(rate):
    return lambda step: rate**step


SCHEDULES = [decay(0.5), decay(0.1), functools.partial(pow, 2), functools.partial(pow, 3)]
DICTS = [{"lr": 1}, {"lr": 1.0}, {"lr": 1, "decay": None}, {"lr": 1, 0: "a"}, {"lr": 1, 0: "b"}]
DATA = [False, True, None, 0, 1, 1.0, -0.0, 2**70, "auto", "", b"\x80\x05", [], [1, 2], (3, 4), [1, 2.5], [[1], [2]]]
DATA += [{5, 6}, {}, {7: 8}, *DICTS]
OBJECTS = [Opt.SGD, Path("p"), Decimal("1.50"), dt.timedelta(1), dt.datetime(2024, 1, 2, tzinfo=dt.UTC), 1j, Box(0.5)]
OBJECTS += [np.eye(2), np.arange(3, dtype="float32"), np.array(2.5), OrderedDict(lr=3), {"lr": Path("q")}, *SCHEDULES]


def describe(value):
    """Differs wherever a call could tell two values apart."""
    return f"calls give {value(2)}" if callable(value) else repr(value)


def show(**row):
    return {"shown": {name: describe(value) for name, value in row.items()}}


def shown(stage):
    return [result["shown"] for result in stage.results()]


def echo(cfg):
    return {"back": cfg}


def make_configs():
    rng = random.Random(22)
    values = [*DATA, *OBJECTS] * 3
    rng.shuffle(values)
    return [
        {
            "i": i,
            "x": value,
            "inner": rng.choice([Box, lambda item: {"item": item}])(rng.choice(DATA + OBJECTS)) if i % 2 else None,
            "step": rng.choice([1, 0.5, 2]),
            "schedule": rng.choice(SCHEDULES) if i % 3 == 0 else None,
            "optim": rng.choice(DICTS),
            "loss": rng.choice([float, np.array])(rng.uniform(-20, 20)) if i % 2 else rng.randrange(99),
        }
        for i, value in enumerate(values)
    ]


CONFIGS = make_configs()


def item_of(cfg):
    return cfg["inner"].item if type(cfg["inner"]) is Box else (cfg["inner"] or {}).get("item")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    reg = Registry(tmp_path_factory.mktemp("study"))
    reg.map(echo, CONFIGS).submit(workers=1).wait()
    return reg


def test_a_stage_gets_the_fields_that_were_stored(study):
    top, cases = study["echo"], []
    wanted = [{"x": cfg["x"], "item": item_of(cfg), "step": cfg["step"]} for cfg in CONFIGS]
    for column in ("cfg", "back"):
        cases.append((f"{column}.x, {column}.inner.item, {column}.step", wanted))
    distinct = sorted({describe(cfg["x"]): cfg["x"] for cfg in CONFIGS[::-1]}.items())
    best = max(CONFIGS, key=lambda cfg: cfg["loss"])
    cases += [
        ("SELECT x, o.item, step FROM (SELECT back.x, cfg.inner AS o, back.step FROM results)", wanted),
        ("SELECT arg_max(back.x, cfg.loss) AS x FROM results", [{"x": best["x"]}]),
        ("back.optim.*", [{"lr": cfg["optim"]["lr"], "decay": None} for cfg in CONFIGS]),
        (
            "SELECT cfg.i AS v FROM results UNION ALL SELECT back.step FROM results",
            [{"v": cfg[key]} for key in ("i", "step") for cfg in CONFIGS],
        ),
    ]
    stages = [study.map(show, top.select(sql), name=f"s{number}") for number, (sql, _) in enumerate(cases)]
    union = "SELECT cfg.x FROM results UNION SELECT back.x FROM results"
    sets = [study.map(show, top.select(sql), name=f"d{len(sql)}") for sql in ("DISTINCT back.x", union)]
    counted = study.map(show, top.select("count(*) AS n", by="cfg.x"), name="counted")
    grouped = study.map(
        lambda group: (describe(group["x"][0]), len(group)), groups(top.select("back.x"), by="x"), name="grouped"
    )
    study.submit(**DRIVEN).wait()
    for stage, (sql, rows) in zip(stages, cases, strict=True):
        assert shown(stage) == [show(**row)["shown"] for row in rows], sql
    for stage in sets:
        assert sorted(row["x"] for row in shown(stage)) == [text for text, _ in distinct]
    counts = Counter(describe(cfg["x"]) for cfg in CONFIGS)
    assert {row["cfg.x"]: int(row["n"]) for row in shown(counted)} == dict(grouped.results()) == counts


def test_a_passed_field_is_the_job_that_its_value_would_be(reg):
    values = [*DATA, *OBJECTS, np.float32(0.1)]
    top = reg.map(lambda cfg: 0, [{"x": value, "other": Opt.SGD} for value in values], name="top")

    def draw(x):
        return describe(x), random.random()

    stage = reg.map(draw, top.select("cfg.x"), name="stage", seed=1)
    direct = reg.map(draw, values, name="direct", seed=1)
    reg.submit(**DRIVEN)
    assert list(stage.results()) == list(direct.results())


@pytest.mark.parametrize("column", ["cfg", "back"])
def test_sql_on_fields_agrees_with_python(study, column):
    top = study["echo"]
    for key in ("schedule", "optim"):
        sums = Counter()
        for cfg in CONFIGS:
            sums[identity(cfg[key])] += cfg["i"]
        assert sorted(top.reduce(f"sum({column}.i) AS s", by=f"{column}.{key}")["s"]) == sorted(sums.values())
        pairs = f"SELECT count(*) FROM results a JOIN results b ON a.cfg.{key} = b.{column}.{key}"
        counts = Counter(identity(cfg[key]) for cfg in CONFIGS if cfg[key] is not None)
        assert top.reduce(pairs).item() == sum(count**2 for count in counts.values())
    for key, value in (("schedule", SCHEDULES[1]), ("schedule", SCHEDULES[2]), ("optim", DICTS[3])):
        assert len(top.where(f"{column}.{key} = ?", [value])) == sum(cfg[key] is value for cfg in CONFIGS) > 0
    ranked = top.reduce(f"SELECT cfg.i FROM results ORDER BY {column}.loss, cfg.i")["i"]
    assert ranked == [cfg["i"] for cfg in sorted(CONFIGS, key=lambda cfg: cfg["loss"])]
    assert top.reduce(f"sum({column}.loss)").item() == pytest.approx(sum(cfg["loss"] for cfg in CONFIGS))
    assert top.reduce(f"sum({column}.optim.lr)").item() == len(CONFIGS)


def test_whole_values_and_bytes(reg):
    def first(n):
        return {
            "digest": bytes([128, 5, int(n)]),
            "loss": np.array(n),
            "errors": {"total": n, 0: 1},
            "m": {"cov": np.eye(2)},
        }

    top = reg.map(first, [np.array(9), np.array(10), np.array(256)])
    stage = reg.map(show, top.select("max(digest) AS digest, any_value(errors) AS e, arg_max(loss, n) AS loss"))
    top.where("n > 10").remove()
    stage.submit(**DRIVEN)
    assert shown(stage) == [show(digest=b"\x80\x05\n", e={"total": np.array(9), 0: 1}, loss=np.array(10))["shown"]]
    assert top.reduce("sum(loss) AS a, sum(errors.total) AS b").to_pylist() == [{"a": 19, "b": 19}]
    with pytest.raises(RegistryError, match=r"m\.cov holds objects, which have no order"):
        top.reduce("arg_min(n, m.cov)")


def test_fields_without_notes_pass_exactly_or_are_refused_until_map_supplies_them(reg, monkeypatch):
    configs = [
        {"x": value, "f": SCHEDULES[i % 2], "i": i} for i, value in enumerate([False, "a", Path("p"), [1, 2.5], 1j])
    ]
    with monkeypatch.context() as patch:  # as version 2 stored them
        patch.setattr(cells, "fields_of", lambda v: {t: c for t, c in outline.fields_of(v).items() if t != NOTES})
        top = reg.map(lambda cfg: 1, configs, name="top")
    stage = reg.map(show, top.select("cfg.x")).submit(**DRIVEN)
    assert shown(stage) == [{"x": describe(cfg["x"])} for cfg in configs]
    with pytest.raises(RegistryError, match=r"cfg\.f: version 2 stored it"):
        top.reduce("count(*)", by="cfg.f")
    top = reg.map(lambda cfg: 1, configs, name="top")
    assert top.status().done == 5
    assert sorted(top.reduce("count(*) AS n", by="cfg.f")["n"]) == [2, 3]

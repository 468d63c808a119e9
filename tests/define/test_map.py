import functools
import itertools
import json
import math
import random
import threading
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from faults.kit import workers_end
from hypothesis import given, settings
from hypothesis import strategies as st
from support import counts, files_in

from registry import ChangedError, Registry, RegistryError, grid, groups, rows


def pair(a, b, scale=1):
    return f"{a}{b}" * scale


def ids(jobs):
    return jobs.reduce("SELECT job_id FROM jobs ORDER BY job_id")["job_id"]


def test_every_source_names_the_same_jobs(reg):
    columns = {"a": [1, 1, 2, 2], "b": ["x", "y", "x", "y"]}
    sources = [
        (columns["a"], columns["b"]),
        ((a for a in columns["a"]), iter(columns["b"])),
        (np.array(columns["a"], "int16"), pd.Series(columns["b"])),
        ({"b": columns["b"], "a": columns["a"]},),
        (pa.table(columns),),
        (pd.DataFrame(columns, index=[9, 8, 7, 6]),),
        (pl.DataFrame(columns),),
        (rows({"b": b, "a": a} for a in (1, 2) for b in "xy"),),
        (grid(a=range(1, 3), b=["x", "y"]),),
        (grid(pd.DataFrame({"a": [1, 2]}), b=("x", "y")),),
    ]
    for source in sources:
        assert list(reg.map(pair, *source).submit().results()) == ["1x", "1y", "2x", "2y"]
    assert len(reg) == 4


def test_a_table_of_answers_chains_one_map_to_the_next(reg):
    first = reg.map(lambda a: a * 2, [1, 2], name="first").submit()
    with pytest.raises(ValueError, match="result AS score"):
        reg.map(pair, first.reduce())
    second = reg.map(pair, first.reduce("SELECT job_id, a, result AS b FROM results ORDER BY a"), const={"scale": 2})
    assert list(second.submit().results()) == ["1212", "2424"]
    assert (ids(reg["pair"]), len(reg.jobs)) == ([2, 3], 4)


def test_what_counts_as_the_same_job(reg):
    distinct = [1, 1.0, True, "1", b"1", 0.0, -0.0, math.nan, None, [1], (1,), {1}, {"a": 1, "b": 2}, 2**70]
    reg.map(repr, distinct)
    assert len(reg) == len(distinct)
    assert len(reg.map(repr, [{"b": 2, "a": 1}, -math.nan, np.int8(1), [np.int64(1)], np.float32(1)])) == 5
    assert len(reg) == len(distinct)


def test_equal_rows_are_repeats(reg):
    assert ids(reg.map(abs, [5, 5, 6])) == [0, 1, 2]
    assert ids(reg.map(abs, [5])) == [0]
    assert ids(reg.map(abs, [5, 5, 5])) == [0, 1, 3]
    assert len(reg.map(pair, grid(a=[1, 1], b=[2, 3, 2]))) == 6
    assert len(reg.map(pair, [1] * 5, [2] * 5)) == 5
    assert len(reg["pair"]) == 7


def test_a_large_input_is_extended_and_reordered(reg):
    values = list(range(300_000))
    reg.map(abs, range(200_000))
    assert (len(reg.map(abs, values)), len(reg)) == (300_000, 300_000)
    wanted = [*values[::-7], 5, 5, -1]
    assert list(reg.map(abs, wanted).submit().results()) == list(map(abs, wanted))
    assert counts(reg.status()) == {"done": len(wanted), "new": 300_002 + (5 in values[::-7]) - len(wanted)}


names = itertools.count()


def test_an_edited_large_input_keeps_the_job_of_every_other_row(reg):
    values, known = [n / 7 for n in range(140_000)], {}
    edits = [
        lambda: None,
        lambda: values.__setitem__(135_000, -0.0),
        lambda: values.__setitem__(slice(5, 9), [None, values[9], "x", values[5]]),
        lambda: values.__setitem__(slice(100, 6100), values[100:6100][::-1]),
        lambda: values.insert(134_000, -3),
        lambda: values.__delitem__(0),
    ]
    for edit in edits:
        edit()
        seen = Counter()
        keys = [(text, seen.update([text]) or seen[text]) for text in map(repr, values)]
        expected = [known.setdefault(key, len(known)) for key in keys]
        jobs = reg.map(pair, values, const={"b": 0})
        assert (ids(jobs), len(reg)) == (sorted(expected), len(known))
        assert ids(jobs.sample(50)) == sorted(expected[rank] for rank in random.Random(0).sample(range(len(keys)), 50))


@pytest.mark.filterwarnings("ignore:.*gets new jobs")
@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([0, 1, 1.0, True, "1", None, (0,)]), max_size=8), max_size=4))
def test_map_adds_exactly_the_rows_that_are_missing(calls):
    reg, known = Registry(f"reg{next(names)}"), {}
    for values in calls:
        keys = [(repr(value), list(map(repr, values[:n])).count(repr(value))) for n, value in enumerate(values)]
        expected = [known.setdefault(key, len(known)) for key in keys]
        assert ids(reg.map(repr, values)) == sorted(expected)
    assert len(reg) == len(known)


def test_an_identical_call_writes_nothing(reg):
    reg.map(pair, grid(a=[1, 2], b=range(10)))
    before = files_in("reg")
    Registry("reg").map(pair, grid(a=[1, 2], b=range(10)))
    assert files_in("reg") == before


def test_a_grid_of_a_billion_is_only_its_axes(reg):
    jobs = reg.map(pair, grid(a=range(10**6), b=[str(n) for n in range(1000)]))
    assert (len(jobs), jobs.status().new) == (10**9, 10**9)
    table = jobs.sample(5).submit().reduce()
    assert table["result"] == [f"{job_id // 1000}{job_id % 1000}" for job_id in table["job_id"]]


def test_empty_input_is_no_error(reg):
    for source in ([], range(0), iter(())):
        jobs = reg.map(lambda x: x, source, name="f").submit()
        assert (len(jobs), list(jobs.results()), jobs.reduce("sum(result)").item()) == (0, [], None)
    assert len(reg.map(pair, grid(a=[], b=[1])).submit().reduce("count(*)", by="a")) == 0
    assert len(reg.map(pair, rows([]))) == reg.wait().total == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda reg: reg.map([1], abs), TypeError, "needs a function"),
        (lambda reg: reg.map(abs), TypeError, "needs arguments"),
        (lambda reg: reg.map(abs, 5), TypeError, "iterable"),
        (lambda reg: reg.map(pair, [1], [1, 2]), ValueError, "differ in length"),
        (lambda reg: reg.map(pair, iter(range(99)), iter(range(100))), ValueError, "'a' ends after 99"),
        (lambda reg: reg.map(pair, {"a": [1], "bb": [2]}), TypeError, "unknown: 'bb'; missing: 'b'"),
        (lambda reg: reg.map(pair, [1]), TypeError, "missing: 'b'"),
        (lambda reg: reg.map(pair, [{"a": 1, "b": 2}]), TypeError, r"missing: 'b'.*rows\(dicts\)"),
        (lambda reg: reg.map(pair, [1], [2], const={"a": 1}), TypeError, "both"),
        (lambda reg: reg.map(lambda job_x: 0, [1]), ValueError, "job_x"),
        (lambda reg: reg.map(pair, rows([{"a": 1, "b": 2}, {"a": 1}])), ValueError, "Row 1"),
        (lambda reg: reg.map(pair, grid(a="xy", b=[1])), TypeError, "list of values"),
        (lambda reg: reg.map(pair, grid({"a": [1]}, a=[1], b=[1])), ValueError, "two arguments named 'a'"),
        (lambda reg: reg.map(pair, grid(a=range(10**7), b=range(10**7))), ValueError, "at most"),
        (lambda reg: reg.map(pair, {"a": {0: 10}, "b": {0: 20}}), TypeError, "only its keys"),
        (lambda reg: reg.map(repr, pa.array([1], pa.time64("ns"))), TypeError, "position 0"),
        (lambda reg: reg.map(abs, range(10**30)), ValueError, "at most"),
        (lambda reg: reg.map(repr, [*range(70), threading.Lock()]), TypeError, "position 70"),
        (lambda reg: reg.map(repr, iter([*range(70), threading.Lock()])), TypeError, "position 70"),
        (lambda reg: reg.map(repr, [functools.reduce(lambda v, _: [v], range(10**5), [])]), TypeError, "too deeply"),
        (lambda reg: reg.map(abs, [1], seed_by=["x"]), ValueError, "needs seed"),
        (lambda reg: reg.map(pair, [1], [2], seed=1, seed_by=["c"]), ValueError, "no argument"),
        (lambda reg: reg.map(abs, [1], on_change="redo"), ValueError, "rerun"),
    ],
)
def test_bad_input_gets_a_clear_error_and_changes_nothing(reg, call, error, message):
    with pytest.raises(error, match=message):
        call(reg)
    assert files_in("reg") == ["registry.json"]


def test_an_endless_generator_can_be_interrupted_and_leaves_nothing(reg, tmp_path, monkeypatch):
    def endless():
        yield from range(200_000)
        raise KeyboardInterrupt

    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    with pytest.raises(KeyboardInterrupt):
        reg.map(abs, endless())
    assert files_in(tmp_path) == ["reg/registry.json"]


def test_other_argument_names_or_code_under_one_name_are_refused(reg):
    reg.map(lambda x: x, [1])
    with pytest.raises(ChangedError, match="name="):
        reg.map(lambda x: -x, [2])
    with pytest.raises(ChangedError, match=r"\['x'\], not \['y'\]"):
        Registry("reg").map(lambda y: y, [1], on_change="rerun")


def test_reducing_jobs_that_the_script_did_not_name_warns_once(reg, tmp_path):
    Registry("first").map(abs, [1, 2]).submit().wait()
    Path("first").rename("second")
    reg = Registry("second")
    jobs = reg.map(abs, [1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [each.reduce("count(*)").item() for each in (jobs, reg, reg)] == [1, 2, 2]
    assert [("1 job that" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


@pytest.mark.damages
def test_opening(reg):
    Path("full").mkdir()
    Path("full/data.csv").touch()
    for path, options, message in (
        ("full", {}, "not empty"),
        ("full/data.csv", {}, "is a file"),
        ("typo", {"readonly": True}, "no registry"),
    ):
        with pytest.raises(RegistryError, match=message):
            Registry(path, **options)
    assert (files_in("full"), Path("typo").exists()) == (["data.csv"], False)
    with pytest.raises(KeyError, match="no map 'f'"):
        reg["f"]
    Path("reg/registry.json").write_text(json.dumps({"format": 99, "id": "x"}))
    with pytest.raises(RegistryError, match=r"format version 99.*Upgrade"):
        Registry("reg")


def test_a_read_only_registry_is_fully_inspected_and_never_written(reg):
    reg.map(abs, [-1, "x"]).submit()
    viewer = Registry("reg", readonly=True)
    assert counts(viewer.wait()) == {"done": 1, "failed": 1}
    workers_end()
    before = [path for path in files_in("reg") if "/beats/" not in path]
    assert (viewer.result(0), len(viewer.errors()), viewer.verify().ok, len(viewer.where("true"))) == (1, 1, True, 2)
    writes = [viewer.submit, viewer.cancel, viewer.jobs.reset, viewer.jobs.remove, viewer.sync, viewer.clean]
    for write in (*writes, lambda: viewer.map(abs, [1]), lambda: viewer.merge("reg"), lambda: viewer.verify(True)):
        with pytest.raises(RegistryError, match="read-only"):
            write()
    assert [path for path in files_in("reg") if "/beats/" not in path] == before


def test_a_sample_is_the_same_on_a_used_registry(reg):
    reg.map(abs, range(50, 100))
    samples = [each.map(abs, range(100)).sample(5).submit() for each in (reg, Registry("fresh"))]
    assert list(samples[0].results()) == list(samples[1].results())


def test_a_group_whose_old_result_was_kept_gets_its_new_rows_after_a_reset(reg):
    reg.map(len, groups(pa.table({"g": [1]}), by="g")).submit().wait()
    jobs = reg.map(len, groups(pa.table({"g": [1, 1]}), by="g"), on_change="keep")
    assert list(jobs.results()) == [1]
    jobs.reset()
    assert list(jobs.submit().results()) == [2]

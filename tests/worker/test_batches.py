"""map(batch=): a row is still a job."""

import datetime as dt
import os
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from faults.calls import note, noted
from support import counts

from registry import RegistryError, current_job, grid, groups


def sizes():
    """Of the batches, in order."""
    return list(map(int, Path("calls.txt").read_text().split()))


def test_rows_are_jobs_and_the_size_is_no_change_of_code(reg):
    def scale(x, k, offset):
        note(len(x))
        return np.sqrt(x) * k + offset

    jobs = reg.map(scale, grid(x=range(50_000), k=[2.0]), const={"offset": 1}, batch=True).submit(chunks=1)
    assert list(jobs.results()) == (np.sqrt(np.arange(50_000)) * 2 + 1).tolist()
    assert sizes()[0] <= 16 and len(sizes()) < 40 and sum(sizes()) == 50_000
    assert reg.debug(4) == 5.0

    os.remove("calls.txt")
    more = reg.map(scale, grid(x=range(50_250), k=[2.0]), const={"offset": 1}, batch=100).submit(chunks=1)
    assert more.reduce("count(*), max(x)").to_pylist()[0].popitem()[1] == 50_249
    assert sizes() == [100, 100, 50]


ARGUMENTS = {
    "int64": [1, -(2**63), 3] * 4,
    "float64": [0.5, -0.0, float("inf")] * 4,
    "bool": [True, False, False] * 4,
    "datetime64[D]": [dt.date(1969, 1, 2), dt.date.max, dt.date.min] * 4,
    "datetime64[us]": [dt.datetime(2020, 1, 2, 3, 4, 5, 6), dt.datetime.max, dt.datetime.min] * 4,
    "timedelta64[us]": [dt.timedelta(1, 2, 3), dt.timedelta(-1), dt.timedelta(0)] * 4,
    "object text": ["a", "é\0", ""] * 4,
    "object mixed": [1] * 10 + [2.5, None],
    "object large": [1] * 11 + [2**70],
    "object lists": [[1, 2], [3, 4], [5, 6]] * 4,
    "object dicts": [{"a": [1]}, {}, {"b": 2}] * 4,
}


def test_arguments_arrive_exactly_and_may_be_changed(reg):
    def describe(**columns):
        seen = {name: [f"{column.dtype} {value!r}" for value in column.tolist()] for name, column in columns.items()}
        for column in columns.values():
            if isinstance(column[0], list):
                column[0].clear()
            column[:] = column[-1:]
        if len(column) == 6:
            raise ValueError("so that its rows are called again")
        return seen

    rows = list(reg.map(describe, ARGUMENTS, batch=6).submit(chunks=1).results())
    for name, values in ARGUMENTS.items():
        assert [row[name] for row in rows] == [f"{name.split()[0]} {value!r}" for value in values]


def returns(form, x, scratch=np.zeros(3)):  # noqa: B008
    import pandas as pd
    import polars as pl

    scratch[:] = x
    return {
        "reused": lambda: scratch,
        "reused series": lambda: pd.Series(scratch, copy=False),
        "narrow": lambda: x.astype("float32") / 2,
        "unsigned": lambda: x.astype("uint64") + 2**63,
        "bools": lambda: x % 2 == 0,
        "text": lambda: x.astype(str),
        "masked": lambda: np.ma.masked_equal(x, 1),
        "list": lambda: [None if value == 1 else value for value in x],
        "records": lambda: [{"a": value, "b": [value]} for value in x.tolist()],
        "matrix": lambda: np.array([x, -x], "int32").T,
        "cube": lambda: x.reshape(-1, 1, 1),
        "nullable": lambda: pd.Series(x, index=x[::-1] + 10, dtype="Int64").where(x != 1),
        "polars": lambda: pl.Series(x).cast(pl.String),
        "arrow": lambda: pa.chunked_array([x[:1], x[1:]]),
        "dict": lambda: {"a": x, "c": [(value,) for value in x.tolist()], "d": np.array([x, x], float).T},
        "number keys": lambda: {1: x},
        "frame": lambda: pd.DataFrame({"a": x, "e": x.astype(str)}),
        "table": lambda: pl.DataFrame({"a": x}),
    }[form[0]]()


RETURNED = {
    "reused": float,
    "reused series": float,
    "narrow": lambda x: x / 2,
    "unsigned": lambda x: x + 2**63,
    "bools": lambda x: x % 2 == 0,
    "text": str,
    "masked": lambda x: None if x == 1 else x,
    "list": lambda x: None if x == 1 else x,
    "records": lambda x: {"a": x, "b": [x]},
    "matrix": lambda x: np.array([x, -x], "int32"),
    "cube": lambda x: np.array([[x]]),
    "nullable": lambda x: None if x == 1 else x,
    "polars": str,
    "arrow": int,
    "dict": lambda x: {"a": x, "c": (x,), "d": np.array([x, x], float)},
    "number keys": lambda x: {1: x},
    "frame": lambda x: {"a": x, "e": str(x)},
    "table": lambda x: {"a": x},
}


def test_each_form_of_return(reg):
    jobs = reg.map(returns, grid(form=list(RETURNED), x=range(6)), batch=3).submit(chunks=1)
    assert list(map(repr, jobs.results())) == [repr(value(x)) for value in RETURNED.values() for x in range(6)]
    assert jobs.reduce("sum(a)").item() == 4 * 15


def test_a_return_of_the_wrong_shape_is_never_stored(reg):
    wrong = [lambda x: x[:1], lambda x: x.sum(), lambda x: (x, x), lambda x: {"a": x, "b": [1]}, lambda x: None]
    jobs = reg.map(lambda how, x: wrong[how[0]](x), grid(how=range(5), x=range(5)), batch=2, name="f")

    assert counts(jobs.submit(chunks=5).wait(60)) == {"failed": 25}
    errors = jobs.reduce("SELECT job_error FROM jobs WHERE x = 0 ORDER BY how")["job_error"]
    words = ["length: 1 value for 2 rows", "one int64", "a tuple of arrays", "under 'b': 1 value for", "returned None"]
    assert [word in error for word, error in zip(words, errors, strict=True)] == [True] * 5


def has_bad_rows(x):
    if 1234 in x:
        note(len(x))
        raise ValueError("no good")
    if 1235 in x or 7000 in x:
        os._exit(3)
    if 9 in x:
        time.sleep(600)
    return [(value for value in x) if value == 9999 else value for value in x.tolist()] if 9999 in x else x


@pytest.mark.parametrize("batch", [True, 12])
def test_guilty_rows_fail_alone(reg, batch):
    jobs = reg.map(has_bad_rows, range(10_000), batch=batch).submit(chunks=1, retries=1, crash_limit=2, call_timeout=1)

    assert counts(jobs.wait(120)) == {"done": 9995, "failed": 5}
    failed = jobs.reduce("SELECT x, job_error_kind, job_attempts FROM jobs WHERE job_state = 'failed' ORDER BY x")
    assert [tuple(row.values()) for row in failed.to_pylist()] == [
        (9, "timeout", 1),
        (1234, "exception", 2),
        (1235, "crash", 2),
        (7000, "crash", 2),
        (9999, "exception", 2),
    ]
    assert jobs.reduce("SELECT max(job_attempts) FROM jobs WHERE job_state = 'done'").item() == 1
    assert jobs.reduce("bool_and(result = x)", partial=True).item()
    assert "in has_bad_rows" in jobs.reduce("SELECT job_traceback FROM jobs WHERE x = 1234").item()


@pytest.mark.parametrize("how", ["raises", "crashes", "outgrows the memory"])
def test_a_size_that_fails_is_not_tried_again(reg, how):
    def too_large(x):
        note(len(x))
        if len(x) > 300:
            if how == "raises":
                raise MemoryError
            if how == "crashes":
                os._exit(1)
            hoard = b"x" * (400 << 20)
            time.sleep(600 + len(hoard))
        return x

    jobs = reg.map(too_large, range(4000), batch=1000)
    assert jobs.submit(chunks=2, workers=1, crash_limit=1, resources={"memory": "300MB"}).wait(60).done == 4000
    assert noted() == Counter({1000: 1, 500: 1, 250: 16})


def test_batches_are_sized_by_time_and_memory(reg):
    def costly(x, seconds, memory):
        note(len(x))
        time.sleep(seconds * len(x))
        return np.ones((len(x), 1 + memory // 8)).sum(axis=1)

    for name, rows, const, most in [
        ("slow", 300, {"seconds": 0.005, "memory": 0}, 64),
        ("large", 1000, {"seconds": 0, "memory": 1 << 20}, 150),
    ]:
        jobs = reg.map(costly, range(rows), const=const, batch=True, name=name)
        assert jobs.submit(chunks=1, resources={"memory": "400MB"}).wait(60).done == rows == sum(sizes())
        assert 8 < max(sizes()) <= most
        os.remove("calls.txt")


def test_rows_share_their_batchs_warnings_and_log(reg):
    def talks(x):
        print("from", x[0], "." * 5000 * int(x[0] == 20_000))
        if x[0] >= 20_000:
            warnings.warn("long" * 400, stacklevel=1)
        return x

    jobs = reg.map(talks, range(40_000), batch=20_000).submit(chunks=1)
    assert jobs.wait(60).done == 40_000
    assert reg.log(0) == reg.log(19_999) == "from 0 \n"
    assert "." * 5000 in reg.log(20_000) and "job 20000" in reg.log(20_001)
    warned = jobs.reduce(
        "SELECT min(x), count(*) FROM results WHERE job_warnings = [?]", params=["UserWarning: " + "long" * 400]
    )
    assert list(warned.to_pylist()[0].values()) == [20_000, 20_000]


def test_a_function_that_always_fails_is_given_up(reg):
    jobs = reg.map(lambda x: current_job().id, range(100_000), batch=True, name="f").submit(chunks=200, workers=1)

    assert counts(jobs.wait(60)) == {"failed": 1000, "cancelled": 99_000}
    assert "current_job() can't be used with batch=" in jobs.errors()["job_error"][0]
    with pytest.raises(RegistryError, match="can't be used with batch="):
        reg.debug(0)


def test_what_batches_refuse(reg):
    with pytest.raises(ValueError, match="seed"):
        reg.map(abs, range(3), batch=True, seed=1)
    with pytest.raises(ValueError, match="groups"):
        reg.map(len, groups(pa.table({"g": [1]}), by="g"), batch=True)
    with pytest.raises(ValueError, match="run_once"):
        reg.map(abs, range(3), batch=True).submit(run_once=True)
    assert counts(reg.status()) == {"new": 3}

"""Long parts keep their arguments, and quick calls' times are runs. Answers are as if each record had them all."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from registry import Registry, grid

N = 40_000


def stored_columns():
    return {frozenset(pq.read_schema(path).names) for path in Path("reg/runs").rglob("data/*.parquet")}


def label(n, name, rep):
    if rep == 77 and n == 20:
        raise ValueError("one of each name")
    return f"{n} {name} {rep}"


AGREES = "bool_and(result = concat_ws(' ', n, name, rep)) AS agrees, count(*) AS jobs"


def test_the_arguments_of_a_grid_come_from_its_axes_through_every_kind_of_upkeep(reg):
    reg.map(label, grid(n=[10, 20], name=["a", 2.5], rep=range(5, N + 5, 3))).submit(chunks=2).wait()
    assert not any(name.startswith("a-") for columns in stored_columns() for name in columns)
    reg.map(label, grid(n=[10, 20, 30], name=["a"], rep=range(N // 2))).submit().wait()
    reg.map(label, grid(n=[40], name=["b"], rep=range(3))).submit().wait()
    reg.where("rep % 1000 = 5").reset()
    reg.submit().wait()
    expected = [{"agrees": True, "jobs": len(reg) - 2}]
    assert reg.reduce(AGREES, partial=True).to_pylist() == expected
    assert reg.reduce("SELECT n, rep FROM jobs WHERE job_state = 'failed'").to_pylist() == [{"n": 20, "rep": 77}] * 2
    assert reg.where("rep = 8 AND n = 10").reduce("result")["result"] == ["10 a 8", "10 2.5 8"]
    other = Registry("other")
    other.map(label, grid(n=[40], name=["b"], rep=range(3)))
    other.merge("reg")
    reg.sync()
    assert reg.reduce(AGREES, partial=True).to_pylist() == other.reduce(AGREES, partial=True).to_pylist() == expected
    reg.rename("label", arguments={"rep": "draw"})
    assert reg.reduce(AGREES.replace("rep", "draw"), partial=True).to_pylist() == expected


def test_a_long_list_repeats_only_what_can_be_grouped_by(reg):
    for start in range(0, 10 * 10_000, 10_000):  # more parts than get a scan each
        reps = list(range(start + 100, start + 10_100))
        jobs = reg.map(label, [rep % 7 for rep in reps], [f"g{rep}" for rep in reps], reps)
    reg.submit(chunks=3).wait()
    assert {name for columns in stored_columns() for name in columns if name.startswith("a-")} == {"a-n-int"}
    assert reg.reduce(AGREES).to_pylist() == [{"agrees": True, "jobs": 100_000}]
    assert jobs.reduce().head(1).to_pylist()[0].items() >= {"name": "g90100", "result": "3 g90100 90100"}.items()
    assert reg.connect().sql("SELECT sum(rep) FROM results").fetchall() == [(sum(range(100, 100_100)),)]


@pytest.mark.parametrize("chunks", [1, 60])
def test_times_and_chunks_in_runs_are_those_that_sync_writes_out(reg, chunks):
    # What has been flushed has no runs, and a young worker flushes within half a second. Its age is its shell's.
    unhurried = {"flush_interval": 300, "resources": {"setup": "SECONDS=600"}}
    reg.map(lambda x: x, range(300_000)).submit(chunks=chunks, workers=1, **unhurried).wait()
    assert any("job_started" not in columns for columns in stored_columns())
    reg.where("x % 50000 = 7").reset()
    query = "SELECT job_id, job_started::TEXT, job_seconds, job_chunk, job_host FROM jobs WHERE job_state = 'done'"
    query += " ORDER BY 1"
    before = reg.reduce(query).to_arrow()
    assert len(before) == 299_994 and not any(column.null_count for column in before.columns)
    assert before["job_chunk"].to_pylist() == [job * chunks // 300_000 for job in before["job_id"].to_pylist()]
    reg.report("report.html")
    reg.sync()
    assert reg.reduce(query).to_arrow().equals(before)


@pytest.mark.parametrize("twin", [None, 0, 30_000])
def test_equal_rows_among_many_in_no_order_are_jobs_of_their_own(reg, twin):
    a, b = np.random.default_rng(0).random((2, N))
    a[0] = np.nan
    if twin is not None:
        a[-1], b[-1] = -a[0] if twin == 0 else a[twin], b[twin]  # a NaN of another sign is the same argument
    jobs = reg.map(lambda a, b: a + b, a, b)
    assert (len(jobs), len(reg.map(lambda a, b: a + b, a[::-1], b[::-1])), len(reg)) == (N, N, N)


def test_tuples_among_many_alike_come_back_exactly(reg):
    def pair(x):
        odd = {5000: (1.0, 2), 9000: (2**60 + 1, 0.5), 20_000: (True, 0.5), 30_000: (x,), 35_000: [x, 0.5]}
        return (x, [x]) if x == 25_000 else odd.get(x) or (x, x / 2)

    assert list(map(repr, reg.map(pair, range(N)).submit(chunks=1).results())) == [repr(pair(x)) for x in range(N)]

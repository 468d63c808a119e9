"""The child is replaced between two calls, and no call is repeated or dropped."""

import pytest
from faults.calls import noted
from faults.leaking import leaks, leaks_nothing, slows_down, stumbles_once


def calls_by_process(jobs):
    counts = jobs.reduce("SELECT count(*) AS n FROM results GROUP BY pid ORDER BY min(x)")["n"]
    assert noted() == dict.fromkeys(range(len(jobs)), 1)
    return counts


@pytest.mark.parametrize("chunks", [1, 30])
def test_recycle_calls_counts_across_chunks(reg, chunks):
    jobs = reg.map(leaks_nothing, range(100)).submit(chunks=chunks, workers=1, recycle_calls=30)
    assert calls_by_process(jobs) == [30, 30, 30, 10]


def test_one_process_serves_all_chunks_unless_asked(reg):
    assert calls_by_process(reg.map(leaks_nothing, range(100)).submit(chunks=30, workers=1)) == [100]


def test_recycle_memory_bounds_a_leak(reg):
    jobs = reg.map(leaks, range(1000), const={"megabytes": 5}).submit(chunks=2, workers=1, recycle_memory="500MB")

    assert 10 <= len(calls_by_process(jobs)) <= 20
    assert 500e6 <= jobs.reduce("max(peak)").item() < 650e6


def test_a_known_memory_limit_is_never_reached(reg):
    jobs = reg.map(leaks, range(150), const={"megabytes": 5}).submit(chunks=1, resources={"memory": "250MB"})

    assert len(calls_by_process(jobs)) > 2
    assert jobs.reduce("max(peak)").item() < 250 * 2**20
    assert jobs.reduce("SELECT max(job_attempts) FROM jobs").item() == 1


def test_recycle_slowdown_replaces_a_process_that_has_turned_slow(reg):
    counts = calls_by_process(reg.map(slows_down, range(60)).submit(chunks=1, recycle_slowdown=5))
    assert len(counts) >= 3
    assert max(counts) <= 26


def test_one_slow_call_is_no_slowdown(reg):
    assert calls_by_process(reg.map(stumbles_once, range(40)).submit(chunks=1, recycle_slowdown=30)) == [40]

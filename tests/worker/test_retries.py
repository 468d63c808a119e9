"""retries, crash_limit and max_failures."""

import os
import signal
import time

import pytest
from faults.calls import kill_worker, note, noted
from faults.kit import assert_squares, job
from support import counts

from registry import current_job


def flaky(x, times, how):
    """Job 3 goes wrong the first `times` times."""
    note(x)
    if x == 3 and noted()[x] <= times:
        note(1000 + current_job().attempt)
        if how == "raise":
            raise OSError("try again")
        if how == "worker":
            kill_worker()
        os.kill(os.getpid(), signal.SIGSEGV)
    return x * x


@pytest.mark.parametrize(
    ("how", "options", "times", "state", "attempts"),
    [
        ("raise", {}, 1, "failed", 1),
        ("raise", {"retries": 2}, 2, "done", 3),
        ("raise", {"retries": 2}, 3, "failed", 3),
        ("crash", {}, 1, "done", 2),
        ("crash", {}, 9, "failed", 3),
        ("crash", {"crash_limit": 5}, 4, "done", 5),
        ("crash", {"crash_limit": 2, "retries": 5}, 9, "failed", 2),
    ],
)
def test_a_call_is_tried_as_often_as_allowed(reg, how, options, times, state, attempts):
    jobs = reg.map(flaky, range(10), const={"times": times, "how": how}).submit(chunks=1, **options)

    assert jobs.wait(60).done == 9 + (state == "done")
    row = job(jobs, 3)
    assert (row["job_state"], row["job_attempts"], noted()[3]) == (state, attempts, attempts)
    assert [x - 1000 for x in noted() if x > 1000] == list(range(1, min(times, attempts) + 1))


@pytest.mark.parametrize("how", ["raise", "crash"])
def test_submitting_again_runs_only_the_failure_with_fresh_counters(reg, how):
    jobs = reg.map(flaky, range(10), const={"times": 3, "how": how})
    assert counts(jobs.submit(chunks=1, retries=1, crash_limit=2).wait(60)) == {"done": 9, "failed": 1}
    before = noted()

    assert_squares(jobs.submit(retries=1, crash_limit=2), range(10))
    assert noted() - before == {3: 2, 1001: 1}
    assert job(jobs, 3)["job_attempts"] == 2


@pytest.mark.parametrize("chunk_size", [1, 500])
def test_a_call_that_kills_its_whole_worker_is_found(reg, chunk_size):
    total = max(8, chunk_size)
    jobs = reg.map(flaky, range(total), const={"times": 99, "how": "worker"})

    assert counts(jobs.submit(chunk_size=chunk_size, workers=1).wait(120)) == {"done": total - 1, "failed": 1}
    assert "The whole worker died during this call, 3 times" in job(jobs, 3)["job_error"]


def kills_in_turn(x):
    """The first four deaths are spread out, so that each brings a launch of its own."""
    note(x)
    while noted().total() < min(4, 2 * noted()[x] + x):
        time.sleep(0.01)
    kill_worker()


def test_guilty_calls_are_found_when_their_workers_die_one_by_one(reg):
    jobs = reg.map(kills_in_turn, range(2)).submit(chunks=2, workers=2, crash_limit=1)
    assert counts(jobs.wait(120)) == {"failed": 2}


def test_a_call_that_kills_its_whole_worker_once_is_done(reg):
    assert_squares(reg.map(flaky, range(10), const={"times": 1, "how": "worker"}).submit(chunks=1), range(10))


def odd_ones_fail(x, how):
    if x % 2:
        os._exit(1) if how == "crash" else 1 / 0
    return x * x


@pytest.mark.parametrize(("how", "chunks"), [("raise", 1), ("raise", 50), ("crash", 1)])
def test_max_failures_cancels_the_rest(reg, how, chunks):
    jobs = reg.map(odd_ones_fail, range(100), const={"how": how})

    status = jobs.submit(chunks=chunks, workers=1, max_failures=4, crash_limit=1).wait(60)
    assert counts(status) == {"done": 4, "failed": 4, "cancelled": 92}
    assert "92 cancelled: a worker reached max_failures=4" in str(status)
    assert counts(jobs.where("x % 2 = 0").submit(chunks=1).wait(60)) == {"done": 50}

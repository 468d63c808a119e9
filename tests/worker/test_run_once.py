"""Under run_once, a call that may have started is never started again."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.calls import note, noted, square
from faults.kit import assert_squares, held_worker, job, kill, release, workers_end
from support import configure, counts, until

from registry import Registry

ONCE_EACH = dict.fromkeys(range(10), 1)


def goes_wrong_twice(x):
    note(x)
    if x == 3:
        raise ValueError
    if x == 6:
        os._exit(1)
    return x * x


def test_failures_are_not_retried_until_a_reset(reg):
    jobs = reg.map(goes_wrong_twice, range(10)).submit(chunks=1, run_once=True, retries=3)
    assert counts(jobs.wait(60)) == {"done": 8, "failed": 2}

    with pytest.warns(UserWarning, match="Left out 2 jobs that may have started under run_once"):
        jobs.submit().wait(60)
    assert noted() == ONCE_EACH

    jobs.where("x = 3").reset()
    jobs.where("x = 3").submit().wait(60)
    assert noted() == ONCE_EACH | {3: 2}


@pytest.fixture
def jobs(reg):
    """Two chunks of five, and a worker that is in call 2."""
    configure("lost_after = 0.5")
    return reg.map(square, range(10), const={"held": [2]}).submit(chunks=2, workers=1, run_once=True)


def assert_only_the_held_call_is_given_up(jobs):
    with pytest.warns(UserWarning, match="Left out 1 job "):
        assert jobs.submit().wait(60).done == 9
    assert noted() == ONCE_EACH
    assert_squares(jobs.where("x <> 2"), [x for x in range(10) if x != 2])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("victim", ["supervisor", "child"])
def test_a_signal_costs_the_one_call_that_had_started(jobs, victim, number):
    process = getattr(held_worker(), victim)
    process.send_signal(number)
    until(lambda: job(jobs, 2)["job_state"] != "running")
    release()

    assert counts(jobs.wait(60)) == {"done": 9, "failed" if victim == "child" else "lost": 1}
    assert_only_the_held_call_is_given_up(jobs)


@pytest.mark.parametrize("is_killed", [False, True])
def test_cancel_then_submit(jobs, is_killed):
    worker = held_worker()
    if is_killed:
        kill(worker)
        workers_end()
    jobs.cancel()
    workers_end()
    release()

    assert_only_the_held_call_is_given_up(jobs)


def test_drivers_that_take_over_at_once_spend_no_job_that_never_started(reg):
    reg.map(square, range(200), const={"held": [0]}).submit(chunks=100, workers=1, run_once=True)
    kill(held_worker())
    workers_end()
    release()

    with ThreadPoolExecutor(3) as drivers:
        list(drivers.map(lambda _: Registry("reg").cancel(), range(3)))
    with pytest.warns(UserWarning, match="Left out 1 job "):
        assert counts(reg.submit(chunks=1).wait(60)) == {"done": 199, "cancelled": 1}
    assert set(noted().values()) == {1}


def test_cancelling_part_of_a_held_chunk_then_submitting_it(jobs):
    held_worker()
    later = jobs.where("x IN (3, 4, 7)")
    later.cancel()

    assert_squares(later.submit(), [3, 4, 7])
    release()
    assert_squares(jobs, range(10))
    assert noted() == ONCE_EACH


def test_the_chunk_of_a_silent_worker_is_never_handed_on(jobs):
    worker = held_worker()
    worker.supervisor.suspend()
    until(lambda: jobs.status().lost)

    with pytest.warns(UserWarning, match="Left out 3 jobs"):
        status = jobs.submit().wait(60)
    assert counts(status) == {"done": 7, "lost": 3}
    assert "only reset() lets it run again" in str(status)
    release()
    if worker.supervisor.is_running():
        worker.supervisor.resume()
    workers_end()
    assert counts(jobs.status()) == {"done": 7, "lost": 3}
    assert set(noted().values()) == {1}

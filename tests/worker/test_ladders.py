"""Limits of memory and wall time on the local backend."""

import pytest
from faults.calls import noted, square
from faults.kit import assert_squares, job
from faults.leaking import needs
from support import configure, counts, until

from registry import IncompleteError


@pytest.mark.parametrize("workers", [1, 2])
def test_a_call_that_runs_out_of_memory_takes_the_next_step(reg, workers):
    jobs = reg.map(needs, range(10), const={"megabytes": 300})
    jobs.submit(chunks=2, workers=workers, resources={"memory": ["150MB", "250MB", "1GB"]}, crash_limit=1)

    assert_squares(jobs, range(10))


def test_a_call_that_outgrows_the_last_step_fails_alone(reg):
    jobs = reg.map(needs, range(10), const={"megabytes": 300, "seconds": 600})

    assert counts(jobs.submit(chunks=1, resources={"memory": ["150MB", "250MB"]}).wait(60)) == {"done": 9, "failed": 1}
    assert job(jobs, 3)["job_error_kind"] == "memory"
    assert "of the 250" in job(jobs, 3)["job_error"]


def test_a_call_that_runs_out_of_time_takes_the_next_step(reg):
    jobs = reg.map(square, [7], const={"seconds": 2}).submit(resources={"walltime": [2, 600]})
    assert_squares(jobs, [7])


def test_finished_calls_outlast_the_wall_time(reg):
    configure("launch_limit = 10")  # on a loaded machine, starting can take a worker's whole time
    jobs = reg.map(square, range(20), const={"seconds": 0.35}).submit(chunks=1, resources={"walltime": 6})

    stopped = until(lambda: (status := jobs.status()).lost and status)
    assert stopped.done < 20
    assert "its wall time ran out" in str(stopped)
    assert_squares(jobs, range(20))
    assert all(noted()[x] == 1 for x in range(stopped.done))


def sleeps_at_3(x):
    return square(x, seconds=600 * (x == 3))


def test_a_call_that_fits_in_no_wall_time_fails_alone(reg):
    configure("launch_limit = 4")  # on a loaded machine, starting can take a worker's whole time
    jobs = reg.map(sleeps_at_3, range(6)).submit(chunks=1, resources={"walltime": 4})

    assert counts(jobs.wait(100)) == {"done": 5, "failed": 1}
    assert job(jobs, 3)["job_error_kind"] == "timeout"
    assert "does not fit in a worker's wall time of 4" in job(jobs, 3)["job_error"]


def test_workers_whose_time_is_up_before_any_call_are_given_up_with_that_reason(reg):
    configure("launch_limit = 2")
    jobs = reg.map(square, [7]).submit(resources={"walltime": 1, "setup": "sleep 1"})

    with pytest.raises(IncompleteError, match="its wall time ran out"):
        jobs.reduce()
    assert counts(jobs.status()) == {"lost": 1}

"""Two workers on one chunk: one that was thought lost, or a job script that runs twice."""

import os
from pathlib import Path

import pytest
from faults.calls import hold, note, noted, square
from faults.kit import ByHand, assert_squares, held_worker, kill, release, workers_end
from support import configure, counts, files_in, until

pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")


def whose(x):
    """The first call of job 5 is held."""
    note(x)
    if x == 5 and noted()[x] == 1:
        hold()
    return os.getpid()


@pytest.mark.parametrize("wakes", ["after the end", "while its successor runs"])
def test_a_worker_that_was_thought_lost_changes_no_answer(reg, wakes):
    configure("lost_after = 0.3")
    scheduler = ByHand()
    jobs = reg.map(whose, range(10)).submit(chunks=1, backend=scheduler, flush_interval=0)
    scheduler.run()
    sleeper = held_worker()
    sleeper.supervisor.suspend()

    def is_replaced():
        with pytest.raises(TimeoutError):
            jobs.wait(0.1)
        return len(scheduler.commands) == 2

    until(is_replaced)
    release()
    successor = scheduler.run(1)
    if wakes == "after the end":
        successor.wait()
        before = list(jobs.results())
    sleeper.supervisor.resume()
    for copy in scheduler.copies:
        copy.wait()

    answer = list(jobs.results())
    assert wakes != "after the end" or answer == before
    assert jobs.reduce("count(*)").item() == 10
    assert sleeper.child.pid not in answer[5:]


def test_a_job_script_run_again_after_its_end_does_nothing(reg):
    scheduler = ByHand()
    jobs = reg.map(square, range(10)).submit(chunks=2, workers=1, backend=scheduler)

    assert [scheduler.run().wait(), scheduler.run().wait()] == [0, 0]
    assert_squares(jobs, range(10))
    before = files_in("reg")
    assert scheduler.run().wait() == 0
    assert files_in("reg") == before
    assert noted() == dict.fromkeys(range(10), 1)


@pytest.mark.parametrize("run_once", [False, True])
@pytest.mark.parametrize("first_is", ["killed", "still running"])
def test_a_job_script_run_again_goes_on_from_the_last_flush(reg, first_is, run_once):
    scheduler = ByHand()
    jobs = reg.map(square, range(16), const={"held": [5], "seconds": 0.06})
    jobs.submit(chunks=2, workers=1, backend=scheduler, flush_interval=0, run_once=run_once)
    scheduler.run()
    first = held_worker()
    until(lambda: jobs.status().done == 5)
    if first_is == "killed":
        kill(first)
        workers_end()

    scheduler.run()
    until(lambda: noted()[8] if run_once else Path("held").exists())
    release()
    assert [copy.wait() for copy in scheduler.copies] == [-9 if first_is == "killed" else 0, 0]

    if run_once:
        assert counts(jobs.wait(60)) == ({"done": 15, "lost": 1} if first_is == "killed" else {"done": 13, "lost": 3})
        assert set(noted().values()) == {1}
    else:
        assert_squares(jobs, range(16))
        assert all(noted()[x] == 1 for x in range(16) if x not in (5, 6, 7))

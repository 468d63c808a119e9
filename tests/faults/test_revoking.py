"""cancel, reset and remove work on any selection while it runs, and spare the other jobs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from faults.calls import hold, noted, square
from faults.kit import assert_squares, held_worker, release, workers_end
from registry_backends.local import Local
from support import counts, until

from registry import Registry, current_job


@pytest.fixture
def jobs(reg):
    """Two chunks of ten, and a worker that is in call 5."""
    jobs = reg.map(square, range(20), const={"held": [5], "seconds": 0.06})
    return jobs.submit(chunks=2, workers=1, flush_interval=0)


SELECTIONS = {"the running call": [5], "some of each state": [1, 5, 7, 12], "all but it": [1, 7, *range(10, 20)]}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("verb", ["cancel", "reset", "remove"])
def test_a_selection_is_taken_from_a_running_worker(reg, jobs, verb, selection):
    held_worker()
    until(lambda: jobs.status().done == 5)
    xs = SELECTIONS[selection]
    taken = [x for x in xs if x >= 5 or verb != "cancel"]
    rest = [x for x in range(20) if x not in taken]

    getattr(jobs.where(f"x IN {xs}"), verb)()
    if 5 not in xs:
        release()
    left = {"cancel": {"cancelled": len(taken)}, "reset": {"new": len(taken)}, "remove": {}}[verb]
    assert counts(reg.wait(60)) == {"done": len(rest)} | left
    assert_squares(jobs.where("job_state = 'done'"), rest)
    assert noted() == {x: 1 for x in range(20) if x <= 5 or x in rest}

    release()
    assert_squares(jobs.submit(), rest if verb == "remove" else range(20))


def test_cancel_keeps_what_has_finished_and_ends_the_workers(reg):
    jobs = reg.map(square, range(20), const={"held": [5], "seconds": 0.06}).submit(chunks=2, workers=1)
    held_worker()

    jobs.cancel()
    assert counts(jobs.status()) == {"done": 5, "cancelled": 15}
    workers_end()


def fast_once_let_in(x):
    hold("in")
    return square(x, held=[5], seconds=0.04)


def test_a_driver_that_is_waiting_lets_cancelled_workers_flush(reg):
    reg.map(fast_once_let_in, range(20)).submit(chunks=1)
    supervisor = held_worker().supervisor
    until(lambda: time.time() - supervisor.create_time() > 4)  # a young worker flushes within a moment anyway
    Path("in").touch()
    until(lambda: noted()[5])
    supervisor.suspend()  # as a remote worker that has yet to hear

    with ThreadPoolExecutor(1) as waiter:
        waiting = waiter.submit(Registry("reg").wait)
        threading.Timer(1.5, supervisor.resume).start()
        with mock.patch.object(Local, "cancel"):
            reg.cancel()
        waiting.result()
    assert counts(reg.status()) == {"done": 5, "cancelled": 15}


def reads_its_folder(x):
    mark = current_job().dir / "mark"
    was_there = mark.exists()
    mark.touch()
    hold()
    return was_there


@pytest.mark.parametrize(("verb", "is_kept"), [("cancel", True), ("reset", False)])
def test_a_jobs_folder_is_fresh_only_after_a_reset(reg, verb, is_kept):
    jobs = reg.map(reads_its_folder, [0]).submit()
    held_worker()
    getattr(jobs, verb)()
    release()

    assert list(jobs.submit().results()) == [is_kept]

"""Giving a running submission more workers: by `submit`, and by `batchreg work`."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from faults.calls import noted, square
from faults.kit import ByHand, assert_squares, kill, release
from support import configure, counts, until, worker_processes

from registry import Registry, RegistryError
from registry.store.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")


def launches():
    (submission,) = Store("reg").log.read().submissions.values()
    return [launch.count for launch in submission.launches]


def work(*flags):
    command = [sys.executable, "-m", "registry", "work", "reg", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_submit_brings_running_jobs_up_to_its_workers_and_repeating_it_adds_none(reg):
    jobs = reg.map(square, range(6), const={"held": range(6)}).submit(chunks=6, workers=1, retries=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        jobs.submit()
        for workers in (3, 3, 2):
            jobs.submit(chunks=6, workers=workers, retries=1)
    until(lambda: len(noted()) == 3)
    with pytest.warns(UserWarning, match="does not change call_timeout, chunks, resources. To apply"):
        jobs.submit(chunks=2, workers=3, retries=1, call_timeout=5, resources={"memory": "1GB"}, backend="local")
    assert launches() == [1, 2]
    release()
    assert_squares(jobs, range(6))
    assert noted() == dict.fromkeys(range(6), 1)


def test_a_top_up_keeps_to_max_workers_and_one_that_is_refused_is_an_error(reg):
    class Full(ByHand):
        def start(self, *args, **options):
            if len(self.commands) == 1:
                raise RegistryError("the queue is full")
            return super().start(*args, **options)

    configure("max_workers = 3")
    jobs = reg.map(square, range(10)).submit(workers=1, backend=Full())
    with pytest.raises(RegistryError, match=r"No worker could be added.*the queue is full"):
        jobs.submit(workers=8)
    with pytest.raises(TimeoutError):
        jobs.wait(1)
    assert (launches(), counts(jobs.status())) == ([1, 2], {"queued": 10})


def test_work_runs_all_that_is_submitted_and_then_ends(reg):
    first = reg.map(square, range(8)).submit(chunks=4, workers=1, backend=ByHand())
    second = reg.map(lambda x: os.environ["SET_UP"], [0], name="second")
    second.submit(backend=ByHand(), resources={"setup": "export SET_UP=yes"})
    reg.map(abs, [1])
    with work("--processes", "2") as worker:
        assert worker.communicate(timeout=60)[0].splitlines()[-1] == "Nothing is left to do."
    assert (worker.returncode, counts(reg.status())) == (0, {"done": 9, "new": 1})
    assert_squares(first, range(8))
    assert list(second.results()) == ["yes"]


@pytest.mark.parametrize("how", ["interrupted", "killed"])
def test_the_jobs_of_a_work_that_is_stopped_go_to_the_next(reg, how):
    jobs = reg.map(square, range(4), const={"held": [0]}).submit(chunks=1, backend=ByHand())
    with work("--processes", "1") as first:
        until(Path("held").exists)
        assert counts(Registry("reg").status()) == {"running": 1, "queued": 3}
        first.terminate() if how == "interrupted" else kill([first, *worker_processes()])
        assert first.wait(30) == -(signal.SIGTERM if how == "interrupted" else signal.SIGKILL)
    release()
    with work("--processes", "1") as second:
        assert second.wait(60) == 0
    assert_squares(jobs, range(4))


def test_work_that_gets_nowhere_says_why_and_leaves_the_jobs_to_others(reg):
    jobs = reg.map(square, range(4)).submit(workers=1, backend=ByHand(), resources={"setup": "no-such-program"})
    with work() as worker:
        said = worker.communicate(timeout=60)[0]
    assert (worker.returncode, counts(jobs.status())) == (1, {"queued": 4})
    assert "no-such-program: command not found" in said

"""SIGKILL of any process at any moment costs only work that was not flushed."""

import json
import os
import random
import time
from pathlib import Path

import psutil
import pytest
from faults.calls import noted, square
from faults.kit import assert_squares, driver, held_worker, kill, release, workers_end
from support import configure, counts, run_python, until, worker_processes, write_script

from registry import IncompleteError, Registry

STUDY = """
    import json, time
    from registry import Registry

    def square(x):
        time.sleep(0.002)
        return x * x

    jobs = Registry("reg").map(square, range(3000)).submit(chunks=12, workers=2, flush_interval=0.05, crash_limit=99)
    print(json.dumps(jobs.reduce("count(*) AS n, count(DISTINCT x) AS xs, sum(result) AS total").to_pylist()[0]))
"""


def test_a_kill_storm_leaves_the_exact_answer(reg):
    configure("launch_limit = 99")
    chance, script, done, kills = random.Random(1), write_script(STUDY), [0], 0
    while kills < 25 and done[-1] < 3000:
        with driver(script) as running:
            for _ in range(chance.randint(2, 8)):
                time.sleep(chance.uniform(0, 0.3))
                until(lambda: worker_processes() or running.poll() is not None)
                processes = sorted(worker_processes(), key=lambda process: process.pid)
                kill(chance.sample(processes, min(len(processes), chance.choice([1, 1, 2, 6]))))
                kills += 1
                done.append(Registry("reg", readonly=True).status().done)

    answer = json.loads(run_python(script).stdout)
    assert answer == {"n": 3000, "xs": 3000, "total": sum(x * x for x in range(3000))}
    assert done == sorted(done)


@pytest.mark.parametrize("run_once", [False, True])
def test_a_worker_on_s3_is_killed(s3, tmp_path, run_once):
    reg = Registry(f"{s3.env['TB_S3_URL']}/{tmp_path.name}")
    jobs = reg.map(square, range(10), const={"held": [5], "seconds": 0.06})
    jobs.submit(chunks=1, flush_interval=0, run_once=run_once)
    until(lambda: jobs.status().done == 5)
    kill(held_worker())
    workers_end()
    release()

    assert counts(jobs.wait(60)) == ({"done": 9, "lost": 1} if run_once else {"done": 10})
    assert noted() == dict.fromkeys(range(10), 1) | {5: 1 if run_once else 2}
    assert_squares(jobs.where("x <> 5"), [x for x in range(10) if x != 5])


@pytest.fixture
def jobs(reg):
    """One chunk of ten, of which five are on disk, and a worker that is in the sixth."""
    jobs = reg.map(square, range(10), const={"held": [5], "seconds": 0.06}).submit(chunks=1, flush_interval=0)
    until(lambda: jobs.status().done == 5)
    return jobs


@pytest.mark.parametrize("finish", ["wait", "reduce", "results", "result", "submit"])
def test_every_call_that_waits_replaces_a_lost_worker(reg, jobs, finish):
    kill(held_worker())
    workers_end()
    release()

    getattr(reg, finish)(*([9] if finish == "result" else []))
    if finish == "submit":
        workers_end()
    assert counts(jobs.status()) == {"done": 10}
    assert noted() == dict.fromkeys(range(10), 1) | {5: 2}
    assert_squares(jobs, range(10))


def test_a_zombie_is_seen_as_dead_at_once(jobs):
    supervisor = held_worker().supervisor
    supervisor.kill()
    until(lambda: supervisor.status() == psutil.STATUS_ZOMBIE)  # this process started it, and has not reaped it

    said = run_python("-c", "from registry import Registry; print(Registry('reg').status())").stdout
    assert supervisor.status() == psutil.STATUS_ZOMBIE
    assert f"5 lost: worker 0.0 is gone: its process on {os.uname().nodename} died" in said


def test_a_read_only_registry_replaces_nothing(jobs):
    kill(held_worker())

    assert counts(Registry("reg", readonly=True).wait(60)) == {"done": 5, "lost": 5}
    assert not worker_processes()


def test_workers_that_never_get_anywhere_are_given_up_with_the_reason(reg):
    setup = ["date +%s.%N >> launches.txt", "echo no such module >&2", "false"]
    jobs = reg.map(square, range(10)).submit(chunks=1, resources={"setup": setup})

    status = jobs.wait(60)
    assert counts(status) == {"lost": 10}
    assert "failed to start" in str(status)
    assert "no such module" in str(status)
    first, _, third = map(float, Path("launches.txt").read_text().split())
    assert third - first > 0.5
    with pytest.raises(IncompleteError, match="10 lost"):
        jobs.reduce()
    assert_squares(jobs.submit(), range(10))

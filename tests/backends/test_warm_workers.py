"""`reg.workers`: many rounds on workers that stay."""

import functools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults.calls import noted, square
from faults.kit import ByHand, assert_squares, driver, held_worker, kill, release, workers_end
from support import ROOT, configure, counts, until, worker_processes, write_script

from registry import Registry, RegistryError
from registry.base.backend import backend_named
from registry.base.process import identify
from registry.store.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")
LOCAL_AND_SLURM = pytest.mark.parametrize(
    "site", ["local", pytest.param("slurm", marks=pytest.mark.clusters)], indirect=True
)


def submissions():
    return list(Store("reg").log.read().submissions.values())


def pool():
    (found,) = [each for each in submissions() if each.is_pool]
    return found


@functools.cache
def model():
    with open("loads", "a") as loads:
        loads.write("loaded\n")
    return 10


def predict(x):
    return model() * x


@pytest.mark.parametrize("site", ["local", "lsf", pytest.param("slurm", marks=pytest.mark.clusters)], indirect=True)
def test_many_rounds_take_one_stay_in_the_queue_and_one_load_for_each_worker(reg, site):
    with reg.workers(2, backend=site[0]):
        for start in range(0, 80, 4):
            xs = range(start, start + 4)
            assert list(reg.map(predict, xs).submit().results()) == [10 * x for x in xs]
        kept = pool()
        assert [launch.count for launch in kept.launches] == [2]
    assert len(Path("loads").read_text().split()) <= 2
    assert (submissions(), counts(reg.status())) == ([], {"done": 80})
    until(lambda: all(worker.state == "gone" for worker in backend_named(*site).poll(kept.name).values()))


def test_each_round_has_its_own_code_options_and_fate(reg):
    with reg.workers(1):
        worker = next(reg.map(lambda x: os.getppid(), [0], name="first").submit().results())
        slow = reg.map(square, [1], const={"seconds": 600}, name="slow").submit(call_timeout=0.2)
        assert (counts(slow.wait()), slow.errors()["job_error_kind"]) == ({"failed": 1}, ["timeout"])
        held = reg.map(square, [2], const={"held": [2]}).submit()
        until(Path("held").exists)
        held.cancel()
        assert counts(held.status()) == {"cancelled": 1}
        assert next(reg.map(lambda x: os.getppid(), [0], name="last").submit().results()) == worker


def test_a_submit_that_names_a_backend_or_resources_or_comes_later_has_its_own_workers(reg):
    with reg.workers(1, resources={"setup": "export WARM=yes"}):
        where = [
            next(reg.map(lambda x: os.environ.get("WARM"), [x], name="where").submit(**options).results())
            for x, options in enumerate([{}, {"backend": "local"}, {"resources": {"cpus": 1}}])
        ]
    where += reg.map(lambda x: os.environ.get("WARM"), [3], name="where").submit().results()
    assert where == ["yes", None, None, None]


@LOCAL_AND_SLURM
def test_a_worker_that_dies_in_a_round_or_between_two_is_replaced(reg, site):
    with reg.workers(1, backend=site[0]):
        jobs = reg.map(square, range(3), const={"held": [1]}).submit(chunks=1)
        kill(held_worker())
        release()
        assert_squares(jobs, range(3))
        kill(worker_processes())
        until(lambda: len(pool().launches) == 3 and pool().launches[-1].ids)  # with nobody waiting
        assert_squares(reg.map(square, range(6), const={"held": [1]}).submit(), range(6))
        assert len(pool().launches) == 3


@LOCAL_AND_SLURM
def test_workers_that_run_out_of_wall_time_are_replaced_past_the_launch_limit(reg, site):
    configure("launch_limit = 1\nlost_after = 20")
    with reg.workers(1, backend=site[0], resources={"walltime": ["1s", "1s", "1s", "1h"]}):
        until(lambda: len(pool().launches) == 4)
        assert_squares(reg.map(square, range(4)).submit(), range(4))


def test_workers_that_cannot_start_lose_each_round_with_the_reason(reg):
    configure("launch_limit = 1")
    with reg.workers(1, resources={"setup": "test -e mended || no-such-program"}):
        jobs = reg.map(square, range(2)).submit()
        assert "no-such-program: command not found" in str(jobs.wait())
        Path("mended").touch()
        assert_squares(jobs.submit(), range(2))


def test_on_leaving_they_finish_what_was_submitted_and_end(reg):
    with reg.workers(1):
        jobs = reg.map(square, range(3), const={"held": [0]}).submit()
    until(Path("held").exists)  # a process that is in the middle of an exec can't be told as a worker
    release()
    workers_end()
    assert counts(jobs.status()) == {"done": 3}
    jobs.wait()
    assert submissions() == []


@LOCAL_AND_SLURM
def test_when_the_driver_is_killed_they_do_the_same(site, monkeypatch):
    monkeypatch.setenv("BATCHREG_BACKEND", site[0])
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    script = write_script("""
        from faults.calls import square
        from registry import Registry
        reg = Registry("reg")
        with reg.workers(2):
            reg.map(square, range(3), const={"held": [0]}).submit().wait()
    """)
    with driver(script) as process:
        until(Path("held").exists)
        process.send_signal(signal.SIGKILL)
    release()
    workers_end()
    assert counts(Registry("reg").wait()) == {"done": 3}
    assert (submissions(), noted()) == ([], dict.fromkeys(range(3), 1))


def test_they_end_when_a_driver_on_another_machine_falls_silent(reg, monkeypatch):
    configure("lost_after = 6")  # the lease is renewed every two seconds, so it may be four late
    elsewhere = {**identify(), "machine": "another/machine"}
    monkeypatch.setattr("registry.base.process.identify", lambda: elsewhere)
    with reg.workers(1):
        assert_squares(reg.map(square, range(2)).submit(), range(2))
        until(lambda: time.time() > pool().launches[0].time + 8)
        assert (len(pool().launches), bool(worker_processes())) == (1, True)
        with monkeypatch.context() as silent:
            silent.setattr("registry.supervise.pools.write_lease", lambda *_: None)
            workers_end()
        assert_squares(reg.map(square, range(4)).submit(), range(4))


def test_at_a_site_that_is_unattended_only_the_rounds_that_outlast_the_with_get_a_steward(reg):
    configure("unattended = true")
    with reg.workers(1):
        assert_squares(reg.map(square, [0], const={"held": [1]}).submit(), [0])
        jobs = reg.map(square, range(3), const={"held": [1]}).submit()
        worker = held_worker()
        assert not list(Path("reg/runs").glob("*/steward*"))
    kill(worker)
    release()
    until(lambda: not submissions())
    assert counts(jobs.status()) == {"done": 3}


def test_threads_share_them(reg):
    def one_round(x):
        return next(reg.map(square, [x]).submit().results())

    with reg.workers(2), ThreadPoolExecutor(4) as threads:
        assert list(threads.map(one_round, range(24))) == [x * x for x in range(24)]
        assert len(pool().launches) == 1
    assert noted() == dict.fromkeys(range(24), 1)


def test_workers_that_cannot_be_had_are_an_error_and_leave_nothing_open(reg):
    class Refusing(ByHand):
        def start(self, *args, **options):
            raise RegistryError("no such partition")

    with pytest.raises(ValueError, match="count must be at least 1"):
        reg.workers(0)
    with pytest.raises(ValueError, match="Say how many workers"):
        reg.workers(backend="slurm")
    with pytest.raises(RegistryError, match="no such partition"), reg.workers(1, backend=Refusing()):
        pass
    assert submissions() == []

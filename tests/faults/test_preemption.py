"""A worker that is told to stop flushes and gives its chunk back, and a long call resumes from its checkpoint."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from faults.calls import await_keeper, hold, note, noted, square
from faults.kit import assert_squares, held_worker, job, kill, release, workers_end
from support import configure, counts, until

from registry import current_job


def resumes(x):
    note(x)
    time.sleep(0.06)
    checkpoint = current_job().dir / "half"
    if x == 5 and not checkpoint.exists():
        checkpoint.write_text("25")
        hold()
        return None
    return int(checkpoint.read_text()) if x == 5 else x * x


@pytest.mark.parametrize(
    ("names", "reach"),
    [(names, "supervisor") for names in ("USR1 TERM", "TERM", "KILL", "HUP")]
    + [(names, "all") for names in ("TERM", "KILL", "USR2", "XCPU", "INT")],
)
def test_a_stopped_call_resumes_from_its_checkpoint(reg, names, reach):
    jobs = reg.map(resumes, range(8)).submit(chunks=1, crash_limit=1, resources={"setup": "ulimit -c 0"})
    worker = held_worker()
    for name in names.split():
        kill(worker if reach == "all" else [worker.supervisor], signal.Signals[f"SIG{name}"])
    workers_end()

    if names != "KILL":
        assert jobs.status().done == 5
    assert_squares(jobs, range(8))
    assert job(jobs, 5)["job_attempts"] == 1
    assert names == "KILL" or [noted()[x] for x in range(6)] == [1, 1, 1, 1, 1, 2]


def minds_the_signal(x, how):
    saved = current_job().dir / "saved"
    if not saved.exists():
        saved.touch()
        if how == "exits":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
            hold()
        signal.signal(signal.SIGTERM, lambda *_: None)
        subprocess.run(["sh", "-c", "touch held; exec sleep 600"], check=True)
    return x * x


@pytest.mark.parametrize("how", ["exits", "loses its program"])
def test_a_call_that_fails_because_of_the_signal_has_not_failed(reg, how):
    jobs = reg.map(minds_the_signal, [3], const={"how": how}).submit()
    worker = held_worker()
    kill([*worker, *worker.child.children()], signal.SIGTERM)

    assert_squares(jobs, [3])


def stops_early(x):
    """As a training loop does that is asked to stop: it returns what it has."""
    note(x)
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
    Path("held").touch()
    while noted()[x] == 1 and not stops:
        time.sleep(0.01)
    return -1 if stops else x * x


@pytest.mark.parametrize("run_once", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["from the top", "from the child"])
def test_what_a_call_returns_after_a_stop_signal_does_not_count(reg, order, run_once):
    jobs = reg.map(stops_early, [3]).submit(run_once=run_once, crash_limit=1)
    worker = held_worker()
    if order == -1:
        worker.supervisor.suspend()  # it gives a signal only 0.1 s to spread, and this process may stall for longer
    kill(worker[::order], signal.SIGTERM)
    kill([worker.supervisor], signal.SIGCONT)

    if run_once:
        assert counts(jobs.wait(60)) == {"lost": 1}
    else:
        assert_squares(jobs, [3])
        assert job(jobs, 3)["job_attempts"] == 1


def test_preemption_uses_up_no_limit(reg):
    configure("launch_limit = 1")
    jobs = reg.map(square, [3], const={"held": [3]}).submit(crash_limit=1)

    def is_held():
        with suppress(TimeoutError):
            assert not jobs.wait(0.1).lost
        return Path("held").exists()

    for _ in range(4):
        until(is_held)
        held_worker().supervisor.terminate()
        workers_end()
    release()
    assert_squares(jobs, [3])


def outlasts_one_worker(x):
    if not (saved := current_job().dir / "saved").exists():
        saved.touch()
        hold()
    return x * x


def test_a_checkpoint_is_progress_for_a_call_longer_than_the_wall_time(reg):
    configure("launch_limit = 1")
    assert_squares(reg.map(outlasts_one_worker, [3]).submit(resources={"walltime": 8}), [3])


def fast_then_slow(x):
    if x >= 50_000:
        time.sleep(0.1)
        await_keeper()  # which ends the burst
    if x == 50_003:
        hold()
    return x * x


def test_results_are_flushed_by_time_when_calls_turn_slow(reg):
    jobs = reg.map(fast_then_slow, range(50_005)).submit(chunks=1, flush_interval=0.2)
    held_worker()

    until(lambda: jobs.status().done == 50_003, timeout=20)
    assert counts(jobs.status()) == {"done": 50_003, "running": 1, "queued": 1}
    release()
    assert jobs.reduce("sum(result)").item() == sum(x * x for x in range(50_005))

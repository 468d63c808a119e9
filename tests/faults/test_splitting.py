"""An idle worker takes over what another has not begun, and short chunks are claimed several at a time."""

import os
import time
from pathlib import Path

import psutil
import pytest
from faults.calls import await_file, hold, note, noted
from faults.kit import ByHand, assert_squares, held_worker, kill, release, workers_end
from support import counts, until

pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")


def held_at(x, held):
    note(x)
    time.sleep(0.001)  # so that each is a burst: within one, the call after a running one is never offered
    if x == 39 and 0 in held:
        await_file("holder.0")  # or this worker may ask for more, and leave, while the other is still starting
    if x in held:
        Path(f"holder.{x}").write_text(str(os.getppid()))
        hold()
    return x * x


def holder_of(x):
    """The supervisor, keeper and child that are in this call."""
    keeper = psutil.Process(int(until(lambda: Path(f"holder.{x}").exists() and Path(f"holder.{x}").read_text())))
    return [keeper.parent(), keeper, *keeper.children()]


def chunks_of(jobs):
    return jobs.reduce("SELECT job_chunk FROM jobs ORDER BY job_id")["job_chunk"]


@pytest.mark.parametrize("run_once", [False, True])
def test_a_long_call_holds_back_no_other(reg, run_once):
    jobs = reg.map(held_at, range(40), const={"held": [0]}).submit(chunks=2, workers=2, run_once=run_once)

    until(lambda: jobs.status().done == 39)
    assert counts(jobs.status()) == {"done": 39, "running": 1}
    release()
    assert_squares(jobs, range(40))
    assert noted() == dict.fromkeys(range(40), 1)
    assert list(chunks_of(jobs)) == [0] * 20 + [1] * 20


def test_an_idle_worker_leaves_when_nothing_more_can_come(reg):
    scheduler = ByHand()
    jobs = reg.map(held_at, range(6), const={"held": [0]}).submit(chunks=2, workers=2, backend=scheduler)
    scheduler.run()
    holder_of(0)

    assert scheduler.run(index=1).wait(60) == 0
    assert counts(jobs.status()) == {"done": 5, "running": 1}
    release()
    assert_squares(jobs, range(6))


@pytest.mark.parametrize("run_once", [False, True])
@pytest.mark.parametrize("victim", [0, 10], ids=["the one that split", "the one that took over"])
def test_a_kill_after_a_split_costs_only_the_running_call(reg, victim, run_once):
    jobs = reg.map(held_at, range(40), const={"held": [0, 10]})
    jobs.submit(chunks=2, workers=2, run_once=run_once, flush_interval=0)
    holders = {x: holder_of(x) for x in (0, 10)}
    kill(holders[victim])
    psutil.wait_procs(holders[victim][1:], 30)
    release()

    assert counts(jobs.wait(60)) == ({"done": 39, "lost": 1} if run_once else {"done": 40})
    assert noted() == dict.fromkeys(range(40), 1) | {victim: 1 if run_once else 2}


def test_run_once_knows_of_a_cancelled_call_in_a_part_that_was_split_off(reg):
    jobs = reg.map(held_at, range(40), const={"held": [0, 10]}).submit(chunks=2, workers=2, run_once=True)
    kill(holder_of(0) + holder_of(10))
    workers_end()
    jobs.cancel()
    release()

    with pytest.warns(UserWarning, match="Left out 2 jobs"):
        assert jobs.submit().wait(60).done == 38
    assert set(noted().values()) == {1}


def test_short_chunks_share_a_file_and_keep_their_numbers(reg):
    some = reg.map(lambda x: x, range(1000)).where("x % 10 <> 3").submit(chunks=100, workers=1)

    assert list(some.results()) == [x for x in range(1000) if x % 10 != 3]
    assert list(chunks_of(some)) == [chunk for chunk in range(100) for _ in range(9)]
    assert len(list(Path("reg").glob("runs/*/data/*"))) <= 1 + 4
    reg.sync()
    assert list(chunks_of(some)) == [chunk for chunk in range(100) for _ in range(9)]
    assert set(some.reduce("SELECT job_host FROM jobs")["job_host"]) == {os.uname().nodename}


def test_joined_chunks_that_turn_slow_are_split_and_outlast_a_kill(reg):
    jobs = reg.map(held_at, range(200), const={"held": [50]}).submit(chunks=100, workers=2, flush_interval=0)
    holder = holder_of(50)
    until(lambda: len(noted()) >= 199)  # the holder may keep the call after its own
    kill(holder)
    release()

    assert_squares(jobs, range(200))
    assert list(chunks_of(jobs)) == [x // 2 for x in range(200)]


def megabyte(x):
    if x == 45:
        hold()
    time.sleep(0.002)  # or all 45 could end before the first hand-over
    return bytes([x]) * (1 << 20)


def test_large_results_go_straight_to_parquet_and_outlast_a_kill(reg):
    jobs = reg.map(megabyte, range(50)).submit(chunks=1)
    worker = held_worker()
    until(lambda: list(Path("reg").glob("runs/*/data/*.parquet")))  # a first flush may be small enough for a buffer
    done = until(lambda: jobs.status().done)
    kill(worker)
    workers_end()
    release()

    assert jobs.status().done >= done
    assert [(value[0], len(value)) for value in jobs.results()] == [(x, 1 << 20) for x in range(50)]
    assert reg.verify().ok

"""Calls may start processes and threads, and no process outlives its worker."""

import signal

import psutil
import pytest
from faults.calls import noted
from faults.kit import assert_squares, held_worker, job, kill, release, workers_end
from faults.spawning import by_name, holds_with_children
from support import command_of, until, worker_processes


@pytest.mark.parametrize(
    "how",
    [
        "forks_and_returns_twice",
        "forks_and_exits",
        "terminates_a_fork",
        "uses_a_pool",
        "uses_a_spawned_pool",
        "uses_threads",
        "signals_its_own_group",
        "uses_an_alarm",
        "leaves_a_daemon",
    ],
)
def test_a_call_may_have_processes_and_threads_of_its_own(reg, how):
    jobs = reg.map(by_name, range(6), const={"how": how}).submit(chunks=2, workers=1)

    assert_squares(jobs, range(6))
    assert noted() == dict.fromkeys(range(6), 1)


def test_a_worker_does_not_inherit_the_drivers_deafness(reg):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        jobs = reg.map(by_name, [3], const={"how": "forks_and_exits"}).submit()
        other = reg.map(by_name, [4], const={"how": "terminates_a_fork"}, name="other").submit()
    finally:
        signal.signal(signal.SIGCHLD, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    assert_squares(jobs, [3])
    assert_squares(other, [4])


def is_alive(process):
    return process in worker_processes()


@pytest.mark.parametrize("victim", ["supervisor", "keeper", "child"])
def test_nothing_of_a_call_outlives_a_kill(reg, victim):
    jobs = reg.map(holds_with_children, [3]).submit()
    worker = held_worker()
    of_the_call = set(worker_processes()) - {worker.supervisor, worker.keeper}
    assert len(of_the_call) == 3

    kill([getattr(worker, victim)])
    until(lambda: not any(map(is_alive, of_the_call)))
    if victim != "child":
        workers_end()
    release()
    assert_squares(jobs, [3])


def test_a_timeout_ends_the_calls_children_while_the_worker_goes_on(reg):
    jobs = reg.map(holds_with_children, [3, 4]).submit(chunks=1, call_timeout=4)
    worker = held_worker()
    of_the_call = set(worker_processes()) - {worker.supervisor, worker.keeper}

    assert held_worker().supervisor == worker.supervisor
    assert not any(map(is_alive, of_the_call))
    release()
    jobs.wait(60)
    assert job(jobs, 3)["job_error_kind"] == "timeout"


@pytest.mark.parametrize("victim", ["first process", "one supervisor"])
def test_a_worker_of_several_processes_loses_one(reg, victim):
    jobs = reg.map(holds_with_children, [3, 4]).submit(chunks=2, workers=1, resources={"processes": 2})
    until(lambda: sum(command_of(process)[:1] == ["sleep"] for process in worker_processes()) == 4)
    (first,) = set(worker_processes()) & set(psutil.Process().children())
    process = first if victim == "first process" else first.children()[0]
    below = process.children(recursive=True)

    process.kill()
    until(lambda: not any(map(is_alive, below)))
    release()
    assert_squares(jobs, [3, 4])

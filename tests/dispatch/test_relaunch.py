"""Which workers are added, with no process, file or clock."""

from dataclasses import replace

import pytest

from registry import WorkerState
from registry.dispatch.watch.health import End, Health
from registry.dispatch.watch.relaunch import Situation, is_due, is_hopeless, replacement, top_up
from registry.store.format.ids import IdSet
from registry.store.format.submissions import Launch, MapPlan, Options, Submission
from registry.store.snapshot import Run
from registry.store.steps import CLAIMED, OPEN, SEALED, Step


def situation(workers, chunks, *, left=100, resources=None, pool="", **launch):
    """A word for each worker, and a letter for each chunk: open, sealed, or held by the worker with that digit."""
    words, jobs = workers.split(), IdSet.of(range(100))
    first = Launch(len(words), 0, {}, 100, ids=[f"id{index}" for index in range(len(words))], **launch)
    plans = (MapPlan(0, None, jobs, len(chunks)),)
    crew = Submission("s", "", {}, Options(resources or {}), plans, (first,), jobs, pool)
    steps = {
        chunk: Step(chunk, 0, {"o": OPEN, "s": SEALED}.get(letter, CLAIMED), worker=f"0.{letter}.0")
        for chunk, letter in enumerate(chunks)
    }
    active = {(0, index): WorkerState(word) for index, word in enumerate(words) if word in ("running", "queued")}
    ended = [
        End((0, index), word.replace("cancelled", "preempted"), "", 0, True, is_cancelled=word == "cancelled")
        for index, word in enumerate(words)
        if (0, index) not in active
    ]
    return Situation(crew, Run(crew, steps), left, left, Health((first,), active, ended), 1000, {})


def after(before, launch, **changes):
    launches = (*before.crew.launches, replace(launch, ids=[]))
    return replace(before, crew=replace(before.crew, launches=launches), **changes)


def count(launch):
    return launch.count if launch else 0


@pytest.mark.parametrize(
    ("workers", "chunks", "by_driver", "by_steward"),
    [
        ("running running", "01oo", 0, 0),
        ("running died died", "0ooo", 2, 2),
        ("running died died", "0oss", 1, 1),
        ("running finished", "0s", 0, 0),
        ("queued died", "os", 0, 0),
        ("walltime walltime walltime", "oss", 3, 3),  # they will split it
        ("cancelled cancelled", "oo", 2, 0),
        ("cancelled walltime walltime", "ooo", 3, 2),
        ("cancelled finished finished", "oss", 3, 0),
        ("cancelled running", "o1", 1, 0),
    ],
)
def test_how_many_are_replaced(workers, chunks, by_driver, by_steward):
    now = situation(workers, chunks)
    assert (count(replacement(now)), count(replacement(now, respects_cancels=True))) == (by_driver, by_steward)


def test_a_cancelled_worker_lowers_the_number_once_and_not_if_a_driver_has_replaced_it():
    now = situation("cancelled walltime walltime", "ooo")
    assert count(replacement(after(now, replacement(now, respects_cancels=True)), respects_cancels=True)) == 2
    assert count(replacement(after(now, replacement(now)), respects_cancels=True)) == 3


def test_no_more_start_than_have_a_job():
    assert count(replacement(situation("died died died", "ooo", left=3, resources={"processes": 2}))) == 2


def test_warm_workers_are_replaced_with_no_work_at_hand_and_may_run_out_of_time_for_ever():
    idle = situation("running walltime", "", left=0, pool="s", serves="s", empty_launches=2)
    idle = replace(idle, crew=replace(idle.crew, launches=(replace(idle.last, left=0),)))
    launch = replacement(idle, is_kept_warm=True)
    assert (replacement(idle), launch.count, is_hopeless(idle, launch)) == (None, 1, False)


@pytest.mark.parametrize(
    ("cause", "levels"), [("memory", {"memory": 1}), ("walltime", {"walltime": 1}), ("died", {}), ("preempted", {})]
)
def test_only_the_ladder_that_was_outgrown_is_climbed_and_only_to_its_top(cause, levels):
    ladders = {"memory": [1, 2], "walltime": [1, 2]}
    assert replacement(situation(cause, "o", resources=ladders)).resource_levels == levels
    assert replacement(situation(cause, "o", resources=ladders, resource_levels=levels)).resource_levels == levels


@pytest.mark.parametrize(("cause", "left", "expected"), [("died", 100, 3), ("preempted", 100, 2), ("died", 99, 0)])
def test_launches_without_progress_are_counted_up_to_the_limit(cause, left, expected):
    now = situation(cause, "o", left=left, empty_launches=2)
    launch = replacement(now)
    assert (launch.empty_launches, is_hopeless(now, launch)) == (expected, expected == 3)
    assert is_due(replace(now, now=0.5), launch) == (expected == 0)


@pytest.mark.parametrize(
    ("workers", "chunks", "left", "added"),
    [
        ("running running", "01", 100, 6),
        ("running died", "0o", 100, 7),
        ("running running", "01", 3, 1),
        ("running " + "finished " * 7, "0s", 100, 0),
        ("running " * 9, "01", 100, 0),
    ],
)
def test_topping_up_to_eight(workers, chunks, left, added):
    assert count(top_up(situation(workers, chunks, left=left), 8)) == added


def test_a_top_up_raises_the_number_that_is_kept_up():
    now = situation("running", "0ooooooo")
    assert count(replacement(after(now, top_up(now, 4)))) == 3

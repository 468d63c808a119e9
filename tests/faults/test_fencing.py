"""What is left of a chunk whose worker is taken for lost, and the arithmetic of splitting and joining chunks."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.store.buffer import Buffer
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.format.submissions import Cause, Launch, MapPlan, Options, Submission
from registry.store.steps import CLAIMED, OPEN, SEALED, Step, Steps, fence, split
from registry.worker.supervisor.sharing import MOST_PARTS, count_parts, cut

TEN = Step(7, 0, CLAIMED, IdSet.span(0, 10), worker="0.0.0", time=100.0)


def buffer(done=0, calling=None):
    total = ResultFile(0, "", "", {}, rows=done, done=IdSet.span(0, done), ended=101.0) if done else None
    called = IdSet() if calling is None else IdSet.span(0, calling + 1)
    return Buffer("buffer", frames=1, total=total, calling=calling, announced=called)


def fenced(flushed, cause=Cause.DIED, step=TEN, *, is_dead=True, run_once=False, may_overrun=True):
    return fence(step, flushed, cause, is_dead=is_dead, run_once=run_once, may_overrun=may_overrun)


def test_what_was_flushed_counts_and_the_rest_is_open():
    step = fenced(buffer(4), step=replace(TEN, empty_attempts=1))
    assert (step.state, step.jobs, step.empty_attempts) == (OPEN, IdSet.span(4, 10), 2)
    lasting = replace(buffer(4), total=replace(buffer(4).total, seconds=60))
    assert fenced(lasting, step=replace(TEN, empty_attempts=1)).empty_attempts == 0
    assert [each.done for each in step.result_files] == [IdSet.span(0, 4)]
    assert step.attempts == ({"worker": "0.0.0", "start": 100.0, "end": 101.0, "why": "died"},)
    assert fenced(buffer(10)).state == SEALED


def test_two_deaths_with_nothing_to_show_make_a_chunk_suspect_for_good():
    once = fenced(buffer())
    twice = fenced(buffer(), step=once)
    assert (once.is_suspect, twice.is_suspect) == (False, True)
    assert fenced(buffer(3), step=twice).is_suspect


@pytest.mark.parametrize(
    ("flushed", "cause", "may_overrun", "expected"),
    [
        (buffer(3, calling=3), Cause.DIED, True, ({3: 1}, {}, 1, 0)),
        (buffer(4, calling=3), Cause.DIED, True, ({}, {}, 0, 1)),
        (buffer(0, calling=0), Cause.MEMORY, True, ({0: 1}, {}, 1, 0)),
        (buffer(0, calling=0), Cause.PREEMPTED, True, ({}, {}, 0, 0)),
        (buffer(), Cause.PREEMPTED, True, ({}, {}, 0, 0)),
        (buffer(), Cause.WALLTIME, True, ({}, {}, 0, 1)),
        (buffer(0, calling=0), Cause.WALLTIME, True, ({}, {0: 1}, 1, 0)),
        (buffer(0, calling=0), Cause.WALLTIME, False, ({}, {}, 0, 0)),
        (buffer(3, calling=3), Cause.WALLTIME, True, ({}, {}, 0, 0)),
    ],
)
def test_who_is_blamed(flushed, cause, may_overrun, expected):
    step = fenced(flushed, cause, may_overrun=may_overrun)
    assert (step.crashes, step.overruns, step.advances, step.empty_attempts) == expected


def test_run_once_gives_up_the_started_call_of_a_dead_worker_and_all_of_a_silent_one():
    dead, silent = (fenced(buffer(3, calling=3), is_dead=is_dead, run_once=True) for is_dead in (True, False))
    assert (dead.state, dead.maybe_started, dead.jobs, dead.crashes) == (OPEN, IdSet.of([3]), IdSet.span(4, 10), {})
    assert (silent.state, silent.maybe_started, silent.jobs) == (SEALED, IdSet.span(3, 10), IdSet())


def test_a_split_keeps_the_buffer_and_its_offers_outlast_the_holder():
    after = replace(split(TEN, [IdSet.span(4, 7), IdSet.span(7, 10)], 100.5), number=1, time=100.5)
    assert after.current_attempt.buffer == 0

    step = fenced(buffer(2), step=after, is_dead=False, run_once=True)
    assert step.maybe_started == IdSet.span(2, 4)
    assert [(tail.jobs, tail.planned_chunk) for tail in step.offered()] == [
        (IdSet.span(4, 7), 7),
        (IdSet.span(7, 10), 7),
    ]
    assert step.attempts[0].items() >= {"start": 100.0, "splits": [100.5]}.items()


@given(st.sets(st.integers(0, 200_000), max_size=40), st.integers(1, MOST_PARTS))
def test_parts_are_even_and_have_each_job_once(ids, count):
    parts = cut(IdSet.of(ids), count)
    assert [job_id for part in parts for job_id in part] == sorted(ids)
    assert len(parts) == min(count, len(ids))
    assert all(len(part) - len(ids) // count in (0, 1) for part in parts)


def test_only_work_that_outlasts_the_handover_is_offered():
    assert count_parts(39, 1.0, 3, 0.1) == 3
    assert count_parts(1, 1.0, 3, 0.1) == 1
    assert count_parts(0, 100.0, 3, 0.1) == 0
    assert count_parts(10_000, 1e-6, 3, 0.1) == 0
    assert count_parts(10**6, 1.0, 5000, 0.1) == MOST_PARTS


@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.integers(0, 6), st.booleans())
def test_blocks_never_overlap_or_mix_maps(counts, workers, by_size):
    plans = tuple(
        MapPlan(n, None, IdSet.span(1000 * n, 1000 * n + 3 * count - 1), count, 3 * by_size)
        for n, count in enumerate(counts)
    )
    steps = Steps(None, Submission("", "", {}, Options(), plans, (Launch(workers, 0, {}, 0),), IdSet()))
    for block in {steps.block_of(chunk) for chunk in range(sum(counts))} - {range(0)}:
        assert all(steps.block_of(chunk) == block for chunk in block)
        assert len({steps.plan_of(chunk)[0].map for chunk in block}) == 1
        joined, singles = steps.planned(block.start, len(block)), [steps.planned(chunk).jobs for chunk in block]
        assert joined.jobs == IdSet.union(singles)
        assert steps.first_jobs(joined) == [jobs.start for jobs in singles]

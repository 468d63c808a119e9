"""The judgement of workers, with no process, file or clock."""

import pytest

from registry import WorkerState
from registry.dispatch.watch.health import MANUAL, MISSING, End, Evidence, Heard, Presence, judge_step, judge_worker
from registry.store.format.submissions import Beat
from registry.store.steps import CLAIMED, Step

NOW, LOST_AFTER, WORKER = 100_000, 90, (0, 0)
RUNNING, QUEUED = WorkerState("running"), WorkerState("queued")
ALIVE, GONE, ELSEWHERE = Presence


def gone(reason):
    return WorkerState("gone", reason)


def beat(age, end="", pid=1):
    return Beat(NOW - age, 0, "node", {"pid": pid}, 0, end)


def judged(state, *heard, **evidence):
    heard = tuple(Heard(*each) for each in heard)
    return judge_worker(Evidence(WORKER, state, NOW, LOST_AFTER, heard, **evidence))


def verdict(end):
    return end and (end.cause, "dead" if end.is_dead else "presumed")


@pytest.mark.parametrize(
    ("state", "last_beat", "presence", "expected"),
    [
        (RUNNING, beat(899), ELSEWHERE, None),
        (RUNNING, beat(901), ELSEWHERE, ("died", "presumed")),
        (None, beat(899), ELSEWHERE, None),
        (None, beat(901), ELSEWHERE, ("died", "presumed")),
        (RUNNING, beat(0), GONE, ("died", "dead")),
        (gone("FAILED"), beat(89), ELSEWHERE, None),
        (gone("FAILED"), beat(91), ELSEWHERE, ("died", "dead")),
        (gone("FAILED"), beat(91), ALIVE, ("died", "presumed")),
        (MISSING, beat(91), ELSEWHERE, ("died", "presumed")),
        (MANUAL, beat(89), ELSEWHERE, None),
        (MANUAL, beat(91), ELSEWHERE, ("died", "presumed")),
        (gone("memory: OUT_OF_MEMORY"), beat(91), ELSEWHERE, ("memory", "dead")),
        (gone("COMPLETED"), beat(0, "finished"), ELSEWHERE, ("finished", "dead")),
        (RUNNING, beat(0, "preempted"), ELSEWHERE, None),  # the scheduler may run it again
        (gone("walltime: TIMEOUT"), beat(0, "preempted"), ELSEWHERE, ("walltime", "dead")),
        (gone("preempted"), beat(0, "memory"), ELSEWHERE, ("memory", "dead")),
        (gone("FAILED, not for memory"), beat(0), GONE, ("died", "dead")),
    ],
)
def test_a_worker_that_has_been_heard(state, last_beat, presence, expected):
    assert verdict(judged(state, (last_beat, presence))) == expected


def test_a_worker_lives_while_any_of_its_processes_does_and_the_worst_end_is_its_cause():
    finished = (beat(0, "finished"), GONE)
    assert judged(MISSING, finished, (beat(0), ALIVE)) is None
    assert judged(MISSING, finished, (beat(0, "memory"), GONE), finished).cause == "memory"


def test_a_worker_that_has_never_been_heard():
    assert judged(MISSING, since=NOW - 89) is None
    assert judged(RUNNING, since=NOW - 899, has_surely_failed=True) is None
    assert verdict(judged(RUNNING, since=NOW - 901)) == ("died", "presumed")
    assert not judged(MISSING, since=NOW - 91).has_started
    assert judged(gone("exit 2"), since=NOW, has_surely_failed=True).reason == "it failed to start (exit 2)"


def test_no_answer_is_not_gone_until_the_outage_is_very_long():
    assert judged(None, outage="down", outage_since=NOW - 3599) is None
    assert verdict(judged(None, outage="down", outage_since=NOW - 3601)) == ("died", "presumed")


def test_only_the_scheduler_can_tell_a_cancel_from_a_preemption():
    stopped = (beat(0, "preempted"), ELSEWHERE)
    ends = [judged(state, stopped) for state in (gone("cancelled: by 1000"), gone("preempted"), MISSING)]
    assert [(end.is_cancelled, end.is_explained) for end in ends] == [(True, True), (False, True), (False, False)]
    assert not judged(gone("cancelled"), (beat(0, "finished"), ELSEWHERE)).is_cancelled


@pytest.mark.parametrize(
    ("state", "age", "holder", "last_beat", "expected"),
    [
        (RUNNING, 5000, ELSEWHERE, beat(10), None),
        (RUNNING, 899, ELSEWHERE, None, None),
        (RUNNING, 901, ELSEWHERE, None, ("died", "presumed")),
        (RUNNING, 901, ELSEWHERE, beat(0, pid=2), ("died", "presumed")),  # a rerun of its script beats in its place
        (RUNNING, 0, GONE, beat(0), ("died", "dead")),
        (QUEUED, 91, ELSEWHERE, beat(91), ("preempted", "presumed")),
    ],
)
def test_the_chunk_of_a_worker_that_has_not_ended(state, age, holder, last_beat, expected):
    step = Step(0, state=CLAIMED, process={"pid": 1}, time=NOW - age)
    assert verdict(judge_step(step, holder, last_beat, Evidence(WORKER, state, NOW, LOST_AFTER), None)) == expected


def test_the_end_of_one_copy_of_a_worker_is_no_proof_about_the_other():
    step, evidence = Step(0, state=CLAIMED, process={"pid": 1}), Evidence(WORKER, MISSING, NOW, LOST_AFTER)
    end = End(WORKER, "died", "", NOW, is_dead=True)
    assert judge_step(step, ELSEWHERE, beat(0), evidence, end).is_dead
    assert not judge_step(step, ELSEWHERE, beat(0, pid=2), evidence, end).is_dead
    assert judge_step(step, GONE, beat(0, pid=2), evidence, end).is_dead

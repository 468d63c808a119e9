"""What the supervisor makes of a child's death, and of a call that the wall time cut short."""

import signal

import pytest

from registry.store.format.submissions import Options
from registry.store.steps import OVERRUN_LIMIT
from registry.worker.messages import EndCause, Ending, Setup
from registry.worker.supervisor.blame import (
    CodeWontLoad,
    Death,
    DeathEvidence,
    Guilty,
    NeedsMemory,
    Nobody,
    Unexplained,
    blame,
    overruns,
)

CRASH, TIMEOUT, MEMORY, ASKED = EndCause.CRASH, EndCause.TIMEOUT, EndCause.MEMORY, EndCause.ASKED


def verdict(cause=CRASH, position=6, *, calling=True, ready=True, can_climb=False, run_once=False, **known):
    """By default the child dies in the call of job 106, and the outcomes of jobs 100 and 101 have come."""
    setup = Setup("", "", None, Options(run_once=run_once, call_timeout=5), 1 << 30, can_climb)
    death = Death(Ending(-signal.SIGSEGV, cause, 0, 1.0), position, calling, "", b"last words", setup, ready)
    evidence = DeathEvidence(range(100, 110), 2, 102, None, {}, 0, 3)
    return blame(death, evidence._replace(**known))


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, Guilty(106, None)),
        ({"crashes": {106: 1, 105: 2}}, Guilty(106, None)),
        ({"cause": MEMORY}, Guilty(106, None)),
        ({"cause": MEMORY, "can_climb": True}, NeedsMemory()),
        ({"can_climb": True}, Guilty(106, None)),
        ({"cause": ASKED}, Nobody()),
        ({"cause": ASKED, "announced": 106}, Nobody()),
        ({"cause": ASKED, "run_once": True}, Nobody()),
        ({"calling": False}, Unexplained(104)),
        ({"calling": False, "position": 2}, Guilty(102, None)),
        ({"calling": False, "position": 1}, Unexplained()),
        ({"position": 1}, Unexplained()),
        ({"position": -1, "unexplained": 1}, Unexplained()),
        ({"position": -1, "unexplained": 2}, Guilty(102, None)),
        ({"position": -1, "unexplained": 2, "crash_limit": 9}, Unexplained()),
        ({"position": -1, "crash_limit": 1}, Unexplained()),
        ({"jobs": (), "taken": 0, "ready": False}, Unexplained()),
    ],
)
def test_deaths_that_fail_no_job(facts, expected):
    assert verdict(**facts) == expected


@pytest.mark.parametrize(
    ("facts", "job_id", "kind"),
    [
        ({"crashes": {106: 2}}, 106, "crash"),
        ({"crash_limit": 1}, 106, "crash"),
        ({"cause": MEMORY, "crashes": {106: 2}}, 106, "memory"),
        ({"cause": TIMEOUT}, 106, "timeout"),
        ({"run_once": True, "announced": 103, "calling": False, "position": 0}, 103, "crash"),
        ({"run_once": True, "announced": 106, "cause": ASKED}, 106, "crash"),
    ],
)
def test_deaths_that_fail_a_job(facts, job_id, kind):
    found = verdict(**facts)
    assert (found.job_id, found.failure.kind, found.failure.log) == (job_id, kind, b"last words")


@pytest.mark.parametrize(("cause", "words"), [(CRASH, "SIGSEGV"), (MEMORY, "ran out of memory")])
def test_code_that_keeps_dying_as_it_loads_is_no_jobs_fault(cause, words):
    found = verdict(cause, jobs=(), taken=0, ready=False, unexplained=2)
    assert isinstance(found, CodeWontLoad)
    assert words in found.reason


def test_only_a_call_that_had_a_workers_time_to_itself_counts_as_too_long():
    assert overruns(95, 100, is_first_call=False) == OVERRUN_LIMIT
    assert 0 < overruns(60, 100, is_first_call=True) < OVERRUN_LIMIT
    assert overruns(60, 100, is_first_call=False) == 0

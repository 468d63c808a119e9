"""Which call, if any, is to blame when a child dies or a worker's time runs out. Nothing here acts or waits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from registry.base.immutable import immutable
from registry.base.process import describe_exit
from registry.base.units import show_seconds
from registry.store.steps import OVERRUN_LIMIT
from registry.worker import failures
from registry.worker.messages import EndCause, Ending, Failure, Setup


class Death(NamedTuple):
    ending: Ending
    position: int  # of the last call that it began, within its task; -1 if there was none
    was_calling: bool
    stack: str
    log: bytes
    setup: Setup
    was_ready: bool


class DeathEvidence(NamedTuple):
    """What the supervisor knew when its child died."""

    jobs: Sequence[int]  # of the child's task, in order; none if it had no task yet
    taken: int  # how many of them have outcomes
    next_job: int  # the chunk's first that has none
    announced: int | None  # a job without an outcome, whose start is on disk
    crashes: Mapping[int, int]  # by job, before this death
    unexplained: int  # deaths since the last outcome for which no call was blamed
    crash_limit: int


@immutable
class Nobody:
    """We ended the child ourselves."""


@immutable
class Unexplained:
    """Try again. If there is a `suspect`, running it alone halves the calls that may have done the harm."""

    suspect: int | None = None


@immutable
class Guilty:
    job_id: int
    failure: Failure | None  # None while the job may try again


@immutable
class NeedsMemory:
    """A larger worker should take over."""


@immutable
class CodeWontLoad:
    reason: str


Verdict = Nobody | Unexplained | Guilty | NeedsMemory | CodeWontLoad


def blame(death: Death, evidence: DeathEvidence) -> Verdict:
    cause, position, taken = death.ending.cause, death.position, evidence.taken
    if death.setup.options.run_once and evidence.announced is not None:
        return guilty(
            evidence.announced, death, evidence.crashes, evidence.crash_limit
        )  # wherever it died, that call has begun
    if cause is EndCause.ASKED:
        return Nobody()
    if cause is EndCause.MEMORY and death.setup.can_climb:
        return NeedsMemory()
    if taken <= position < len(evidence.jobs):
        if death.was_calling or position == taken:
            return guilty(evidence.jobs[position], death, evidence.crashes, evidence.crash_limit)
        # It died between calls, and any since the last hand-over may have done the harm.
        return Unexplained(evidence.jobs[(taken + position) // 2])
    if evidence.unexplained + 1 < max(3, evidence.crash_limit):
        return Unexplained()
    if death.was_ready:
        return guilty(evidence.next_job, death, evidence.crashes, evidence.crash_limit)  # or the chunk would never end
    how = "it ran out of memory" if cause is EndCause.MEMORY else describe_exit(death.ending.code)
    return CodeWontLoad(f"The process died while loading the code: {how}.\n{death.stack}")


def guilty(job_id: int, death: Death, crashes: Mapping[int, int], crash_limit: int) -> Guilty:
    ending, options = death.ending, death.setup.options
    has_tries = crashes.get(job_id, 0) + 1 < crash_limit
    if has_tries and not options.run_once and ending.cause is not EndCause.TIMEOUT:
        return Guilty(job_id, None)
    if ending.cause is EndCause.ASKED:
        ending = ending._replace(cause=EndCause.CRASH)
    failure = failures.from_ending(
        ending, death.stack, death.log, timeout=options.call_timeout, memory_limit=death.setup.memory_limit
    )
    return Guilty(job_id, failure)


def overruns(seconds: float, allowed: float, *, is_first_call: bool) -> int:
    """What it counts against a call that the end of its worker's `allowed` time cut short after `seconds`.

    A first call that had nearly all of that time can't fit. One that had less gets another worker, since this one
    may have been slow to start.
    """
    if seconds >= 0.9 * allowed:
        return OVERRUN_LIMIT
    return int(is_first_call)


def overrun_failure(walltime: float | None) -> Failure:
    limit = f"wall time of {show_seconds(walltime)}" if walltime else "wall time"
    message = (
        f"The call does not fit in a worker's {limit}. Give a longer `walltime`, or let the call save its state "
        "in current_job().dir and go on from there"
    )
    return Failure("timeout", message, "longer than the wall time", message + "\n")

"""Judging whether a worker is lost, and why. It reads no file and no clock: monitor.py gathers the evidence.

What the scheduler says of a worker is a `WorkerState`, or None if it has not said. "No answer" is never "gone".
"""

from dataclasses import field, replace
from enum import Enum, auto
from typing import NamedTuple

from registry.base.backend import WorkerState
from registry.base.immutable import immutable
from registry.base.units import show_count, show_seconds
from registry.store.format.submissions import Beat, Cause, Launch
from registry.store.steps import Step

WorkerId = tuple[int, int]  # launch and index

LONG_SILENCE = 10  # times lost_after, when the scheduler gives no answer or a wrong one
LONGEST_OUTAGE = 3600
MISSING = WorkerState("gone", "the scheduler no longer has it")
MANUAL = WorkerState("gone", "no scheduler has it, since `batchreg work` ran it")
LEFT_BEHIND = WorkerState("gone", "this registry is a copy, or was moved, and its workers stayed behind")
_PRESUMED = (MISSING, MANUAL, LEFT_BEHIND)  # our words, not a scheduler's: such a worker may well be running


_CANCELLED = "cancelled"
# `WorkerState` promises that the reason of a gone worker starts with one of these words, if that was the cause.
_CAUSES = {
    "memory": Cause.MEMORY,
    "walltime": Cause.WALLTIME,
    "preempted": Cause.PREEMPTED,
    _CANCELLED: Cause.PREEMPTED,
}
_WORDS = {
    Cause.PREEMPTED: "it was told to stop",
    Cause.WALLTIME: "its wall time ran out",
    Cause.MEMORY: "it ran out of memory",
}


class Presence(Enum):
    """What this machine knows of a process."""

    ALIVE = auto()
    GONE = auto()
    ELSEWHERE = auto()


class Heard(NamedTuple):
    """The last heartbeat of one of a worker's processes."""

    beat: Beat
    presence: Presence


@immutable
class Evidence:
    """About one worker."""

    worker: WorkerId
    state: WorkerState | None
    now: float
    lost_after: float
    heard: tuple[Heard, ...] = ()
    # For one that has never been heard:
    since: float = 0.0  # when it was launched or, if the scheduler runs it, first seen running
    has_surely_failed: bool = False
    outage: str = ""
    outage_since: float = 0.0


@immutable
class End:
    worker: WorkerId
    cause: Cause
    reason: str
    time: float
    is_dead: bool  # as opposed to presumed so
    has_started: bool = True
    is_cancelled: bool = False  # at the scheduler: by a person, or by a driver that had no use for it
    is_explained: bool = True  # False if the scheduler has yet to say why


@immutable
class Health:
    """Of the workers that run one submission."""

    launches: tuple[Launch, ...]
    active: dict[WorkerId, WorkerState | None] = field(default_factory=dict)  # all that have not ended
    ended: list[End] = field(default_factory=list)
    lost_steps: list[tuple[Step, End]] = field(default_factory=list)
    outage: str = ""
    is_answered: bool = False  # the scheduler has spoken of every launch
    is_awaiting_scheduler: bool = False  # it is down, so a launch would only be refused
    launched: tuple[float, ...] = ()  # when each launch was, on our clock

    def time_of(self, launch: int) -> float:
        return self.launched[launch] if self.launched else self.launches[launch].time

    @property
    def waiting(self) -> dict[WorkerId, WorkerState]:
        return {worker: state for worker, state in self.active.items() if state and is_waiting(state)}

    def id_of(self, worker: WorkerId) -> str | None:
        ids = self.launches[worker[0]].ids
        return ids[worker[1]] if ids else None


def worker_of(name: str) -> WorkerId:
    launch, index, _ = name.split(".")
    return int(launch), int(index)


def is_gone(state: WorkerState | None) -> bool:
    return state is not None and state.state == "gone"


def is_seen_to_end(state: WorkerState | None) -> bool:
    return is_gone(state) and state not in _PRESUMED


def is_waiting(state: WorkerState | None) -> bool:
    return state is not None and state.state in ("queued", "held")


def worker_silence(state: WorkerState | None, lost_after: float) -> float:
    """How long a worker may go without a heartbeat."""
    return lost_after * (1 if is_gone(state) else LONG_SILENCE)


def step_silence(state: WorkerState | None, lost_after: float) -> float:
    """How long the holder of a chunk may. One that is queued again holds it no longer."""
    return lost_after * (LONG_SILENCE if state is None or state.state == "running" else 1)


def judge_worker(evidence: Evidence) -> End | None:
    """None while any of its processes may be alive."""
    end: End | None
    if evidence.heard:
        ends = [end for heard in evidence.heard if (end := _judge_process(evidence, heard))]
        if len(ends) < len(evidence.heard):
            return None
        end = max(ends, key=lambda end: end.cause != Cause.FINISHED)
    else:
        end = _judge_unheard(evidence)
    if end is None or end.cause not in (Cause.DIED, Cause.PREEMPTED):
        return end
    if (said := _last_words(evidence.state)).startswith(_CANCELLED):
        return replace(end, is_cancelled=True, reason=f"it was cancelled at the scheduler ({said})")
    return replace(end, is_explained=evidence.state is not MISSING)


def _judge_unheard(evidence: Evidence) -> End | None:
    worker, state, now = evidence.worker, evidence.state, evidence.now
    silence = worker_silence(state, evidence.lost_after)
    if state is None:
        if now - (evidence.outage_since or now) < max(LONGEST_OUTAGE, silence):
            return None
        return End(worker, Cause.DIED, f"the scheduler has long given no answer: {evidence.outage}", now, False)
    said = _last_words(state)
    if now - evidence.since > silence or (is_gone(state) and evidence.has_surely_failed):
        return End(worker, _cause(said), f"it failed to start{_aside(said)}", now, is_gone(state), has_started=False)
    return None


def _judge_process(evidence: Evidence, heard: Heard) -> End | None:
    worker, state, now, beat = evidence.worker, evidence.state, evidence.now, heard.beat
    said = _last_words(state)
    is_silent = now - beat.time > worker_silence(state, evidence.lost_after)
    if beat.end and (state is None or is_gone(state) or is_silent):
        cause = next((cause for cause in Cause if cause == beat.end), Cause.DIED)
        if cause == Cause.PREEMPTED and _cause(said) != Cause.DIED:  # all that the worker knew of was a signal
            cause = _cause(said)
        return End(worker, cause, beat.error or _WORDS.get(cause, "it ended"), beat.time, True)
    if heard.presence is Presence.GONE:
        return End(worker, _cause(said), f"its process on {beat.host} died{_aside(said)}", now, True)
    if not is_silent:
        return None
    reason = f"no heartbeat from {beat.host} for {show_seconds(now - beat.time)}" + (f", and {said}" if said else "")
    is_dead = is_seen_to_end(state) and heard.presence is Presence.ELSEWHERE
    return End(worker, _cause(said), reason, beat.time, is_dead)


def judge_step(step: Step, holder: Presence, beat: Beat | None, evidence: Evidence, end: End | None) -> End | None:
    """Whether a claimed chunk is lost. It can be while its worker is not, if that is requeued or has others.

    `holder` is the process that claimed it, `beat` the last under that name, and `end` the verdict on its worker.
    """
    worker, state, now = evidence.worker, evidence.state, evidence.now
    if end:
        # A job script that runs twice at once has one heartbeat, which proves nothing about the other copy.
        is_twin = beat is not None and beat.process != step.process and holder is not Presence.GONE
        return replace(end, is_dead=False) if is_twin else end
    is_running = state is None or state.state == "running"
    if holder is Presence.GONE:
        return End(worker, _cause(state.reason if state and not is_running else ""), "its process died", now, True)
    silence = step_silence(state, evidence.lost_after)
    if now - step.time > silence and (beat is None or now - beat.time > silence or beat.process != step.process):
        return End(worker, Cause.DIED if is_running else Cause.PREEMPTED, "it fell silent", now, False)
    return None


def remarks(health: Health, now: float) -> list[str]:
    """What a user should know about workers that aren't running."""
    lines = [f"The scheduler gives no answer: {health.outage}"] if health.outage else []
    first = health.launches[0]
    if not first.count and len(health.launches) == 1:
        lines.append("No worker was started, as asked: run `batchreg work` on the machines that are to do the jobs")
    if first.ids is not None and len(first.ids) < first.count:
        lines.append(f"Only {len(first.ids):,} of {show_count(first.count, 'worker')} started: {first.refusal}")
    waiting: dict[WorkerState, list[float]] = {}  # when each was launched
    for worker, state in health.waiting.items():
        waiting.setdefault(state, []).append(health.time_of(worker[0]))
    for state, launched in waiting.items():
        workers, age = show_count(len(launched), "worker"), show_seconds(max(1, now - min(launched)))
        lines.append(f"{workers} {state.state} for {age}{': ' if state.reason else ''}{state.reason}")
    if silent := [state for state in health.active.values() if state and is_seen_to_end(state)]:
        lines.append(
            f"{show_count(len(silent), 'worker')} ended without a last heartbeat: {silent[0].reason or 'gone'}. "
            "Files can show up late, so its jobs count as lost only after `lost_after`."
        )
    return lines


def _last_words(state: WorkerState | None) -> str:
    return state.reason if state and is_gone(state) and state is not MANUAL else ""


def _cause(said: str) -> Cause:
    return next((cause for word, cause in _CAUSES.items() if said.startswith(word)), Cause.DIED)


def _aside(words: str) -> str:
    return f" ({words})" if words else ""

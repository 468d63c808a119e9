"""Deciding which workers to add, and when to give up. It reads no file and no clock."""

from dataclasses import replace
from typing import Any

from registry.base.immutable import immutable
from registry.base.resources import LADDERS
from registry.dispatch.watch.health import Health, WorkerId, worker_of
from registry.store.format.submissions import Cause, Launch, Submission
from registry.store.snapshot import Run
from registry.store.steps import OPEN


@immutable
class Situation:
    """Some work, and the workers that are there for it."""

    crew: Submission  # the submission that has the workers
    run: Run  # its own; or for a pool, its oldest unfinished round if it has one
    left: int  # jobs
    room: int  # how many more processes could be given work, if chunks were split
    health: Health
    now: float
    driver: dict[str, Any]

    @property
    def last(self) -> Launch:
        return next(launch for launch in reversed(self.crew.launches) if not launch.manual_processes)

    @property
    def active(self) -> list[WorkerId]:
        """Without those that `batchreg work` runs, which come on top of the number asked for."""
        return [worker for worker in self.health.active if not self.crew.launches[worker[0]].manual_processes]

    def workers_for(self, processes: int) -> int:
        return -(-processes // self.crew.options.processes)


def busy(run: Run) -> set[WorkerId]:
    return {worker_of(step.worker) for step in run.claimed}


def replacement(situation: Situation, *, respects_cancels: bool = False, is_kept_warm: bool = False) -> Launch | None:
    """The workers that are missing, if there is work for them or they are kept warm for work to come."""
    crew, launch = situation.crew, _next_launch(situation)
    workers = _without_cancelled(situation, launch) if respects_cancels and launch.cancelled else crew.workers
    count = workers - len(situation.active)
    if not is_kept_warm:
        idle = set(situation.active) - busy(situation.run)
        coming = sum(crew.launches[worker[0]].resource_levels == launch.resource_levels for worker in idle)
        # While others are at work, those that are missing may have left because there was nothing worth splitting.
        open_chunks = min(situation.run.open_chunks, situation.left)
        processes = situation.room if open_chunks and not situation.health.active else open_chunks
        count = min(count, situation.workers_for(processes) - coming)
    # While others are at work, a whole job is not worth starting for the sake of a few of its nodes.
    if count <= 0 or (situation.active and workers - len(situation.active) < crew.options.nodes):
        return None
    return replace(launch, count=crew.options.in_whole_jobs(count), workers=workers if workers != crew.workers else 0)


def top_up(situation: Situation, workers: int) -> Launch | None:
    """The launch that brings a submission up to `workers`. They may outnumber its chunks, which are then split."""
    workers = min(workers, situation.workers_for(situation.left))
    count = workers - len(situation.active)
    if not situation.run.open_chunks:  # others would find as little to do as those that have left
        count -= sum(end.cause == Cause.FINISHED for end in situation.health.ended)
    if count <= 0:
        return None
    count, workers = map(situation.crew.options.in_whole_jobs, (count, workers))
    launch = replace(_next_launch(situation), count=count, workers=max(workers, situation.crew.workers))
    return replace(launch, empty_launches=min(launch.empty_launches, situation.last.empty_launches))


def is_hopeless(situation: Situation, launch: Launch) -> bool:
    limit = situation.crew.options.launch_limit
    # Workers that die one by one use launches up before their chunks have had the tries that find a guilty call.
    is_owed = not situation.health.active and any(
        step.state == OPEN and 0 < step.empty_attempts < limit for step in situation.run.steps.values()
    )
    return launch.empty_launches >= (2 * limit if is_owed else limit)


def is_due(situation: Situation, launch: Launch) -> bool:
    """Launches that bring nothing come ever further apart."""
    last = max(number for number, each in enumerate(situation.crew.launches) if not each.manual_processes)
    pause = min(60, 0.25 * 2 ** min(launch.empty_launches, 8))
    return bool(situation.now - situation.health.time_of(last) >= pause)


def _next_launch(situation: Situation) -> Launch:
    """All of it but the number of workers."""
    crew, run, health, last = situation.crew, situation.run, situation.health, situation.last
    levels = _resource_levels(situation)
    advances = sum(step.advances for step in run.steps.values())
    serves = run.submission.id if crew.is_pool else ""
    has_progress = (
        situation.left < last.left
        or advances > last.advances
        or levels != last.resource_levels
        or serves != last.serves
    )
    latest = max(health.ended, key=lambda end: (end.worker[0], end.time), default=None)
    # A warm worker that had nothing to do could not but use its time up.
    excuses = (Cause.PREEMPTED,) if situation.left else (Cause.PREEMPTED, Cause.WALLTIME)
    is_excused = latest is not None and latest.cause in excuses and last.ids != []
    if latest and latest.is_cancelled and not latest.has_started:  # some sites refuse a job in that way
        is_excused = False
    if has_progress:
        empty_launches = 0
    elif is_excused:
        empty_launches = last.empty_launches
    else:
        empty_launches = last.empty_launches + 1
    allowed_for = {each for launch in crew.launches for each in launch.cancelled}
    cancelled = {health.id_of(end.worker) or str(end.worker) for end in health.ended if end.is_cancelled}
    return Launch(
        0,
        situation.now,
        situation.driver,
        situation.left,
        empty_launches=empty_launches,
        advances=advances,
        resource_levels=levels,
        cancelled=tuple(sorted(cancelled - allowed_for)),
        serves=serves,
    )


def _resource_levels(situation: Situation) -> dict[str, int]:
    """A step up each ladder that a worker has outgrown. There is no way down."""
    crew, levels = situation.crew, {}
    ended = [(end.cause, crew.launches[end.worker[0]]) for end in situation.health.ended]
    for ladder in LADDERS:
        asked = [step.resource_levels.get(ladder, 0) for step in situation.run.steps.values()]
        outgrown = [
            launch.resource_levels.get(ladder, 0) + 1
            for cause, launch in ended
            if cause == Cause(ladder) and not launch.manual_processes
        ]
        top = len(crew.options.resources.get(ladder, [0])) - 1
        if level := min(top, max([situation.last.resource_levels.get(ladder, 0), *asked, *outgrown])):
            levels[ladder] = level
    return levels


def _without_cancelled(situation: Situation, launch: Launch) -> int:
    """How many workers there may be, if none takes the place of one that was cancelled or that had finished."""
    crew, ended = situation.crew, situation.health.ended
    finished = sum(end.cause == Cause.FINISHED for end in ended)
    just_lost = sum(
        crew.launches[end.worker[0]] is situation.last and end.cause != Cause.FINISHED and not end.is_cancelled
        for end in ended
    )
    remaining = crew.workers - len(launch.cancelled) * crew.options.nodes - finished
    return min(crew.workers, max(remaining, len(situation.active) + just_lost))

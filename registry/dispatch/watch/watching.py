"""Looking at the workers of open submissions, replacing lost ones, and giving up with the reason."""

import errno
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from registry.base import process
from registry.base.errors import StorageError
from registry.base.immutable import immutable
from registry.dispatch import launching
from registry.dispatch.closing import close
from registry.dispatch.watch import relaunch
from registry.dispatch.watch.health import Health, remarks
from registry.dispatch.watch.monitor import Monitor
from registry.dispatch.watch.relaunch import Situation
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.notes import Note
from registry.store.format.submissions import Submission, is_released
from registry.store.snapshot import Run, Snapshot
from registry.store.steps import Steps
from registry.store.storage.files import NO_SPACE
from registry.store.store import Store

_CANT_WRITE = (*NO_SPACE, errno.EACCES, errno.EPERM, errno.EROFS)


@immutable
class Observation:
    """A snapshot in which the jobs of lost workers are lost, and what else there is to say about the workers."""

    snapshot: Snapshot
    health: dict[str, Health]  # by submission
    steward_remarks: tuple[str, ...] = ()
    has_live_steward: bool = False
    is_over: bool = False  # a wait has nothing more to wait for

    @property
    def remarks(self) -> list[str]:
        lines = [line for health in self.health.values() for line in remarks(health, time.time())]
        return list(dict.fromkeys([*lines, *self.steward_remarks]))


@dataclass
class Mending:
    """What came of seeing to the open submissions."""

    recovering: IdSet = NO_IDS  # jobs that may look lost, but will get another worker
    stuck: list[Note] = field(default_factory=list)  # jobs whose workers can't be replaced
    thinned: list[Submission] = field(default_factory=list)  # some of whose workers were cancelled


class Watch:
    """Threads may share one. A steward's `respects_cancels`: it replaces no worker that a person has cancelled."""

    def __init__(self, store: Store, *, respects_cancels: bool = False) -> None:
        self._store, self._respects_cancels = store, respects_cancels
        self._monitors: dict[str, Monitor] = {}
        self._dismissed: set[tuple[str, str]] = set()
        self._lock = threading.RLock()

    def look(self, jobs: IdSet | None = None, *, eager: bool = True) -> Observation:
        """At the submissions that still have some of these jobs to run. It starts nothing and writes nothing."""
        with self._lock:
            snapshot = self._store.snapshot()
            unfinished = {key: left for key, run in snapshot.runs.items() if (left := run.left(snapshot.state))}
            crews: dict[str, list[Run]] = {}
            for key in unfinished:
                crews.setdefault(snapshot.runs[key].submission.crew, []).append(snapshot.runs[key])
            health: dict[str, Health] = {}
            for crew, runs in crews.items():
                if jobs is None or any(unfinished[run.submission.id] & jobs for run in runs):
                    health |= self._monitor(snapshot, crew).assess(snapshot.runs[crew], runs, eager=eager)
            if any(each.ended or each.lost_steps for each in health.values()):
                snapshot = self._store.snapshot()  # what a worker wrote before it ended must be seen
            health = {key: fresh for key in health if (fresh := _if_unchanged(health[key], snapshot, key))}
            notes = [note for key in health for note in self._losses(snapshot, key, health[key])]
            return Observation(snapshot.with_workerless(notes), health)

    def _monitor(self, snapshot: Snapshot, crew: str) -> Monitor:
        with self._lock:
            if crew not in self._monitors:
                self._monitors = {key: each for key, each in self._monitors.items() if key in snapshot.runs}
                self._monitors[crew] = Monitor(self._store, snapshot.runs[crew].submission)
            return self._monitors[crew]

    def _losses(self, snapshot: Snapshot, key: str, health: Health) -> list[Note]:
        run = snapshot.runs[key]
        left = run.left(snapshot.state)
        if left and run.no_space:
            return [Note(left, _no_space(run.no_space))]
        if left and not health.active and not run.submission.awaits_work_command:
            return [Note(left, self._monitor(snapshot, run.submission.crew).explain(health))]
        notes = [
            Note(step.jobs & left, f"worker {step.worker} is gone: {end.reason}") for step, end in health.lost_steps
        ]
        return [note for note in notes if note.jobs]

    def mend(self, observation: Observation, jobs: IdSet | None) -> Mending:
        """Do what the submissions of these jobs need next."""
        mending, snapshot = Mending(), observation.snapshot
        if not self._store.is_writable:
            return mending
        # A pool comes after its rounds, since it closes only when they have.
        for run in sorted(snapshot.runs.values(), key=lambda run: run.submission.is_pool):
            submission = run.submission
            left, health = run.left(snapshot.state), observation.health.get(submission.id)
            if submission.root != self._store.files.url:
                continue  # a copy stays as it was copied, until work is submitted there
            try:
                if not left:
                    if jobs is None or submission.owned & jobs or not submission.owned:
                        self._close_finished(run)
                elif health:
                    self._mend(snapshot, run, health, mending)
                    mending.recovering |= left
                elif jobs is None or left & jobs:
                    mending.recovering |= left  # it changed while we looked
            except StorageError as error:
                if error.errno not in _CANT_WRITE:
                    raise
                if left and health and not health.active and not run.no_space:
                    mending.stuck.append(Note(left, f"its workers are gone, and can't be replaced. {error}"))
        return mending

    def _close_finished(self, run: Run) -> None:
        submission = run.submission
        if not submission.pool:
            await_exits(step.process for step in run.steps.values())
        if not submission.is_pool or is_released(self._store.files, submission):
            close(self._store, submission.id)

    def fence(self, run: Run, health: Health) -> None:
        """Make the chunks of lost workers free for others."""
        steps = Steps(self._store.files, run.submission)
        for step, end in health.lost_steps:
            steps.take(steps.fenced(step, is_dead=end.is_dead, cause=end.cause))

    def _mend(self, snapshot: Snapshot, run: Run, health: Health, mending: Mending) -> None:
        """Do the next thing that a submission with unfinished jobs needs, if it needs any."""
        submission = run.submission
        if run.no_space:
            return close(self._store, submission.id, _no_space(run.no_space))
        if health.lost_steps:
            return self.fence(run, health)
        if submission.is_round and _oldest_round(snapshot, submission.pool) is not run:
            return
        if submission.awaits_work_command:
            return
        situation = situation_of(snapshot, run, health)
        if self._dismiss(situation):
            mending.thinned.append(submission)
        if self._replace(situation) and not health.active:
            close(self._store, submission.id, self._monitor(snapshot, submission.crew).explain(health))

    def refill_idle_pool(self, snapshot: Snapshot, pool: str) -> None:
        """Replace the warm workers that have ended, while there is no round to do that for."""
        if _oldest_round(snapshot, pool) is None:
            run = snapshot.runs[pool]
            with self._lock:
                health = self._monitor(snapshot, pool).assess(run, [run], eager=False)[pool]
            if health.ended and not _if_unchanged(health, self._store.snapshot(), pool):
                return  # a launch whose ids were recorded since the snapshot only looks lost
            self._replace(situation_of(snapshot, run, health))

    def _replace(self, situation: Situation) -> bool:
        """Launch the missing workers, if it is time to. True if none is to come."""
        crew, health = situation.crew, situation.health
        if health.is_awaiting_scheduler or (health.active and not health.is_answered):
            return False
        is_kept_warm = crew.is_pool and len(health.active) < crew.workers and not is_released(self._store.files, crew)
        launch = relaunch.replacement(situation, respects_cancels=self._respects_cancels, is_kept_warm=is_kept_warm)
        if launch is None or relaunch.is_hopeless(situation, launch):
            return True
        if relaunch.is_due(situation, launch):
            launching.add_workers(self._store, crew, launch)
        return False

    def _dismiss(self, situation: Situation) -> bool:
        """Cancel queued workers with nothing left to do, and silent ones that still run. True if there were any."""
        crew, run, health = situation.crew, situation.run, situation.health
        # A scheduler may be slow to say that a worker has started.
        spare = [] if situation.room or crew.is_pool else list(health.waiting.keys() - relaunch.busy(run))
        silent = [end.worker for end in health.ended if not end.is_dead]
        ids = {(crew.id, each) for worker in spare + silent if (each := health.id_of(worker))} - self._dismissed
        ids -= {(crew.id, health.id_of(worker)) for worker in health.active.keys() - spare}  # a job of many nodes
        if not (health.is_answered and ids):
            return False
        self._dismissed |= ids
        launching.cancel_workers(self._store, crew, sorted(each for _, each in ids))
        return True


def situation_of(snapshot: Snapshot, run: Run, health: Health) -> Situation:
    state = snapshot.state
    crew, left = state.crew_of(run.submission), len(run.left(state))
    return Situation(crew, run, left, run.room(state), health, time.time(), process.identify())


def _oldest_round(snapshot: Snapshot, pool: str) -> Run | None:
    return next((run for run in snapshot.rounds_of(pool) if run.left(snapshot.state)), None)


def _if_unchanged(health: Health, snapshot: Snapshot, key: str) -> Health | None:
    """What still holds of a judgement that is older than the snapshot."""
    run = snapshot.runs.get(key)
    if run is None or snapshot.state.crew_of(run.submission).launches != health.launches:
        return None
    return replace(health, lost_steps=[(step, end) for step, end in health.lost_steps if step in run.claimed])


def _no_space(code: str) -> str:
    return f"a worker could not write: {os.strerror(getattr(errno, code))} ({code}). Free some space, and submit again"


def await_exits(processes: Iterable[dict[str, Any]]) -> None:
    """Workers here that have nothing more to do get a moment to end, so that none outlives the wait."""
    deadline, workers = time.monotonic() + 1, processes_here(processes)
    while (workers := [each for each in workers if not process.is_gone(each)]) and time.monotonic() < deadline:
        process.await_any_exit(workers, 0.02)


def processes_here(processes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    distinct = {each["pid"]: each for each in processes if each and process.is_here(each)}
    return list(distinct.values())[-64:]

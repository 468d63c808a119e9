"""What a process does for work that is under way. Every call that submits or waits comes through here."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.base.config import Config
from registry.dispatch import stopping
from registry.dispatch.submit import submitting
from registry.dispatch.submit.request import Request
from registry.dispatch.submit.submitting import Submitted
from registry.dispatch.watch.watching import Observation, Watch
from registry.stages.advancing import Advance, advance, defer_request, drop_requests, submit_above, warn_of_blocked
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.notes import noted, notes_without
from registry.store.format.state import State
from registry.store.format.submissions import Submission
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.supervise.pacing import Pacer, nap
from registry.supervise.stewards import StewardMonitor, ensure_stewards, jobs_awaited, jobs_cared_for

_READERS_PATIENCE = 3  # seconds for whoever can write to replace lost workers


class Tick(NamedTuple):
    observation: Observation
    stages: Advance


class Driver:
    """Threads may share one."""

    def __init__(self, store: Store, *, is_steward: bool = False) -> None:
        self.store, self._is_steward = store, is_steward
        self.watch = Watch(store, respects_cancels=is_steward)
        self._stewards = StewardMonitor(store)

    def submit(
        self, config: Config, jobs: IdSet | None, request: Request, stages: Sequence[str] = (), *, is_own: bool = False
    ) -> Submitted:
        """These jobs and stages, and what is missing above those. `is_own`: the request is for just these stages."""
        store = self.store
        had_steward = jobs_cared_for(store.log.read())
        handed, added_workers = submitting.submit(store, self.watch, config, jobs, request)
        if stages:
            handed |= submit_above(store, self.watch, config, jobs, request, stages)
            defer_request(store, request, stages, is_own=is_own)
            before = store.log.read().submissions
            self.start_stages(stages, at_submit=True)
            snapshot = store.snapshot()
            handed |= IdSet.union(each.owned for key, each in snapshot.state.submissions.items() if key not in before)
            warn_of_blocked(snapshot, stages)
        if request.unattended:
            ensure_stewards(store, handed | (store.log.read().jobs if jobs is None else jobs), request=request)
        elif stages or (handed and request.unattended is None):
            inherited = handed & had_steward if request.unattended is None else NO_IDS
            awaited = jobs_awaited(store, store.snapshot()) if store.log.read().stages else NO_IDS
            ensure_stewards(store, inherited | awaited, request=request if stages else None)
        return Submitted(handed, added_workers)

    def start_stages(self, names: Sequence[str], *, at_submit: bool = False) -> None:
        """Until none of these stages can go on without waiting."""
        while names and self._advance(self.store.snapshot(), names, at_submit=at_submit).was_due:
            pass

    def _advance(self, snapshot: Snapshot, names: Sequence[str], *, at_submit: bool = False) -> Advance:
        advanced = advance(self.store, self.watch, snapshot, names, at_submit=at_submit)
        if advanced.unattended:
            ensure_stewards(self.store, advanced.unattended)
        return advanced

    def cancel(self, jobs: IdSet | None, stages: Sequence[str] = ()) -> int:
        """Returns how many jobs were stopped. Those of the stages that wait lose their submit."""
        if stages:
            drop_requests(self.store, stages)
        count = stopping.cancel(self.store, jobs)
        ensure_stewards(self.store, at_once=True)
        return count

    def stop(self, state: State, jobs: IdSet) -> None:
        """After the commit of `state`, which took these jobs from their workers."""
        stopping.stop_workers(self.store, state, jobs)
        ensure_stewards(self.store, at_once=True)

    def look(self, jobs: IdSet | None = None, *, eager: bool = True) -> Observation:
        """It starts nothing and writes nothing. Jobs are not lost while a steward is on its way to them."""
        observation = self.watch.look(jobs, eager=eager)
        snapshot = observation.snapshot
        if not snapshot.state.stewards:
            return observation
        others = {run.submission.id for run in snapshot.runs_with(None)} - observation.health.keys()
        standings = self._stewards.look(snapshot, ignored=others, eager=eager)
        alive = [key for key, standing in standings.items() if standing.is_alive]
        runs = (snapshot.runs[key] for key in alive if key in snapshot.runs)
        cared_for = IdSet.union(run.unrecorded for run in runs if not run.no_space)
        return replace(
            observation,
            snapshot=snapshot.with_workerless(list(notes_without(snapshot.workerless, cared_for))),
            steward_remarks=tuple(standing.remark for standing in standings.values()),
            has_live_steward=bool(alive),
        )

    def tick(self, jobs: IdSet | None, stages: Sequence[str] = (), *, eager: bool = False) -> Tick:
        """Look, do what the submissions of these jobs need next, and start those of these stages that are ready."""
        observation = self.look(jobs, eager=eager)
        mending, snapshot = self.watch.mend(observation, jobs), observation.snapshot
        if mending.stuck:
            others = notes_without(snapshot.workerless, noted(mending.stuck))
            snapshot = snapshot.with_workerless([*others, *mending.stuck])
        self._renew_stewards(mending.thinned)
        advanced = self._advance(snapshot, stages) if stages else Advance()
        if advanced.was_due and not self.store.is_writable:
            advanced = advanced._replace(was_due=self.look().has_live_steward)
            time.sleep(0.2 if advanced.was_due else 0)  # a reader can only wait for the steward
        has_news = advanced.was_due or (jobs is not None and bool(advanced.covered - jobs))
        # Closing waits for the workers of cancelled jobs, whose last results this snapshot may lack.
        cut_short = [key for key, run in snapshot.runs.items() if run.unrecorded and not run.left(snapshot.state)]
        has_news = has_news or any(key not in self.store.log.read().submissions for key in cut_short)
        unfinished = snapshot.pending | mending.recovering
        is_over = not has_news and not (unfinished if jobs is None else unfinished & jobs)
        return Tick(replace(observation, snapshot=snapshot, is_over=is_over), advanced)

    def _renew_stewards(self, thinned: list[Submission]) -> None:
        """PBS deletes a job that waits for one which is cancelled before it ran, so their stewards may be gone."""
        if self._is_steward:
            return
        for submission in thinned:
            steward = self.store.log.read().stewards.get(submission.id)
            if steward and not steward.is_detached and not steward.problem:
                ensure_stewards(self.store, submission.owned)

    def follow(self, jobs: IdSet | None, timeout: float | None, stages: Sequence[str] = ()) -> Iterator[Observation]:
        """Until none of these jobs is queued or running, no lost one can get another worker, and no stage can go on.

        Each tick gives an observation. The last `is_over`, unless the time ran out.
        """
        pacer, began, lost_since = Pacer(), time.monotonic(), None
        while True:
            pacer.begin_tick()
            observation, advanced = self.tick(jobs, stages)
            if jobs is not None:
                jobs |= advanced.covered
            if not observation.is_over:
                lost_since = None
            elif self.store.is_writable:
                ensure_stewards(self.store)
            elif any(jobs is None or note.jobs & jobs for note in observation.snapshot.workerless):
                lost_since = lost_since or time.monotonic()
                observation = replace(observation, is_over=time.monotonic() - lost_since > _READERS_PATIENCE)
            pacer.end_tick(has_news=advanced.was_due)  # a new stage may be short, however long the last one was
            yield observation
            left = float("inf") if timeout is None else began + timeout - time.monotonic()
            if observation.is_over or left <= 0:
                return
            if not advanced.was_due:
                nap(min(pacer.pause, left), observation.snapshot)

    def keep_warm(self, pool: str) -> None:
        """Do what a pool and its rounds need, also while it has none."""
        snapshot = self.store.snapshot()
        if pool in snapshot.runs:
            self.tick(IdSet.union(run.submission.owned for run in snapshot.rounds_of(pool)))
            self.watch.refill_idle_pool(snapshot, pool)

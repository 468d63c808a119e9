"""`submit`: handing jobs to new workers or to warm ones, and giving running jobs more."""

import re
import tempfile
import time
from dataclasses import replace
from typing import NamedTuple

from registry.base import process
from registry.base.config import Config
from registry.base.errors import warn
from registry.base.units import show_count
from registry.dispatch import launching
from registry.dispatch.closing import bar_from_starting
from registry.dispatch.submit import opening
from registry.dispatch.submit.plan import plan
from registry.dispatch.submit.request import Request
from registry.dispatch.submit.topping_up import top_up
from registry.dispatch.watch.watching import Watch
from registry.freezing.describe.origins import PYTHON
from registry.sources import variables
from registry.store.format.commits import SubmitCommit
from registry.store.format.ids import IdSet
from registry.store.format.notes import noted
from registry.store.format.state import State
from registry.store.format.submissions import Launch, Submission
from registry.store.snapshot import Snapshot
from registry.store.stage_states import stage_states, stale_jobs
from registry.store.storage.files import Files, random_name
from registry.store.storage.locations import open_files
from registry.store.store import Store

DeferredId = tuple[str, str]  # a stage's name, and the id of the submit that waits for its rows


class Submitted(NamedTuple):
    jobs: IdSet  # that were handed over
    added_workers: int  # to those that were queued or running already


def submit(store: Store, watch: Watch, config: Config, jobs: IdSet | None, request: Request) -> Submitted:
    submission = hand_over(store, watch, config, jobs, request)
    added = top_up(store, watch, jobs, request, submission)
    return Submitted(submission.owned if submission else IdSet(), added)


def hand_over(
    store: Store, watch: Watch, config: Config, jobs: IdSet | None, request: Request, deferred: DeferredId | None = None
) -> Submission | None:
    """Make a submission of those jobs that are not done, queued or running. If it is refused, nothing has changed.

    With `deferred`, it carries out that stage's submit, unless someone else has.
    """
    launching.environment_for(store)
    snapshot = _settled(store, watch, jobs)
    wanted = _wanted(snapshot, jobs) if _is_due(snapshot, deferred) else IdSet()
    submission, left_out = None, wanted & snapshot.maybe_started
    if wanted - left_out:
        handover = _Handover(store, watch, request, snapshot, deferred)
        submission = handover.run(_submission(store, store.files, config, snapshot, wanted - left_out, request))
        left_out |= handover.left_out
    if left_out:
        warn(f"Left out {show_count(len(left_out), 'job')} that may have started under run_once. reset() frees them.")
    return submission


class _Handover:
    """Commits a planned submission, while other drivers may be after the same jobs."""

    def __init__(
        self, store: Store, watch: Watch, request: Request, planned_from: Snapshot, deferred: DeferredId | None
    ) -> None:
        self._store, self._watch, self._request, self._deferred = store, watch, request, deferred
        self._planned_from = planned_from
        self.left_out = IdSet()

    def run(self, planned: Submission) -> Submission | None:
        store, backend = self._store, self._request.backend
        if planned.pool:
            opening.make_folders(store.files, planned)
            if (submission := self._commit(planned)) or planned.pool in store.log.read().submissions:
                return submission
            planned = _with_own_workers(planned, self._request)  # the pool has just closed
        if planned.awaits_work_command:
            opening.make_folders(store.files, planned)
            return self._commit(planned)
        erases_nothing = not self._deferred and not planned.owned - self._planned_from.new
        return opening.open_submission(store, planned, backend, self._commit, erases_nothing=erases_nothing)

    def _commit(self, planned: Submission) -> Submission | None:
        """Of its jobs, the submission gets those that are still to be had."""
        store, then = self._store, self._planned_from

        def decide(state: State) -> tuple[SubmitCommit | None, Submission | None]:
            is_as_planned = state is then.state and not planned.owned - then.new
            snapshot = then if is_as_planned else _settled(store, self._watch, planned.owned)
            if not _is_due(snapshot, self._deferred) or (planned.pool and planned.pool not in state.submissions):
                return None, None
            # A job that was reset meanwhile may have other code now.
            reset = noted(note for note in snapshot.state.resets if note.commit > then.state.number)
            maps = snapshot.state.maps
            edited = (
                each for each in planned.map_plans if each.map in maps and maps[each.map].version != each.version.id
            )
            wanted = _wanted(snapshot, planned.owned) - reset - IdSet.union(each.jobs for each in edited)
            for run in snapshot.runs.values():
                if run.submission.options.run_once and (theirs := run.unrecorded & wanted - snapshot.maybe_started):
                    self.left_out |= bar_from_starting(store, run, theirs)
            self.left_out |= wanted & snapshot.maybe_started
            if not (wanted := wanted - self.left_out):
                return None, None
            first = replace(planned.launches[0], left=len(wanted))
            submission = replace(planned, owned=wanted, launches=(first,))
            return SubmitCommit(submission, stages=self._deferred[:1] if self._deferred else ()), submission

        return store.log.transact(decide, since=then.state.number)[1]


def submit_script(store: Store, watch: Watch, config: Config, jobs: IdSet | None, request: Request) -> str | None:
    """What `submit` would hand to the scheduler. None if there is nothing to submit."""
    snapshot = watch.look(jobs).snapshot
    if not (wanted := _wanted(snapshot, jobs) - snapshot.maybe_started):
        return None
    with tempfile.TemporaryDirectory(prefix="batchreg-") as scratch:
        submission = _submission(store, open_files(scratch), config, snapshot, wanted, request)
    return "" if submission.awaits_work_command else opening.script(store, submission, request.backend)


def _wanted(snapshot: Snapshot, jobs: IdSet | None) -> IdSet:
    left_behind = IdSet.union(run.unrecorded for run in snapshot.runs.values() if run.is_copied)
    known = (snapshot.jobs if jobs is None else jobs & snapshot.jobs) - stale_jobs(snapshot)
    return known - snapshot.done - (snapshot.pending - left_behind)


def _is_due(snapshot: Snapshot, deferred: DeferredId | None) -> bool:
    if deferred is None:
        return True
    name, deferred_id = deferred
    stage = snapshot.state.stages.get(name)
    return bool(stage and stage.deferred and stage.deferred.id == deferred_id and stage_states(snapshot)[name].is_known)


def _settled(store: Store, watch: Watch, jobs: IdSet | None) -> Snapshot:
    """With lost workers fenced off first, so that all which they flushed is known and nothing more can come."""
    for _ in range(3):
        observation = watch.look(jobs)
        lost = {key: health for key, health in observation.health.items() if health.lost_steps}
        for key, health in lost.items():
            watch.fence(observation.snapshot.runs[key], health)
        if not lost:
            break
    return observation.snapshot


def _submission(
    store: Store, plan_files: Files, config: Config, snapshot: Snapshot, jobs: IdSet, request: Request
) -> Submission:
    key = random_name()
    maps = [map_ for map_ in snapshot.state.maps.values() if map_.jobs & jobs]
    if (concurrency := min(request.options.concurrency_for(map_.versions[map_.version]) for map_ in maps)) > 1:
        request = request.for_calls_in_flight(len(maps), len(jobs), concurrency)
    map_plans = tuple(plan(store.files, config, snapshot, jobs, request, (plan_files, key)))
    for version in (map_plan.version for map_plan in map_plans if request.workers != 0):
        variables.check_values(version.sources, version.ignored, "this process")
    no_launch = Launch(0, time.time(), process.identify(), len(jobs), ids=[])
    backend = launching.describe(request.backend)
    submission = Submission(key, store.files.url, backend, request.options, map_plans, (no_launch,), jobs, request.pool)
    if not request.backend._is_local:
        submission = replace(submission, label=_label(snapshot.state.maps[map_plans[0].map].name))
    is_our_python = all(map_plan.version.code["python"] == PYTHON for map_plan in map_plans)
    is_warm = request.pool in snapshot.state.submissions and is_our_python
    return submission if is_warm else _with_own_workers(submission, request)


def _label(map_name: str) -> str:
    """A map's name, in the letters that every scheduler takes."""
    label = re.sub(r"[^A-Za-z0-9]+", "_", map_name).strip("_")[:24]
    return label if label[:1].isalpha() else f"map_{label}".rstrip("_")


def _with_own_workers(submission: Submission, request: Request) -> Submission:
    launch = replace(submission.launches[0], count=request.workers_for(submission.chunks), ids=None)
    if not launch.count:
        launch = replace(launch, ids=[])
    options = submission.options
    if options.lost_after == Config.lost_after:  # by default, the heartbeats of all workers come at a bounded rate
        options = replace(options, lost_after=max(options.lost_after, launch.count * options.processes / 20))
    return replace(submission, options=options, launches=(launch,), pool="")

"""What a `submit` means for those of its jobs that are queued or running already."""

from registry.base.errors import RegistryError, warn
from registry.base.units import show_count
from registry.dispatch import launching
from registry.dispatch.submit.request import Request
from registry.dispatch.watch import relaunch
from registry.dispatch.watch.watching import Watch, situation_of
from registry.store.format.ids import IdSet
from registry.store.format.submissions import Submission
from registry.store.store import Store


def top_up(store: Store, watch: Watch, jobs: IdSet | None, request: Request, new: Submission | None) -> int:
    """Bring their submissions up to the workers that were asked for, and return how many that added.

    `new` is what this submit has made of its other jobs.
    """
    has_count = "workers" in request.named
    if not has_count and (new or not request.named):
        return 0
    snapshot = store.snapshot()
    running = [
        run.submission
        for run in snapshot.runs_with(jobs)
        if run.submission.root == store.files.url and not (new and run.submission.id == new.id)
    ]
    if ignored := sorted({name for submission in running for name in _differences(request, submission)}):
        warn(
            f"Some of these jobs are queued or running already, so for them this submit does not change "
            f"{', '.join(ignored)}. To apply that, cancel them and submit again: finished results stay."
        )
    workers = request.workers if has_count else None
    return sum(
        _bring_up(store, watch, submission, workers) for submission in running if workers and not submission.pool
    )


def _differences(request: Request, submission: Submission) -> list[str]:
    """The options that the caller named, and that the submission does not have."""
    plans = submission.map_plans
    planned = sum(len(map_plan.jobs) for map_plan in plans)
    is_same = {name: value == getattr(submission.options, name) for name, value in vars(request.options).items()} | {
        "backend": launching.describe(request.backend) == submission.backend,
        "chunks": max(request.chunks_for(planned), len(plans)) == submission.chunks,
        "chunk_size": all(request.chunks_for(len(map_plan.jobs)) == map_plan.chunks for map_plan in plans),
        "cost": any(map_plan.file for map_plan in plans),
    }
    return [name for name in request.named if not is_same.get(name, True)]


def _bring_up(store: Store, watch: Watch, submission: Submission, workers: int) -> int:
    while True:
        observation = watch.look(submission.owned)
        run, health = observation.snapshot.runs.get(submission.id), observation.health.get(submission.id)
        if run is None or not run.left(observation.snapshot.state):
            return 0
        if health is None:  # it changed while we looked
            continue
        if (launch := relaunch.top_up(situation_of(observation.snapshot, run, health), workers)) is None:
            return 0
        launching.backend_of(store, submission)  # raises if it is another user's
        if started := launching.add_workers(store, run.submission, launch):
            break
    added = launch.count if started.ids is None else len(started.ids)
    if not added:
        raise RegistryError(f"No worker could be added, and the jobs go on as before: {started.refusal}")
    if added < launch.count:
        warn(f"Only {added:,} of {show_count(launch.count, 'further worker')} started: {started.refusal}")
    return added

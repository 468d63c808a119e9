"""`cancel`, `reset` and `remove`: taking jobs from their workers, and ending those that have no others."""

import time

from registry.base import process
from registry.base.errors import warn
from registry.dispatch import launching
from registry.dispatch.closing import close, patience
from registry.store.format.commits import CancelCommit, Commit
from registry.store.format.ids import IdSet
from registry.store.format.notes import noted
from registry.store.format.state import State
from registry.store.format.submissions import read_beat
from registry.store.snapshot import Snapshot
from registry.store.store import Store


def cancel(store: Store, jobs: IdSet | None) -> int:
    """Returns how many jobs were stopped."""

    def decide(snapshot: Snapshot) -> tuple[Commit | None, IdSet]:
        stopped = snapshot.pending if jobs is None else snapshot.pending & jobs
        return CancelCommit(stopped) if stopped else None, stopped

    state, stopped = store.transact(decide)
    stop_workers(store, state, stopped)
    return len(stopped & store.snapshot().cancelled)


def stop_workers(store: Store, state: State, jobs: IdSet) -> None:
    """After a commit that took `jobs` from their workers: end those with nothing left, and let all flush."""
    ours = [run for run in store.snapshot().runs.values() if run.submission.root == store.files.url]
    runs = [run for run in ours if any(map_plan.jobs & jobs for map_plan in run.submission.map_plans)]
    emptied = [run.submission for run in runs if not run.unrecorded - noted(state.cancelled)]
    for submission in emptied:
        if problem := launching.cancel_workers(store, submission):
            warn(f"The scheduler could not be told ({problem}). The workers will stop when they next read the log.")
    deadline = time.monotonic() + patience(run.submission for run in runs)
    while time.monotonic() < deadline and _is_still_running(store, {run.submission.id for run in runs}, jobs, state):
        time.sleep(0.05)
    for submission in emptied:
        close(store, submission.id, has_workers=False)
    for run in ours:
        if run.submission.is_pool:  # its driver may have died, and left workers in the queue
            close(store, run.submission.id)


def _is_still_running(store: Store, keys: set[str], jobs: IdSet, state: State) -> bool:
    for key, run in store.snapshot().runs.items():
        if key not in keys:
            continue
        is_ending = not run.unrecorded - noted(state.cancelled) and not run.submission.pool
        for step in run.claimed:
            if (is_ending or step.jobs & jobs) and not process.is_gone(step.process):
                beat = None if is_ending else read_beat(store.files, run.submission.crew, step.worker)
                if beat is None or beat.commit < state.number or beat.finishing:
                    return True
    return False

"""Taking work away from a submission, and closing it."""

import functools
import time
from collections.abc import Iterable
from dataclasses import replace

from registry.base import process
from registry.dispatch import launching
from registry.dispatch.history import write_history
from registry.store.format.commits import CloseCommit
from registry.store.format.ids import IdSet
from registry.store.format.notes import Note, noted
from registry.store.format.result_files import jobs_of
from registry.store.format.state import State
from registry.store.format.submissions import FINISHING_SECONDS, Cause, Submission, is_released, read_beat
from registry.store.snapshot import MAYBE_STARTED, Run, Snapshot
from registry.store.steps import CLAIMED, OPEN, SEALED, Steps
from registry.store.store import Store


def patience(submissions: Iterable[Submission]) -> float:
    """Seconds for their workers to flush what they have finished, after a cancel."""
    return 5 + FINISHING_SECONDS * any(each.has_flights for each in submissions)


def bar_from_starting(store: Store, run: Run, jobs: IdSet) -> IdSet:
    """Make sure that a run_once submission starts none of these jobs. Returns those for which it is too late to."""
    steps, unsafe = Steps(store.files, run.submission), IdSet()
    cancelled_at = max((note.commit for note in store.log.read().cancelled if note.jobs & jobs), default=0)
    known = {step.chunk: step for step in run.offered} | run.steps
    to_visit = [*known.values(), *(steps.planned(each) for each in range(run.submission.chunks) if each not in known)]
    while to_visit:
        step = to_visit.pop()
        while step.state != SEALED and (here := step.jobs & jobs):
            if step.state == CLAIMED and not process.is_gone(step.process):
                beat = read_beat(store.files, run.submission.crew, step.worker)
                has_heard = beat and beat.process == step.process and 0 < cancelled_at <= beat.commit
                unsafe |= here & steps.buffer(step).caught_up(store.files).called if has_heard else here
                break
            free = steps.fenced(step, is_dead=True, cause=Cause.DIED) if step.state == CLAIMED else step
            taken = steps.take(replace(free, jobs=free.jobs - jobs, state=OPEN if free.jobs - jobs else SEALED))
            try:  # whoever got there first may be a worker, or another driver that is withdrawing them too
                step = taken or steps.read(step.chunk, step.number + 1)
            except FileNotFoundError:
                unsafe |= here
                break
            split_off = {tail.chunk: tail for tail in step.offered() if tail.chunk not in known}
            known |= split_off
            to_visit += split_off.values()
        unsafe |= jobs & (step.maybe_started | jobs_of(step.result_files))
    return unsafe


def close(store: Store, submission_id: str, reason: str = "", *, has_workers: bool = True) -> None:
    """Commit what counts, so that readers need not look at the run again. With a `reason`, unfinished jobs are lost.

    A pool stays open while it is in use.
    """
    history = functools.cache(lambda: write_history(store.files, latest[-1]))  # once, however often we decide
    latest: list[Run] = []

    def decide(snapshot: Snapshot) -> tuple[CloseCommit | None, Submission | None]:
        run, state = snapshot.runs.get(submission_id), snapshot.state
        if run is None or (run.left(state) and not reason) or _is_in_use(store, state, run.submission):
            return None, None
        maybe_started = IdSet()
        if run.submission.options.run_once:
            maybe_started = bar_from_starting(store, run, run.unrecorded)
            if (run := store.snapshot().runs.get(submission_id)) is None:
                return None, None
            maybe_started = (maybe_started & run.unrecorded) | run.maybe_started
        latest.append(run)
        unfinished = run.unrecorded - noted(state.cancelled)
        notes = (Note(unfinished & maybe_started, MAYBE_STARTED), Note(unfinished - maybe_started, reason))
        lost = tuple(note for note in notes if note.jobs)
        commit = CloseCommit(submission_id, run.result_files, lost, maybe_started, history()[0], run.is_copied)
        return commit, run.submission

    if has_workers and not reason:
        _await_last_flushes(store, submission_id)
    _, closed = store.transact(decide)
    if closed and has_workers:
        never_began = history()[1]
        launching.cancel_workers(store, closed, None if reason else never_began)
    if closed:
        launching.forget_backend(submission_id)


def _is_in_use(store: Store, state: State, submission: Submission) -> bool:
    if not submission.is_pool:
        return False
    has_rounds = any(each.is_round and each.pool == submission.id for each in state.submissions.values())
    return has_rounds or not is_released(store.files, submission)


def _await_last_flushes(store: Store, submission_id: str) -> None:
    """Workers whose jobs another process has just cancelled may hold results that closing would shut out."""
    deadline = time.monotonic() + patience(filter(None, [store.log.read().submissions.get(submission_id)]))
    while time.monotonic() < deadline and (run := store.snapshot().runs.get(submission_id)):
        if not any(step.jobs & run.unrecorded and not process.is_gone(step.process) for step in run.claimed):
            return
        time.sleep(0.05)

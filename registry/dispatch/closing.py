"""Taking work away from a submission, and closing it."""

import time
from dataclasses import replace
from typing import Any

from registry.base import process
from registry.dispatch import launching
from registry.store import layout
from registry.store.beats import read_beat
from registry.store.documents import document
from registry.store.files import FileRef, Files, read_end, side_by_side
from registry.store.ids import IdSet
from registry.store.model import Note, jobs_of, noted
from registry.store.snapshot import SPENT, Run
from registry.store.state import State
from registry.store.steps import HELD, OPEN, SEALED, Steps
from registry.store.store import Store

CANCEL_PATIENCE = 5  # seconds for workers to flush what they have finished


def withdraw(store: Store, run: Run, jobs: IdSet) -> IdSet:
    """Make sure that a run_once submission starts none of these jobs. Returns those for which it is too late to."""
    steps, unsafe = Steps(store.files, run.submission), IdSet()
    cancelled_at = max((note.commit for note in store.log.read().cancelled if note.jobs & jobs), default=0)
    for chunk in range(run.submission.chunks):
        step = run.steps.get(chunk) or steps.planned(chunk)
        while step.state != SEALED and (here := step.jobs & jobs):
            if step.state == HELD and not process.is_gone(step.process):
                beat = read_beat(store.files, run.submission.id, step.worker)
                has_heard = beat and beat.process == step.process and 0 < cancelled_at <= beat.commit
                unsafe |= here & steps.buffer(step).caught_up(store.files).called if has_heard else here
                break
            free = steps.fenced(step, is_dead=True, cause="died") if step.state == HELD else step
            taken = steps.take(replace(free, jobs=free.jobs - jobs, state=OPEN if free.jobs - jobs else SEALED))
            try:  # whoever got there first may be a worker, or another driver that is withdrawing them too
                step = taken or steps.read(chunk, step.number + 1)
            except FileNotFoundError:
                unsafe |= here
                break
        unsafe |= jobs & (step.spent | jobs_of(step.pieces))
    return unsafe


def close(store: Store, submission_id: str, reason: str = "", *, has_workers: bool = True) -> None:
    """Commit what counts, so that readers need not look at the run again. With a `reason`, unfinished jobs are lost."""
    history: FileRef | None = None
    idle: list[str] = []

    def decide(state: State) -> dict[str, Any] | None:
        nonlocal history, idle
        run = store.snapshot().runs.get(submission_id)
        if run is None or (run.left(state) and not reason):
            return None
        spent = IdSet()
        if run.submission.options.run_once:
            spent = withdraw(store, run, run.unrecorded)
            if (run := store.snapshot().runs.get(submission_id)) is None:
                return None
            spent = (spent & run.unrecorded) | run.spent
        if history is None:
            history, idle = _write_history(store.files, run)
        unfinished = run.unrecorded - noted(state.cancelled)
        lost = [Note(unfinished & spent, SPENT), Note(unfinished - spent, reason)]
        fields = {
            "pieces": run.pieces,
            "lost": [note for note in lost if note.jobs],
            "spent": spent,
            "history": history,
            "copied": run.is_copied,
        }
        return {"kind": "close", "submission": submission_id, **fields}

    if has_workers and not reason:
        _await_last_flushes(store, submission_id)
    submission = store.log.read().submissions.get(submission_id)
    if submission and submission_id not in store.log.commit(decide).submissions and history and has_workers:
        launching.cancel_workers(store, submission, None if reason else idle)


def _await_last_flushes(store: Store, submission_id: str) -> None:
    """Workers whose jobs another process has just cancelled may hold results that closing would shut out."""
    deadline = time.monotonic() + CANCEL_PATIENCE
    while time.monotonic() < deadline and (run := store.snapshot().runs.get(submission_id)):
        if not any(step.jobs & run.unrecorded and not process.is_gone(step.process) for step in run.held):
            return
        time.sleep(0.05)


def read_history(files: Files, run: Run) -> dict[str, Any]:
    """Who did what and when, for the report, with the end of each worker's own log."""
    submission = run.submission
    names = [name for name in files.list(layout.beats(submission.id)) if not name.endswith(".tmp")]
    beats = side_by_side(lambda name: read_beat(files, submission.id, name), names)
    logs = [name for name in files.list(layout.logs(submission.id)) if name.endswith(".log")]
    texts = side_by_side(lambda name: read_end(files, f"{layout.logs(submission.id)}/{name}"), logs)
    steps = Steps(files, submission)
    attempts = [
        {"chunk": step.chunk, "map": steps.share_of(step.chunk)[0].map, **attempt}
        for step in run.steps.values()
        for attempt in (
            *step.attempts,
            *(
                [{"worker": step.worker, "start": step.time, "end": time.time(), "why": "held"}]
                if step.state == HELD
                else []
            ),
        )
    ]
    return {
        "submission": submission.id,
        "backend": submission.backend["class"],
        "time": submission.launches[0].time,
        "workers": {name: vars(beat) for name, beat in zip(names, beats, strict=True) if beat},
        "logs": {name.removesuffix(".log"): text for name, text in zip(logs, texts, strict=True) if text},
        "attempts": attempts,
    }


def histories(store: Store) -> list[dict[str, Any]]:
    """Of all submissions, closed and open, oldest first."""
    from registry.store.documents import read_document

    def read(ref: FileRef) -> Any:
        with store.files.needed(ref["path"]):
            return read_document(store.files, ref["path"])

    snapshot = store.snapshot()
    closed = [history for file in side_by_side(read, snapshot.state.histories) for history in file]
    return sorted(
        [*closed, *(read_history(store.files, run) for run in snapshot.runs.values())], key=lambda h: h["time"]
    )


def _write_history(files: Files, run: Run) -> tuple[FileRef, list[str]]:
    """Also the ids of the workers that never began, and may still be queued."""
    history = read_history(files, run)
    with files.writer(layout.new_run_file(run.submission.id, "history", "json")) as file:
        file.write(document([history]))
    begun = {name.rpartition(".")[0] for name in history["workers"]}
    launches = enumerate(run.submission.launches)
    return file.ref, [
        each for n, launch in launches for i, each in enumerate(launch.ids or ()) if f"{n}.{i}" not in begun
    ]

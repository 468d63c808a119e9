"""Which worker did what and when. It is kept when a submission closes, for the report and the workers' logs."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from registry.store.format import layout
from registry.store.format.documents import document, read_document
from registry.store.format.submissions import read_beat
from registry.store.snapshot import Run
from registry.store.steps import CLAIMED, Step, Steps
from registry.store.storage.files import FileRef, Files, read_end, side_by_side
from registry.store.store import Store


def histories(store: Store) -> list[dict[str, Any]]:
    """Of all submissions, closed and open, oldest first."""

    def read(ref: FileRef) -> Any:
        with store.files.needed(ref["path"]):
            return read_document(store.files, ref["path"])

    snapshot = store.snapshot()
    closed = [history for file in side_by_side(read, snapshot.state.histories) for history in file]
    return sorted(
        [*closed, *(_history_of(store.files, run) for run in snapshot.runs.values())], key=lambda h: h["time"]
    )


def write_history(files: Files, run: Run) -> tuple[FileRef, list[str]]:
    """Also the ids of the workers that never began, and may still be queued."""
    history = _history_of(files, run)
    with files.writer(layout.new_run_file(run.submission.id, "history", "json")) as file:
        file.write(document([history]))
    begun = {name.rpartition(".")[0] for name in history["workers"]}
    launches = enumerate(run.submission.launches)
    return file.ref, [
        each for n, launch in launches for i, each in enumerate(launch.ids or ()) if f"{n}.{i}" not in begun
    ]


def _history_of(files: Files, run: Run) -> dict[str, Any]:
    submission = run.submission
    has_workers = submission.crew == submission.id  # a round's are in the history of its pool
    steps = Steps(files, submission)
    attempts = [
        {"chunk": step.planned_chunk, "map": steps.plan_of(step.chunk)[0].map, **attempt}
        | ({"split_off": True} if step.chunk != step.planned_chunk else {})
        for step in run.steps.values()
        for attempt in _attempts(step)
    ]
    return {
        "submission": submission.id,
        "backend": submission.backend["class"],
        "time": submission.launches[0].time,
        "workers": _last_beats(files, submission.id) if has_workers else {},
        "logs": _worker_logs(files, submission.id) if has_workers else {},
        "attempts": attempts,
    } | ({"pool": submission.pool} if submission.pool else {})


def _last_beats(files: Files, submission: str) -> dict[str, dict[str, Any]]:
    names = [name for name in files.list(layout.beats(submission)) if not name.endswith(".tmp")]
    beats = side_by_side(lambda name: read_beat(files, submission, name), names)
    # What a killed call had printed is large, and nothing reads it here.
    return {name: vars(replace(beat, output="")) for name, beat in zip(names, beats, strict=True) if beat}


def _worker_logs(files: Files, submission: str) -> dict[str, str]:
    names = [name for name in files.list(layout.logs(submission)) if name.endswith(".log")]
    texts = side_by_side(lambda name: read_end(files, f"{layout.logs(submission)}/{name}"), names)
    return {name.removesuffix(".log"): text for name, text in zip(names, texts, strict=True) if text}


def _attempts(step: Step) -> Iterator[dict[str, Any]]:
    yield from step.attempts
    if step.state == CLAIMED:
        yield step.attempt(time.time(), "held")

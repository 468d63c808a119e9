"""The calls that are being made now, as their workers' last heartbeats tell."""

from typing import NamedTuple

from registry.store.beats import read_beat
from registry.store.files import Files, side_by_side
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot
from registry.store.steps import Step


class RunningCall(NamedTuple):
    job_id: int
    since: float
    host: str
    output: str


def running_calls(files: Files, snapshot: Snapshot, jobs: IdSet, most: int | None = None) -> list[RunningCall]:
    """The longest-running first. With `most`, only so many heartbeats are read: those of the chunks held longest."""
    pending = snapshot.pending & jobs  # a heartbeat may be further on than the last flush
    held = [
        (run.submission.crew, step) for run in snapshot.runs.values() for step in run.claimed if step.jobs & pending
    ]
    held.sort(key=lambda pair: pair[1].current_attempt.began)

    def read(pair: tuple[str, Step]) -> RunningCall | None:
        submission, step = pair
        beat = read_beat(files, submission, step.worker)
        if beat is None or beat.job is None or beat.job not in pending or beat.job not in step.jobs:
            return None
        return RunningCall(beat.job, beat.job_since, beat.host, beat.output)

    return sorted(filter(None, side_by_side(read, held[:most])), key=lambda call: call.since)

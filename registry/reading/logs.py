"""What the calls printed, and which are being made now."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile
from registry.store.format.submissions import read_beat
from registry.store.snapshot import Snapshot
from registry.store.steps import Step
from registry.store.storage.files import Files, side_by_side
from registry.worker.child.capture import KEPT

_SMALL = 1 << 20
_AT_ONCE = 16
_LEFT_OUT = re.compile(rb"\n\[\.\.\. ([0-9,]+) bytes left out \.\.\.\]\n")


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


def job_log(files: Files, snapshot: Snapshot, job_id: int) -> str:
    snapshot.state.map_of(job_id)
    return b"".join(log for _, log in job_logs(files, snapshot, IdSet.of([job_id]))).decode(errors="replace")


def job_logs(files: Files, snapshot: Snapshot, jobs: IdSet) -> Iterator[tuple[int, bytes]]:
    """The id and log of each job that has one; last, what the running calls have printed so far."""
    yield from _stored_logs(files, snapshot, jobs)
    yield from _running_logs(files, snapshot, jobs)


def followed_logs(
    looks: Iterable[tuple[Snapshot, IdSet]], files: Files, *, whole_lines: bool
) -> Iterator[tuple[int, bytes]]:
    """What is new in the logs at each look. With `whole_lines`, a line is held back until it is complete."""
    ended, followers = IdSet(), dict[int, _Follower]()
    for snapshot, jobs in looks:
        before, ended = ended, (snapshot.done | snapshot.failed) & jobs
        for job_id, log in _stored_logs(files, snapshot, ended - before):
            if news := followers.pop(job_id, _Follower()).news(log):
                yield job_id, news
        for job_id, log in _running_logs(files, snapshot, jobs):
            complete = log[: log.rfind(b"\n") + 1] if whole_lines else log
            if news := followers.setdefault(job_id, _Follower()).news(complete):
                yield job_id, news


@dataclass
class _Follower:
    """How much of one call's output has been shown. A long log has only its two ends, and says what lies between."""

    start: bytes = b""
    shown: int = 0

    def news(self, log: bytes) -> bytes:
        start, left_out, end = log, 0, b""
        if gap := _LEFT_OUT.match(log, KEPT):
            start, left_out, end = log[:KEPT], int(gap[1].replace(b",", b"")), log[gap.end() :]
        printed = len(start) + left_out + len(end)
        is_another_attempt = printed < self.shown or not (start.startswith(self.start) or self.start.startswith(start))
        shown = 0 if is_another_attempt else self.shown
        self.start, self.shown = start, printed
        missed = len(start) + left_out - max(shown, len(start))
        if missed > 0:
            return start[shown:] + f"\n[... {missed:,} bytes left out ...]\n".encode() + end
        return start[shown:] + end[-missed:]


def _running_logs(files: Files, snapshot: Snapshot, jobs: IdSet) -> list[tuple[int, bytes]]:
    calls = running_calls(files, snapshot, jobs)
    return sorted((call.job_id, call.output.encode(errors="surrogateescape")) for call in calls if call.output)


def _stored_logs(files: Files, snapshot: Snapshot, jobs: IdSet) -> Iterator[tuple[int, bytes]]:
    """Files of silent calls are not opened."""
    from registry.store.format.records import read_records

    def logs_in(result_file: ResultFile) -> Iterator[tuple[int, bytes]]:
        for table in read_records(files, result_file, jobs, ["job_id", "job_log"]):
            if "job_log" in table.column_names:
                for batch in table.drop_null().to_batches(1024):
                    yield from zip(batch["job_id"].to_pylist(), batch["job_log"].to_pylist(), strict=True)

    def begin(result_file: ResultFile) -> Iterator[tuple[int, bytes]]:
        """Small files are read ahead, side by side."""
        return iter(list(logs_in(result_file))) if result_file.file["size"] <= _SMALL else logs_in(result_file)

    result_files = [
        result_file
        for result_file in snapshot.result_files
        if "job_log" in result_file.columns and result_file.jobs & jobs
    ]
    result_files.sort(key=lambda result_file: result_file.jobs.start)
    for start in range(0, len(result_files), _AT_ONCE):
        for logs in side_by_side(begin, result_files[start : start + _AT_ONCE]):
            yield from logs

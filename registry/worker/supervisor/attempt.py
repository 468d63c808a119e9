"""One worker's attempt at one chunk: its outcomes on their way from memory to a buffer, and to Parquet."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import pyarrow as pa

from registry.sources.entries import SHARES
from registry.store.buffer import counted_frames
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.records import Records, have_long_runs, record_schema, write_with_runs
from registry.store.format.result_files import ResultFile
from registry.store.format.submissions import Cause, Submission
from registry.store.steps import SEALED, Step, Steps, ended, split
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import write_parquet
from registry.values import arrays
from registry.values.names import parse_column
from registry.worker.messages import Failure, Outcomes
from registry.worker.supervisor.sharing import Sharing
from registry.worker.supervisor.source_lists import SourceLists

_MOST_HELD = 32 << 20
_LARGE_FLUSH = 2 << 20
_MOST_FILES = 512  # each step repeats them all, which by then is a tenth of a large flush
_WORDY = {"job_traceback", "job_log", "job_warnings", "job_exception"}


class Fenced(Exception):
    """This worker was given up for lost: its chunk is another's, and what it has done since counts for nothing."""


class Attempt:
    """`between` is called now and then while a file is written, because a large one takes long."""

    def __init__(
        self, files: Files, submission: Submission, step: Step, between: Callable[[], object], lists: SourceLists
    ) -> None:
        self._files, self._submission, self._steps = files, submission, Steps(files, submission)
        self._between, self._lists, self._has_shares = between, lists, False
        self.step = step
        self.map_plan = self._steps.plan_of(step.chunk)[0]
        self.left = step.jobs
        self.crashes, self.overruns = dict(step.crashes), dict(step.overruns)
        self.alone: set[int] = set()  # jobs to run between two hand-overs, to see whether they end the child
        self.forced_failures: dict[int, Failure] = {}
        self.calls = 0
        self.seconds = 0.0  # in calls
        self.held_since: float | None = None  # when the oldest outcome that is not on disk came
        self._first_jobs = self._steps.first_jobs(step) if step.joined > 1 else []
        self._buffer = self._steps.buffer(step)
        self._held: list[Records] = []
        self._held_file: ResultFile | None = None
        self._held_bytes = 0
        self._schema = record_schema([])

    @property
    def calling(self) -> int | None:
        return self._buffer.calling

    @property
    def is_full(self) -> bool:
        return self._held_bytes > _MOST_HELD

    @property
    def marked(self) -> IdSet:
        """Jobs of which this attempt knows something that a part split off would forget."""
        jobs = IdSet.of([*self.crashes, *self.overruns, *self.alone, *self.forced_failures])
        return jobs | self._buffer.called

    def add(self, ids: IdSet, arguments: pa.Table, outcomes: Outcomes) -> ResultFile:
        assert not ids - self.left, "the child called a job that was split off"
        columns = arrays.columns_of(arguments) | arrays.columns_of(arrays.from_ipc(outcomes.records))
        table = arrays.table_of({name: column for name, column in columns.items() if column.null_count < len(ids)})
        runs = {
            "job_started": [(int(start * 1e6), count) for count, start, _ in outcomes.bursts],
            "job_nanos": [(int(seconds * 1e9), count) for count, _, seconds in outcomes.bursts],
        }
        if self._first_jobs:
            runs["job_chunk"] = self._planned_chunks(ids.to_sequence())
        failed = IdSet.of(ids.at(outcomes.failed)) if outcomes.failed else IdSet()
        result_file = ResultFile(
            self.map_plan.map,
            self.map_plan.version.id,
            self._submission.id,
            FileRef(path="", size=0, crc32=0),
            rows=len(ids),
            done=ids - failed,
            failed=failed,
            columns={name: table[name].null_count <= _gaps(name, failed) for name in table.column_names}
            | dict.fromkeys(runs, True),
            objects=outcomes.objects,
            host=self.step.process["machine"].partition("/")[0],
            chunk=None if self._first_jobs else self.step.planned_chunk,
            seconds=outcomes.seconds,
            started=min(start for _, start, _ in outcomes.bursts),
            ended=time.time(),
            memory=outcomes.memory,
            changed_consts=outcomes.changed_consts,
            has_warnings_recorded=True,
            ran_once=self._submission.options.run_once,
            spent=outcomes.spent,
        )
        self._lists.extend(outcomes.stretches)
        self._has_shares |= not set(SHARES).isdisjoint(table.column_names)
        self.left -= ids
        self.calls += len(ids)
        self.seconds += result_file.seconds
        self._held.append(Records(table, runs))
        self._held_file = self._held_file.followed_by(result_file) if self._held_file else result_file
        self._held_bytes += len(outcomes.records) + arguments.nbytes + 16 * len(outcomes.bursts)
        self.held_since = self.held_since or time.monotonic()
        if not set(table.column_names) <= set(self._schema.names):
            self._schema = record_schema([self._schema, table.schema])
        return result_file

    def _planned_chunks(self, ids: Sequence[int]) -> list[tuple[int, int]]:
        first, last = (bisect_right(self._first_jobs, job_id) - 1 for job_id in (ids[0], ids[-1]))
        bounds = [0, *(bisect_left(ids, job_id) for job_id in self._first_jobs[first + 1 : last + 1]), len(ids)]
        lengths = (stop - start for start, stop in pairwise(bounds))
        return list(enumerate(lengths, self.step.planned_chunk + first))

    def store_lists(self) -> None:
        """Those of the sources that the held outcomes share, which must be on disk before them."""
        if self._has_shares and (held := self._held_file):
            names, self._has_shares = self._lists.store(), False
            self._held_file = replace(held, objects=held.objects + names, stretches=held.stretches + names)

    def flush(self, calling: int | None = None) -> None:
        """`calling` is a job whose call may begin once this is on disk."""
        if not self._held and calling == self.calling:
            return
        self.store_lists()
        # Tracebacks and logs repeat themselves; numbers would cost more time to compress than to write.
        is_wordy = not _WORDY.isdisjoint(self._schema.names)
        tables = [each.whole() for each in self._held]
        records = arrays.to_ipc(arrays.stack(tables), compressed=is_wordy) if tables else b""
        self._buffer = self._buffer.append(self._files, self._held_file, records, calling)
        self._forget_held()

    def save(self) -> None:
        """Flush; or, if there is much, write it straight to Parquet, so that it is written only once."""
        is_large = self._held_bytes > _LARGE_FLUSH and len(self.step.result_files) < _MOST_FILES
        if not is_large or self._buffer.called:
            return self.flush(self.calling)
        result_file = self._write()
        assert result_file
        step = self.step
        long_attempt = replace(step.current_attempt, buffer=step.number + 1)
        self._take(
            replace(
                step,
                jobs=step.jobs - result_file.jobs,
                result_files=(*step.result_files, result_file),
                long_attempt=long_attempt,
            )
        )
        self._buffer, self._schema = self._steps.buffer(self.step), record_schema([])
        self._forget_held()

    def split(self, tails: list[IdSet], sharing: Sharing) -> None:
        step = split(self.step, tails, time.time())
        sharing.announce(step, len(tails))
        self._take(step)
        self.left &= self.step.jobs

    def seal(self) -> None:
        step = self._ended(self._write(), "")
        self._take(replace(step, state=SEALED, jobs=IdSet(), crashes={}, overruns={}))

    def give_back(self, cause: Cause, resource_levels: dict[str, int], *, advanced: bool) -> None:
        """End with what has finished, and leave the rest to another worker."""
        self.flush(self.calling)
        step = self._ended(self._buffer.result_file, cause)
        self._take(
            replace(
                step,
                crashes={job_id: count for job_id, count in self.crashes.items() if job_id in step.jobs},
                overruns={job_id: count for job_id, count in self.overruns.items() if job_id in step.jobs},
                resource_levels=step.resource_levels | resource_levels,
                advances=step.advances + advanced,
            )
        )

    def check_held(self) -> None:
        if self._steps.exists(self.step.chunk, self.step.number + 1):
            raise Fenced

    def _ended(self, result_file: ResultFile | None, why: str) -> Step:
        maybe_started = self._buffer.called if self._submission.options.run_once else IdSet()
        return ended(self.step, result_file, maybe_started, self.step.attempt(time.time(), why))

    def _take(self, step: Step) -> None:
        if not (taken := self._steps.take(step)):
            raise Fenced
        self.step = taken

    def _write(self) -> ResultFile | None:
        """All outcomes of the buffer and of memory, as one Parquet file that no step names yet."""
        self.store_lists()
        flushed, held = self._buffer.result_file, self._held_file
        if not (result_file := flushed.followed_by(held) if flushed and held else flushed or held):
            return None

        def tables() -> Iterator[pa.Table]:
            if flushed:
                for frame in counted_frames(self._files, flushed):
                    self._between()
                    if frame.result_file:
                        yield arrays.from_ipc(frame.records)
            yield from map(Records.whole, self._held)

        path = layout.new_sealed_file(self._submission.id, self.step.planned_chunk)
        full = () if result_file.failed else [name for name, is_full in result_file.columns.items() if is_full]
        chunks = pa.schema([("job_chunk", pa.int64())] if self._first_jobs else [])
        schema = record_schema([self._schema, chunks], full)
        if has_runs := not flushed and have_long_runs(self._held):
            file = write_with_runs(self._files, path, schema, self._held)
        else:
            file = write_parquet(self._files, path, schema, tables())
        self._files.sync_folder(path)  # or a power cut could keep the step and lose the file that it names
        return replace(result_file, file=file, frames=0, has_runs=has_runs)

    def _forget_held(self) -> None:
        self._held, self._held_file, self._held_bytes, self.held_since = [], None, 0, None


def _gaps(name: str, failed: IdSet) -> int:
    """How many nulls a column may have, if every done job has a value in it."""
    column = parse_column(name)
    return len(failed) if column and column.role != "a" else 0

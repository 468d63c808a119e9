"""The state of every job, as the files tell it at one moment."""

from dataclasses import field, replace
from functools import cached_property

from registry.base.immutable import immutable
from registry.store.buffer import Buffer
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.notes import Note, noted, notes_without, union_of
from registry.store.format.result_files import ResultFile, jobs_of, result_files_within
from registry.store.format.state import State
from registry.store.format.submissions import Submission
from registry.store.steps import CLAIMED, OPEN, Step, Steps
from registry.store.storage.files import Files, side_by_side

STATES = ("new", "queued", "running", "done", "failed", "lost", "cancelled")
MAYBE_STARTED = "its call may have started under run_once, so only reset() lets it run again"


@immutable
class Run:
    """The chunks of one open submission."""

    submission: Submission
    steps: dict[int, Step] = field(default_factory=dict)  # the latest of each chunk that has one
    buffers: dict[int, Buffer] = field(default_factory=dict)  # of claimed chunks
    marks: dict[int, int] = field(default_factory=dict)  # how large each buffer looked when it was read
    no_space: str | None = None
    is_copied: bool = False

    def refreshed(self, files: Files, submission: Submission) -> "Run":
        """One listing, and a read for each chunk that has changed."""
        names = files.list(layout.chunks(submission.id))
        latest, segments = layout.parse_chunks(names)
        reader = Steps(files, submission)

        def read_step(chunk: int) -> Step:
            with files.needed(layout.step(submission.id, chunk, latest[chunk])):
                return reader.read(chunk, latest[chunk])

        moved = [chunk for chunk, n in latest.items() if chunk not in self.steps or self.steps[chunk].number < n]
        steps = self.steps | {step.chunk: step for step in side_by_side(read_step, moved)}

        def read_buffer(step: Step) -> tuple[Buffer, int]:
            buffer, known = reader.buffer(step), self.buffers.get(step.chunk)
            with files.needed(buffer.path):
                is_one_file = files.folder or layout.COPIED in names
                mark = files.size(buffer.path) if is_one_file else segments[step.chunk, step.current_attempt.buffer]
            if known and known.path == buffer.path and mark >= self.marks[step.chunk]:
                return (known if mark == self.marks[step.chunk] else known.caught_up(files)), mark
            return buffer.caught_up(files), mark

        claimed = (step for step in steps.values() if step.state == CLAIMED)
        flushing = [step for step in claimed if (step.chunk, step.current_attempt.buffer) in segments]
        read = dict(zip((step.chunk for step in flushing), side_by_side(read_buffer, flushing), strict=True))
        buffers, marks = {chunk: read[chunk][0] for chunk in read}, {chunk: read[chunk][1] for chunk in read}
        flags = layout.parse_space_flag(names), layout.COPIED in names
        is_same = not moved and marks == self.marks and flags == (self.no_space, self.is_copied)
        if is_same and submission is self.submission:
            return self  # with all that it has worked out
        return Run(submission, steps, buffers, marks, *flags)

    @cached_property
    def claimed(self) -> list[Step]:
        return [step for step in self.steps.values() if step.state == CLAIMED]

    @cached_property
    def result_files(self) -> tuple[ResultFile, ...]:
        settled = [result_file for step in self.steps.values() for result_file in step.result_files]
        flushed = [result_file for buffer in self.buffers.values() if (result_file := buffer.result_file)]
        owned, map_plans = self.submission.owned, self.submission.map_plans
        is_intact = len(owned) == sum(len(map_plan.jobs) for map_plan in map_plans)
        return (*settled, *flushed) if is_intact else result_files_within(settled + flushed, owned)

    @cached_property
    def unrecorded(self) -> IdSet:
        return self.submission.owned - jobs_of(self.result_files)

    @cached_property
    def maybe_started(self) -> IdSet:
        """Jobs that run_once keeps from running again, other than the done ones."""
        if not self.submission.options.run_once:
            return IdSet()
        maybe_started = IdSet.union(step.maybe_started for step in self.steps.values()) & self.unrecorded
        return maybe_started | IdSet.union(result_file.failed for result_file in self.result_files)

    @cached_property
    def offered(self) -> list[Step]:
        """The chunks that were split off, and that nobody has claimed yet."""
        return [tail for step in self.steps.values() for tail in step.offered() if tail.chunk not in self.steps]

    @cached_property
    def open_chunks(self) -> int:
        steps = self.steps.values()
        begun = sum(step.joined for step in steps if step.chunk == step.planned_chunk)
        return self.submission.chunks - begun + len(self.offered) + sum(step.state == OPEN for step in steps)

    def room(self, state: State) -> int:
        """How many more processes could be given work now, if the holders of chunks split them."""
        left = self.left(state)
        claimed = [jobs for step in self.claimed if (jobs := step.jobs & left)]
        return min(self.open_chunks, len(left)) if state.is_format_1(self.submission.id) else len(left) - len(claimed)

    def left(self, state: State) -> IdSet:
        """What its workers still have to do."""
        return self.unrecorded - self.maybe_started - noted(state.cancelled)


@immutable
class Snapshot:
    state: State
    runs: dict[str, Run]
    workerless: tuple[Note, ...] = ()  # jobs of open submissions whose workers are lost; files alone can't tell

    def with_workerless(self, notes: list[Note]) -> "Snapshot":
        return replace(self, workerless=tuple(notes)) if notes or self.workerless else self

    @cached_property
    def jobs(self) -> IdSet:
        return self.state.jobs

    @cached_property
    def result_files(self) -> tuple[ResultFile, ...]:
        return self.state.result_files + tuple(
            result_file for run in self.runs.values() for result_file in run.result_files
        )

    @cached_property
    def done(self) -> IdSet:
        return union_of(self.result_files, "done")

    @cached_property
    def failed(self) -> IdSet:
        return union_of(self.result_files, "failed")

    @cached_property
    def maybe_started(self) -> IdSet:
        return IdSet.union([self.state.maybe_started, *(run.maybe_started for run in self.runs.values())])

    @cached_property
    def cancellations(self) -> tuple[Note, ...]:
        return self.state.cancelled and notes_without(self.state.cancelled, self.done | self.failed)

    @cached_property
    def losses(self) -> tuple[Note, ...]:
        maybe_started = IdSet.union(run.maybe_started & run.unrecorded for run in self.runs.values())
        notes = (*self.state.lost, Note(maybe_started, MAYBE_STARTED), *notes_without(self.workerless, maybe_started))
        return notes_without(notes, self.cancelled)

    @cached_property
    def cancelled(self) -> IdSet:
        return noted(self.cancellations)

    @cached_property
    def lost(self) -> IdSet:
        return noted(self.losses)

    @cached_property
    def pending(self) -> IdSet:
        """Queued or running."""
        return IdSet.union(run.unrecorded for run in self.runs.values()) - self.cancelled - self.lost

    @cached_property
    def running(self) -> IdSet:
        """The next call of each claimed chunk, as of its last flush. The rest of the chunk is queued behind it."""
        calls = []
        for run in self.runs.values():
            left = run.unrecorded & self.pending
            options, plans = run.submission.options, run.submission.map_plans
            at_once = [(plan.jobs, max(plan.version.batch, options.concurrency_for(plan.version))) for plan in plans]
            for step in run.claimed:
                if jobs := step.jobs & left:
                    rows = next((count for planned, count in at_once if count > 1 and jobs.start in planned), 1)
                    calls.append(jobs.slice(0, min(rows, len(jobs))))
        return IdSet.union(calls)

    @cached_property
    def queued(self) -> IdSet:
        return self.pending - self.running

    @cached_property
    def new(self) -> IdSet:
        return self.jobs - self.done - self.failed - self.pending - self.lost - self.cancelled

    @cached_property
    def outdated(self) -> IdSet:
        """The done jobs that were kept through a change."""
        current = {number: map_.version for number, map_ in self.state.maps.items() if len(map_.versions) > 1}
        result_files = self.result_files if current else ()
        of_other_code = (each.done for each in result_files if current.get(each.map, each.version) != each.version)
        return IdSet.union([self.state.kept_jobs & self.done, *of_other_code])

    @cached_property
    def with_sources(self) -> IdSet:
        return union_of(self.result_files, "with_sources")

    def rounds_of(self, pool: str) -> list[Run]:
        """The oldest first."""
        return [run for run in self.runs.values() if run.submission.is_round and run.submission.pool == pool]

    def runs_with(self, jobs: IdSet | None) -> list[Run]:
        """Those that still have some of these jobs to run, or any at all."""
        unfinished = [run for run in self.runs.values() if run.left(self.state)]
        return [run for run in unfinished if jobs is None or run.left(self.state) & jobs]

    def in_state(self, state: str) -> IdSet:
        ids: IdSet = getattr(self, state)
        return ids

    def files_with_results_of(self, jobs: IdSet) -> list[ResultFile]:
        """It searches from the newest, so that reading the last of many rounds costs no more than the first did."""
        found, missing = [], len(jobs & self.done)
        for result_file in reversed(self.result_files):
            if not missing:
                break
            if here := result_file.done & jobs:
                found.append(result_file)
                missing -= len(here)
        return found[::-1]

    def by_version(self, map_number: int) -> dict[str, IdSet]:
        """A map's done, queued and running jobs, by the version of the code that ran or will run them."""
        found: dict[str, list[IdSet]] = {}
        for result_file in self.result_files:
            if result_file.map == map_number:
                found.setdefault(result_file.version, []).append(result_file.done)
        for run in self.runs.values():
            for map_plan in run.submission.map_plans:
                if map_plan.map == map_number:
                    found.setdefault(map_plan.version.id, []).append(map_plan.jobs & run.unrecorded & self.pending)
        return {version: jobs for version, sets in found.items() if (jobs := IdSet.union(sets))}

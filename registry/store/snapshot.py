"""The state of every job, as the files tell it at one moment."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from registry.store import layout
from registry.store.buffer import Buffer
from registry.store.files import Files, side_by_side
from registry.store.ids import IdSet
from registry.store.model import Note, Piece, Submission, jobs_of, noted, notes_without, pieces_within
from registry.store.state import State
from registry.store.steps import HELD, SEALED, Step, Steps

STATES = ("new", "queued", "running", "done", "failed", "lost", "cancelled")
SPENT = "its call may have started under run_once, so only reset() lets it run again"


@dataclass(frozen=True)
class Run:
    """The chunks of one open submission."""

    submission: Submission
    steps: dict[int, Step] = field(default_factory=dict)  # the latest of each chunk that has one
    buffers: dict[int, Buffer] = field(default_factory=dict)  # of held chunks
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
                is_one_file = files.folder or "copied" in names
                mark = files.size(buffer.path) if is_one_file else segments[step.chunk, step.number]
            if known and known.path == buffer.path and mark >= self.marks[step.chunk]:
                return (known if mark == self.marks[step.chunk] else known.caught_up(files)), mark
            return buffer.caught_up(files), mark

        flushing = [step for step in steps.values() if step.state == HELD and (step.chunk, step.number) in segments]
        read = dict(zip((step.chunk for step in flushing), side_by_side(read_buffer, flushing), strict=True))
        buffers, marks = {chunk: read[chunk][0] for chunk in read}, {chunk: read[chunk][1] for chunk in read}
        no_space = layout.parse_space_flag(names)
        if not moved and submission is self.submission and (marks, no_space) == (self.marks, self.no_space):
            return self  # with all that it has worked out
        return Run(submission, steps, buffers, marks, no_space, "copied" in names)

    @cached_property
    def held(self) -> list[Step]:
        return [step for step in self.steps.values() if step.state == HELD]

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        settled = [piece for step in self.steps.values() for piece in step.pieces]
        flushed = [piece for buffer in self.buffers.values() if (piece := buffer.piece)]
        owned, shares = self.submission.owned, self.submission.shares
        is_intact = len(owned) == sum(len(share.jobs) for share in shares)
        return (*settled, *flushed) if is_intact else pieces_within(settled + flushed, owned)

    @cached_property
    def unrecorded(self) -> IdSet:
        return self.submission.owned - jobs_of(self.pieces)

    @cached_property
    def spent(self) -> IdSet:
        """Jobs that run_once keeps from running again, other than the done ones."""
        if not self.submission.options.run_once:
            return IdSet()
        spent = IdSet.union(step.spent for step in self.steps.values()) & self.unrecorded
        return spent | IdSet.union(piece.failed for piece in self.pieces)

    @property
    def open_chunks(self) -> int:
        return self.submission.chunks - sum(step.state in (HELD, SEALED) for step in self.steps.values())

    def left(self, state: State) -> IdSet:
        """What its workers still have to do."""
        return self.unrecorded - self.spent - noted(state.cancelled)


@dataclass(frozen=True)
class Snapshot:
    state: State
    runs: dict[str, Run]
    stranded: tuple[Note, ...] = ()  # jobs of open submissions whose workers are lost; files alone can't tell

    def with_stranded(self, notes: list[Note]) -> "Snapshot":
        return replace(self, stranded=tuple(notes)) if notes else self

    @cached_property
    def jobs(self) -> IdSet:
        return self.state.jobs

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return self.state.pieces + tuple(piece for run in self.runs.values() for piece in run.pieces)

    @cached_property
    def done(self) -> IdSet:
        return IdSet.union(piece.done for piece in self.pieces)

    @cached_property
    def failed(self) -> IdSet:
        return IdSet.union(piece.failed for piece in self.pieces)

    @cached_property
    def spent(self) -> IdSet:
        return IdSet.union([self.state.spent, *(run.spent for run in self.runs.values())])

    @cached_property
    def cancellations(self) -> tuple[Note, ...]:
        return self.state.cancelled and notes_without(self.state.cancelled, self.done | self.failed)

    @cached_property
    def losses(self) -> tuple[Note, ...]:
        spent = IdSet.union(run.spent & run.unrecorded for run in self.runs.values())
        notes = (*self.state.lost, Note(spent, SPENT), *notes_without(self.stranded, spent))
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
        held = (IdSet.union(step.jobs for step in run.held) & run.unrecorded for run in self.runs.values())
        return IdSet.union(held) & self.pending

    @cached_property
    def queued(self) -> IdSet:
        return self.pending - self.running

    @cached_property
    def new(self) -> IdSet:
        return self.jobs - self.done - self.failed - self.pending - self.lost - self.cancelled

    def in_state(self, state: str) -> IdSet:
        ids: IdSet = getattr(self, state)
        return ids

    def by_version(self, map_number: int) -> dict[str, IdSet]:
        """A map's done, queued and running jobs, by the version of the code that ran or will run them."""
        found: dict[str, list[IdSet]] = {}
        for piece in self.pieces:
            if piece.map == map_number:
                found.setdefault(piece.version, []).append(piece.done)
        for run in self.runs.values():
            for share in run.submission.shares:
                if share.map == map_number:
                    found.setdefault(share.version.id, []).append(share.jobs & run.unrecorded & self.pending)
        return {version: jobs for version, sets in found.items() if (jobs := IdSet.union(sets))}

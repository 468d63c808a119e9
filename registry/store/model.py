"""The things that the log and the runs speak of. Their fields are the format: see docs/format.md."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from registry.store.files import FileRef
from registry.store.ids import NO_IDS, IdSet


@dataclass(frozen=True)
class Axis:
    """Rows of arguments: the integers `start`, `start + step`, ... if there are no files."""

    rows: int
    columns: tuple[str, ...]
    start: int = 0
    step: int = 1
    files: tuple[FileRef, ...] = ()
    file_rows: tuple[int, ...] = ()
    heavy: tuple[str, ...] = ()  # columns too large to repeat beside the results
    row_bytes: int = 8
    objects: tuple[str, ...] = ()


@dataclass(frozen=True)
class Part:
    """Jobs `first` to `first + count`: every combination of the axes' rows, the last axis fastest."""

    first: int
    count: int
    axes: tuple[Axis, ...]

    @property
    def jobs(self) -> IdSet:
        return IdSet.span(self.first, self.first + self.count)

    @property
    def columns(self) -> list[str]:
        return [column for axis in self.axes for column in axis.columns]

    def strides(self) -> list[int]:
        strides = [1]
        for axis in self.axes[:0:-1]:
            strides.insert(0, strides[0] * axis.rows)
        return strides


@dataclass(frozen=True)
class Version:
    """How a map's jobs are called. Versions with one id compute the same."""

    id: str
    parts: dict[str, str]  # a digest of each thing that the code is made of, by a label for people
    stamp: str
    code: dict[str, Any]
    call: str  # "positional", "keyword" or "group"
    arguments: tuple[str, ...]
    seed: int | None = None
    seed_by: list[str] | None = None


@dataclass(frozen=True)
class Input:
    """The jobs that one input to `map` named. They are in ascending order unless `order` lists them."""

    jobs: IdSet
    order: FileRef | None = None


@dataclass(frozen=True)
class GroupIndex:
    """Where the rows of these jobs' groups are."""

    jobs: IdSet
    index: FileRef
    files: tuple[FileRef, ...]


@dataclass(frozen=True)
class Map:
    number: int
    name: str
    arguments: tuple[str, ...]
    version: str = ""
    versions: dict[str, Version] = field(default_factory=dict)
    jobs: IdSet = NO_IDS
    parts: tuple[Part, ...] = ()
    inputs: dict[str, Input] = field(default_factory=dict)
    groups: tuple[GroupIndex, ...] = ()


@dataclass(frozen=True)
class Piece:
    """A file of outcomes. Of its `rows` records, those of `done` and `failed` count."""

    map: int
    version: str
    origin: str  # no job has two records in the pieces of one origin
    file: FileRef
    frames: int = 0  # of a buffer, the frames that count; 0 for Parquet
    rows: int = 0
    done: IdSet = NO_IDS
    failed: IdSet = NO_IDS
    columns: dict[str, bool] = field(default_factory=dict)  # true where every done job has a value
    objects: tuple[str, ...] = ()
    host: str | None = None  # these two are columns instead, in a file that mixes chunks
    chunk: int | None = None
    seconds: float = 0.0
    started: float = 0.0
    ended: float = 0.0
    memory: int = 0

    @property
    def jobs(self) -> IdSet:
        return self.done | self.failed

    @property
    def is_whole(self) -> bool:
        return len(self.done) + len(self.failed) == self.rows

    def within(self, jobs: IdSet) -> "Piece":
        done, failed = self.done & jobs, self.failed & jobs
        return self if done == self.done and failed == self.failed else replace(self, done=done, failed=failed)

    def followed_by(self, later: "Piece") -> "Piece":
        """The sum of two pieces, with the file of the first."""
        columns = {
            name: all(piece.columns.get(name, False) for piece in (self, later) if piece.done)
            for name in self.columns | later.columns
        }
        return replace(
            self,
            rows=self.rows + later.rows,
            done=self.done | later.done,
            failed=self.failed | later.failed,
            columns=columns,
            objects=tuple(dict.fromkeys(self.objects + later.objects)),
            seconds=self.seconds + later.seconds,
            started=min(self.started or later.started, later.started or self.started),
            ended=max(self.ended, later.ended),
            memory=max(self.memory, later.memory),
        )


def pieces_within(pieces: Iterable[Piece], jobs: IdSet) -> tuple[Piece, ...]:
    return tuple(kept for piece in pieces if (kept := piece.within(jobs)).done or kept.failed)


def jobs_of(pieces: Iterable[Piece]) -> IdSet:
    return IdSet.union(ids for piece in pieces for ids in (piece.done, piece.failed))


@dataclass(frozen=True)
class Share:
    """One map's jobs in a submission: slices of `size`, or else equal ones, or the ids in `file` cut at `bounds`."""

    map: int
    version: Version
    jobs: IdSet
    chunks: int
    size: int = 0
    bounds: tuple[int, ...] = ()
    file: FileRef | None = None


@dataclass(frozen=True)
class Launch:
    """One call to a backend. `ids` is None until the driver has recorded its answer."""

    count: int
    time: float
    driver: dict[str, Any]
    left: int  # unfinished jobs at that time
    barren: int = 0  # launches in a row, before this one, that brought no progress
    advances: int = 0  # progress that finishes no job: a checkpoint, or a guilty call found
    rungs: dict[str, int] = field(default_factory=dict)
    ids: list[str] | None = None
    refusal: str = ""


@dataclass(frozen=True)
class Options:
    resources: dict[str, Any] = field(default_factory=dict)
    call_timeout: float | None = None
    retries: int = 0
    crash_limit: int = 3
    max_failures: int | None = None
    run_once: bool = False
    recycle_calls: int | None = None
    recycle_memory: int | None = None
    recycle_slowdown: float | None = None
    flush_interval: float = 60.0
    lost_after: float = 90.0
    launch_limit: int = 3
    logs: bool = True


@dataclass(frozen=True)
class Submission:
    id: str
    root: str  # where the registry was; anywhere else is a copy, whose workers are not ours
    backend: dict[str, Any]
    options: Options
    shares: tuple[Share, ...]
    launches: tuple[Launch, ...]
    owned: IdSet

    @property
    def name(self) -> str:
        """What the scheduler knows its workers by."""
        return f"batchreg-{self.id}"

    @property
    def chunks(self) -> int:
        return sum(share.chunks for share in self.shares)


@dataclass(frozen=True)
class Note:
    """Something that holds for these jobs: why they are lost or cancelled, or the commit that reset them."""

    jobs: IdSet
    reason: str = ""
    commit: int = 0


def notes_without(notes: Iterable[Note], jobs: IdSet) -> tuple[Note, ...]:
    return tuple(replace(note, jobs=left) for note in notes if (left := note.jobs - jobs))


def noted(notes: Iterable[Note]) -> IdSet:
    return IdSet.union(note.jobs for note in notes)

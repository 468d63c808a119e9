"""A map, as the log holds it. The fields are the format: see docs/format.md."""

from bisect import bisect_left, bisect_right
from dataclasses import field
from typing import Any

from registry.base.immutable import immutable
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.notes import Note
from registry.store.storage.files import FileRef

LONG_AXIS = 8192  # rows


@immutable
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
    stored_as: tuple[str, ...] = ()  # the name of each column in the files, once an argument has been renamed
    grouping: tuple[str, ...] = ()  # of a long axis: the columns with few distinct values, which queries group by

    @property
    def renamed(self) -> dict[str, str]:
        """The present names of columns, by those in the files."""
        return {old: new for old, new in zip(self.stored_as, self.columns, strict=False) if old != new}


@immutable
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


@immutable
class Value:
    """One value of an argument."""

    axis: Axis  # of one row
    digest: str  # of that axis, as an input
    mark: str  # of what the value would add to a seed


@immutable
class AddedArgument:
    """One that a map has gained, with the values that its old jobs took. Seeds leave it out where it has those."""

    name: str
    values: tuple[Value, ...]
    by_version: dict[str, int] = field(default_factory=dict)  # which of them each version of the code called with


@immutable
class Shape:
    """How a map's arguments have changed."""

    added: tuple[AddedArgument, ...] = ()
    first_names: dict[str, str] = field(
        default_factory=dict
    )  # which seeds go by; by the present ones, where they differ
    former_names: tuple[str, ...] = ()  # records may hold another argument's values under these

    def first_name(self, name: str) -> str:
        return self.first_names.get(name, name)


@immutable
class Version:
    """How a map's jobs are called. Versions with one id compute the same."""

    id: str
    # a digest of each thing that the results depend on, by a label for people
    dependencies: dict[str, str] = field(metadata={"key": "parts"})
    stamp: str
    code: dict[str, Any]
    call: str  # "positional", "keyword" or "group"
    arguments: tuple[str, ...]
    seed: int | None = None
    seed_by: list[str] | None = None
    batch: int = 0  # the most rows in one call: 0 for single calls, and -1 to size batches by time and memory
    for_executor: bool = False  # results keep the types of NumPy's scalars, and none waits for a later call
    # libraries, variables and the orders of dicts, by a label. None in a version from before those were known.
    sources: dict[str, str] | None = None
    ignored: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()  # what the code calls `arguments`, if they have been renamed since
    shape: Shape | None = None  # of its map; only in a plan

    @property
    def is_async(self) -> bool:
        return "async" in self.code

    @property
    def objects(self) -> list[str]:
        return list(self.code.get("objects", ()))


@immutable
class Input:
    """The jobs that one input to `map` named. They are in ascending order unless `order` lists them."""

    jobs: IdSet
    order: FileRef | None = None


@immutable
class GroupIndex:
    """Where the rows of these jobs' groups are."""

    jobs: IdSet
    index: FileRef
    files: tuple[FileRef, ...]
    objects: tuple[str, ...] = ()


@immutable
class Description:
    """The arguments of these jobs once more, with the fields that their own parts lack."""

    jobs: IdSet
    axes: tuple[Axis, ...]


@immutable
class Tracked:
    """The arguments that hold paths, and a file that says what each path held."""

    arguments: tuple[str, ...]
    index: FileRef
    const: tuple[str, ...] = ()  # the paths that all jobs have


@immutable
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
    descriptions: tuple[Description, ...] = ()
    tracked: Tracked | None = None
    aside: IdSet = NO_IDS  # the jobs whose rows were replaced; they are not among `jobs`
    shape: Shape = field(default_factory=Shape)
    former_names: tuple[str, ...] = ()  # of the map itself
    tells_order: bool = False  # whether a dict in another order makes another row
    origins: dict[str, IdSet] = field(default_factory=dict)  # the jobs that each parameter file gave; "" is all else
    seen: FileRef | None = None  # what the last `map` found, in files that were no longer as the calls had seen them
    replacements: tuple[Note, ...] = ()  # for each job, the last commit that found its data changed and did not keep it

    @property
    def all_jobs(self) -> IdSet:
        return self.jobs | self.aside

    def parts_around(self, jobs: IdSet) -> tuple[Part, ...]:
        """From the one with the first of these jobs to the one with the last. Parts are in the order of their ids."""
        if not jobs:
            return ()
        start = bisect_right(self.parts, jobs.start, key=lambda part: part.first + part.count)
        return self.parts[start : bisect_left(self.parts, jobs.stop, key=lambda part: part.first)]

"""Results that were set aside, or kept through a change. The fields are the format: see docs/format.md."""

from collections.abc import Iterable
from dataclasses import replace

from registry.base.immutable import immutable
from registry.store.format.ids import IdSet
from registry.store.format.maps import GroupIndex, Tracked
from registry.store.format.notes import Note, notes_without
from registry.store.format.result_files import ResultFile, jobs_of, result_files_within


@immutable
class Basis:
    """The sources that the log holds for a whole map. A result's file tells its code, and the files that it used."""

    groups: tuple[GroupIndex, ...] = ()  # only their digests are needed, so they name no rows
    tracked: Tracked | None = None
    const: str = ""  # the digests of a stage's const tables


@immutable
class Kept:
    """Jobs that stay as they are, although their data has changed."""

    jobs: IdSet
    basis: Basis | None  # what their results were made from, if that is known


@immutable
class Shelf:
    """Results that count again once their sources are what they were."""

    id: str
    map: int
    result_files: tuple[ResultFile, ...]  # of done jobs only
    epochs: tuple[Note, ...]  # of their folders; 0 where none is given
    basis: Basis | None  # without one, they never come back

    @property
    def jobs(self) -> IdSet:
        return jobs_of(self.result_files)

    def epoch(self, job_id: int) -> int:
        return next((note.commit for note in self.epochs if job_id in note.jobs), 0)


@immutable
class Revived:
    shelf: str
    jobs: IdSet


def shelves_without(shelves: Iterable[Shelf], jobs: IdSet) -> tuple[Shelf, ...]:
    left = (shelf_without(shelf, jobs) for shelf in shelves)
    return tuple(shelf for shelf in left if shelf.result_files)


def shelf_without(shelf: Shelf, jobs: IdSet) -> Shelf:
    if not jobs & (own := shelf.jobs):
        return shelf
    result_files = result_files_within(shelf.result_files, own - jobs)
    return replace(shelf, result_files=result_files, epochs=notes_without(shelf.epochs, jobs))


def kept_without(kept: Iterable[Kept], jobs: IdSet) -> tuple[Kept, ...]:
    return tuple(replace(each, jobs=left) for each in kept if (left := each.jobs - jobs))

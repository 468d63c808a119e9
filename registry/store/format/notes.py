"""What holds for some jobs, and long lists of such records. The fields are the format: see docs/format.md."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from registry.base.immutable import immutable
from registry.store.format.ids import IdSet

T = TypeVar("T")


class Summed(tuple[T, ...]):
    """A tuple that remembers each `union_of` it, and hands those on when more records are added."""

    @cached_property
    def unions(self) -> dict[str, IdSet]:
        return {}

    def __add__(self, more: tuple[Any, ...]) -> "Summed[T]":
        if not more:
            return self
        both = Summed((*self, *more))
        both.unions.update({field: jobs | union_of(more, field) for field, jobs in list(self.unions.items())})
        return both


def union_of(records: Iterable[Any], field: str) -> IdSet:
    """The jobs in this field of any of the records."""
    unions = records.unions if isinstance(records, Summed) else {}
    if field not in unions:
        unions[field] = IdSet.union(getattr(record, field) for record in records)
    return unions[field]


@immutable
class Note:
    """Something that holds for these jobs: why they are lost or cancelled, or the commit that reset them."""

    jobs: IdSet
    reason: str = ""
    commit: int = 0


def notes_without(notes: Iterable[Note], jobs: IdSet) -> tuple[Note, ...]:
    if isinstance(notes, Summed) and not noted(notes) & jobs:
        return notes
    return tuple(replace(note, jobs=left) for note in notes if (left := note.jobs - jobs))


def noted(notes: Iterable[Note]) -> IdSet:
    return union_of(notes, "jobs")

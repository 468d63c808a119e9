"""Stores the lists of sources that the jobs of one child share."""

from collections.abc import Iterable

from registry.sources.entries import Stretch
from registry.store.storage.objects import Objects


class SourceLists:
    """Each result file names all of a list so far. A new stretch takes in those no longer than it, so they stay few."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._entries: dict[int, list[bytes]] = {}
        self._stored: dict[int, list[tuple[int, int, str]]] = {}  # by list: each stretch's start, end and name

    def extend(self, stretches: Iterable[Stretch]) -> None:
        for stretch in stretches:
            self._entries.setdefault(stretch.list_id, []).extend(stretch.entries)

    def store(self) -> tuple[str, ...]:
        """Returns the names of the objects that hold all the lists."""
        for list_id, entries in self._entries.items():
            stored = self._stored.setdefault(list_id, [])
            start, end = stored[-1][1] if stored else 0, len(entries)
            if start < end:
                while stored and stored[-1][1] - stored[-1][0] <= end - start:
                    start = stored.pop()[0]
                stored.append((start, end, self._objects.put(Stretch(list_id, start, entries[start:]).encode())))
        return tuple(name for stored in self._stored.values() for _, _, name in stored)

    def forget(self) -> None:
        """The child has gone."""
        self._entries.clear()
        self._stored.clear()

"""Numbers an executor's equal calls. The count goes on from one executor of a registry to the next, or each would get
the random draws of the first."""

import heapq
import os
import threading
from collections.abc import Hashable, Sequence

from registry.store.store import Store


class _Count:
    """Of one map, in this process."""

    def __init__(self) -> None:
        self._next: dict[Hashable, int] = {}
        self._given_back: dict[Hashable, list[int]] = {}  # heaps

    def take(self, keys: Sequence[Hashable]) -> list[int]:
        repeats = []
        for key in keys:
            if self._given_back.get(key):
                repeat = heapq.heappop(self._given_back[key])
            else:
                repeat = self._next.get(key, 0)
                self._next[key] = repeat + 1
            repeats.append(repeat)
        return repeats

    def give_back(self, keys: Sequence[Hashable], repeats: Sequence[int]) -> None:
        for key, repeat in zip(keys, repeats, strict=True):
            heapq.heappush(self._given_back.setdefault(key, []), repeat)


_counts: dict[tuple[Hashable, str], _Count] = {}  # by the registry and the map's name
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Repeats:
    """Those that one executor has taken."""

    def __init__(self, store: Store) -> None:
        self._registry = store.files.url, store.id
        self._taken: list[tuple[_Count, Sequence[Hashable], Sequence[int]]] = []
        self._is_given_back = False

    def take(self, map_name: str, keys: Sequence[Hashable]) -> Sequence[int]:
        """For each call, the lowest number that no equal call has."""
        with _lock:
            count = _counts.setdefault((self._registry, map_name), _Count())
            repeats = count.take(keys)
            self._taken.append((count, keys, repeats))
        if self._is_given_back:  # Ctrl-C came in the middle of a round
            self.give_back()
        return repeats

    def give_back(self) -> None:
        """So that the next executor resumes where this one was stopped."""
        with _lock:
            self._is_given_back = True
            while self._taken:
                count, keys, repeats = self._taken.pop()
                count.give_back(keys, repeats)

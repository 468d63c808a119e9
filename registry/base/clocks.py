"""Telling how old something is that another host has stamped, when its clock may be wrong."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from registry.base.caches import BoundedCache

MOST_SKEW = 1800  # seconds between two hosts' clocks that change no decision


class _Sighting(NamedTuple):
    stamp: float
    since: float  # on our monotonic clock, as is the next
    read_at: float


class Silences:
    """How long stamps, such as the times in heartbeats, have stayed the same, by our own clock."""

    def __init__(self) -> None:
        self._seen = BoundedCache[Hashable, _Sighting](1 << 17)
        self._stalls: deque[tuple[float, float]] = deque(maxlen=16)  # when each ended, and how long it took
        self._lock = threading.Lock()

    def note_operation(self, began: float) -> None:
        """An outage of the storage silences everyone alike, and shows as a file operation that stalls."""
        now = time.monotonic()
        if now - began > 1:
            self._stalls.append((now, now - began))

    def seconds(self, key: Hashable, stamp: float, *, is_trusted: bool, patience: float) -> float:
        """Since `stamp`, which was just read, was written; or since the last stall that matters for this `patience`.

        Of a stamp that we see for the first time, only its own word tells. That `is_trusted` if it was written on this
        machine, or if believing it can do no harm.
        """
        now, age = time.monotonic(), time.time() - stamp
        with self._lock:
            last = self._seen.get(key)
            if last is None:
                since = now - max(0, age if is_trusted else age - MOST_SKEW)
            elif last.stamp == stamp:
                since = min(last.since, now - age) if is_trusted else last.since
            else:  # it was written since we last looked, whatever it says
                since = now - age if last.read_at <= now - age <= now else now
            self._seen[key] = _Sighting(stamp, since, now)
        resumed = [ended for ended, seconds in list(self._stalls) if seconds > patience / 3]
        return now - max([since, *resumed])


def await_file_tick(changed_ns: int, seen_at: float) -> None:
    """Until a new write to a file would give it another time than it had at `seen_at`, on our monotonic clock."""
    if abs(time.time() - changed_ns / 1e9) < MOST_SKEW:
        tick = 0.02 if changed_ns % 10**9 else 2
        time.sleep(max(0, seen_at + tick - time.monotonic()))

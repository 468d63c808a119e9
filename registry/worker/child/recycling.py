"""When a child should make way for a fresh one."""

import math
import os
import resource
import sys
from collections import deque

from registry.base import process
from registry.worker.messages import Setup

_SAMPLES = 7  # the median of these tells a slower process from one slow call
_SAMPLE_SECONDS = 0.005


class Recycler:
    def __init__(self, setup: Setup) -> None:
        self.calls_left: float = setup.options.recycle_calls or math.inf
        self._ceiling, self._limit = setup.options.recycle_memory, setup.memory_limit
        self._slowdown = setup.options.recycle_slowdown
        self._unsent = self._growth = 0
        self._fresh = self._seconds = 0.0
        self._calls = 0
        self._samples: deque[float] = deque(maxlen=_SAMPLES)

    def is_due(self, calls: int, seconds: float) -> bool:
        """After each burst."""
        self.calls_left -= calls
        return bool(
            self.calls_left <= 0
            or ((self._ceiling or self._limit) and self._is_large())
            or (self._slowdown and self._is_slow(calls, seconds, self._slowdown))
        )

    def _is_large(self) -> bool:
        resident, private = process.memory(os.getpid()) if sys.platform == "linux" else (peak_memory(),) * 2
        self._growth = max(self._growth, private - self._unsent) if self._unsent else 0
        self._unsent = private
        return resident > (self._ceiling or math.inf) or private + self._growth > 0.8 * (self._limit or math.inf)

    def _is_slow(self, calls: int, seconds: float, factor: float) -> bool:
        self._calls, self._seconds = self._calls + calls, self._seconds + seconds
        if self._seconds < _SAMPLE_SECONDS:
            return False
        self._samples.append(self._seconds / self._calls)
        self._calls, self._seconds = 0, 0.0
        if len(self._samples) < _SAMPLES:
            return False
        median = sorted(self._samples)[_SAMPLES // 2]
        self._fresh = self._fresh or median
        return median > factor * self._fresh


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

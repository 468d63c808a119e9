"""How many rows the next batch has: as many as time and memory allow, or half of a batch that failed.

A batch may fail by ending the child, so what is known about sizes is kept in shared memory, for the next one.
"""

import math
import sys
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from registry.worker.child.recycling import peak_memory
from registry.worker.messages import Setup
from registry.worker.shared_memory import BATCH_DIED, BATCH_SLOTS, SharedMemory

_CODE = 0  # which code the rest is about
_SIZE = 1  # of the next batch, outside a failed one
_LIMIT = 2
_RUNNING = slice(3, 6)  # the batch that was called last: its first job, its last job, and its size
_FAILED = slice(6, 9)  # the same for the failed batch whose halves are being called; its size is 0 if there is none

_FIRST_SIZE = 8
_GROWTH = 4
_SECONDS = 0.2
_MEMORY = 256 << 20


class BatchSizes:
    def __init__(self, setup: Setup, shared: SharedMemory) -> None:
        self._slots = slots = shared.slots[BATCH_SLOTS:]
        asked, code = setup.version.batch, zlib.crc32(f"{setup.version.id} {setup.version.batch}".encode()) + 1
        self._is_fixed = asked > 0
        if slots[_CODE] != code:
            slots[_CODE], slots[_FAILED][2] = code, 0
            slots[_SIZE], slots[_LIMIT] = (
                (min(asked, sys.maxsize),) * 2 if self._is_fixed else (_FIRST_SIZE, sys.maxsize)
            )
        elif shared.slots[BATCH_DIED]:
            self.failed()
        shared.slots[BATCH_DIED] = 0
        self._most_seconds = (setup.options.call_timeout or math.inf) / 4
        self._most_memory = min(_MEMORY, (setup.memory_limit or math.inf) / 4)
        self._before: tuple[int, float] | None = None  # the rows and seconds of the batch before
        self._worthwhile = 1  # the largest size that was seen to cost a row much less than a smaller one
        self._first_peak = self._peak = 0
        self._fitting = math.inf  # rows that fit in the memory

    def load(self, ids: Sequence[int], crashed: Iterable[int]) -> None:
        self._ids = ids
        first, last, size = self._slots[_FAILED]
        if size and any(first <= job_id <= last for job_id in crashed):
            self._found_guilty_row()

    def next(self, start: int) -> int:
        slots, job_id = self._slots, self._ids[start]
        first, last, size = slots[_FAILED]
        usual = min(slots[_SIZE], slots[_LIMIT])
        if not size or job_id > last:
            return usual
        if job_id < first:  # their results went with the child
            return min(usual, bisect_left(self._ids, first) - start)
        return min(_half(size), slots[_LIMIT], bisect_right(self._ids, last) - start)

    def begin(self, start: int, size: int) -> None:
        running = self._slots[_RUNNING]
        running[0], running[1], running[2] = self._ids[start], self._ids[start + size - 1], size

    def failed(self) -> None:
        if self._slots[_RUNNING][2] == 1:
            self._found_guilty_row()
        else:
            self._slots[_FAILED] = self._slots[_RUNNING]

    def limit(self, rows: int) -> None:
        self._slots[_LIMIT] = min(self._slots[_LIMIT], rows)

    def passed(self, seconds: float) -> None:
        slots = self._slots
        (_, job_id, rows), (first, last, size) = slots[_RUNNING], slots[_FAILED]
        if not size or not first <= job_id <= last:
            wanted = max(slots[_SIZE], _GROWTH * rows) if self._is_fixed else self._wanted(rows, seconds)
            slots[_SIZE] = max(1, int(min(wanted, slots[_LIMIT])))
        elif job_id == last:  # both halves have passed, so the fault was in the size
            self.limit(_half(size))
            slots[_FAILED][2] = 0

    def _found_guilty_row(self) -> None:
        # Bad rows often come together, and each costs about twice the batch that it is found in.
        self._slots[_SIZE], self._slots[_FAILED][2] = 1, 0

    def _wanted(self, rows: int, seconds: float) -> float:
        pace, before, self._before = max(seconds / rows, 1e-12), self._before, (rows, seconds)
        wanted = min(_SECONDS / pace, max(self._slots[_SIZE], _GROWTH * rows))
        if seconds > _SECONDS:
            # A function may take long however few rows it gets. Then larger batches are the quicker way.
            has_paid = before is not None and rows > before[0] and pace < 0.75 * before[1] / before[0]
            if has_paid:
                self._worthwhile = max(self._worthwhile, rows)
            if has_paid or before is None:
                wanted = 2 * rows
        # What the first call loads is not for its rows.
        peak = peak_memory()
        if not self._first_peak:
            self._first_peak = peak
        elif peak > self._peak:
            self._fitting = max(rows, rows * self._most_memory / (peak - self._first_peak))
        self._peak = peak
        return min(max(wanted, self._worthwhile), self._most_seconds / pace, self._fitting)


def _half(size: int) -> int:
    return (size + 1) // 2

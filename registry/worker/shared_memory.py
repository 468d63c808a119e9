"""What the three processes of a worker see without a message: some memory, and two scratch files."""

import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from typing import Any

BURST = 4096  # the most calls that are made between two looks at the clock

# The slots of SharedMemory.slots.
CURSOR = 0  # which call of the burst is running
BURST_START = 1  # the burst's position in the task
BURST_NUMBER = 2
IN_BURST = 3
HALT = 4  # the supervisor wants the child back
OUTPUT_CUT = 5  # bytes that the keeper has cut from the middle of the output
BURST_END = 6  # the position that the burst ends before, at the latest
TASK_END = 7  # no burst goes past this position
CALL_ROWS = 8  # how many jobs the running call has: more than one only in a batch
BATCH_DIED = 9  # set by the keeper: the last child ended in a call of several jobs
MAY_COUNT = 10  # set by the keeper: bursts may be counted
COUNTER = 11  # in a counted burst, the address of the number of results in the child's memory; else 0
COUNT_BEFORE = 12  # that number when the burst began
BATCH_SLOTS = 13  # from here on, what one child leaves the next about the sizes of batches

_SLOT_BYTES = 256


class SharedMemory:
    """The child says here which call it is in. The others can end its burst by withdrawing its permit.

    Storing the cursor takes a third of the time of the quickest calls. So a burst of those is *counted* instead: the
    length of its list of results tells the cursor. The keeper reads that from the child's memory if the burst turns
    slow. If the child dies first, no call is blamed, and from then on every cursor is stored.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_BYTES + 1)
        self.slots = memoryview(self._memory)[:_SLOT_BYTES].cast("q")
        # Whether the burst may make another call. Python has no quicker read of shared memory than this truth test.
        self.permit = ctypes.c_bool.from_buffer(self._memory, _SLOT_BYTES)
        self.output = _scratch_file()  # what calls write to stdout and stderr
        self.stack = _scratch_file()  # what the faulthandler writes
        # Guards TASK_END. TMPDIR may be on a file system without locks, so we lock a pipe, which only Linux allows.
        self._lock = os.pipe()[1] if sys.platform == "linux" else self.stack
        self._counted: list[Any] | None = None
        self.begin_task()

    def begin_task(self) -> None:
        """In the supervisor, while the child is idle."""
        slots = self.slots
        slots[HALT], slots[BURST_START], slots[CURSOR], slots[BURST_END], slots[TASK_END] = 0, -1, 0, 0, sys.maxsize

    def begin_burst(self, start: int, size: int, *, is_one_call: bool = False) -> int:
        """In the child. Returns how many of these jobs are still its own to call."""
        slots = self.slots
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        size = max(0, min(size, slots[TASK_END] - start))
        if size:
            slots[CURSOR], slots[BURST_START], slots[BURST_END] = 0, start, start + size
            slots[CALL_ROWS] = size if is_one_call else 1
            slots[BURST_NUMBER] += 1
            self.permit.value = True
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return size

    def begin_counting(self, results: list[Any]) -> None:
        """In the child, for the burst that it has just begun."""
        self._counted, self.slots[COUNT_BEFORE] = results, len(results)
        self.slots[COUNTER] = id(results) + object.__basicsize__

    def end_counting(self, *, has_raised: bool) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        self.slots[CURSOR], self.slots[COUNTER], self._counted = self.cursor - (not has_raised), 0, None
        fcntl.lockf(self._lock, fcntl.LOCK_UN)

    @property
    def cursor(self) -> int:
        """In the child."""
        return self.slots[CURSOR] if self._counted is None else len(self._counted) - self.slots[COUNT_BEFORE]

    def stop_burst(self, childs_memory: int | None) -> None:
        """In the keeper: the running call is the burst's last, so its cursor need be stored only once."""
        slots = self.slots
        if childs_memory is None or not slots[COUNTER]:
            return self.withdraw_permit()
        with suppress(OSError):  # the child is ending the burst, or has died
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                self.withdraw_permit()
                if (address := slots[COUNTER]) and (data := os.pread(childs_memory, 8, address)):
                    count = int.from_bytes(data, sys.byteorder) - slots[COUNT_BEFORE]
                    slots[CURSOR], slots[COUNTER] = min(count, slots[BURST_END] - slots[BURST_START] - 1), 0
            finally:
                fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def shorten_task(self, keep: int) -> int:
        """In the supervisor: end the task after `keep` jobs, or as soon after as can be. Returns where it now ends.

        The child has begun no job from there on, and never will.
        """
        slots = self.slots
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a suspended child must not hold us up
        except OSError:
            return slots[TASK_END]
        self.withdraw_permit()
        fcntl.lockf(self._lock, fcntl.LOCK_EX)  # only so that the cursor is read after that write is seen
        # The child may have seen its permit once more, and not yet moved its cursor.
        calls = BURST if slots[COUNTER] else slots[CURSOR] + 2
        begun = min(slots[BURST_END], slots[BURST_START] + calls * slots[CALL_ROWS])
        end = slots[TASK_END] = min(slots[TASK_END], max(keep, begun))
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return end

    def withdraw_permit(self) -> None:
        self.permit.value = False

    @property
    def position(self) -> int | None:
        return self.slots[BURST_START] + self.slots[CURSOR] if self.slots[IN_BURST] else None


def _scratch_file() -> int:
    descriptor, path = tempfile.mkstemp(prefix="batchreg-")
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor

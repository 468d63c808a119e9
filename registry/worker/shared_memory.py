"""What the three processes of a worker see without a message: some memory, and two scratch files."""

import ctypes
import fcntl
import mmap
import os
import sys
import tempfile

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
BATCH_SLOTS = 10  # from here on, what one child leaves the next about the sizes of batches

_SLOT_BYTES = 256
_TRAY_BYTES = 6 << 20


class SharedMemory:
    """The child says here which call it is in. The others can end its burst by withdrawing its permit."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_BYTES + 1)
        self.slots = memoryview(self._memory)[:_SLOT_BYTES].cast("q")
        # Whether the burst may make another call. Python has no quicker read of shared memory than this truth test.
        self.permit = ctypes.c_bool.from_buffer(self._memory, _SLOT_BYTES)
        self.tasks, self.outcomes = (memoryview(mmap.mmap(-1, _TRAY_BYTES)) for _ in range(2))  # trays of a Channel
        self.output = scratch_file()  # what calls write to stdout and stderr
        self.stack = scratch_file()  # what the faulthandler writes
        # Guards TASK_END. TMPDIR may be on a file system without locks, so we lock a pipe, which only Linux allows.
        self._lock = os.pipe()[1] if sys.platform == "linux" else self.stack
        self.begin_task()

    def begin_task(self) -> None:
        """In the supervisor, while the child is idle."""
        slots = self.slots
        slots[HALT] = 0
        slots[BURST_START], slots[CURSOR], slots[BURST_END] = -1, 0, 0
        slots[TASK_END] = sys.maxsize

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
        calls = slots[CURSOR] + 2
        begun = min(slots[BURST_END], slots[BURST_START] + calls * slots[CALL_ROWS])
        end = slots[TASK_END] = min(slots[TASK_END], max(keep, begun))
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        return end

    def withdraw_permit(self) -> None:
        self.permit.value = False

    @property
    def position(self) -> int | None:
        return self.slots[BURST_START] + self.slots[CURSOR] if self.slots[IN_BURST] else None


def scratch_file() -> int:
    descriptor, path = tempfile.mkstemp(prefix="batchreg-")
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor

"""What calls print. It goes to a scratch file, which is looked at once a burst and not once a call."""

import ctypes
import io
import os
import sys
from contextlib import suppress
from typing import Any

from registry.base import secrets
from registry.worker.shared_memory import OUTPUT_CUT, SharedMemory

KEPT = 32 << 10  # bytes of a call's log, at each end
_KEPT_SHARED = 1 << 10  # the same for a log that a whole burst shares
_SCRATCH_LIMIT = 16 << 20
_LINE_BUFFERED = 1


class CapturedOutput:
    """In the child."""

    def __init__(self, shared: SharedMemory, *, enabled: bool) -> None:
        self._shared, self._enabled = shared, enabled
        self._pid = os.getpid()
        self.is_captured = False  # until it is, what is printed goes straight to the worker's own log
        self.was_native = False  # whether what was last collected began outside Python's streams
        self._mark: int | None = None  # how much there was when Python first wrote in this burst
        sys.stdin, sys.stdout, sys.stderr = (
            _Text(_Stream(descriptor, self), "utf-8", "backslashreplace", write_through=True) for descriptor in range(3)
        )
        with suppress(ValueError):  # C would hold back what it prints to a file, until some later call
            libc = ctypes.CDLL(None)
            stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
            libc.setvbuf(stdout, None, _LINE_BUFFERED, ctypes.c_size_t(0))

    @property
    def has_printed(self) -> bool:
        """Whether the running call has written to Python's streams."""
        return self._mark is not None

    def capture(self) -> None:
        target = self._shared.output if self._enabled else os.open(os.devnull, os.O_WRONLY)
        os.dup2(target, 1)
        os.dup2(target, 2)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.is_captured = True
        self._mark = None

    def before_write(self) -> None:
        if self._mark is None and self._enabled and os.getpid() == self._pid:
            self._mark = _size(self._shared)
            self._shared.withdraw_permit()  # so the call that prints is the last of its burst

    def collect(self, calls: int) -> tuple[bytes, bytes]:
        """After a burst: native output that any of its calls may have written, and the last call's own."""
        mark, self._mark = self._mark, None
        if not self._enabled or not (size := _size(self._shared)):
            return b"", b""
        self.was_native = mark != 0
        split = 0 if calls == 1 else size if mark is None else mark
        shared = _read(self._shared, 0, split, _KEPT_SHARED)
        note = b"[written by one of %d quick calls, of which this was one]\n" % calls
        return shared and note + shared, take_output(self._shared, split)


class _Text(io.TextIOWrapper):
    def detach(self) -> Any:
        return self.buffer  # and stays attached, for the next call


class _Stream(io.RawIOBase):
    """A standard stream that no call can close for those after it."""

    def __init__(self, descriptor: int, output: CapturedOutput) -> None:
        self._descriptor, self._output = descriptor, output
        self.name, self.mode = ("<stdin>", "<stdout>", "<stderr>")[descriptor], "wb" if descriptor else "rb"

    def close(self) -> None:
        pass

    def readable(self) -> bool:
        return not self._descriptor

    def readinto(self, buffer: Any) -> int:
        return os.readv(self._descriptor, [buffer])

    def writable(self) -> bool:
        return bool(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._output.before_write()
        if not self._output.is_captured:
            os.write(self._descriptor, secrets.hide(bytes(data)))
            return memoryview(data).nbytes
        return os.write(self._descriptor, data)


def peek_output(shared: SharedMemory) -> bytes:
    """In the supervisor: what the running call has printed so far."""
    return _read(shared, 0, _size(shared), KEPT)


def take_output(shared: SharedMemory, start: int = 0) -> bytes:
    text = _read(shared, start, _size(shared), KEPT)
    os.ftruncate(shared.output, 0)
    shared.slots[OUTPUT_CUT] = 0
    return text


def bound_output(shared: SharedMemory) -> None:
    """In the keeper: a call that prints without end must not fill the disk."""
    if (size := _size(shared)) > _SCRATCH_LIMIT:
        tail = os.pread(shared.output, 2 * KEPT, size - 2 * KEPT)
        if len(tail) == 2 * KEPT and _size(shared) > size:  # still writing, so its true end is yet to come
            os.ftruncate(shared.output, KEPT)
            os.write(shared.output, tail)
            shared.slots[OUTPUT_CUT] += size - 3 * KEPT


def _size(shared: SharedMemory) -> int:
    return os.lseek(shared.output, 0, os.SEEK_END)


def _read(shared: SharedMemory, start: int, stop: int, kept: int) -> bytes:
    if stop - start <= 2 * kept:
        return secrets.hide(os.pread(shared.output, max(0, stop - start), start))
    note = f"\n[... {stop - start - 2 * kept + shared.slots[OUTPUT_CUT]:,} bytes left out ...]\n".encode()
    head, tail = os.pread(shared.output, kept, start), os.pread(shared.output, kept, stop - kept)
    return note.join(map(secrets.current().hide_in_excerpt, (head, tail)))

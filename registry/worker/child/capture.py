"""What calls print, and which warnings they give. Both are looked at once a burst, and not once a call.

Python remembers which warnings it has shown. It is made to forget, so that each call's are all seen.
"""

import ctypes
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from registry.base import secrets
from registry.base.internals import forget_shown_warnings
from registry.worker import failures
from registry.worker.shared_memory import BURST_END, BURST_START, CALL_ROWS, CURSOR, IN_BURST, OUTPUT_CUT, SharedMemory

KEPT = 32 << 10  # bytes of a call's log, at each end
_KEPT_SHARED = 1 << 10  # the same for a log that a whole burst shares
_SCRATCH_LIMIT = 16 << 20
_LINE_BUFFERED = 1
_MOST = 100  # distinct warnings that are kept for a call
_LONGEST = 2000
_MORE = "Warning: further warnings of this call are left out"
_CRASH_BYTES = 32 << 10


class CapturedOutput:
    """In the child."""

    def __init__(self, shared: SharedMemory, *, enabled: bool) -> None:
        self._shared, self._enabled = shared, enabled
        self._pid = os.getpid()
        self.is_captured = False  # until it is, what is printed goes straight to the worker's own log
        self.was_native = False  # whether what was last collected began outside Python's streams
        self.own_log: Callable[[], Callable[[bytes], None] | None] = lambda: None  # of one among calls in flight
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

    def keeps(self, data: Any) -> bool:
        """Whether this went straight to its call's log."""
        write = self.own_log() if self._enabled and os.getpid() == self._pid else None
        if write:
            write(bytes(data))
        return write is not None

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
        if self._output.keeps(data):
            return memoryview(data).nbytes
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


class CallWarnings:
    def __init__(self, shared: SharedMemory, output: CapturedOutput) -> None:
        """Once the code is loaded, so that a way of showing warnings that it has set goes on working."""
        self._shared, self._output, self._pid = shared, output, os.getpid()
        self._given: dict[int, dict[str, None]] = {}  # these two by the call's place in its burst
        self._unprinted: dict[int, str] = {}
        self._shown: set[tuple[int, str, str, int]] = set()
        self._written = 0
        self._show, self._stderr = warnings.showwarning, sys.stderr
        self._is_plain = self._show.__module__ in ("warnings", "_py_warnings")
        warnings.showwarning = self._record
        forget_shown_warnings()

    def collect(self) -> tuple[dict[int, dict[str, None]], dict[int, str]]:
        """After a burst: each call's warnings, and the text of those that belong at the start of its log."""
        found = self._given, self._unprinted
        if self._given:
            self._given, self._unprinted = {}, {}
            self._shown.clear()
            forget_shown_warnings()
            if self._written:
                self._written = 0
                os.ftruncate(self._shared.stack, 0)
        return found

    def _record(
        self, message: Any, category: type[Warning], filename: str, lineno: int, *more: Any, **named: Any
    ) -> None:
        slots = self._shared.slots
        if os.getpid() != self._pid:
            return self._show(message, category, filename, lineno, *more, **named)
        if not slots[IN_BURST]:  # it comes of our own work, or of a thread that a call has left
            return forget_shown_warnings()
        call = slots[CURSOR]
        text = failures.clip(f"{category.__name__}: {message}", _LONGEST)
        given = self._given.setdefault(call, {})
        key = (call, text, filename, lineno)
        is_new, is_repeat = text not in given, key in self._shown
        if is_new and len(given) >= _MOST:
            given[_MORE] = None
        else:
            given[text] = None
        is_among_quick = slots[BURST_END] - slots[BURST_START] > slots[CALL_ROWS]
        if is_among_quick and len(given) < 10 and not is_repeat and self._goes_to_log_start():
            # Printing would end the burst, which costs a quick call many times its own time.
            self._shown.add(key)
            shown = secrets.hide(warnings.formatwarning(message, category, filename, lineno))
            self._unprinted[call] = self._unprinted.get(call, "") + shown
            return forget_shown_warnings()
        self._shared.withdraw_permit()  # Python now remembers this warning, so no other call may follow
        if is_new and self._written < _CRASH_BYTES:
            self._written += os.write(self._shared.stack, failures.warning_line(text))
        if not is_repeat:
            self._show(message, category, filename, lineno, *more, **named)

    def _goes_to_log_start(self) -> bool:
        return self._is_plain and sys.stderr is self._stderr and not self._output.has_printed

"""Which warnings each call gave.

Python remembers which warnings it has shown. It is made to forget, so that each call starts afresh.
"""

import os
import sys
import warnings
from typing import Any

from registry.base import secrets
from registry.base.internals import forget_shown_warnings
from registry.worker import failures
from registry.worker.child.output import CapturedOutput
from registry.worker.shared_memory import BURST_END, BURST_START, CALL_ROWS, CURSOR, IN_BURST, SharedMemory

_MOST = 100  # distinct warnings that are kept for a call
_LONGEST = 2000
_MORE = "Warning: further warnings of this call are left out"
_CRASH_BYTES = 32 << 10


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

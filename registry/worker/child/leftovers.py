"""Undoing what a call leaves behind: its folder, its standard streams, its timers and its warning filters.

Looking for all of these takes system calls, which a quick call can't afford. So there are three ways to find them:
1. Python's functions that make such changes are patched, and tell us.
2. After each call that is not very quick, `check` compares a few objects.
3. After each burst, `clear` looks at everything. If it finds what the others missed, the calls after the guilty one
   may have suffered, so the burst is run again with more care.
"""

import faulthandler
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

from registry.freezing.describe import origins
from registry.worker.child import patches
from registry.worker.shared_memory import IN_BURST, SharedMemory

_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Leftovers:
    def __init__(self, shared: SharedMemory) -> None:
        """Before the user's code is loaded, which may keep the functions that are patched here."""
        self._shared, self._pid = shared, os.getpid()
        self.is_checked_each = False  # whether the running burst calls `check` after each call
        self.are_likely = False  # whether some call has left something
        self.has_timer = False  # whether the running call has set a timer
        self._was_told = False
        self._threads: list[threading.Timer] = []
        self._dup2, self._setitimer, self._chdir = os.dup2, signal.setitimer, os.chdir
        patches.before_change_of_folder(self._tell)
        patches.before_close(self._tell_of_closing)
        patches.before_dup2(self._tell)
        patches.before_timer(self._tell_of_timer)
        patches.before_timer_thread(self._tell_of_thread)

    def remember(self, folder: str) -> None:
        """Once the code is loaded: this is how each call is to find things."""
        self._chdir(folder)
        self._folder, self._open_folder = os.getcwd(), os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._files = [(number, os.dup(number), _identity(number)) for number in range(3)]
        self._stdin, self._stdout, self._stderr = sys.stdin, sys.stdout, sys.stderr
        self._filters, self._show_warning = list(warnings.filters), warnings.showwarning
        self._module_count = len(sys.modules)
        self.clear()
        self.are_likely = False

    def check(self) -> None:
        """After a call."""
        if (
            self._was_told
            or sys.stdout is not self._stdout
            or sys.stderr is not self._stderr
            or sys.stdin is not self._stdin
            or warnings.filters != self._filters
            or warnings.showwarning is not self._show_warning
        ) and os.getpid() == self._pid:
            self._undo()

    def clear(self) -> bool:
        """After a burst. True if a call before its last may have left something for the others."""
        if self.is_checked_each:
            self.check()  # a call that raised has had none
        was_told = self._was_told
        return self._undo() and not was_told

    def _tell(self, *_: object) -> None:
        if os.getpid() == self._pid:
            self._was_told = True
            if not self.is_checked_each:
                self._shared.withdraw_permit()

    def _tell_of_closing(self, descriptor: int = -1, *_: object) -> None:
        if descriptor in (0, 1, 2):
            self._tell()

    def _tell_of_timer(self, *_: object) -> None:
        self.has_timer = True
        self._tell()

    def _tell_of_thread(self, timer: threading.Timer) -> None:
        # A library's timer, or one that a module starts as it is imported, is meant to outlast the call.
        if self._shared.slots[IN_BURST] and threading.current_thread() is threading.main_thread():
            frame = sys._getframe(2)  # what called the patched `start`
            if origins.is_user_namespace(frame.f_globals) and frame.f_code.co_name != "<module>":
                self._threads.append(timer)
                self._tell()

    def _undo(self) -> bool:
        """Whether there was anything to undo."""
        found = self._stop_timers() | self._return_to_folder() | self._restore_streams() | self._restore_filters()
        self.are_likely |= found or self._was_told
        self._was_told = False
        return found

    def _stop_timers(self) -> bool:
        found = self._setitimer(signal.ITIMER_REAL, 0)[0] > 0
        if self.has_timer:
            self.has_timer = False
            faulthandler.cancel_dump_traceback_later()
            for timer in _TIMERS:
                self._setitimer(timer, 0)
        while self._threads:
            self._threads.pop().cancel()
        return found

    def _return_to_folder(self) -> bool:
        if _current_folder() == self._folder:
            return False
        self._chdir(self._open_folder)  # by its descriptor, since it may have been renamed
        self._folder = _current_folder()
        return True

    def _restore_streams(self) -> bool:
        found = sys.stdout is not self._stdout or sys.stderr is not self._stderr or sys.stdin is not self._stdin
        if found:  # first, since a stream that is dropped here may close its descriptor
            sys.stdin, sys.stdout, sys.stderr = self._stdin, self._stdout, self._stderr
        for number, copy, identity in self._files:
            if _identity(number) != identity:
                self._dup2(copy, number)
                found = True
        return found

    def _restore_filters(self) -> bool:
        has_imported, self._module_count = len(sys.modules) != self._module_count, len(sys.modules)
        if warnings.filters == self._filters and warnings.showwarning is self._show_warning:
            return False
        if has_imported:  # a library adds filters for its own warnings only once, as it is imported
            added = [rule for rule in warnings.filters if rule not in self._filters and _is_narrow(rule)]
            self._filters = [rule for rule in warnings.filters if rule in added or rule in self._filters]
        warnings.resetwarnings()
        warnings.filters.extend(self._filters)  # type: ignore[attr-defined]
        warnings.showwarning = self._show_warning
        return True


def _is_narrow(rule: tuple[Any, ...]) -> bool:
    _, message, category, module, _ = rule
    return bool(message or module) or category.__module__ != "builtins"


def _current_folder() -> str:
    with suppress(OSError):
        return os.getcwd()
    return ""  # it has been deleted


def _identity(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None

"""Noticing that a call was told to stop. One that handles the signal may return a result that was cut short."""

import os
import signal
import time

from registry.worker.child import patches
from registry.worker.child.leftovers import Leftovers
from registry.worker.shared_memory import IN_BURST, SharedMemory
from registry.worker.stop import STOP_SIGNALS

_ALWAYS_STOP = (signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)  # programs have uses of their own for the others
_SIGNAL_SPREAD = 0.1  # seconds in which a scheduler signals all of a job's processes


class StopSignals:
    def __init__(self, shared: SharedMemory, leftovers: Leftovers) -> None:
        """Before the user's code is loaded, which may set handlers."""
        self._shared, self._leftovers, self._pid = shared, leftovers, os.getpid()
        self._received: set[int] = set()
        self.are_put_off = False  # by calls in flight, which get time to end
        patches.before_signal_handlers(STOP_SIGNALS, self._note)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def after_burst(self) -> None:
        """See to it that the supervisor doesn't count a call that was told to stop."""
        if self._received:
            for number in self._received.intersection(_ALWAYS_STOP):
                _die_of(number)
            self._received.clear()
            time.sleep(_SIGNAL_SPREAD)  # once the supervisor has been signalled too, it takes no more outcomes

    def _note(self, number: int) -> None:
        if self.are_put_off or os.getpid() != self._pid or (number == signal.SIGALRM and self._leftovers.has_timer):
            return
        if self._shared.slots[IN_BURST]:
            self._received.add(number)
            self._shared.withdraw_permit()
        elif number in _ALWAYS_STOP:
            _die_of(number)


def _die_of(number: int) -> None:
    """As if no call had set a handler."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)

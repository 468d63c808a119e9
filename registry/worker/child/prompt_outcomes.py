"""For an executor: the outcomes of earlier calls are handed over even while a slow call is running."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from registry.worker.child.held_outcomes import UnsentOutcomes
from registry.worker.messages import Channel

_PATIENCE = 0.05  # seconds


class PromptOutcomes:
    """Takes the outcomes after each burst. If no further burst ends for a while, a thread sends them."""

    def __init__(self, channel: Channel, put: Callable[[bytes], str]) -> None:
        self._channel, self._waiting = channel, UnsentOutcomes(put)
        self._lock, self._has_any = threading.Lock(), threading.Event()
        self._taken = 0.0
        threading.Thread(target=self._send_when_late, name="batchreg-outcomes", daemon=True).start()

    def take(self, unsent: UnsentOutcomes) -> None:
        with self._lock:
            self._waiting.take_from(unsent)
            self._taken = time.monotonic()
        if self._waiting.is_full:
            self.send()
        elif not self._has_any.is_set():
            self._has_any.set()

    def send(self) -> None:
        with self._lock:
            self._has_any.clear()
            if self._waiting.count:
                self._channel.send(self._waiting.drain(()))

    def _send_when_late(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are meant for the call
        with suppress(OSError):  # the supervisor has gone, which the main thread will find too
            while self._has_any.wait():
                time.sleep(_PATIENCE)
                if time.monotonic() - self._taken >= _PATIENCE:
                    self.send()

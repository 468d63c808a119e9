"""Asking a scheduler about the jobs of one name."""

import threading
import time
from collections.abc import Callable
from dataclasses import field

from registry.base.backend import Backend, WorkerState
from registry.base.immutable import immutable
from registry.base.threads import start_thread
from registry.store.format.submissions import Launch
from registry.store.steps import Step


@immutable
class Answer:
    states: dict[str, WorkerState] | None = None  # None if there is no answer, or none yet
    outage: str = ""
    outage_since: float = 0.0
    # As they were just before it was asked for:
    launches: tuple[Launch, ...] = ()
    steps: dict[int, Step] = field(default_factory=dict)


class Poller:
    """Asks the scheduler in the background, at a growing interval, so that its outage holds nothing else up."""

    def __init__(self, backend: Callable[[], Backend], name: str, longest_interval: float) -> None:
        self._backend, self._name, self._longest_interval = backend, name, longest_interval
        self.is_local = False
        self._answer = Answer()
        self._thread: threading.Thread | None = None
        self._asked, self._interval = -1e9, 1.0

    def poll(self, launches: tuple[Launch, ...], steps: dict[int, Step], *, eager: bool) -> Answer:
        """The latest answer. If `eager`, it is a second old at most."""
        try:
            self.is_local = self._backend()._is_local
        except Exception:  # asking will fail in the same way, and say so
            self.is_local = False
        if self.is_local:
            self._ask(launches, steps)
            return self._answer
        is_stale = self._answer.launches != launches
        interval = 1 if eager or is_stale else self._interval
        is_due = (eager and is_stale) or time.monotonic() - self._asked >= interval
        if is_due and not (self._thread and self._thread.is_alive()):
            self._asked = time.monotonic()
            self._interval = 2 if is_stale else min(1.5 * self._interval, 60, max(2, self._longest_interval))
            self._thread = start_thread(lambda: self._ask(launches, steps))
            if self._thread is None:
                self._ask(launches, steps)
        if self._thread and eager:
            self._thread.join(15)
        return self._answer

    def _ask(self, launches: tuple[Launch, ...], steps: dict[int, Step]) -> None:
        try:
            self._answer = Answer(dict(self._backend().poll(self._name)), launches=launches, steps=steps)
        except Exception as error:
            since = self._answer.outage_since or time.time()
            self._answer = Answer(None, str(error) or type(error).__name__, since, launches, steps)

"""How long each loop that watches rests between its ticks."""

import time

from registry.base import process
from registry.dispatch.watch.watching import processes_here
from registry.store.snapshot import Snapshot


class Pacer:
    """The pause grows as the time without news grows long or a tick grows dear, so that watching costs little."""

    def __init__(self, least: float = 0.002, most: float = 5.0, *, yields: bool = False) -> None:
        """`most` bounds what time alone makes of the pause. One that `yields` rests even while there is news."""
        self._least, self._most, self._yields = least, most, yields
        self._news = self._ticked = time.monotonic()
        self._cost = 0.0

    def begin_tick(self) -> None:
        self._ticked = time.monotonic()

    def end_tick(self, *, has_news: bool = False) -> None:
        now = time.monotonic()
        self._cost = now - self._ticked
        if has_news:
            self._news = now

    @property
    def pause(self) -> float:
        quiet = time.monotonic() - self._news
        for_time = min(self._most, quiet / 10)
        for_cost = min(20 * self._cost, quiet / 4, 5)
        for_workers = min(3 * self._cost, 0.05) if self._yields else 0
        return max(self._least, for_time, for_cost, for_workers)


def nap(seconds: float, snapshot: Snapshot) -> None:
    """Cut short when a worker on this machine ends, since then there is news."""
    holders = (step.process for run in snapshot.runs.values() for step in run.steps.values())
    process.await_any_exit(processes_here(holders), seconds)

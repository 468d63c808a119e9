"""A supervisor's contact with the world: its heartbeat, and its look at the log."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from registry.base import process
from registry.store.format import layout
from registry.store.format.documents import document
from registry.store.format.state import State
from registry.store.format.submissions import Beat, Submission, read_beat
from registry.store.storage.files import read_end
from registry.store.storage.locations import open_files
from registry.store.store import Store


class Place(NamedTuple):
    launch: int
    worker: int  # within its launch
    slot: int  # which of the worker's processes

    def __str__(self) -> str:
        return f"{self.launch}.{self.worker}.{self.slot}"


class Heartbeat:
    """`crew` is the submission that launched this worker, as it is in `state`."""

    def __init__(self, store: Store, state: State, crew: Submission, place: Place, age: float) -> None:
        self._store, self._crew, self._place = store, crew, place
        self.is_restart = read_beat(store.files, crew.id, str(place)) is not None
        self.facts = self.published = Beat(0, time.time() - age, process.host(), process.identify(), 0)
        self.state = state
        self._beat_every = crew.options.lost_after / 3
        self.next_beat = self._next_look = self._next_news = 0.0
        self._posted_log: str | None = None
        self._is_storing = False

    @property
    def due(self) -> float:
        return min(self.next_beat, self._next_look)

    @property
    def processes(self) -> int:
        """About how many share the file system with this one. A few may look often; thousands must not."""
        crew = self.state.submissions.get(self._crew.id, self._crew)
        return int(max(crew.workers, crew.launches[0].count) * crew.options.resources.get("processes", 1))

    def note(self, **facts: Any) -> None:
        self.facts = replace(self.facts, **facts)

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Counts the time as spent on files, once however deeply it is nested."""
        is_nested, self._is_storing, start = self._is_storing, True, time.monotonic()
        try:
            yield
        finally:
            if not is_nested:
                self._is_storing = False
                self.note(storing=self.facts.storing + time.monotonic() - start)

    def look(self, *, now: bool = False) -> None:
        """Read the log if it is time to."""
        if now or time.monotonic() >= self._next_look:
            pause = min(self._beat_every, max(0.25, self.processes / 20))
            self._next_look = time.monotonic() + pause * random.uniform(0.7, 1)
            self.state = self._store.log.read()

    def beat(self, *, now: bool = False) -> bool:
        """True if it was time for one."""
        is_due = time.monotonic() >= self.next_beat
        if is_due:
            self.next_beat = time.monotonic() + self._beat_every * random.uniform(0.7, 1)
        if is_due or now:
            self._next_news = time.monotonic() + max(1, self.processes / 10)
            self.note(time=time.time(), commit=self.state.number)
            with self.storing():
                self._post_log()
                self._store.files.replace(layout.beat(self._crew.id, str(self._place)), document(self.facts))
            self.published = self.facts
        return is_due

    def tell_news(self) -> None:
        """Beat early if the last beat is out of date about the running call, and there are few enough workers."""
        now, then = self.facts, self.published
        if time.monotonic() >= self._next_news and (now.job, now.output) != (then.job, then.output):
            self.beat(now=True)

    def _post_log(self) -> None:
        """A shell can't redirect into an object store, so there the log is a local file, and we carry it over."""
        if (path := os.environ.get("BATCHREG_LOG")) and not self._store.files.folder:
            text = read_end(open_files(os.path.dirname(path)), os.path.basename(path))
            if text and text != self._posted_log:
                target = layout.worker_log(self._crew.id, self._place.launch, self._place.worker)
                self._store.files.replace(target, text.encode())
                self._posted_log = text

"""How idle workers get work from busy ones, through one small folder.

An idle worker leaves a *request* there. A busy one that sees it splits its chunk, leaves a *notice* for each part that
it offers, and deletes the requests that it has answered. Whoever claims a part deletes its notice. These files only
say where to look: the steps decide who has which job.
"""

import random
import re
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.submissions import Submission
from registry.store.steps import Step
from registry.store.storage.files import Files

MOST_PARTS = 16  # of one split; those who take them split again
MOST_REQUESTS = 256  # further idle workers only watch for notices, which keeps the folder small

_REQUEST = re.compile(r"idle\.(\d+)\.\d+\.\d+\.\d+")
_NOTICE = re.compile(r"(\d+)\.from\.(\d+)\.(\d+)")


class Notice(NamedTuple):
    chunk: int
    source: int  # the chunk that it was split off
    step: int  # of the source, which makes the offer


def seconds_between_looks(processes: int, age: float) -> float:
    """How often a holder looks for requests: at once in a young, small run, and 100 times a second among all."""
    return max(processes / 100, min(1.0, max(0.04, age / 50)))


def count_parts(unstarted: int, seconds_each: float, requests: int, delay: float) -> int:
    """How many parts are worth offering, if each would wait `delay` to begin."""
    by_time = int((unstarted + 1) * seconds_each / delay) - 1
    return max(0, min(requests, unstarted, by_time, MOST_PARTS))


def cut(jobs: IdSet, parts: int) -> list[IdSet]:
    """Even parts of these jobs, in order."""
    bounds = [len(jobs) * part // parts for part in range(parts + 1)]
    return [part for start, stop in pairwise(bounds) if (part := jobs.slice(start, stop))]


class Sharing:
    def __init__(self, files: Files, submission: Submission, worker: str, memory_level: int) -> None:
        self._files, self._folder = files, layout.offers(submission.id)
        self._joined = time.monotonic()
        self._request = f"idle.{memory_level}.{worker}"
        self._memory_level = memory_level
        self._has_asked = self._is_crowded = False
        self._look_seconds = 0.0

    def interval(self, processes: int) -> float:
        """Longer where a look is slow, so that looking takes little of a holder's time."""
        usual = seconds_between_looks(processes, time.monotonic() - self._joined)
        return max(usual, min(1.0, 10 * self._look_seconds))

    def _names(self) -> list[str]:
        began = time.monotonic()
        names = self._files.list(self._folder)
        seconds = time.monotonic() - began
        self._look_seconds = min(seconds, 2 * self._look_seconds + 0.002)  # one slow look may be chance
        random.shuffle(names)  # so that workers don't all go for the same
        return names

    def requests(self, memory_level: int) -> list[str]:
        """Those of other workers that have at least this much memory."""
        return self._requests_among(self._names(), memory_level)

    def _requests_among(self, names: list[str], memory_level: int) -> list[str]:
        matches = filter(None, map(_REQUEST.fullmatch, names))
        return [match[0] for match in matches if int(match[1]) >= memory_level and match[0] != self._request]

    def announce(self, step: Step, count: int) -> None:
        """Before `step` is taken, so that none of its last `count` offers is ever without a notice."""
        for offer in step.offers[-count:]:
            self._files.create(self._path(Notice(offer.chunk, step.chunk, step.number + 1)), b"offer\n")

    def answer(self, requests: list[str]) -> None:
        for name in requests:
            self._files.delete(f"{self._folder}/{name}")

    def notices(self) -> Iterator[Notice]:
        names = self._names()
        self._has_asked &= self._request in names
        self._is_crowded = len(self._requests_among(names, self._memory_level)) >= MOST_REQUESTS
        return (Notice(*map(int, match.groups())) for match in map(_NOTICE.fullmatch, names) if match)

    def remove(self, notice: Notice) -> None:
        self._files.delete(self._path(notice))

    def ask(self) -> bool:
        """False if its last request is still unanswered, or those of enough others are."""
        if self._has_asked or self._is_crowded:
            return False
        with self._files.writer(f"{self._folder}/{self._request}"):
            self._has_asked = True
        return True

    def stop_asking(self) -> None:
        if self._has_asked:
            self._has_asked = False
            self._files.delete(f"{self._folder}/{self._request}")

    def _path(self, notice: Notice) -> str:
        return f"{self._folder}/{notice.chunk}.from.{notice.source}.{notice.step}"

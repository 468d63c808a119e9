"""Which chunk of a submission a worker takes next: its own, then any that is free, then what others offer it."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from registry.base import process
from registry.base.immutable import immutable
from registry.store.format.submissions import Cause
from registry.store.steps import CLAIMED, OPEN, Step, Steps
from registry.store.storage.files import side_by_side
from registry.worker.supervisor.sharing import Notice, Sharing

_MOST_LOST = 8  # claims lost in a row, after which the others can be trusted to finish
_QUIET = 0.015  # seconds of idleness before a worker asks, since most tails are shorter


@immutable
class Claimant:
    worker: str
    rank: int  # its place among the `count` processes that were launched with it
    count: int
    resource_levels: dict[str, int]
    is_first_launch: bool = True
    is_restart: bool = False  # the scheduler has run this worker before, and may be running it still


class _Miss(Enum):
    UNAVAILABLE = auto()
    LOST = auto()  # another worker got there first


class Claims:
    """`sharing` is None where chunks must stay as they were planned."""

    def __init__(self, steps: Steps, claimant: Claimant, sharing: Sharing | None) -> None:
        self._steps, self._claimant, self._sharing = steps, claimant, sharing
        self._process = process.identify()
        self._found = self._first_chunks()
        self._is_joined: dict[int, bool] = {}  # for blocks whose first chunk is known to be claimed
        self._watched: tuple[int, int] | None = None  # a step by which another worker seems to hold a chunk
        self._refused: set[Notice] = set()
        self._idle_since = self._waiting_since = math.inf
        self.are_chunks_short = False

    def next(self) -> Step | None:
        """A chunk that is now claimed by this worker. If there is none, it asks the others for part of theirs."""
        step = next(self._found, None)
        if not step and self._watched and self._steps.exists(self._watched[0], self._watched[1] + 1):
            step = self.search()
        if not step and self._sharing:
            step = self._claim_offered(self._sharing)
        if step:
            self.stop_asking()
            return step
        now = time.monotonic()
        self._idle_since = min(self._idle_since, now)
        if self._sharing and self._watched and now - self._idle_since >= _QUIET:
            self._waiting_since = now if self._sharing.ask() else min(self._waiting_since, now)
        return None

    def search(self) -> Step | None:
        """Look through all chunks again, since any may have been given back."""
        self._found = self._free_chunks()
        if step := next(self._found, None):
            self.stop_asking()
        return step

    def may_get_more(self, processes: int) -> bool:
        """A holder with much left answers at its next look. So if none has after a few looks, none will."""
        if not self._sharing or not self._watched:
            return False
        return time.monotonic() - self._waiting_since < 1.5 + 2 * self._sharing.interval(processes)

    def stop_asking(self) -> None:
        self._idle_since = self._waiting_since = math.inf
        if self._sharing:
            self._sharing.stop_asking()

    def _first_chunks(self) -> Iterator[Step]:
        rank, count = self._claimant.rank, self._claimant.count
        # Thousands may start at once, and the first ones know their chunks without a listing.
        latest: dict[int, int] = {}
        own: Sequence[int] = range(rank, self._steps.chunks, count)
        if self._claimant.is_restart or not self._claimant.is_first_launch:
            latest, free, _ = self._steps.listing()
            own = free[rank::count]
        if self._claimant.is_restart:
            yield from self._left_by_twin(latest)
        lost = 0
        for result in (result for chunk in own for result in self._claim(chunk, latest)):
            if isinstance(result, Step):
                lost = 0
                yield result
            elif result is _Miss.LOST and (lost := lost + 1) == 2:
                break  # this worker came late, and others have been through its chunks
        yield from self._free_chunks()

    def _left_by_twin(self, latest: dict[int, int]) -> Iterator[Step]:
        for step in side_by_side(lambda chunk: self._steps.read(chunk, latest[chunk]), latest):
            if step.state == CLAIMED and step.worker == self._claimant.worker:
                fenced = self._steps.fenced(step, is_dead=process.is_gone(step.process), cause=Cause.RESTARTED)
                if isinstance(claimed := self._take(fenced), Step):
                    yield claimed

    def _free_chunks(self) -> Iterator[Step]:
        lost, has_tried = 0, True
        while has_tried and lost < _MOST_LOST:
            latest, free, claimed_by_others = self._steps.listing()
            self._watched = (chunk := random.choice(claimed_by_others), latest[chunk]) if claimed_by_others else None
            # Roughly in order, since the dearest chunks come first, yet not where the others are looking.
            free.sort(key=lambda chunk: chunk + random.random() * 4 * self._claimant.count)
            has_tried = False
            for result in (result for chunk in free for result in self._claim(chunk, latest)):
                has_tried |= result is not _Miss.UNAVAILABLE
                if result is _Miss.LOST:
                    lost += 1
                    break
                if isinstance(result, Step):
                    lost = 0
                    yield result

    def _claim(self, chunk: int, latest: dict[int, int]) -> Iterator[Step | _Miss]:
        """Try for one chunk, and before it for the first of its block, if nobody has that yet."""
        if chunk in latest:
            step = self._steps.read(chunk, latest[chunk])
            yield self._take(step) if self._may_take(step) else _Miss.UNAVAILABLE
            return
        if block := self._steps.block_of(chunk) if self._sharing else None:
            for _ in range(2):  # after a lost claim, to learn what the winner took
                if block.start not in self._is_joined:
                    yield self._claim_first_of(block)
            if chunk == block.start or self._is_joined.get(block.start, True):
                return
        yield self._take(self._steps.planned(chunk))

    def _claim_first_of(self, block: range) -> Step | _Miss:
        try:
            self._is_joined[block.start] = self._steps.read(block.start, 0).joined > 1
        except FileNotFoundError:
            step = self._take(self._steps.planned(block.start, len(block) if self.are_chunks_short else 1))
            if isinstance(step, Step):
                self._is_joined[block.start] = step.joined > 1
            return step
        return _Miss.UNAVAILABLE

    def _claim_offered(self, sharing: Sharing) -> Step | None:
        lost = 0
        for notice in sharing.notices():
            if notice in self._refused or lost == _MOST_LOST:
                continue
            try:
                source = self._steps.read(notice.source, notice.step)
            except FileNotFoundError:  # the split is under way
                continue
            offered = next((step for step in source.offered() if step.chunk == notice.chunk), None)
            if offered and not self._may_take(offered):
                self._refused.add(notice)
                continue
            claimed = self._take(offered) if offered else _Miss.UNAVAILABLE
            sharing.remove(notice)
            if isinstance(claimed, Step):
                self._found = self._free_chunks()  # afterwards: others may by then hold chunks that we don't know of
                return claimed
            lost += claimed is _Miss.LOST
        return None

    def _may_take(self, step: Step) -> bool:
        ours = self._claimant.resource_levels
        return step.state == OPEN and all(ours.get(key, 0) >= level for key, level in step.resource_levels.items())

    def _take(self, step: Step) -> Step | _Miss:
        claim = replace(step, state=CLAIMED, worker=self._claimant.worker, process=self._process)
        return self._steps.take(claim) or _Miss.LOST

"""A chunk's history is a row of immutable steps. Whoever creates the next one decides what came of the last.

open ──claim──► claimed ──seal──► sealed
 ▲               │ └──► claimed: it offers its tail as new chunks, or names a finished file
 └───────────────┘ given back by its worker, or fenced by a driver
"""

import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from registry.base.immutable import immutable
from registry.store.buffer import Buffer
from registry.store.format import layout
from registry.store.format.documents import build, document, read_document
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.result_files import ResultFile
from registry.store.format.submissions import Cause, MapPlan, Submission
from registry.store.storage.files import Files, random_name

OVERRUN_LIMIT = 2  # how often a call may outlast a worker before it fails

_LASTING_ATTEMPT = 60  # seconds in calls, after which a death says little about the next call
_PLANNED = 10**8  # the number of a chunk that was split off ends in that of its planned chunk
_BLOCK_SIZES = range(4, 33)


class StepState(StrEnum):
    OPEN = "open"
    CLAIMED = "held"
    SEALED = "sealed"


OPEN, CLAIMED, SEALED = StepState


@immutable
class Offer:
    """Jobs that were split off a chunk, and are now a chunk of their own."""

    chunk: int
    jobs: IdSet


@immutable
class LongAttempt:
    """An attempt that has lasted for more than one step."""

    began: float
    buffer: int  # the step whose buffer it flushes to
    splits: tuple[float, ...] = ()  # when


@immutable
class Step:
    """Each step repeats all that still matters, so a reader needs only the last."""

    chunk: int
    number: int = -1  # a chunk as planned or offered has no file
    state: str = OPEN
    jobs: IdSet = NO_IDS  # not yet run, as of this step
    # what counts of the earlier attempts
    result_files: tuple[ResultFile, ...] = field(default=(), metadata={"key": "pieces"})
    # may have started under run_once, and have no record
    maybe_started: IdSet = field(default=NO_IDS, metadata={"key": "spent"})
    crashes: dict[int, int] = field(default_factory=dict)  # by job
    overruns: dict[int, int] = field(default_factory=dict)  # by job: how often it outlasted a worker's wall time
    # attempts in a row that died with little to show
    empty_attempts: int = field(default=0, metadata={"key": "barren"})
    advances: int = 0
    # the least that a worker must have
    resource_levels: dict[str, int] = field(default_factory=dict, metadata={"key": "rungs"})
    attempts: tuple[dict[str, Any], ...] = ()  # for the report
    joined: int = 1  # how many planned chunks its jobs come from
    offers: tuple[Offer, ...] = ()
    long_attempt: LongAttempt | None = field(default=None, metadata={"key": "hold"})
    worker: str = ""
    process: dict[str, Any] = field(default_factory=dict)
    time: float = 0.0
    token: str = ""

    @property
    def is_suspect(self) -> bool:
        """Whether one of its calls may be killing whole workers."""
        return self.empty_attempts >= 2

    @property
    def planned_chunk(self) -> int:
        """The planned chunk that its jobs come from, or the first of them."""
        return self.chunk % _PLANNED

    @property
    def current_attempt(self) -> LongAttempt:
        return self.long_attempt or LongAttempt(self.time, self.number)

    def attempt(self, end: float, why: str = "") -> dict[str, Any]:
        """Its holder's entry in `attempts`."""
        long_attempt = self.current_attempt
        optional = {"why": why, "splits": list(long_attempt.splits), "chunks": self.joined if self.joined > 1 else 0}
        given = {key: value for key, value in optional.items() if value}
        return {"worker": self.worker, "start": long_attempt.began, "end": end, **given}

    def offered(self) -> Iterator["Step"]:
        """The chunks that were split off this one, as they were before their first step."""
        for offer in self.offers:
            yield Step(
                offer.chunk,
                jobs=offer.jobs,
                empty_attempts=self.empty_attempts,
                resource_levels=self.resource_levels,
                joined=self.joined,
            )


def split(step: Step, tails: Iterable[IdSet], now: float) -> Step:
    """A claimed step that keeps its holder and its buffer, and offers each of `tails` to others."""
    numbers = random.SystemRandom()
    offers = [Offer(numbers.randrange(1, 1 << 56) * _PLANNED + step.planned_chunk, jobs) for jobs in tails]
    long_attempt = step.current_attempt
    return replace(
        step,
        jobs=step.jobs - IdSet.union(offer.jobs for offer in offers),
        offers=(*step.offers, *offers),
        long_attempt=replace(long_attempt, splits=(*long_attempt.splits, now)),
    )


def ended(step: Step, result_file: ResultFile | None, maybe_started: IdSet, attempt: dict[str, Any]) -> Step:
    """A claimed step after its attempt, of which `result_file` counts. Its other jobs open again, if they may."""
    left = step.jobs - result_file.jobs if result_file else step.jobs
    maybe_started &= left
    return replace(
        step,
        state=OPEN if left - maybe_started else SEALED,
        jobs=left - maybe_started,
        result_files=(*step.result_files, result_file) if result_file else step.result_files,
        maybe_started=step.maybe_started | maybe_started,
        attempts=(*step.attempts, attempt),
        long_attempt=None,
    )


def fence(step: Step, buffer: Buffer, cause: str, *, is_dead: bool, run_once: bool, may_overrun: bool) -> Step:
    """A claimed step as it stands if its worker is taken for lost: only what is in `buffer` counts.

    With `may_overrun`, no later worker will have more wall time than this one had.
    """
    result_file = buffer.result_file
    maybe_started = IdSet() if not run_once else buffer.called if is_dead else step.jobs
    after = ended(
        step, result_file, maybe_started, step.attempt(result_file.ended if result_file else step.time, cause)
    )
    calling = buffer.calling
    if calling is not None and calling not in after.jobs | after.maybe_started:
        calling = None  # that call has finished
    has_results = result_file is not None or _has_settled(step)
    # Each attempt flushes early, so a few results may only be those in front of a call that kills workers.
    has_lasted = _has_settled(step) or (result_file is not None and result_file.seconds >= _LASTING_ATTEMPT)
    if has_lasted and not step.is_suspect:
        after = replace(after, empty_attempts=0)
    if run_once:
        return replace(after, advances=step.advances + (calling is not None))
    is_out_of_time = cause == Cause.WALLTIME
    if cause == Cause.PREEMPTED or (is_out_of_time and (has_results or not may_overrun)):
        return after  # no call is to blame
    if calling is None:
        return after if has_lasted else replace(after, empty_attempts=step.empty_attempts + 1)
    if is_out_of_time:
        return replace(after, overruns=_one_more(step.overruns, calling), advances=step.advances + 1)
    return replace(after, crashes=_one_more(step.crashes, calling), advances=step.advances + 1)


def _has_settled(step: Step) -> bool:
    """Whether the present attempt has named a finished file."""
    return bool(step.long_attempt and step.result_files and step.result_files[-1].ended >= step.long_attempt.began)


def _one_more(counts: dict[int, int], job_id: int) -> dict[int, int]:
    return counts | {job_id: counts.get(job_id, 0) + 1}


class Listing(NamedTuple):
    """What the names in a run's folder tell. Only `latest` is sure."""

    latest: dict[int, int]  # the last step of each chunk that has one
    free: list[int]
    claimed: list[int]


class Steps:
    def __init__(self, files: Files, submission: Submission) -> None:
        self._files = files
        self._submission = submission
        self.chunks = submission.chunks  # as planned
        self._slots = max(1, submission.launches[0].count * submission.options.resources.get("processes", 1))
        self._block_size = min(_BLOCK_SIZES[-1], (self.chunks - self._slots) // (2 * self._slots))
        self.has_blocks = self._block_size in _BLOCK_SIZES and not submission.options.run_once

    def read(self, chunk: int, number: int) -> Step:
        return build(Step, read_document(self._files, layout.step(self._submission.id, chunk, number)))

    def exists(self, chunk: int, number: int) -> bool:
        try:
            self._files.size(layout.step(self._submission.id, chunk, number))
        except FileNotFoundError:
            return False
        return True

    def buffer(self, step: Step) -> Buffer:
        return Buffer(layout.buffer(self._submission.id, step.chunk, step.current_attempt.buffer))

    def take(self, step: Step) -> Step | None:
        """Publish `step` as the successor of the step that it was made from. None if another got there first."""
        step = replace(step, number=step.number + 1, time=time.time(), token=random_name())
        if step.state == OPEN:
            self._files.create(layout.hint(self._submission.id, step.chunk, step.number, OPEN), b"open\n")
        elif step.state == CLAIMED and step.number:
            self._hint(step, CLAIMED)
        # A plain claim guards nothing until its first flush or its successor, and both of those sync the folder.
        is_plain = step.chunk < _PLANNED and not step.long_attempt and self.block_of(step.chunk).start != step.chunk
        path = layout.step(self._submission.id, step.chunk, step.number)
        if not self._files.create(path, document(step), lasting=step.state != CLAIMED or not is_plain):
            return None
        if step.joined > 1 and step.chunk < _PLANNED and not step.number:
            self._hint(step, layout.JOINED)
        return step

    def _hint(self, step: Step, word: str) -> None:
        with self._files.writer(layout.hint(self._submission.id, step.chunk, step.number, word)):
            pass

    def listing(self) -> Listing:
        names = self._files.list(layout.chunks(self._submission.id))
        latest, hints = layout.parse_chunks(names)[0], layout.parse_hints(names)
        covered = {chunk for first, _, word in hints if word == layout.JOINED for chunk in self.block_of(first)}
        fresh = [chunk for chunk in range(self.chunks) if chunk not in latest and chunk not in covered]
        reopened = [chunk for chunk, number in latest.items() if (chunk, number, OPEN) in hints]
        claimed = [chunk for chunk, number in latest.items() if not number or (chunk, number, CLAIMED) in hints]
        return Listing(latest, sorted(fresh + reopened), claimed)

    def fenced(self, step: Step, *, is_dead: bool, cause: str) -> Step:
        """As `fence`, with what the step's worker has flushed by now."""
        options = self._submission.options
        # A worker that knows its wall time stops in time, and judges its own call.
        may_overrun = "walltime" not in options.resources
        buffer = self.buffer(step).caught_up(self._files)
        return fence(step, buffer, cause, is_dead=is_dead, run_once=options.run_once, may_overrun=may_overrun)

    def plan_of(self, chunk: int) -> tuple[MapPlan, int]:
        """The plan that a chunk belongs to, and its planned number there."""
        chunk %= _PLANNED
        for map_plan in self._submission.map_plans:
            if chunk < map_plan.chunks:
                break
            chunk -= map_plan.chunks
        return map_plan, chunk

    def block_of(self, chunk: int) -> range:
        """The planned chunks that can be claimed as one with this one; empty if there are none.

        The first step of a block's first chunk decides whether they are. Until it exists, no other of them may be
        claimed. Each worker's first chunk is in no block, and there are at least two blocks for each worker.
        """
        slots, size = self._slots, self._block_size
        if not self.has_blocks or not slots <= chunk < self.chunks:
            return range(-1, -1)
        map_plan, number = self.plan_of(chunk)
        if map_plan.file:
            return range(-1, -1)
        first = chunk - (chunk - max(slots, chunk - number)) % size
        return range(first, min(first + size, chunk - number + map_plan.chunks))

    def planned(self, chunk: int, joined: int = 1) -> Step:
        """A planned chunk before its first step; or that many from there on, as one."""
        map_plan, number = self.plan_of(chunk)
        if map_plan.file is None:
            jobs = map_plan.jobs.slice(_position(map_plan, number), _position(map_plan, number + joined))
            return Step(chunk, jobs=jobs, joined=joined)
        from registry.store.arguments import ArgumentReader

        ids = ArgumentReader(self._files).listed(map_plan.file, map_plan.bounds[number], map_plan.bounds[number + 1])
        return Step(chunk, jobs=IdSet.from_arrow(ids))

    def widest(self, chunk: int) -> Step:
        """All the jobs that a chunk may have had, for when its steps can't be read."""
        block = self.block_of(chunk % _PLANNED)
        return replace(self.planned(chunk, len(block) if block.start == chunk % _PLANNED else 1), joined=1)

    def first_jobs(self, step: Step) -> list[int]:
        """The id at which each of a joined step's planned chunks begins."""
        map_plan, number = self.plan_of(step.chunk)
        return map_plan.jobs.at([_position(map_plan, number + n) for n in range(step.joined)])


def _position(map_plan: MapPlan, number: int) -> int:
    """How many of a plan's jobs come before its chunk of this number."""
    return number * map_plan.size or number * len(map_plan.jobs) // map_plan.chunks

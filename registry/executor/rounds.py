"""The thread behind an executor. It gathers waiting calls into rounds of `map` and `submit`, and delivers outcomes.

It hands over only about two seconds of work at a time. What is still waiting here can be cancelled for certain.
"""

import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from registry.base.config import Config, load_config
from registry.base.errors import RegistryError
from registry.define.call_rows import CallRows
from registry.define.mapping import MapCall
from registry.dispatch.submit import submitting
from registry.executor.call_code import MapCode
from registry.executor.call_values import Captured, value_key
from registry.executor.receivers import OneFuture, Receiver
from registry.executor.repeats import Repeats
from registry.freezing import pickles
from registry.inputs.arguments import ArgumentSource
from registry.reading.results import stream_results
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis
from registry.store.format.notes import noted
from registry.store.format.records import StoredFailure, failures_of
from registry.store.format.submissions import ASYNC_CONCURRENCY
from registry.store.snapshot import Snapshot
from registry.store.storage.parquet import read_parquet
from registry.supervise.driver import Driver
from registry.supervise.pacing import Pacer
from registry.supervise.pools import WarmWorkers
from registry.worker.messages import MOST_SINGLY

_GATHER_SECONDS = 0.001
_RECENT_SECONDS = 0.25
_AHEAD = 8  # times as many calls as have ended recently
_FLUSH_SECONDS = 0.05
_STUCK_SECONDS = 2.0


@dataclass
class Calls:
    """Of one `submit` or `map` of the executor."""

    code: MapCode
    rows: Sequence[Sequence[Any]]
    receiver: Receiver
    taken: int = 0


@dataclass
class _Gathered:
    """The calls of one round that go into one map."""

    code: MapCode
    rows: list[Sequence[Any]] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # where each receiver's calls begin among the rows
    receivers: list[tuple[Receiver, int]] = field(default_factory=list)  # with the position that the first has there
    row_of_job: dict[int, int] = field(default_factory=dict)
    left: IdSet = field(default_factory=IdSet)

    def add(self, calls: Calls, count: int) -> None:
        self.starts.append(len(self.rows))
        self.receivers.append((calls.receiver, calls.taken))
        self.rows += calls.rows[calls.taken : calls.taken + count]

    def receiver_of(self, row: int) -> tuple[Receiver, int]:
        index = bisect_right(self.starts, row) - 1
        receiver, first = self.receivers[index]
        return receiver, first + row - self.starts[index]

    def succeed(self, jobs: IdSet, values: list[Any]) -> None:
        self.left -= jobs
        rows = map(self.row_of_job.__getitem__, jobs.to_sequence())
        if len(self.receivers) == 1:
            receiver, first = self.receivers[0]
            return receiver.succeed([first + row for row in rows], values)
        for (receiver, position), value in zip(map(self.receiver_of, rows), values, strict=True):
            receiver.succeed([position], [value])

    def fail(self, errors: Mapping[int, BaseException]) -> None:
        self.left -= IdSet.of(errors)
        for job_id, error in errors.items():
            receiver, position = self.receiver_of(self.row_of_job[job_id])
            receiver.fail(position, error)


class _MapCall(MapCall):
    objects: set[str]

    def add_source(self, rows: CallRows, source: ArgumentSource) -> tuple[Axis, bytes]:
        """The map must name the objects that its rows' pickles do, or `clean` would delete them."""
        axis, digest = super().add_source(rows, source)
        rows.axes[-1] = axis = replace(axis, objects=tuple(sorted({*axis.objects, *self.objects})))
        return axis, digest


class RemoteTraceback(Exception):
    """The cause of a call's exception, so that Python prints where in the worker it was raised."""

    def __str__(self) -> str:
        return f'\n"""\n{self.args[0].rstrip()}\n"""'


class Rounds:
    def __init__(self, driver: Driver, workers: WarmWorkers, options: Mapping[str, Any]) -> None:
        self._store, self._driver, self._workers, self._options = driver.store, driver, workers, options
        self._config: Config = load_config()
        self._changed = threading.Condition()
        self._waiting: deque[Calls] = deque()
        self._is_closing = self._is_abandoned = self._has_workers = False
        self._sent: list[_Gathered] = []
        self.repeats = Repeats(driver.store)
        self._ended: deque[tuple[float, int]] = deque()  # when, and how many calls
        self._front_since: dict[int, float] = {}  # for the first unfinished job of each chunk with more behind it
        self._is_holding_back = False
        self._concurrency: int = options.get("concurrency", 1)
        self.period = object()  # a new one begins whenever all calls have ended
        self.thread = threading.Thread(target=self._run, name="batchreg-executor", daemon=True)
        self.thread.start()

    def add(self, calls: Calls) -> None:
        with self._changed:
            if self._is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(calls)
            if calls.code.is_async and "concurrency" not in self._options:
                self._concurrency = ASYNC_CONCURRENCY
            if len(self._waiting) == 1:
                self._changed.notify()

    def close(self, *, cancel: bool = False) -> None:
        """Take no more calls. The thread ends when the rest have."""
        with self._changed:
            self._is_closing = True
            dropped = list(self._waiting) if cancel else []
            if cancel:
                self._waiting.clear()
            self._changed.notify()
        for calls in dropped:
            calls.receiver.cancel(calls.taken)

    def abandon(self) -> None:
        """Stop waiting for the calls that have been handed over."""
        self._is_abandoned = True

    def _run(self) -> None:
        pacer = Pacer(most=1, yields=True)
        try:
            while self._await_work(pacer.pause):
                has_news = False
                try:
                    if self._is_abandoned and self._sent:
                        raise RegistryError(
                            "The executor was interrupted. This call goes on, and its result is stored."
                        )
                    if gathered := self._gather():
                        self._hand_over(gathered)
                        has_news = True
                    pacer.begin_tick()
                    if self._sent and self._deliver():
                        has_news = True
                except BaseException as error:  # nobody else would tell these futures
                    sent, self._sent = self._sent, []
                    for each in sent:
                        each.fail(dict.fromkeys(each.left, error))
                self._sent = [each for each in self._sent if each.left]
                pacer.end_tick(has_news=has_news)
        finally:
            self._workers.release()

    def _await_work(self, pause: float) -> bool:
        with self._changed:
            if self._sent:
                if not (self._waiting and self._room()):
                    self._changed.wait(pause)
                return True
            if not self._waiting:
                self._ended.clear()
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            if not self._waiting:
                return False
        time.sleep(_GATHER_SECONDS)  # calls seldom come alone
        return True

    def _room(self) -> int:
        """How many calls to hand over now: 0 until half of those sent have ended, so that rounds are few."""
        if self._is_holding_back and self._sent:
            return 0
        while self._ended and self._ended[0][0] < time.monotonic() - _RECENT_SECONDS:
            self._ended.popleft()
        ahead = max(2 * self._workers.slots * self._concurrency, _AHEAD * sum(count for _, count in self._ended))
        sent = sum(len(each.left) for each in self._sent)
        return ahead - sent if 2 * sent <= ahead else 0

    def _gather(self) -> list[_Gathered]:
        gathered: dict[MapCode, _Gathered] = {}
        codes: dict[str, MapCode] = {}
        with self._changed:
            room, total = self._room(), 0
            while room and self._waiting:
                calls = self._waiting[0]
                # A map has one version at a time, so code that was frozen anew waits for the next round.
                if codes.setdefault(calls.code.name, calls.code) is not calls.code:
                    break
                if type(calls.receiver) is OneFuture and total >= MOST_SINGLY * self._workers.slots:
                    break
                count = min(room, len(calls.rows) - calls.taken)
                if is_wanted := calls.receiver.start():
                    if calls.code not in gathered:
                        gathered[calls.code] = _Gathered(calls.code)
                    gathered[calls.code].add(calls, count)
                    calls.taken += count
                    room -= count
                    total += count
                if not is_wanted or calls.taken == len(calls.rows):
                    self._waiting.popleft()
        return list(gathered.values())

    def _hand_over(self, gathered: list[_Gathered]) -> None:
        for each in gathered:
            try:
                self._map(each)
            except Exception as error:
                for receiver, position in map(each.receiver_of, range(len(each.rows))):
                    receiver.fail(position, error)
            each.rows = []
        jobs = IdSet.union(each.left for each in gathered)
        try:
            self._submit(jobs - self._store.snapshot().done)
        except Exception as error:
            for each in gathered:
                each.fail(dict.fromkeys(each.left, error))
        self._sent += gathered

    def _map(self, gathered: _Gathered) -> None:
        code, columns = gathered.code, list(map(list, zip(*gathered.rows, strict=True)))
        by_column = [map(value_key, column) for column in columns]
        keys = list(by_column[0] if len(columns) == 1 else zip(*by_column, strict=True))
        objects: set[str] = set()
        variants: dict[int, bytes] = {}  # by row
        for slot, column in enumerate(columns):
            if Captured in map(type, column):
                for row, value in enumerate(column):
                    if type(value) is Captured:
                        column[row] = value.cell
                        objects.update(value.objects)
                        if value.variant:
                            variants[row] = variants.get(row, b"") + b"%d:%s" % (slot, value.variant)
        # Not in the identity, so that equal arguments stay equal in SQL.
        marks = {row: code.mark(variant) for row, variant in variants.items()}
        for row, mark in marks.items():
            keys[row] = keys[row], mark
        repeats = list(self.repeats.take(code.name, keys))
        for row, mark in marks.items():
            repeats[row] ^= mark
        options: dict[str, Any] = {"frozen": code.frozen, "repeats": repeats, "ignore": self._config.ignore}
        call = _MapCall(code.stand_in(), columns, None, code.name, (None, None), "rerun", **options)
        call.objects, call.is_once = objects, bool(self._options.get("run_once"))
        named = call.commit(self._store, self._config).rows
        order = read_parquet(self._store.files, named.order)["job_id"].to_pylist() if named.order else None
        gathered.row_of_job = dict(zip(order or named.jobs.to_sequence(), range(len(repeats)), strict=True))
        gathered.left = named.jobs

    def _submit(self, jobs: IdSet) -> None:
        if not jobs:
            return
        if not self._has_workers:  # only now, so that a program whose results are all stored waits in no queue
            self._workers.start()
            self._has_workers = True
        options = {"flush_interval": _FLUSH_SECONDS, **self._options}
        if not {"chunks", "chunk_size"} & options.keys():
            options["chunks"] = self._workers.slots * (2 if self._concurrency == 1 else 1)
        request = self._workers.request(self._config, options)
        submitting.hand_over(self._store, self._driver.watch, self._config, jobs, request)

    def _deliver(self) -> bool:
        """Whether any call has ended."""
        left = IdSet.union(each.left for each in self._sent)
        observation, _ = self._driver.tick(left)
        snapshot = observation.snapshot
        ended = left - snapshot.pending
        if not observation.is_over:  # a job that only looks lost may yet get another worker
            ended -= snapshot.lost - noted(snapshot.state.lost) - snapshot.maybe_started
        if self._concurrency == 1:
            self._look_for_stuck_calls(snapshot, left - ended)
        if not ended:
            return False
        self._ended.append((time.monotonic(), len(ended)))
        with self._changed:
            if ended == left and not self._waiting:
                self.period = object()
        for each in self._sent:
            if done := each.left & ended & snapshot.done:
                self._deliver_values(each, snapshot, done)
            if others := each.left & ended:
                each.fail(dict(self._errors(snapshot, others, each.code)))
        return True

    def _look_for_stuck_calls(self, snapshot: Snapshot, left: IdSet) -> None:
        """Only an idle worker takes over the calls behind a slow one. So, when some wait, send no more for a moment."""
        now = time.monotonic()
        chunks = (step.jobs & left for run in snapshot.runs.values() for step in run.claimed)
        self._front_since = {jobs.start: self._front_since.get(jobs.start, now) for jobs in chunks if len(jobs) > 1}
        stuck = [job_id for job_id, since in self._front_since.items() if now - since > _STUCK_SECONDS]
        self._is_holding_back = any(now - self._front_since[job_id] < 2 * _STUCK_SECONDS for job_id in stuck)
        for job_id in stuck:
            if now - self._front_since[job_id] >= 2 * _STUCK_SECONDS:  # nobody came; others get their turn first
                self._front_since[job_id] = now

    def _deliver_values(self, gathered: _Gathered, snapshot: Snapshot, jobs: IdSet) -> None:
        def missing(job_id: int) -> Any:
            raise RegistryError(f"The result of job {job_id} is missing. Run `batchreg verify`.")

        try:
            values = list(stream_results(self._store.files, snapshot, jobs, None, missing))
        except Exception as error:
            if len(jobs) == 1:
                return gathered.fail({jobs.start: error})
            # One value that can't be loaded must break no other future.
            self._deliver_values(gathered, snapshot, jobs.slice(0, len(jobs) // 2))
            self._deliver_values(gathered, snapshot, jobs.slice(len(jobs) // 2, len(jobs)))
        else:
            gathered.succeed(jobs, values)

    def _errors(self, snapshot: Snapshot, jobs: IdSet, code: MapCode) -> Iterator[tuple[int, BaseException]]:
        for failure in failures_of(self._store.files, snapshot.result_files, jobs):
            yield failure.job_id, _exception(failure, code)
        for job_id in jobs - snapshot.failed:
            notes = (*snapshot.losses, *snapshot.cancellations)
            reason = next((note.reason for note in notes if job_id in note.jobs), "")
            state = "lost" if job_id in snapshot.lost else "cancelled, reset or removed in the registry"
            yield job_id, RegistryError(f"Job {job_id} of {code.name} was {state}{': ' if reason else ''}{reason}")


def _exception(failure: StoredFailure, code: MapCode) -> BaseException:
    try:
        error = pickles.loads(failure.exception) if failure.exception else None
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = RegistryError(f"Job {failure.job_id} of {code.name} failed ({failure.kind}): {failure.error}")
    if failure.traceback:
        object.__setattr__(error, "__cause__", RemoteTraceback(failure.traceback))  # it may be a frozen dataclass
    return error

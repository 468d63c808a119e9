"""A chunk whose calls wait. The supervisor begins each try itself, so it always knows which are in flight."""

import heapq
import math
import time
from collections import Counter, deque
from collections.abc import Iterator

from registry.base.errors import StorageError
from registry.store.format.commits import CancelCommit
from registry.store.format.ids import IdSet
from registry.store.format.state import State
from registry.store.format.submissions import FINISHING_SECONDS, Cause
from registry.store.steps import Step
from registry.values import arrays
from registry.worker.limits.pace import backoff
from registry.worker.messages import Begin, EndCause, Failure, GaveUp, Landed, Pause, Tried
from registry.worker.supervisor import blame
from registry.worker.supervisor.blame import Death
from registry.worker.supervisor.chunk_run import ChunkRun, Leave, as_planned, carried_columns
from registry.worker.supervisor.sharing import Sharing, count_parts, cut
from registry.worker.supervisor.worker import Assignment, Worker

_FLUSH_SECONDS = 0.8
_MOST_THROTTLES = 10  # of one call, while others get through
_LONGEST_OUTAGE = 600.0
_CANCEL_SECONDS = 2.0  # for an event loop to cancel a call that has timed out


class FlightRun(ChunkRun):
    def __init__(self, worker: Worker, assignment: Assignment, step: Step) -> None:
        super().__init__(worker, assignment, step)
        version = self._attempt.map_plan.version
        self._concurrency = self._options.concurrency_for(version)
        self._limiter = worker.limiter_for(assignment.submission, self._concurrency)
        worker.leave_limits(but=self._limiter)
        timeout = self._options.call_timeout
        self._hard_timeout = timeout + _CANCEL_SECONDS * version.is_async if timeout else math.inf
        self._stop.finishing_seconds = FINISHING_SECONDS
        # By job, so that they outlast a child.
        self._tries, self._raised, self._throttles = Counter[int](), Counter[int](), Counter[int]()
        self._last_success, self._pauses_in_a_row = -math.inf, 0
        self._first_throttled: dict[int, float] = {}
        self._outage: tuple[float, Failure] | None = None  # since when nothing has got through, and what is said
        self._finish_by = math.inf
        self._flying: dict[int, float] = {}  # when each began, by position

    def run(self) -> Cause | None:
        try:
            return super().run()
        finally:
            self._heartbeat.note(finishing=False)
            self._limiter.forget_in_flight(time.monotonic())

    def _run_window(self) -> None:
        attempt, child = self._attempt, self._child
        map_ = self._heartbeat.state.maps[attempt.map_plan.map]
        with self._heartbeat.storing():
            ids, table = next(self._worker.arguments.windows(map_, attempt.left & self._to_run))
        self._ids, self._carried = ids.to_sequence(), carried_columns(map_, ids, table)
        self._unbegun = deque(range(len(ids)))
        self._again: list[tuple[float, int]] = []  # a heap: when each position may be tried again
        self._is_worn = False
        child.assign(self._task(ids, as_planned(table, map_, attempt.map_plan.version)))
        while self._flying or (self._may_begin and (self._unbegun or self._again)):
            wake_at = min(self._do_chores(), self._begin_tries())
            event = child.wait(min(0.1, wake_at - time.monotonic()))
            if isinstance(event, Landed):
                self._landed(event)
            elif isinstance(event, GaveUp):
                raise StorageError(event.text, event.errno)
            elif isinstance(event, Death):
                return self._lost_child(event)
            elif event is Pause.WORN:  # before any call: it may hold what a file no longer does
                self._forget_flying()
                return child.retire()
            if self._flying and self._end_overdue():
                return None
        child.reply([])
        while child.is_busy:
            child.wait(0.1)
        if child.setup and (self._is_worn or self._stop.cause):
            child.retire()
        if self._limiter.stop_reason:
            attempt.flush()
            self._worker.store.log.commit(self._cancel_the_rest)
            self._look(now=True)

    @property
    def _may_begin(self) -> bool:
        has_failures_left = self._assignment.failures_left(self._attempt.map_plan) > 0
        return has_failures_left and not (self._stop.cause or self._is_worn or self._limiter.stop_reason)

    def _do_chores(self) -> float:
        """All that goes by the clock. Returns when the next is due."""
        attempt, heartbeat, now = self._attempt, self._heartbeat, time.monotonic()
        flush_at = (attempt.held_since or math.inf) + min(self._options.flush_interval, _FLUSH_SECONDS)
        if attempt.is_full or now >= flush_at:
            with heartbeat.storing():
                attempt.save()
            flush_at = math.inf
        self._look()
        if heartbeat.beat():
            attempt.check_held()
        if self._stop.cause:
            self._finish_by = min(self._finish_by, now + FINISHING_SECONDS)
        elif self._assignment.sharing and now >= self._next_share:
            self._offer(self._assignment.sharing)
        return min(flush_at, heartbeat.due)

    def _look(self, *, now: bool = False) -> None:
        self._heartbeat.look(now=now)
        before, self._to_run = self._to_run, self._assignment.to_run
        has_news = self._to_run is not before and self._to_run != before
        if has_news or self._heartbeat.facts.finishing:
            is_finishing = any(self._ids[position] not in self._to_run for position in self._flying)
            if is_finishing:
                self._finish_by = min(self._finish_by, time.monotonic() + FINISHING_SECONDS)
            elif not self._stop.cause:
                self._finish_by = math.inf
            if has_news or not is_finishing:  # whoever has cancelled them waits for this beat
                self._attempt.flush(self._attempt.calling)
                self._heartbeat.note(finishing=is_finishing)
                self._heartbeat.beat(now=True)

    def _begin_tries(self) -> float:
        """Returns when one more could begin."""
        now, begins, next_at = time.monotonic(), [], math.inf
        for position in self._waiting(now):
            job_id = self._ids[position]
            if failure := self._attempt.forced_failures.get(job_id) or self._outage_failure(now):
                begins.append(Begin(position, max(1, self._attempt.crashes.get(job_id, 1)), failure=failure))
            elif (next_at := self._limiter.next_begin(now)) > now:
                break
            else:
                begins.append(self._begin(position, job_id, now))
            self._flying[position] = now
        else:
            self._limiter.keep_up(now)
            next_at = self._again[0][0] if self._again and self._again[0][0] > now else math.inf
        if begins:
            self._child.reply(begins)
        return next_at

    def _waiting(self, now: float) -> Iterator[int]:
        """Those that there is room for. Each leaves its queue only when the next is asked for."""
        attempt = self._attempt
        while self._may_begin and len(self._flying) < self._concurrency:
            is_again = bool(self._again) and self._again[0][0] <= now
            if not is_again and not self._unbegun:
                return
            position = self._again[0][1] if is_again else self._unbegun[0]
            if (job_id := self._ids[position]) in self._to_run and job_id in attempt.left:
                if self._flying and (self._is_alone(job_id) or self._is_alone(self._ids[next(iter(self._flying))])):
                    return
                yield position
            heapq.heappop(self._again) if is_again else self._unbegun.popleft()

    def _is_alone(self, job_id: int) -> bool:
        """So that a death can be blamed on it."""
        return job_id in self._attempt.alone or self._is_searching

    @property
    def _is_searching(self) -> bool:
        """For a call that has twice killed its whole worker, which was among the first in flight."""
        return self._attempt.step.is_suspect and self._attempt.calls < self._concurrency

    def _begin(self, position: int, job_id: int, now: float) -> Begin:
        options = self._options
        if options.run_once or self._is_searching:
            with self._heartbeat.storing():
                self._attempt.flush(job_id)
        self._limiter.begin(job_id, now)
        self._tries[job_id] += 1
        is_poison = (
            self._throttles[job_id] + 1 >= _MOST_THROTTLES and self._last_success > self._first_throttled[job_id]
        )
        return Begin(
            position,
            self._tries[job_id] + self._attempt.step.crashes.get(job_id, 0),
            may_retry=not options.run_once and self._raised[job_id] < options.retries,
            may_wait=not options.run_once and not is_poison,
        )

    def _outage_failure(self, now: float) -> Failure | None:
        return self._outage[1] if self._outage and now - self._outage[0] > _LONGEST_OUTAGE else None

    def _landed(self, landed: Landed) -> None:
        now, positions = time.monotonic(), []
        for tried in landed.tries:
            job_id, began = self._ids[tried.position], self._flying.pop(tried.position)
            if self._limiter.is_in_flight(job_id):
                is_through = tried.throttle is None
                self._limiter.end(job_id, began, tried.spent, got_through=is_through, is_done=not tried.failure)
            if not tried.failure:
                self._last_success, self._outage, self._pauses_in_a_row = now, None, 0
            if tried.is_last:
                positions.append(tried.position)
                for counts in (self._tries, self._raised, self._throttles, self._first_throttled):
                    counts.pop(job_id, None)
            else:
                heapq.heappush(self._again, (now + self._delay(tried, job_id, began, now), tried.position))
        if landed.outcomes:
            ids = IdSet.of(self._ids[position] for position in positions)
            is_span = positions[-1] - positions[0] + 1 == len(positions)
            rows = (
                self._carried.slice(positions[0], len(positions))
                if is_span
                else self._carried.take(arrays.integers(positions))
            )
            self._add(ids, rows, landed.outcomes)
        self._is_worn |= landed.is_worn

    def _delay(self, tried: Tried, job_id: int, began: float, now: float) -> float:
        assert tried.failure
        if tried.throttle is None:
            self._raised[job_id] += 1
            return backoff(self._raised[job_id])
        self._throttles[job_id] += 1
        self._outage = (self._outage[0] if self._outage else now), tried.failure
        if self._last_success > self._first_throttled.setdefault(job_id, now) and self._throttles[job_id] > 2:
            return tried.throttle or backoff(self._throttles[job_id])  # others get through, so only this one waits
        self._pauses_in_a_row += self._limiter.refused(began, now, tried.throttle or backoff(self._pauses_in_a_row + 2))
        return tried.throttle

    def _end_overdue(self) -> bool:
        """Ends the child for a call that has timed out and can't be cancelled, or that has had its time to finish."""
        now, (position, began) = time.monotonic(), next(iter(self._flying.items()))
        has_timed_out = now - began > self._hard_timeout
        if not has_timed_out and now < self._finish_by:
            return False
        self._finish_by, job_id = math.inf, self._ids[position]
        self._child.halt(0)
        while not isinstance(death := self._child.wait(0.1), Death):
            if isinstance(death, Landed):
                self._landed(death)
        is_certain = len(self._flying) == 1 or not self._attempt.map_plan.version.is_async
        if has_timed_out and position in self._flying and is_certain:
            ending = death.ending._replace(cause=EndCause.TIMEOUT, seconds=now - began)
            self._blame(job_id, death._replace(ending=ending))
        elif has_timed_out:  # any of them may be what blocks the event loop
            self._attempt.alone.update(self._ids[each] for each in self._flying)
        self._give_up_flying(death)
        return True

    def _lost_child(self, death: Death) -> None:
        jobs = [self._ids[position] for position in self._flying]
        if self._stop.cause:
            raise Leave(self._stop.cause)
        if death.ending.cause is EndCause.MEMORY and death.setup.can_climb:
            raise Leave(Cause.MEMORY)
        if len(jobs) == 1:
            self._blame(jobs[0], death)
        elif not jobs:
            self._died(death)
        self._attempt.alone.update(jobs)
        self._give_up_flying(death)

    def _blame(self, job_id: int, death: Death) -> None:
        attempt = self._attempt
        verdict = blame.guilty(job_id, death, attempt.crashes, self._options.crash_limit)
        attempt.crashes[job_id] = attempt.crashes.get(job_id, 0) + 1
        if verdict.failure:
            attempt.forced_failures[job_id] = verdict.failure

    def _give_up_flying(self, death: Death) -> None:
        for job_id in (self._ids[position] for position in self._flying if self._options.run_once):
            if job_id not in self._attempt.forced_failures:  # it has begun, so it can't be made again
                self._blame(job_id, death)
        self._forget_flying()

    def _forget_flying(self) -> None:
        self._flying.clear()
        self._limiter.forget_in_flight(time.monotonic())

    def _offer(self, sharing: Sharing) -> None:
        """Part of what has not begun, to idle workers."""
        attempt = self._attempt
        self._next_share = max(self._after_sharing_interval(), time.monotonic() + 0.1)
        oldest = time.monotonic() - next(iter(self._flying.values()), math.inf)
        seconds_each, delay = (
            max(self._pace, oldest) / self._concurrency,
            2 * sharing.interval(self._heartbeat.processes),
        )
        if not count_parts(len(self._unbegun), seconds_each, 1, delay):
            return
        with self._heartbeat.storing():
            requests = sharing.requests(attempt.step.resource_levels.get("memory", 0))
            if parts := count_parts(len(self._unbegun), seconds_each, len(requests), delay):
                unbegun = (attempt.left & self._to_run) - IdSet.span(0, self._ids[self._unbegun[0]]) - attempt.marked
                if tails := cut(unbegun.slice(len(unbegun) // (parts + 1), len(unbegun)), parts):
                    attempt.split(tails, sharing)
                    sharing.answer(requests[: len(tails)])

    def _cancel_the_rest(self, state: State) -> CancelCommit | None:
        submission = state.submissions.get(self._assignment.submission.id)
        jobs = submission and state.to_run(submission)
        return CancelCommit(jobs, reason=self._limiter.stop_reason) if jobs else None

"""What goes with the calls of a burst, whichever way they are made: logs, warnings, leftovers, retries and time."""

import faulthandler
import os
import time
import traceback
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from registry.store.format.records import WARNINGS
from registry.store.format.result_files import added_up
from registry.worker.child.calls.caller import CallMaker, Ended, Surroundings
from registry.worker.child.capture import CallWarnings, CapturedOutput
from registry.worker.child.outcomes import ATTEMPTS, LOG
from registry.worker.child.recycling import Recycler
from registry.worker.child.stop_signals import StopSignals
from registry.worker.child.watching.watcher import WHOLE_BURST
from registry.worker.job import Job, job_folder, set_job_finder
from registry.worker.messages import Failure, Pause, Task
from registry.worker.shared_memory import BURST_START, CURSOR, IN_BURST

_MOST_WARNING_BYTES = 16 << 20  # of all the rows of a batch together
_MOST_LOG_BYTES = 1 << 20


class _Made(NamedTuple):
    """What came of one turn of the caller."""

    done: int = 0  # jobs whose results are held
    failure: Failure | None = None  # of the last call, whose jobs come after those
    last_rows: int = 0  # how many jobs the last call had

    @property
    def jobs(self) -> int:
        return self.done + (self.last_rows if self.failure else 0)


class Bursts:
    def __init__(
        self,
        caller: CallMaker,
        surroundings: Surroundings,
        output: CapturedOutput,
        warned: CallWarnings,
        signals: StopSignals,
    ) -> None:
        self._caller, self._output, self._warned, self._signals = caller, output, warned, signals
        self._setup, self._files, self._shared, self._unsent, self._leftovers, self._watcher = surroundings
        self._watcher.position = self._position
        self._recycler = Recycler(self._setup)
        self._pace = 0.0  # seconds for a job, lately
        self._singly_until = 0.0  # what native code does can be told apart only in bursts of one call
        self._job: Job | None = None
        self._jobs: list[tuple[int, Job]] = []  # each that a call of this burst asked for, with its position
        self._raised = 0  # how often the job at the burst's start has raised
        self._is_forked_copy = False
        os.register_at_fork(after_in_child=self._in_forked_copy)
        if not caller.is_burst_one_call:
            set_job_finder(self._current_job)
            os.register_at_fork(before=self._before_fork)

    def load(self, task: Task) -> None:
        self._task, self._ids = task, task.jobs.to_sequence()

    def begin(self, start: int, most: int) -> int:
        """Settle the size of the next burst. It is 0 if the supervisor has taken these jobs back."""
        size = int(min(most, self._caller.next_size(start), self._recycler.calls_left))
        if not self._caller.is_burst_one_call and time.perf_counter() < self._singly_until:
            size = 1
        return self._shared.begin_burst(start, size, is_one_call=self._caller.is_burst_one_call)

    def fail_without_calling(self, job_id: int) -> None:
        unsent, failure, at = self._unsent, self._task.forced_failures[job_id], self._unsent.count
        unsent.note(ATTEMPTS, at, 1, max(1, self._task.crashes.get(job_id, 1)))
        if failure.log:
            unsent.note(LOG, at, 1, failure.log, len(failure.log))
        self._note_warnings(at, 1, failure.warnings)
        unsent.time(1, time.time() - failure.seconds, failure.seconds)
        unsent.fail(failure)

    def run(self, start: int, size: int) -> Pause:
        """Returns READY unless this child should end."""
        unsent, first = self._unsent, self._unsent.count
        started, clock = time.time(), time.perf_counter()
        self._jobs.clear()
        made = self._call(start, size)
        seconds = time.perf_counter() - clock
        jobs, failure, rows = made.jobs, made.failure, made.last_rows
        calls = jobs - rows + 1
        common, own = self._output.collect(max(1, calls))
        given, unprinted = self._warned.collect()
        if rows > 1:
            warning_bytes = sum(map(len, given.get(0, ())))
            fitting = _MOST_WARNING_BYTES // (1 + warning_bytes)  # each row has its own copy of the warnings
            if fitting < rows:
                self._caller.limit_rows(fitting)
                unsent.drop_last(made.done)
                jobs = 0
        if not jobs:
            self._watcher.note(unsent, first, start, 0)
            self._caller.learn(0, seconds)
            return Pause.READY
        if common or (own and self._output.was_native):
            self._singly_until = clock + seconds + 1
        last, last_warnings = start + jobs - 1, given.pop(calls - 1, ())
        own = self._as_log(unprinted.pop(calls - 1, "")) + own
        while failure and rows == 1 and self._may_retry(failure):
            self._raised += 1
            self._shared.begin_burst(last, 1)
            failure = self._call(last, 1).failure
            own += self._output.collect(1)[1]
            last_warnings = self._warned.collect()[0].get(0, {})
            seconds = time.perf_counter() - clock
        raised, self._raised = self._raised, 0
        noted: Iterable[int] = [call for call in given if call < calls - 1]  # of the calls before the last
        if common:
            noted = range(calls - 1)
        for call in noted:
            self._note_warnings(first + call, 1, given.get(call, ()))
            self._note_log(first + call, 1, common + self._as_log(unprinted.get(call, "")))
        if failure and failure.kind == "memory" and self._setup.can_climb:
            if calls > 1:
                unsent.time(calls - 1, started, seconds)
                self._watcher.note(unsent, first, start, calls - 1)
            return Pause.NEEDS_MEMORY
        if failure:
            unsent.fail(failure, rows)
        self._note_log(first + jobs - rows, rows, common + own)
        if rows > 1 and len(own) > max(200, _MOST_LOG_BYTES // rows):
            self._note_log(
                first + 1, rows - 1, b"[see the log of job %d, the first of this batch]\n" % self._ids[start]
            )
        self._note_warnings(first + jobs - rows, rows, last_warnings)
        earlier_tries = raised + self._task.crashes.get(self._ids[last], 0)
        if earlier_tries:
            unsent.note(ATTEMPTS, first + jobs - 1, 1, 1 + earlier_tries)
        self._note_spent(first - start, start + jobs)
        self._time(jobs, calls, started, seconds)
        self._watcher.note(unsent, first, start, jobs)
        self._caller.learn(jobs, seconds)
        return Pause.WORN if self._recycler.is_due(jobs, seconds) else Pause.READY

    def _call(self, start: int, size: int) -> _Made:
        slots, before = self._shared.slots, self._unsent.count
        self._job = None
        slots[IN_BURST] = 1
        self._watcher.before_calls(start, size)
        ended = self._caller.call(start, size)
        if self._is_forked_copy:
            _end_forked_copy(ended)
        was_careful = self._leftovers.is_checked_each
        has_spread = self._leftovers.clear()
        self._signals.after_burst()
        done = self._unsent.count - before
        called = done if ended.error is None else done + 1
        if has_spread and not self._caller.is_burst_one_call and called > 1:
            self._unsent.drop_last(done)
            if was_careful:
                self._singly_until = time.perf_counter() + 1
            made = _Made()
        elif ended.rows:
            made = _Made(done, ended.failure(), ended.rows)
        else:
            made = _Made()
        slots[IN_BURST] = 0
        return made

    def _may_retry(self, failure: Failure) -> bool:
        options, can_climb = self._setup.options, self._setup.can_climb
        return not options.run_once and self._raised < options.retries and not (failure.kind == "memory" and can_climb)

    def _as_log(self, text: str) -> bytes:
        return text.encode(errors="backslashreplace") if self._setup.options.logs else b""

    def _note_log(self, first: int, jobs: int, log: bytes) -> None:
        if log:
            self._unsent.note(LOG, first, jobs, log, len(log))

    def _note_warnings(self, first: int, jobs: int, warnings: Iterable[str]) -> None:
        if warnings:
            self._unsent.note(WARNINGS, first, jobs, tuple(warnings), sum(map(len, warnings)))

    def _note_spent(self, shift: int, end: int) -> None:
        by_position: dict[int, dict[str, float]] = {}
        for position, job in self._jobs:
            if job._spent and position < end:
                by_position[position] = added_up(by_position.get(position, {}), job._spent)
        for position, spent in by_position.items():
            self._unsent.note_spent(position + shift, spent)

    def _time(self, jobs: int, calls: int, started: float, seconds: float) -> None:
        expected = self._pace * (jobs - 1)
        if calls > 1 and seconds > 0.02 + 10 * expected and not self._shared.permit:
            # The keeper ended this burst, so the time went into its last call.
            self._unsent.time(jobs - 1, started, expected)
            self._unsent.time(1, started + expected, seconds - expected)
        else:
            self._unsent.time(jobs, started, seconds)
        self._pace = seconds / jobs

    def _position(self) -> int | None:
        return WHOLE_BURST if self._caller.is_burst_one_call and self._shared.slots[IN_BURST] else self._shared.position

    def _current_job(self) -> Job:
        slots = self._shared.slots
        position = min(slots[BURST_START] + slots[CURSOR], len(self._ids) - 1)
        job_id = self._ids[position]
        if self._job is None or self._job.id != job_id:
            resets, setup = self._task.resets, self._setup

            def folder() -> str:
                epoch = next((note.commit for note in resets if job_id in note.jobs), 0)
                return job_folder(self._files, setup.registry_id, setup.version.code["folder"], job_id, epoch)

            attempt = 1 + self._raised + self._task.crashes.get(job_id, 0)
            self._job = Job(job_id, attempt, self._caller.seed_of(position), folder)
            self._jobs.append((position, self._job))
        return self._job

    def _before_fork(self) -> None:
        if not self._is_forked_copy and self._shared.slots[IN_BURST]:
            self._current_job()

    def _in_forked_copy(self) -> None:
        if not self._is_forked_copy:
            self._is_forked_copy, job = True, self._job
            set_job_finder((lambda: job) if job else None)
            faulthandler.disable()


def _end_forked_copy(ended: Ended) -> NoReturn:
    """A call has forked, and returned in the copy too."""
    error = ended.error
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            os._exit(error.code)
        os._exit(0 if error.code is None else 1)
    if error is None or error.__traceback__ is None:
        os._exit(0)
    traceback.print_exception(error)
    os._exit(1)

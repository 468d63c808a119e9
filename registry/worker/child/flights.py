"""Calls that wait: many are in flight at once, as tasks of one event loop or on threads.

The supervisor says when each try begins, since it holds the limits. This thread hears that, starts the try, and hands
over those that have ended. A try finds its job, its log and its warnings through a context variable.
"""

import contextvars
import gc
import inspect
import os
import select
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from registry.base import secrets
from registry.base.errors import DamageError, RegistryError
from registry.base.internals import forget_shown_warnings
from registry.base.units import show_seconds
from registry.store.format.records import WARNINGS
from registry.worker import failures
from registry.worker.child.calls import seeding
from registry.worker.child.calls.caller import BAD_ARGUMENTS, BAD_RESULT, Ended, Function, Surroundings
from registry.worker.child.calls.single import Arguments
from registry.worker.child.capture import KEPT, CapturedOutput
from registry.worker.child.outcomes import ATTEMPTS, LOG
from registry.worker.child.recycling import Recycler
from registry.worker.child.throttling import throttle_of
from registry.worker.child.watching.watcher import WHOLE_BURST
from registry.worker.job import Job, job_folder, set_job_finder
from registry.worker.limits.pace import CALLS
from registry.worker.messages import Begin, Channel, Failure, Landed, Pause, Task, Tried
from registry.worker.stop import STOP_SIGNALS

_GATHER_SECONDS = 0.008  # a hand-over costs a millisecond or two, whatever it holds
_OBJECTS_PER_CALL = 20
_MOST_WARNINGS = 100
_NATIVE = b"[written by native code or by a thread, while this call and others were in flight]\n"


@dataclass
class _Call:
    """One job, over all its tries in this process."""

    position: int
    job_id: int
    started: float
    begin: Begin
    job: Job | None = None
    log: bytearray = field(default_factory=bytearray)
    left_out: int = 0  # bytes of the log
    warnings: dict[str, None] = field(default_factory=dict)
    spent: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0  # of its last try, as are the next two
    value: Any = None
    ended: Ended = field(default_factory=Ended)
    has_timed_out: bool = False

    def write(self, data: bytes) -> None:
        self.log += data
        if (extra := len(self.log) - 2 * KEPT) > 0:
            del self.log[KEPT : KEPT + extra]
            self.left_out += extra

    def whole_log(self) -> bytes:
        if not self.left_out:
            return secrets.hide(bytes(self.log))
        ends = map(secrets.current().hide_in_excerpt, (bytes(self.log[:KEPT]), bytes(self.log[KEPT:])))
        return f"\n[... {self.left_out:,} bytes left out ...]\n".encode().join(ends)


_current: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class Flights:
    def __init__(
        self, function: Function, surroundings: Surroundings, channel: Channel, output: CapturedOutput
    ) -> None:
        self._function, self._channel, self._output = function, channel, output
        self._setup, self._files, _, self._unsent, _, self._watcher = surroundings
        self._concurrency = self._setup.options.concurrency_for(function.version)
        self._arguments, self._recycler = Arguments(self._files, function.version), Recycler(self._setup)
        self._streams = seeding.Streams()
        if function.version.seed is not None:
            self._streams.install()
        self._calls: dict[int, _Call] = {}
        self._ended: deque[_Call] = deque()
        self._wake, self._waker = os.pipe()
        self._is_woken = self._is_stopping = False
        self._reported = {CALLS}
        self._start = self._starter()
        # What calls in flight hold is no garbage, and the collector would walk all of it again and again.
        if young := gc.get_threshold()[0]:
            gc.set_threshold(max(young, _OBJECTS_PER_CALL * self._concurrency))
        self._watcher.position = lambda: (
            call.position if (call := self._call()) else WHOLE_BURST if self._calls else None
        )
        self._watcher.has_flights = True
        output.own_log = lambda: call.write if (call := self._call()) else None
        self._show_warning, warnings.showwarning = warnings.showwarning, self._note_warning
        set_job_finder(self._current_job)
        for number in STOP_SIGNALS:  # the supervisor has it too, and gives the calls in flight time to end
            signal.signal(number, self._note_stop)

    def run(self, task: Task, table: pa.Table) -> Pause:
        self._task, self._ids, version = task, task.jobs.to_sequence(), self._function.version
        self._seeds = None if version.seed is None else seeding.job_seeds(version, table)
        self._arguments.load(table)
        self._calls.clear()
        handed_over = 0.0
        while True:
            due = handed_over + _GATHER_SECONDS - time.monotonic() if self._concurrency > 1 else 0
            if self._ended and due <= 0:
                self._hand_over()
                handed_over = time.monotonic()
                continue
            ready = select.select([self._channel.fileno(), self._wake], [], [], due if self._ended else None)[0]
            if self._wake in ready:
                os.read(self._wake, 4096)
            if self._channel.fileno() in ready:
                if (begins := self._channel.receive()) is None:
                    raise ConnectionError
                if not begins:  # nothing is in flight, and nothing more of this task will begin
                    return Pause.READY
                for begin in begins:
                    self._begin(begin)

    def _starter(self) -> Callable[[_Call, list[Any]], object]:
        if self._function.version.is_async:
            import asyncio

            # One loop for the life of the process, so that a client which a call has cached goes on working.
            loop, tasks = asyncio.new_event_loop(), set[Any]()
            threading.Thread(target=loop.run_forever, name="batchreg-loop", daemon=True).start()

            def create(call: _Call, values: list[Any]) -> None:
                tasks.add(task := loop.create_task(self._await(call, values)))
                task.add_done_callback(tasks.discard)

            return lambda call, values: loop.call_soon_threadsafe(create, call, values)
        if self._concurrency == 1:
            return lambda call, values: contextvars.copy_context().run(self._make, call, values)
        from concurrent.futures import ThreadPoolExecutor

        threads = ThreadPoolExecutor(self._concurrency, "batchreg-call")
        return lambda call, values: threads.submit(self._make, call, values)

    def _begin(self, begin: Begin) -> None:
        position = begin.position
        call = self._calls.setdefault(position, _Call(position, self._ids[position], time.time(), begin))
        call.begin, call.job, call.ended, call.value, call.has_timed_out = begin, None, Ended(), None, False
        if begin.failure:
            return self._land(call)
        token = _current.set(call)
        try:
            self._watcher.before_calls(position, 1)
            values = [column[0] for column in self._arguments.slice(position, 1)]
        except DamageError:
            raise
        except Exception as error:
            call.ended = Ended(error, BAD_ARGUMENTS)
            return self._land(call)
        finally:
            _current.reset(token)
        self._start(call, values)

    def _make(self, call: _Call, values: list[Any]) -> None:
        began = self._enter(call)
        try:
            self._keep(call, self._function.call(values))
        except BaseException as error:
            call.ended = _raised(error)
        self._leave(call, began)

    async def _await(self, call: _Call, values: list[Any]) -> None:
        import asyncio

        began, timeout = self._enter(call), asyncio.timeout(self._setup.options.call_timeout)
        try:
            async with timeout:
                value = self._function.call(values)
                value = await value if inspect.isawaitable(value) else value
            self._keep(call, value)
        except BaseException as error:
            call.ended = _raised(error)
        call.has_timed_out = timeout.expired()
        self._leave(call, began)

    def _enter(self, call: _Call) -> float:
        _current.set(call)
        if self._seeds:
            self._streams.seed(self._seeds[call.position])
        return time.perf_counter()

    def _keep(self, call: _Call, value: Any) -> None:
        try:
            call.value = self._unsent.writer.capture(value)
        except Exception as error:
            call.ended = Ended(error.with_traceback(None), BAD_RESULT)

    def _leave(self, call: _Call, began: float) -> None:
        call.seconds = time.perf_counter() - began
        self._land(call)

    def _land(self, call: _Call) -> None:
        self._ended.append(call)
        if not self._is_woken:
            self._is_woken = True
            os.write(self._waker, b".")

    def _hand_over(self) -> None:
        self._is_woken = False
        ended = sorted((self._ended.popleft() for _ in range(len(self._ended))), key=lambda call: call.position)
        _, native = self._output.collect(1)
        tries, is_worn = [], False
        for call in ended:
            if native:
                call.write(native if self._concurrency == 1 else _NATIVE + native)
            tries.append(tried := self._tried(call))
            if tried.is_last:
                self._add_outcome(self._calls.pop(call.position), tried.failure)
                is_worn |= self._recycler.is_due(1, call.seconds)
        self._channel.send(Landed(tries, self._unsent.drain(()) if self._unsent.count else None, is_worn))

    def _tried(self, call: _Call) -> Tried:
        begin, error = call.begin, call.ended.error
        spent = call.job._spent if call.job else {}
        for name, amount in spent.items():
            call.spent[name] = call.spent.get(name, 0) + amount
        self._reported.update(spent)
        failure, throttle = begin.failure or call.ended.failure(), throttle_of(error)
        if call.has_timed_out:
            text = f"The call was ended after its call_timeout of {show_seconds(self._setup.options.call_timeout or 0)}"
            stack = failure.traceback if failure else ""
            return Tried(call.position, True, spent, Failure("timeout", text, "timeout", f"{stack}{text}\n"))
        may_go_on = begin.may_retry if throttle is None else begin.may_wait
        # A stop signal reaches the programs that calls have started too, and may be why this one failed.
        is_cut_short = self._is_stopping and not self._setup.options.run_once
        is_last = not failure or bool(begin.failure) or not (may_go_on or is_cut_short)
        return Tried(call.position, is_last, spent, failure, throttle)

    def _add_outcome(self, call: _Call, failure: Failure | None) -> None:
        unsent, at, limits = self._unsent, self._unsent.count, self._setup.options.limits
        if failure:
            unsent.fail(failure)
            call.write(failure.log)
        else:
            unsent.add_values([call.value])
            for name in sorted({*limits.rates, *limits.totals} - self._reported) if limits else ():
                call.warnings[f"UserWarning: limits names {name!r}, which no call has reported through spend()"] = None
        unsent.time(1, call.started, call.seconds)
        if call.log:
            unsent.note(LOG, at, 1, call.whole_log(), len(call.log))
        if call.warnings:
            unsent.note(WARNINGS, at, 1, tuple(call.warnings), sum(map(len, call.warnings)))
        if call.begin.attempt > 1:
            unsent.note(ATTEMPTS, at, 1, call.begin.attempt)
        unsent.note_spent(at, call.spent)
        self._watcher.note_one(unsent, at, call.position)

    def _call(self) -> _Call | None:
        """A task that a call has left behind still has its context."""
        call = _current.get()
        if call is None and self._concurrency == 1 and len(self._calls) == 1 and not self._ended:
            return next(iter(self._calls.values()), None)  # a thread that the one call has started
        return call if call and self._calls.get(call.position) is call else None

    def _current_job(self) -> Job:
        if (call := self._call()) is None:
            raise RegistryError(
                "current_job() can't tell which of the calls in flight this thread works for. Call it in the function "
                "itself and hand the job over, or start the thread with asyncio.to_thread."
            )
        if call.job is None:
            setup, epoch = self._setup, next((n.commit for n in self._task.resets if call.job_id in n.jobs), 0)
            folder = partial(
                job_folder, self._files, setup.registry_id, setup.version.code["folder"], call.job_id, epoch
            )
            call.job = Job(call.job_id, call.begin.attempt, self._seeds[call.position] if self._seeds else None, folder)
        return call.job

    def _note_warning(self, message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if (call := self._call()) and len(call.warnings) < _MOST_WARNINGS:
            text = failures.clip(f"{category.__name__}: {message}", 2000)
            if text not in call.warnings:
                call.warnings[text] = None
                self._show_warning(message, category, *place, **more)
        forget_shown_warnings()

    def _note_stop(self, number: int, _: object) -> None:
        self._is_stopping = True


def _raised(error: BaseException) -> Ended:
    stack = error.__traceback__
    while stack and stack.tb_frame.f_code.co_filename in (__file__, Function.call.__code__.co_filename):
        stack = stack.tb_next
    return Ended(BaseException.with_traceback(error, stack))

"""`reg.executor()`: a `concurrent.futures.Executor` whose calls are jobs.

The caller's thread freezes the code (`call_code`) and takes the arguments (`call_values`). `rounds` does the rest.
"""

import concurrent.futures.thread  # noqa: F401  (its hook at exit must be older than ours, to run after it)
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from registry.base import secrets
from registry.base.config import load_config
from registry.base.internals import before_threads_are_joined
from registry.base.process import usable_cores
from registry.dispatch.submit.request import make_request
from registry.executor.call_code import Around, Codes, Initializer, SplitCall, split_call
from registry.executor.call_values import CallValues, StoredOnce, is_plain
from registry.executor.receivers import ManyOutcomes, OneFuture
from registry.executor.rounds import Calls, Rounds
from registry.freezing.live_code import Check, Moment
from registry.supervise.driver import Driver
from registry.supervise.pools import WarmWorkers
from registry.values.identity import python_scalar

_NUMBERS = frozenset({int, float, bool, type(None)})
# Iterating over these runs none of the user's code.
_INERT: set[type] = {list, tuple, range, str, set, frozenset, dict, deque, itertools.repeat, itertools.product}
_INERT |= set(map(type, [{}.keys(), {}.values(), {}.items(), iter([]), iter(()), iter(range(0))]))

GivenCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]  # a function, its arguments and its keywords

_open: "weakref.WeakSet[Rounds]" = weakref.WeakSet()


def _finish_at_exit() -> None:
    """As with the standard executors, the program does not end before its futures."""
    for rounds in list(_open):
        rounds.close()
        rounds.thread.join()


before_threads_are_joined(_finish_at_exit)
os.register_at_fork(after_in_child=_open.clear)


def _workers(workers: int | None, options: dict[str, Any]) -> int | None:
    """Takes their other names out of the options."""
    names = [name for name in ("max_workers", "n_jobs") if name in options]
    if len(names) + (workers is not None) > 1:
        raise TypeError("Give one of workers, max_workers and n_jobs: they mean the same.")
    count = options.pop(names[0]) if names else workers
    if names == ["n_jobs"] and isinstance(count, int) and count < 0:  # as in joblib, -1 is all cores
        return max(1, usable_cores() + 1 + count)
    return count


def _initializer(options: dict[str, Any]) -> Initializer | None:
    function, arguments = options.pop("initializer", None), tuple(options.pop("initargs", ()))
    if not callable(function) and (function is not None or arguments):
        raise TypeError(f"initializer must be a function, which is called with initargs, not {function!r:.60}")
    return (function, arguments) if function else None


class RegistryExecutor(Executor):
    def __init__(self, driver: Driver, workers: int | None, submit_options: Mapping[str, Any]) -> None:
        store = driver.store
        options = {name: value for name, value in submit_options.items() if value is not None}
        workers, initializer = _workers(workers, options), _initializer(options)
        if workers is None and options.get("concurrency", 1) != 1:
            workers = 1
        request = make_request(load_config(), {**options, "workers": workers})  # a wrong option is refused here
        if request.options.limits:  # so that all its rounds share one count
            options["limits"] = request.options.limits
        warm = WarmWorkers(driver, workers, options.pop("backend", None), options.pop("resources", None))
        self._max_workers = warm.slots  # other libraries read this from the standard executors
        objects = StoredOnce(store.objects)
        self._codes, self._values = Codes(objects, store, initializer), CallValues(objects)
        self._lock = threading.RLock()  # for those two
        self._is_shut_down = False
        self._rounds = Rounds(driver, warm, options)
        _open.add(self._rounds)
        weakref.finalize(self, self._rounds.close).atexit = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._submit_together([(fn, args, kwargs)], self._rounds.period)[0]

    def _submit_together(
        self, calls: Sequence[GivenCall], period: object, around: Around = nullcontext, check: Check | None = None
    ) -> list[Future[Any]]:
        """What these calls share, be it a global or an argument, is read once."""
        self._check_open()
        futures: list[Future[Any]] = []
        with self._moment(check) as moment:
            for fn, args, kwargs in calls:
                future: Future[Any] = Future()
                futures.append(future)
                try:
                    call, row = self._capture(split_call(fn, args, kwargs, around), moment)
                    code = self._codes.code_for(call, moment, period, call.row)
                except Exception as error:
                    future.set_exception(error)
                else:
                    self._rounds.add(Calls(code, [row or [None]], OneFuture(future)))
        return futures

    @contextmanager
    def _moment(self, check: Check | None = None) -> Iterator[Moment]:
        with self._lock:
            try:
                yield Moment(check)
            finally:
                self._values.end()

    def _capture(self, call: SplitCall, moment: Moment) -> tuple[SplitCall, list[Any]]:
        values = call.row
        if call.bound and secrets.current():
            values = [self._values.concealed(each) if at in call.bound else each for at, each in enumerate(values)]
        if all(map(is_plain, values)):
            return call, values
        self._values.begin(moment)
        row = self._values.capture(values)
        if row is None:
            return call.packed(), [self._values.capture_together(values)]
        return call, row

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Any]:
        """`chunksize` is checked and has no effect, since calls are gathered anyway."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        self._check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        arguments: Iterable[tuple[Any, ...]] = zip(*iterables, strict=False)
        if buffersize is None and all(type(each) in _INERT or _is_array(each) for each in iterables):
            arguments = list(arguments)
            if outcomes := self._map_at_once(fn, arguments):
                return outcomes.values(deadline)
            submitted = self._submit_together([(fn, args, {}) for args in arguments], period=object())
            return _in_order(deque(submitted), iter(()), deadline)
        # A generator may change a global between two calls, or yield one array again and again.
        futures = (self.submit(fn, *args) for args in arguments)
        return _in_order(deque(itertools.islice(futures, buffersize)), futures, deadline)

    def _map_at_once(self, fn: Any, arguments: list[tuple[Any, ...]]) -> ManyOutcomes | None:
        """With no Future, and for numbers no Python step, for each call. None if these calls are not so simple."""
        are_numbers = _NUMBERS.issuperset(map(type, itertools.chain.from_iterable(arguments)))
        others = [] if are_numbers else list(itertools.chain.from_iterable(arguments))
        if not arguments or not all(is_plain(python_scalar(value)) for value in others):
            return None
        try:
            call = split_call(fn, arguments[0], {})
            with self._moment() as moment:
                self._values.begin(moment)
                call, first = self._capture(call, moment)
                if call.is_packed:
                    return None
                code = self._codes.code_for(call, moment, object(), [*call.row, *others])
                rows: list[Any] = arguments
                if not all(map(is_plain, others)):
                    rows = list(map(self._values.capture, arguments))
        except Exception:  # each future will have it
            return None
        stop = len(first) - len(call.keywords)
        before, after = first[: stop - len(arguments[0])], first[stop:]
        if before or after:
            rows = [(*before, *row, *after) for row in rows]
        outcomes = ManyOutcomes(len(rows))
        self._rounds.add(Calls(code, rows, outcomes))
        return outcomes

    def _check_open(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        self._rounds.close(cancel=cancel_futures)
        if wait:
            self._rounds.thread.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        try:
            if kind is not None and issubclass(kind, KeyboardInterrupt):
                self._interrupt()
            self.shutdown(wait=True)
        except KeyboardInterrupt:
            self._interrupt()
            raise
        if kind is not None and kind is not GeneratorExit:  # a generator that is closed early has not failed
            self._rounds.repeats.give_back()
        return False

    def _interrupt(self) -> None:
        """Ctrl-C drops the calls that are still waiting. Those handed over finish without us, and are stored."""
        _open.discard(self._rounds)
        self._rounds.abandon()
        self.shutdown(wait=False, cancel_futures=True)
        self._rounds.repeats.give_back()


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"


def _in_order(ahead: deque[Future[Any]], rest: Iterator[Future[Any]], deadline: float | None) -> Iterator[Any]:
    try:
        while ahead:
            ahead[0].exception(None if deadline is None else deadline - time.monotonic())
            ahead.extend(itertools.islice(rest, 1))
            yield ahead.popleft().result()
    finally:
        for future in ahead:
            future.cancel()

"""`reg.parallel()`: a backend for joblib, on the executor."""

import contextvars
import copy
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from joblib.parallel import (
    AutoBatchingMixin,
    FallbackToBackend,
    LokyBackend,
    Parallel,
    ParallelBackendBase,
    ThreadingBackend,
    parallel_config,
)

from registry.adapters.callers import inside_parallel
from registry.base.errors import warn
from registry.executor.call_values import Keyed
from registry.executor.executor import GivenCall, RegistryExecutor
from registry.freezing.describe import generators
from registry.freezing.settings import script_warnings

_UNSET = -sys.maxsize  # the n_jobs of a `Parallel` that was given none

# Inside `reg.parallel()`, the other backends that the user has been told of.
_told: contextvars.ContextVar[set[type]] = contextvars.ContextVar("told")


@contextmanager
def parallel(executor: RegistryExecutor) -> Iterator[None]:
    _watch_parallels()
    token = _told.set(set())
    try:
        with executor, parallel_config(RegistryBackend(executor)):
            yield
    finally:
        _told.reset(token)


@functools.cache
def _watch_parallels() -> None:
    """joblib asks the active backend nothing when a `Parallel` names another, and shows it no calls until too late."""
    call = Parallel.__call__

    @functools.wraps(call)
    def watched_call(self: Any, iterable: Iterable[GivenCall]) -> Any:
        if not isinstance(self._backend, RegistryBackend):
            _tell_of_other_backend(self)
        elif self.n_jobs == _UNSET:
            iterable, are_in_sequence = _peek_for_shared_generator(iterable)
            if are_in_sequence:
                self.n_jobs = 1
                try:
                    return call(self, iterable)
                finally:
                    self.n_jobs = _UNSET
        return call(self, iterable)

    Parallel.__call__ = watched_call


def _tell_of_other_backend(parallel: Any) -> None:
    told, kind, options = _told.get(None), type(parallel._backend), parallel._backend_kwargs
    asks_for_threads = options["require"] == "sharedmem" or options["prefer"] == "threads"
    if told is None or kind in told or (asks_for_threads and getattr(kind, "supports_sharedmem", False)):
        return
    told.add(kind)
    warn(
        f"A joblib.Parallel inside reg.parallel() names another backend ({kind.__name__}), so nothing of its "
        "calls is stored. To store them, leave out its backend=."
    )


def _peek_for_shared_generator(calls: Iterable[GivenCall]) -> tuple[Iterable[GivenCall], bool]:
    """The calls, and whether the first two are given one random generator.

    Without us and without n_jobs, each draws where the last stopped. Copies would all give the same numbers.
    """

    def generators_of(call: GivenCall) -> set[int]:
        _, args, kwargs = call
        return {id(value) for value in (*args, *kwargs.values()) if generators.is_generator(type(value))}

    rest = iter(calls)
    first = list(itertools.islice(rest, 1))
    if first and generators_of(first[0]):
        first += itertools.islice(rest, 1)
    is_shared = len(first) == 2 and bool(generators_of(first[0]) & generators_of(first[1]))
    return calls if isinstance(calls, Sequence) else itertools.chain(first, rest), is_shared


class RegistryBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = _UNSET
    parallel: Any = None  # the one that this backend serves
    supports_retrieve_callback = True
    # joblib hands over two of its batches for each worker, so their length is how far ahead we can submit.
    MIN_IDEAL_BATCH_DURATION = 0.5
    MAX_IDEAL_BATCH_DURATION = 4

    def __init__(self, executor: RegistryExecutor, **options: Any) -> None:
        super().__init__(**options)
        self._executor = executor

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if self.parallel is None:
            # Estimators split their data, and so their random numbers, by this answer. It must be as without us.
            return int(LokyBackend(nesting_level=0).effective_n_jobs(n_jobs))
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None or n_jobs == _UNSET:
            n_jobs = -1
        if n_jobs > 0:
            return n_jobs
        return max(2, self._executor._max_workers + 1 + n_jobs)  # with 1, joblib would bypass us

    def configure(self, n_jobs: int, parallel: Any, **options: Any) -> int:
        """Gives this `Parallel` a backend of its own, since joblib's calls on a backend don't say who is asking."""
        if options.get("prefer") == "threads":  # such calls may write to memory that they share
            if n_jobs == _UNSET:
                parallel.n_jobs = 1
            raise FallbackToBackend(ThreadingBackend(nesting_level=self.nesting_level))
        if options.get("initializer"):
            raise ValueError(
                "reg.parallel() runs no initializer, since a stored result could not depend on it. "
                "Do that work in a function under functools.cache, which the calls use."
            )
        parallel._backend = own = copy.copy(self)
        own.parallel = parallel
        return own.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self.reset_batch_stats()
        self._period, self._unfinished = object(), set[Future[Any]]()
        # Later batches come from the executor's thread, which lacks the caller's settings of NumPy and decimal.
        self._context = contextvars.copy_context()

    def submit(self, func: Any, callback: Callable[[Any], None]) -> list[Future[Any]]:
        """Each call is a job of its own, since joblib forms other batches on each run."""
        futures = self._context.copy().run(self._submit_batch, func.items)
        unfinished, left, lock = self._unfinished, set(futures), threading.Lock()
        unfinished.update(futures)

        def on_done(future: Future[Any]) -> None:
            unfinished.discard(future)
            is_failure = future.cancelled() or future.exception() is not None
            with lock:
                if future not in left:
                    return
                left.difference_update(futures if is_failure else [future])
                if left:
                    return
            callback([future] if is_failure else futures)

        for future in futures:
            future.add_done_callback(on_done)
        return futures

    def _submit_batch(self, batch: Sequence[GivenCall]) -> list[Future[Any]]:
        calls = []
        for function, args, kwargs in batch:
            if type(function).__name__ == "_FuncWrapper" and type(function).__module__.startswith("sklearn."):
                function, kwargs = _same_on_each_run(function, kwargs)
            calls.append((function, args, kwargs))
        return self._executor._submit_together(calls, self._period, inside_parallel, _refuse_writable_memory_map)

    def retrieve_result_callback(self, futures: list[Future[Any]]) -> list[Any]:
        return [future.result() for future in futures]

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(getattr(self, "_unfinished", ())):
            future.cancel()


def _refuse_writable_memory_map(value: Any) -> None:
    """joblib's workers share such an array, or a view of one, with the caller. Ours would write to a copy."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not issubclass(type(value), numpy.ndarray) or not value.flags.writeable:
        return
    while value is not None:  # `stride_tricks` puts an object that is no array among the bases
        if isinstance(value, numpy.memmap) and value.mode in ("r+", "w+"):
            raise ValueError(
                f"Inside reg.parallel() a call gets a copy of the writable memory map {value.filename}, so what it "
                'wrote would be lost. Return the values instead. If calls only read it, open it with mode="r".'
            )
        value = getattr(value, "base", None)


def _same_on_each_run(wrapper: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """scikit-learn sends along things that would make each run's calls new ones, and that change no result."""
    kwargs = dict(kwargs)
    is_fit = getattr(wrapper, "__name__", "") == "_fit_and_score"
    for name, value in list(kwargs.items()):
        if type(value).__name__ == "CallbackContext" and not getattr(value, "_callbacks", True):
            kwargs[name] = None if is_fit else Keyed(value, None)  # it holds a random id and the time
    if is_fit:
        if "caller" in kwargs and kwargs.get("callback_ctx") is None:
            kwargs["caller"] = None  # the whole search, for the callbacks
        if kwargs.get("verbose", 3) <= 2 and "candidate_progress" in kwargs:
            kwargs["candidate_progress"] = None  # it changes when the grid grows
    # Each import adds to the warning filters. Only those that raise can change a result.
    filters = list(getattr(wrapper, "warning_filters", ()))
    own = script_warnings.scripts_own(script_warnings.as_values(filters))
    key = {**vars(wrapper), "warning_filters": own if any(item[0] == "error" for item in own) else []}
    return Keyed(wrapper, key), kwargs

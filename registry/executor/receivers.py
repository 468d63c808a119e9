"""Where the outcomes of an executor's calls go: to a future, or to the iterator of a `map`."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol


class Receiver(Protocol):
    def start(self) -> bool:
        """Asked before calls are handed over. False if they are no longer wanted."""

    def succeed(self, positions: Sequence[int], values: Sequence[Any]) -> None: ...

    def fail(self, position: int, error: BaseException) -> None: ...

    def cancel(self, first: int) -> None:
        """The calls from this position on will never be handed over."""


class OneFuture:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def start(self) -> bool:
        return self._future.set_running_or_notify_cancel()

    def succeed(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        future = self.__dict__.pop("_future")  # the rest of its round must not keep its result alive
        future.set_result(values[0])

    def fail(self, position: int, error: BaseException) -> None:
        self.__dict__.pop("_future").set_exception(error)

    def cancel(self, first: int) -> None:
        self._future.cancel()
        self._future.set_running_or_notify_cancel()


class ManyOutcomes:
    """Those of one `map`, which are kept only until they have been yielded."""

    def __init__(self, count: int) -> None:
        self._count, self._is_wanted = count, True
        self._values: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._changed = threading.Condition()

    def start(self) -> bool:
        return self._is_wanted

    def succeed(self, positions: Sequence[int], values: Sequence[Any]) -> None:
        with self._changed:
            self._values.update(zip(positions, values, strict=True))
            self._changed.notify_all()

    def fail(self, position: int, error: BaseException) -> None:
        with self._changed:
            self._errors[position] = error
            self._changed.notify_all()

    def cancel(self, first: int) -> None:
        self.fail(first, CancelledError())

    def values(self, deadline: float | None) -> Iterator[Any]:
        try:
            for position in range(self._count):
                if position not in self._values:
                    self._await(position, deadline)
                yield self._values.pop(position)
        finally:
            self._is_wanted = False

    def _await(self, position: int, deadline: float | None) -> None:
        with self._changed:
            seconds = None if deadline is None else deadline - time.monotonic()
            if not self._changed.wait_for(lambda: position in self._values or position in self._errors, seconds):
                raise TimeoutError
        if position in self._errors:
            raise self._errors.pop(position)

"""The outcomes that a child holds until it hands them over."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from registry.store.records import ERROR_COLUMNS
from registry.values import arrays
from registry.values.cells import ATOMS
from registry.values.results import ResultWriter
from registry.worker.link import Failure, Outcomes
from registry.worker.recycling import peak_memory


class Batch:
    def __init__(self, put: Callable[[bytes], str]) -> None:
        self._put = put
        self.writer = ResultWriter(self._put_object)
        self.kind: type | None = None  # an immutable type that most results have, and that needs no capture
        self._clear()

    def _clear(self) -> None:
        self.values: list[Any] = []  # captured results; None for a failure
        self.is_mixed = False
        self.failures: dict[int, Failure] = {}  # these three by position in `values`
        self.logs: dict[int, bytes] = {}
        self.attempts: dict[int, int] = {}
        self._laps: list[tuple[int, float, float]] = []  # calls, when they started, seconds for each
        self._objects: list[str] = []

    def _put_object(self, data: bytes) -> str:
        self._objects.append(self._put(data))
        return self._objects[-1]

    def time(self, calls: int, started: float, seconds: float) -> None:
        self._laps.append((calls, started, seconds / calls))

    def fail(self, failure: Failure) -> None:
        self.failures[len(self.values)] = failure
        self.values.append(None)

    def adapt(self) -> None:
        """After a lap in which some result was not of `kind`."""
        if len(self.values) == 1 and not self.failures and type(self.values[0]) in ATOMS:
            self.kind = type(self.values[0])
        else:
            self.is_mixed = True

    def drain(self) -> Iterator[Outcomes]:
        counts, starts, each = zip(*self._laps, strict=True)
        timing = {
            "job_started": arrays.runs([int(start * 1e6) for start in starts], counts),
            "job_nanos": arrays.runs([int(seconds * 1e9) for seconds in each], counts),
        }
        seconds = sum(count * one for count, one in zip(counts, each, strict=True))
        for start, stop, columns in self._encode(0, len(self.values)):
            columns |= {name: column[start:stop] for name, column in timing.items()}
            yield Outcomes(
                stop - start,
                arrays.to_ipc(arrays.table_of(columns)),
                [position - start for position in self.failures if start <= position < stop],
                tuple(dict.fromkeys([*self._objects, *self.writer.stored_classes])),
                seconds * (stop - start) / len(self.values),
                max(each),
                starts[0],
                peak_memory(),
            )
        if self.is_mixed and type(self.values[-1]) in ATOMS and len(self.values) - 1 not in self.failures:
            self.kind = type(self.values[-1])
        self._clear()

    def _encode(self, start: int, stop: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
        try:
            columns = self._columns(start, stop)
        except arrays.BatchTooBig:
            yield from self._encode(start, (start + stop) // 2)
            yield from self._encode((start + stop) // 2, stop)
        else:
            yield start, stop, columns

    def _columns(self, start: int, stop: int) -> dict[str, Any]:
        def sparse(build: Callable[[Any], Any], items: Iterable[tuple[int, Any]]) -> Any:
            here = {position - start: item for position, item in sorted(items) if start <= position < stop}
            return arrays.spread(build(list(here.values())), list(here), stop - start)

        values = self.values if stop - start == len(self.values) else self.values[start:stop]
        kind = None if self.is_mixed else self.kind
        if not self.failures:
            columns = self.writer.columns(values, kind)
        else:
            done = [position for position in range(stop - start) if start + position not in self.failures]
            dense = self.writer.columns([values[position] for position in done], kind) if done else {}
            columns = {name: arrays.spread(column, done, stop - start) for name, column in dense.items()}
            for slot, name in enumerate(ERROR_COLUMNS):
                columns[name] = sparse(arrays.texts, ((at, failure[slot]) for at, failure in self.failures.items()))
        if self.logs:
            columns["job_log"] = sparse(arrays.binaries, self.logs.items())
        if self.attempts:
            columns["job_attempts"] = sparse(arrays.integers, self.attempts.items())
        return columns

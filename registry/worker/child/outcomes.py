"""The outcomes that a child has not yet handed over. Those of an executor go even while a slow call is running."""

import signal
import struct
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import pyarrow as pa

from registry.sources.entries import OWN, SHARES, Stretch
from registry.store.format.records import ERROR_COLUMNS, EXCEPTION, WARNINGS
from registry.store.format.result_files import added_up
from registry.values import arrays
from registry.values.cells import ATOMS, CellWriter
from registry.values.names import SPENT_PREFIX, escape
from registry.values.results import ResultWriter
from registry.worker.child.recycling import peak_memory
from registry.worker.messages import Channel, Failure, Outcomes

LOG, ATTEMPTS = "job_log", "job_attempts"

_MOST_BYTES = 8 << 20
_WIDEST_FORM = 64
_BUILDERS: dict[str, Any] = {
    **dict.fromkeys(ERROR_COLUMNS, arrays.texts),
    **dict.fromkeys((LOG, EXCEPTION), arrays.binaries),
    **dict.fromkeys((ATTEMPTS, *SHARES), arrays.integers),
    OWN: lambda lists: arrays.lists(lists, arrays.binaries(list(chain.from_iterable(lists)))),
    WARNINGS: lambda lists: arrays.lists(lists, arrays.texts(list(chain.from_iterable(lists)))),
}
_PATIENCE = 0.05  # seconds


class DictForm(NamedTuple):
    """What dicts of plain values have in common. The call loop takes such dicts apart, which beats copying them."""

    keys: tuple[str, ...]
    kinds: tuple[type, ...]


class UnsentOutcomes:
    """Results come as Python values or as columns. What only some jobs have, such as a log, is a note."""

    def __init__(self, put: Callable[[bytes], str], *, keeps_scalars: bool = False) -> None:
        self._put = put
        self.writer = ResultWriter(self._put_object, keeps_scalars=keeps_scalars)
        self.cells = CellWriter(self._put_object)
        self.kind: type | None = None  # an immutable type that most results have, and that needs no capture
        self.item_kinds: tuple[type, ...] = ()  # if that is `tuple`: the immutable type of each item
        self.form: DictForm | None = None  # of the latest results. It changes only while there are no `values`.
        self._clear()

    def _clear(self) -> None:
        self.values: list[Any] = []  # captured results that are not yet encoded; None for a failure
        self.fields: list[Any] = []  # the values of each dict for which `form` stands among `values`
        self._is_mixed = False
        self._gaps: set[int] = set()  # the failures among `values`
        self._tables: list[pa.Table] = []
        self._encoded = 0
        self.failed: list[int] = []
        self._notes: dict[str, list[tuple[int, int, Any]]] = {}  # by column: the first job, how many, the value
        self._bytes = 0  # of the notes, and of results that came as columns
        self._bursts: list[tuple[int, float, float]] = []
        self._objects: list[str] = []
        self._spent: dict[str, float] = {}
        self.stretches: list[Stretch] = []  # what has been added to the lists of sources that jobs share

    def _put_object(self, data: bytes) -> str:
        self._objects.append(self._put(data))
        return self._objects[-1]

    @property
    def count(self) -> int:
        return self._encoded + len(self.values)

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES

    def time(self, jobs: int, started: float, seconds: float) -> None:
        self._bursts.append((jobs, started, seconds / jobs))

    def add_values(self, captured: list[Any]) -> None:
        self.values += captured
        self._is_mixed = True

    def add_tables(self, tables: list[pa.Table]) -> None:
        self.encode()
        self._tables += tables
        self._encoded += sum(map(len, tables))
        self._bytes += sum(table.get_total_buffer_size() for table in tables)

    def take_from(self, other: "UnsentOutcomes") -> None:
        """Move all the outcomes of another's single calls to the end of these."""
        first = self.count
        self.failed += (first + at for at in other.failed)
        self._gaps.update(len(self.values) + at for at in other._gaps)
        self.add_values(other.values)
        for column, notes in other._notes.items():
            self._notes.setdefault(column, []).extend((first + at, jobs, value) for at, jobs, value in notes)
        self._bytes += other._bytes
        self._bursts += other._bursts
        self._objects += (*other._objects, *other.writer.stored_classes)
        self.stretches += other.stretches
        self._spent = added_up(self._spent, other._spent)
        other._clear()

    def fail(self, failure: Failure, jobs: int = 1) -> None:
        first = self.count
        self.failed += range(first, first + jobs)
        self._gaps.update(range(len(self.values), len(self.values) + jobs))
        self.values += [None] * jobs
        for column, text in zip(ERROR_COLUMNS, failure[:4], strict=True):
            self.note(column, first, jobs, text, len(text))
        if failure.exception:
            self.note(EXCEPTION, first, jobs, failure.exception, len(failure.exception))

    def note(self, column: str, first: int, jobs: int, value: Any, size: int = 0) -> None:
        """A later note replaces an earlier one."""
        self._notes.setdefault(column, []).append((first, jobs, value))
        self._bytes += jobs * size

    def note_spent(self, at: int, spent: Mapping[str, float]) -> None:
        for name, amount in spent.items():
            self.note(SPENT_PREFIX + escape(name), at, 1, float(amount))
            self._spent[name] = self._spent.get(name, 0) + amount

    def drop_last(self, jobs: int) -> None:
        """The results of the last burst, for which nothing has been noted yet."""
        keep = self.count - jobs
        del self.values[max(0, keep - self._encoded) :]
        self.trim_fields()
        while self._encoded > keep:
            self._encoded -= len(self._tables.pop())

    def trim_fields(self) -> None:
        """To those of the dicts among `values`."""
        if self.form:
            del self.fields[len(self.form.keys) * sum(value is self.form for value in self.values) :]

    def adapt(self) -> None:
        """After a burst in which some result was not of `kind`."""
        if len(self.values) == 1 and not self._gaps and not self.form and type(self.values[0]) in ATOMS:
            self.kind = type(self.values[0])
        else:
            self._is_mixed = True

    def encode(self) -> None:
        """Turn the values into columns: every few thousand, while they are in the cache, so their memory is reused."""
        if not self.values:
            return
        if self.form and (self._is_mixed or self._gaps):
            self._restore_dicts(self.form)
        self._tables += self._encode(0, len(self.values))
        self._encoded += len(self.values)
        if self._is_mixed and len(self.values) - 1 not in self._gaps:
            last = self.values[-1]
            if type(last) in ATOMS:
                self.kind = type(last)
            elif type(last) is tuple and 0 < len(last) <= _WIDEST_FORM:  # any other would have become a cell
                self.kind, self.item_kinds = tuple, tuple(map(type, last))
            elif len(self.values) > 1 and not any(column.null_count for column in self._tables[-1].columns):
                self.form = _common_form(*self.values[-2:])
        self.values, self.fields, self._is_mixed, self._gaps = [], [], False, set()

    def _restore_dicts(self, form: DictForm) -> None:
        fields = iter(self.fields)
        self.values = [dict(zip(form.keys, fields, strict=False)) if each is form else each for each in self.values]
        self.form, self._is_mixed = None, True

    def drain(self, changed_consts: tuple[str, ...]) -> Outcomes:
        self.encode()
        table = arrays.stack(self._tables)
        if table.get_total_buffer_size() < 8 << 20:
            table = table.combine_chunks()
        if self._notes:
            notes = {column: self._spread(column, notes) for column, notes in self._notes.items()}
            table = arrays.table_of(arrays.columns_of(table) | notes)
        objects = tuple(dict.fromkeys([*self._objects, *self.writer.stored_classes]))
        records, memory = arrays.to_ipc(table), peak_memory()
        outcomes = Outcomes(
            self._encoded,
            records,
            self._bursts,
            self.failed,
            objects,
            memory,
            changed_consts,
            self.stretches,
            self._spent,
        )
        self._clear()
        return outcomes

    def _encode(self, start: int, stop: int) -> list[pa.Table]:
        try:
            return [arrays.table_of(self._columns(start, stop))]
        except arrays.BatchTooBig:
            return self._encode(start, (start + stop) // 2) + self._encode((start + stop) // 2, stop)

    def _columns(self, start: int, stop: int) -> dict[str, pa.Array]:
        if self.form:
            width = len(self.form.keys)
            by_key = [self.fields[start * width + slot : stop * width : width] for slot in range(width)]
            return self.writer.alike(self.form.keys, None, by_key, self.form.kinds)
        values = self.values if stop - start == len(self.values) else self.values[start:stop]
        kind = None if self._is_mixed else self.kind
        if not self._gaps:
            return self.writer.columns(values, kind)
        done = [position for position in range(stop - start) if start + position not in self._gaps]
        if not done:  # a table needs some column to have a length
            return {ERROR_COLUMNS[0]: pa.nulls(stop - start, pa.string())}
        dense = self.writer.columns([values[position] for position in done], kind)
        return {name: arrays.spread(column, done, stop - start) for name, column in dense.items()}

    def _spread(self, column: str, notes: list[tuple[int, int, Any]]) -> pa.Array:
        """Each note's value, repeated for its jobs, with nulls between."""
        _, lengths, each = zip(*notes, strict=True)
        if column in (OWN, *SHARES) and sum(lengths) == self._encoded:  # these come in order, and never overlap
            if column in SHARES:
                return arrays.runs(each, lengths)
            if len(each) == self._encoded:
                return _BUILDERS[column](each)
        values: dict[Any, int] = {}
        sources, present = bytearray(8 * self._encoded), bytearray(self._encoded)
        for first, jobs, value in notes:
            sources[8 * first : 8 * (first + jobs)] = struct.pack("q", values.setdefault(value, len(values))) * jobs
            present[first : first + jobs] = b"\1" * jobs
        validity = arrays.booleans(present).buffers()[1]  # type: ignore[arg-type]
        indices = pa.Array.from_buffers(pa.int64(), self._encoded, [validity, pa.py_buffer(sources)])
        return _BUILDERS.get(column, arrays.floats)(list(values)).take(indices)


def _common_form(one: Any, other: Any) -> DictForm | None:
    """Of two captured results. The loop knows keys by identity, so those that each call makes anew are of no use."""
    if type(one) is not dict or type(other) is not dict or not 0 < len(one) == len(other) <= _WIDEST_FORM:
        return None
    has_same_keys = all(map(is_, one, other)) and all(type(key) is str for key in one)
    return DictForm(tuple(one), tuple(map(type, one.values()))) if has_same_keys else None


class PromptOutcomes:
    """Takes the outcomes after each burst. If no further burst ends for a while, a thread sends them."""

    def __init__(self, channel: Channel, put: Callable[[bytes], str]) -> None:
        self._channel, self._waiting = channel, UnsentOutcomes(put)
        self._lock, self._has_any = threading.Lock(), threading.Event()
        self._taken = 0.0
        threading.Thread(target=self._send_when_late, name="batchreg-outcomes", daemon=True).start()

    def take(self, unsent: UnsentOutcomes) -> None:
        with self._lock:
            self._waiting.take_from(unsent)
            self._taken = time.monotonic()
        if self._waiting.is_full:
            self.send()
        elif not self._has_any.is_set():
            self._has_any.set()

    def send(self) -> None:
        with self._lock:
            self._has_any.clear()
            if self._waiting.count:
                self._channel.send(self._waiting.drain(()))

    def _send_when_late(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are meant for the call
        with suppress(OSError):  # the supervisor has gone, which the main thread will find too
            while self._has_any.wait():
                time.sleep(_PATIENCE)
                if time.monotonic() - self._taken >= _PATIENCE:
                    self.send()

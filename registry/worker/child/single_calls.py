"""One call for each job, in bursts of about two milliseconds."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from registry.base.errors import DamageError
from registry.store.arguments import GROUP
from registry.store.files import Files
from registry.store.maps import Version
from registry.store.objects import Objects
from registry.values.arrays import columns_of
from registry.values.cells import PLAIN_TAGS
from registry.values.decode import decode
from registry.values.names import ARGUMENT, by_name
from registry.worker.child import seeding
from registry.worker.child.call_loop import CallLoops
from registry.worker.child.caller import BAD_ARGUMENTS, BAD_RESULT, CallMaker, Ended, Function, Surroundings
from registry.worker.messages import Task
from registry.worker.shared_memory import BURST

_BURST_SECONDS = 0.002
_TIMED_ALONE = 0.0008  # a call that takes this long is timed alone
_CHECKED_EACH = 5e-6  # after a call that takes this long, a look for leftovers costs too little to show
_POSITIONS = list(range(BURST))


class SingleCalls(CallMaker):
    def __init__(self, function: Function, surroundings: Surroundings) -> None:
        super().__init__(function, surroundings)
        self._arguments = _Arguments(self._files, function.version)
        self._streams = seeding.Streams()
        if function.version.seed is not None:
            self._streams.install()
        self._loops = CallLoops(function, self._shared)
        self._size, self._pace = 1, 1.0  # of the next burst; seconds for a call

    def load(self, task: Task, table: pa.Table) -> None:
        version = self._function.version
        self._seeds = None if version.seed is None else seeding.job_seeds(version, table)
        self._arguments.load(table)

    def seed_of(self, position: int) -> bytes | None:
        return self._seeds[position] if self._seeds else None

    def next_size(self, start: int) -> int:
        return self._size

    def learn(self, jobs: int, seconds: float) -> None:
        self._pace = max(seconds / jobs, 1e-9) if jobs else 1.0
        if self._pace > _TIMED_ALONE or self._function.version.call == "group":
            self._size = 1
        else:
            self._size = max(1, min(BURST, 4 * jobs, int(_BURST_SECONDS / self._pace)))

    def call(self, start: int, size: int) -> Ended:
        unsent, leftovers = self._unsent, self._leftovers
        try:
            columns = self._arguments.slice(start, size)
        except DamageError:
            raise
        except Exception as error:
            return Ended(error, BAD_ARGUMENTS, rows=1 if size == 1 else 0)
        positions: Iterable[int] = _POSITIONS if size == BURST else _POSITIONS[:size]
        if self._seeds is not None:
            positions = self._streams.seed_each(self._seeds[start : start + size])
        leftovers.is_checked_each = size > 1 and (self._pace > _CHECKED_EACH or leftovers.are_likely)
        width = len(unsent.form.keys) if unsent.form else 0
        loop = self._loops.get(is_checked=leftovers.is_checked_each, width=width)
        capture = unsent.writer.capture
        mixed, raised = loop(positions, *columns, unsent, capture, leftovers.check)
        if mixed:
            unsent.adapt()
        if raised is None:
            return Ended()
        unsent.trim_fields()  # a signal's handler may have raised while the loop took a dict apart
        stack = raised.__traceback__ and raised.__traceback__.tb_next
        if stack and stack.tb_frame.f_code is capture.__code__:
            return Ended(BaseException.with_traceback(raised, None), BAD_RESULT)
        return Ended(BaseException.with_traceback(raised, stack))

    @classmethod
    def prepare_one(cls, function: Function, files: Files, table: pa.Table) -> Callable[[], Any]:
        arguments = _Arguments(files, function.version)
        arguments.load(table)
        return partial(function.call, [column[0] for column in arguments.slice(0, 1)])


class _Arguments:
    """The Python values of a table of jobs, a column for each argument."""

    def __init__(self, files: Files, version: Version) -> None:
        self._version, self._get = version, Objects(files).get
        self._columns: list[Any] = []
        self._groups = None
        if version.call == "group":
            from registry.store.group_rows import GroupReader

            self._groups = GroupReader(files)

    def load(self, table: pa.Table) -> None:
        if self._groups:
            self._columns = table[GROUP].to_pylist()
            return
        cells = by_name(columns_of(table), ARGUMENT)
        # Values that a call could change are made anew for each call, and only when it is near.
        self._columns = [
            decode(cells[name], len(table), self._get) if cells[name].keys() <= set(PLAIN_TAGS) else cells[name]
            for name in self._version.arguments
        ]

    def slice(self, start: int, count: int) -> list[Sequence[Any]]:
        if self._groups:
            return [[self._groups.load(self._columns[start])]]
        return [self._values(column, start, count) for column in self._columns]

    def _values(self, column: Any, start: int, count: int) -> Sequence[Any]:
        if type(column) is dict:  # still as cells
            values = decode({tag: array.slice(start, count) for tag, array in column.items()}, count, self._get)
        else:
            values = column[start : start + count]
        return values.tolist() if isinstance(values, memoryview) else values

"""One call for many jobs, with an array for each argument: `map(batch=)`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import pyarrow as pa

from registry.base.errors import DamageError, RegistryError, StorageError
from registry.store.storage.files import Files
from registry.worker.child.calls import batch_columns
from registry.worker.child.calls.batch_columns import BatchArguments, Returned, WrongShape
from registry.worker.child.calls.batch_order import UnclearOrder
from registry.worker.child.calls.batch_sizes import BatchSizes
from registry.worker.child.calls.caller import BAD_ARGUMENTS, BAD_RESULT, CallMaker, Ended, Function, Surroundings
from registry.worker.job import set_job_finder
from registry.worker.messages import Task
from registry.worker.shared_memory import BURST

_MOST_FAILED_AT_ONCE = 1000


class Batches(CallMaker):
    is_burst_one_call = True

    def __init__(self, function: Function, surroundings: Surroundings) -> None:
        super().__init__(function, surroundings)
        self._sizes = BatchSizes(self._setup, self._shared)
        self._has_passed = False  # whether the last batch did
        self._passed_sizes: set[int] = set()
        self._unclear_size = 0  # of the last batch, if its order was unclear
        self._wrong: WrongShape | None = None
        set_job_finder(_no_job)
        # Once glibc has freed a block this large, it reuses smaller ones, and doesn't map each batch's arrays anew.
        bytes(8 << 20)

    def load(self, task: Task, table: pa.Table) -> None:
        self._task = task
        self._arguments = BatchArguments(self._files, self._function.version, table)
        self._sizes.load(task.jobs.to_sequence(), {*task.crashes, *task.forced_failures})

    def next_size(self, start: int) -> int:
        size = self._sizes.next(start)
        if self._unclear_size:
            size = min(size, self._unclear_size // 2)
        return min(size, BURST) if self._task.announce else size  # the search for a row that kills whole workers

    def call(self, start: int, size: int) -> Ended:
        self._sizes.begin(start, size)
        self._has_passed, self._unclear_size, context = False, 0, BAD_ARGUMENTS
        try:
            columns = self._arguments.slice(start, size)
            context = ""
            returned = self._function.call(columns)
            context = BAD_RESULT
            by_row = self._checked(returned, start, size)
            if size > 1 and self._passed_sizes <= {size} and batch_columns.is_square(returned, size):
                # Only another number of rows tells which axis is theirs. The batch is then called again.
                context, fewer = "", min(2, size - 1)
                trial = self._function.call(self._arguments.slice(start, fewer))
                with suppress(UnclearOrder):
                    self._checked(trial, start, fewer)
                self._passed_sizes.add(fewer)
                return Ended(rows=0)
            if self._wrong and self._wrong.length == size and not self._passed_sizes:
                raise self._wrong  # it returns that many whatever it is given
            batch_columns.hold(by_row, size, self._unsent)
        except UnclearOrder:
            self._unclear_size = size
            return Ended(rows=0)
        except WrongShape as error:
            self._wrong = error
            rows = int(max(1, min(size, _MOST_FAILED_AT_ONCE, self._task.failures_left)))
            return Ended(ValueError(str(error)), rows=rows)
        except BaseException as error:
            if context and isinstance(error, StorageError | DamageError):
                raise
            self._sizes.failed()
            stack = error.__traceback__
            while stack and stack.tb_frame.f_code in (Batches.call.__code__, Function.call.__code__):
                stack = stack.tb_next
            error = BaseException.with_traceback(error, None if context == BAD_RESULT else stack)
            return Ended(error, context, rows=1 if size == 1 else 0)
        self._has_passed = True
        self._passed_sizes.add(size)
        return Ended(rows=size)

    def _checked(self, returned: Any, start: int, size: int) -> Returned:
        names = self._function.version.arguments
        return batch_columns.checked(
            returned, size, lambda: dict(zip(names, self._arguments.slice(start, size), strict=True))
        )

    def learn(self, jobs: int, seconds: float) -> None:
        if jobs and self._has_passed:
            self._sizes.passed(seconds)

    def limit_rows(self, most: int) -> None:
        self._sizes.limit(most)

    @classmethod
    def prepare_one(cls, function: Function, files: Files, table: pa.Table) -> Callable[[], Any]:
        columns = BatchArguments(files, function.version, table).slice(0, 1)

        def call() -> Any:
            set_job_finder(_no_job)
            try:
                return batch_columns.values_of(batch_columns.checked(function.call(columns), 1, dict))[0]
            except WrongShape as error:
                raise ValueError(str(error)) from None

        return call


def _no_job() -> NoReturn:
    raise RegistryError(
        "current_job() can't be used with batch=, where one call is for many jobs. "
        "Pass what each row needs as an argument, or map without batch."
    )

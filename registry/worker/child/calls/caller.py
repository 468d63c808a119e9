"""What every way of calling the user's function has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from registry.base.errors import StorageError
from registry.store.format.maps import Version
from registry.store.storage.files import Files
from registry.worker import failures
from registry.worker.child.leftovers import Leftovers
from registry.worker.child.outcomes import UnsentOutcomes
from registry.worker.child.watching.watcher import Watcher
from registry.worker.messages import Failure, Setup, Task
from registry.worker.shared_memory import SharedMemory


class Function(NamedTuple):
    fn: Callable[..., Any]
    const: Mapping[str, Any]
    version: Version

    @property
    def keywords(self) -> tuple[str, ...]:
        return self.version.keywords or self.version.arguments

    def call(self, values: Sequence[Any]) -> Any:
        if self.version.call == "keyword":
            return self.fn(**dict(zip(self.keywords, values, strict=True)), **self.const)
        return self.fn(*values, **self.const)


class Surroundings(NamedTuple):
    """The parts of the child that a caller works with."""

    setup: Setup
    files: Files
    shared: SharedMemory
    unsent: UnsentOutcomes
    leftovers: Leftovers
    watcher: Watcher


class Ended(NamedTuple):
    """How the last call of a burst ended."""

    error: BaseException | None = None  # what was raised, with our own frames left out of its traceback
    context: str = ""  # goes before the error's message, if it was not the function that raised it
    rows: int = 1  # how many jobs it was for. With 0, nothing counts, and those jobs are called again.

    def failure(self) -> Failure | None:
        if self.error is None:
            return None
        if self.context and isinstance(self.error, StorageError):
            raise self.error  # no fault of the job's
        return failures.from_exception(self.error, self.error.__traceback__, self.context)


BAD_ARGUMENTS, BAD_RESULT = "its arguments can't be loaded: ", "the result can't be stored: "


class CallMaker(ABC):
    """Turns rows of arguments into results, a burst at a time."""

    is_burst_one_call = False  # if so, all of a burst's jobs share that call's log and warnings

    def __init__(self, function: Function, surroundings: Surroundings) -> None:
        self._function = function
        self._setup, self._files, self._shared, self._unsent, self._leftovers, _ = surroundings

    @abstractmethod
    def load(self, task: Task, table: pa.Table) -> None:
        """Take the arguments of a task's jobs. Positions count from its first."""

    @abstractmethod
    def next_size(self, start: int) -> int:
        """How many jobs the burst from this position should have."""

    @abstractmethod
    def call(self, start: int, size: int) -> Ended:
        """Call up to `size` jobs in order, until one fails, and add their results to the held outcomes."""

    @abstractmethod
    def learn(self, jobs: int, seconds: float) -> None:
        """The last burst finished this many jobs, which may be none."""

    def limit_rows(self, most: int) -> None:  # noqa: B027
        """No call should have more jobs than this from now on."""

    def seed_of(self, position: int) -> bytes | None:
        return None

    @classmethod
    @abstractmethod
    def prepare_one(cls, function: Function, files: Files, table: pa.Table) -> Callable[[], Any]:
        """For `debug`: what calls the table's one job, and returns its value."""

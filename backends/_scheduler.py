"""What all schedulers share: arrays, refusals, lost replies, and remembering why a worker ended."""

import contextlib
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from registry.base.backend import Backend, Started, WorkerState
from registry.base.errors import RegistryError, UncertainStart
from registry.base.units import to_count

from ._commands import Reply, run
from ._environment import outside_allocation
from ._request import Resources, Variables, check_name, checked_request
from ._script import in_units

_IDS_PER_COMMAND = 2000
_HISTORY_TRIES = 3  # accounting lags behind the queue
_lock = threading.Lock()  # for what a backend remembers of its workers; kept here, so that one can be pickled


class Scheduler(Backend):
    """A subclass gives the scheduler's words: these constants, and the abstract methods."""

    _title: ClassVar[str]
    _submit_command: ClassVar[tuple[str, ...]]
    # Patterns for what a failed submit says.
    _array_too_large: ClassVar[str]
    _queue_full: ClassVar[str]
    _reply_lost: ClassVar[str]
    _keeps_retrying: ClassVar[str] = ""

    _timeout = 60.0  # for one command
    _patience = 10.0  # for a job whose submit gave no answer to show in the queue, and for accounting

    def __init__(self, *, max_array_size: int | None = None) -> None:
        self._array_size = None if max_array_size is None else to_count(max_array_size, "max_array_size")
        self._unexplained: dict[str, dict[str, int]] = {}  # by name and id: looks left in the history, once it is gone
        self._ended: dict[str, dict[str, WorkerState]] = {}

    @abstractmethod
    def _render(self, command: Sequence[str], name: str, resources: Resources, offset: int, size: int) -> str:
        """What the submit command reads, for `size` workers whose indices begin at `offset`."""

    @abstractmethod
    def _job_in(self, output: str) -> str | None:
        """The id that a submit printed."""

    @abstractmethod
    def _ids(self, job: str, size: int) -> list[str]:
        """The ids of the workers of one accepted submit."""

    @abstractmethod
    def _job_of(self, id_: str) -> str:
        """The reverse of `_ids`."""

    @abstractmethod
    def _list(self, name: str) -> dict[str, WorkerState]:
        """This user's workers of this name that the scheduler still lists."""

    @abstractmethod
    def _kill(self, ids: Sequence[str]) -> None:
        """End these jobs and tasks. One that has ended already is no error."""

    def _history(self, name: str) -> dict[str, WorkerState]:
        """Ended workers, from the accounting records."""
        return {}

    def _site_array_size(self) -> int | None:
        return None

    def _environment(self, resources: Resources) -> dict[str, str]:
        return outside_allocation()

    def script(self, command: Sequence[str], count: int, *, name: str, resources: Resources) -> str:
        resources = checked_request(command, count, name, resources)
        count = _jobs_for(count, resources)
        size = self._array_size or (self._site_array_size() if count > 1 else None) or count
        offsets = range(0, count, size)
        return "\n".join(self._render(command, name, resources, at, min(size, count - at)) for at in offsets)

    def start(
        self,
        command: Sequence[str],
        count: int,
        *,
        name: str,
        resources: Resources,
        environment: Variables | None = None,
    ) -> Started:
        resources = checked_request(command, count, name, resources)
        self._render(command, name, resources, 0, 1)  # a wrong call fails before the scheduler hears of it
        variables = {**self._environment(resources), **(environment or {})}
        earlier = self._jobs_now(name)
        ids = Started()
        room = count = _jobs_for(count, resources)
        while len(ids) < count:
            size = min(count - len(ids), room, self._array_size or count)
            try:
                reply = self._submit(self._render(command, name, resources, len(ids), size), variables)
                job = self._accepted(reply, name, earlier)
            except RegistryError as error:
                if not ids:
                    raise
                ids.refusal = str(error)
                break
            if job:
                ids.extend(self._ids(job, size))
                if earlier is not None:
                    earlier.add(self._job_of(ids[-1]))
            elif size > 1 and reply.says(self._array_too_large):
                limit = self._site_array_size()
                self._array_size = limit if limit and limit < size else size // 2
            elif size > 1 and reply.says(self._queue_full):
                room = size // 2
            elif ids:
                ids.refusal = f"{self._title} took no more: {reply}"
                break
            else:
                raise RegistryError(
                    f"{self._title} did not take the submission: {reply}. "
                    "`batchreg submit --dry-run` shows the job script."
                )
        self._expect(name, ids)
        return Started((id_ for id_ in ids for _ in range(resources.get("nodes", 1))), ids.refusal)

    def poll(self, name: str) -> dict[str, WorkerState]:
        check_name(name)
        listed = self._list(name)
        with _lock:
            is_first_look = name not in self._unexplained
            unexplained, ended = self._unexplained.setdefault(name, {}), self._ended.setdefault(name, {})
            vanished = [id_ for id_, tries in unexplained.items() if tries and id_ not in listed and id_ not in ended]
            for id_ in vanished:
                unexplained[id_] -= 1
        history = {}
        if vanished or is_first_look:
            # Only ever an explanation: accounting can be stale, down or absent.
            with contextlib.suppress(RegistryError):
                history = self._history(name)
        with _lock:
            ended.update(history)
            for id_, state in listed.items():
                if state.state == "gone":
                    ended[id_] = state
                else:
                    ended.pop(id_, None)  # requeued
                    unexplained[id_] = _HISTORY_TRIES
            return ended | listed

    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        check_name(name)
        # Ids wrap around, so only those that the queue shows under this name are ours.
        live = [id_ for id_, state in self._list(name).items() if state.state != "gone"]
        targets = sorted({self._job_of(id_) for id_ in live} if ids is None else set(live) & set(ids))
        for at in range(0, len(targets), _IDS_PER_COMMAND):
            self._kill(targets[at : at + _IDS_PER_COMMAND])

    def _expect(self, name: str, ids: Sequence[str]) -> None:
        with _lock:
            self._unexplained.setdefault(name, {}).update(dict.fromkeys(ids, _HISTORY_TRIES))

    def _submit(self, script: str, environment: Variables) -> Reply:
        stop_on = self._keeps_retrying
        return run(self._submit_command, environment=environment, timeout=self._timeout, stdin=script, stop_on=stop_on)

    def _accepted(self, reply: Reply, name: str, earlier: set[str] | None) -> str | None:
        """The new job's id, or None when it was certainly refused."""
        if reply.code in (0, None) and (job := self._job_in(reply.out)):
            return job
        failed = reply.code is not None and reply.code > 0
        if reply.says(self._queue_full) or (failed and not reply.says(self._reply_lost)):
            return None
        deadline = time.monotonic() + self._patience
        while earlier is not None:
            new = (self._jobs_now(name) or set()) - earlier
            if len(new) == 1:
                return new.pop()
            if new or time.monotonic() > deadline:
                break
            time.sleep(self._patience / 5)
        raise UncertainStart(
            f"{self._title} may or may not have taken the submission: {reply}. It was not sent again. "
            f"If it was taken, its jobs will appear under the name {name}."
        )

    def _jobs_now(self, name: str) -> set[str] | None:
        try:
            return {self._job_of(id_) for id_ in self._list(name)}
        except RegistryError:
            return None

    def _run(self, *command: str, timeout: float | None = None) -> Reply:
        return run(command, environment=self._environment({}), timeout=timeout or self._timeout)

    def _ask(self, *command: str, harmless: str = "(?!)", timeout: float | None = None) -> str:
        reply = self._run(*command, timeout=timeout)
        if not reply.only_says(harmless):
            raise self._no_answer(reply)
        return reply.out

    def _no_answer(self, evidence: object) -> RegistryError:
        return RegistryError(
            f"{self._title} gave no answer: {evidence}. Running workers don't need it; try again later."
        )


def _jobs_for(workers: int, resources: Resources) -> int:
    return in_units(workers, int(resources.get("nodes", 1)))

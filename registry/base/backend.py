"""The interface between the registry and whatever starts its workers."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

from registry.base.errors import RegistryError, suggest

_STATES = ("queued", "running", "held", "gone")


@dataclass(frozen=True)
class WorkerState:
    """What a scheduler says of one worker: `state` is queued, running, held or gone.

    The `reason` of a gone worker starts with "memory", "walltime", "preempted" or "cancelled" when that was the cause.
    """

    state: str
    reason: str = ""

    def __post_init__(self) -> None:
        if self.state not in _STATES:
            raise ValueError(f"{self.state!r} is no state of a worker. {suggest(str(self.state), _STATES)}")


class Started(list[str]):
    """The ids of the workers that one `start` gave. `refusal` says why they are fewer than were asked for."""

    def __init__(self, ids: Iterable[str] = (), refusal: str = "") -> None:
        super().__init__(ids)
        self.refusal = refusal


class Backend(ABC):
    """Starts copies of one command, says which are still there, and ends them.

    Keyword arguments must be JSON values: they are kept in the log, so that any later process can poll and cancel.
    `resources` holds the keys that were asked for, out of `walltime` (seconds), `memory` (bytes), `cpus`, `gpus`,
    `processes`, `queue`, `account` and `extra` (a list of flags). Setup lines are already part of the command.
    """

    # The underscored members are for the built-in backends, and are not public.
    _is_local: ClassVar[bool] = False  # a poll is cheap, and its "gone" is proof
    _takes_nodes: ClassVar[bool] = False  # it can give one job many nodes, whose workers then share an id
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        backend = super().__new__(cls)
        backend._arguments = (args, kwargs)
        return backend

    @abstractmethod
    def start(
        self,
        command: Sequence[str],
        count: int,
        *,
        name: str,
        resources: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
    ) -> list[str]:
        """Start `count` copies of `command`, each with its BATCHREG_INDEX from 0, and return their ids in that order.

        Return fewer if the scheduler takes only the first ones. Raise if it takes none. The workers get os.environ,
        with `environment` added.
        """

    def start_after(
        self,
        command: Sequence[str],
        *,
        after: Sequence[str],
        name: str,
        resources: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        delay: float = 0.0,
    ) -> str | None:
        """Queue one job that runs when the workers now under the names in `after` have ended, however they end.

        It starts `delay` seconds from now at the earliest, with our environment and `environment`. Returns its id, or
        None if this backend has no such jobs. `poll` and `cancel` find it under `name`.
        """
        return None

    def script(self, command: Sequence[str], count: int, *, name: str, resources: Mapping[str, Any]) -> str:
        """What `start` would submit."""
        import shlex

        return f"# {count} copies, with BATCHREG_INDEX from 0, of:\n{shlex.join(command)}\n"

    @abstractmethod
    def poll(self, name: str) -> dict[str, WorkerState]:
        """The state of each worker started under `name`. Raise when the scheduler gives no answer."""

    @abstractmethod
    def cancel(self, name: str, ids: Sequence[str] | None = None) -> None:
        """End the workers started under `name`: those with these ids, or all."""

    def _without_waits(self, resources: Mapping[str, Any]) -> dict[str, Any]:
        """Less the flags in `extra` that make a job wait: for another job, for a time, or to be released."""
        return dict(resources)

    def _has_minimum_size(self, job: str) -> bool:
        """Whether this queued job is under a rule by which a small one would never start."""
        return False

    def _default_workers(self, resources: Mapping[str, Any]) -> int | None:
        """How many workers run when the user names no number. None is one for each chunk."""
        return None


def start_workers(
    backend: Backend,
    command: Sequence[str],
    count: int,
    *,
    name: str,
    resources: Mapping[str, Any],
    environment: Mapping[str, str],
) -> Started:
    """Call a backend's `start`, which may answer with any list of ids."""
    ids = backend.start(command, count, name=name, resources=resources, environment=environment)
    return Started(map(str, ids), ids.refusal if isinstance(ids, Started) else "")


def backend_named(name: str, options: Mapping[str, Any]) -> Backend:
    backend_class = _class_named(name)
    try:
        return backend_class(**options)
    except TypeError as error:
        raise TypeError(f"Backend {name!r} does not take these settings: {error}") from None


@cache  # each search reads the metadata of all installed packages
def _class_named(name: str) -> type[Backend]:
    from importlib.metadata import entry_points

    known = entry_points(group="registry.backends")
    if name not in known.names:
        advice = suggest(name, known.names) if known else "Install batch-registry with pip, which registers them."
        raise ValueError(f"There is no backend {name!r}. {advice}")
    backend_class = known[name].load()
    if not (isinstance(backend_class, type) and issubclass(backend_class, Backend)):
        raise RegistryError(f"The entry point of backend {name!r} is {known[name].value}, which is no Backend class.")
    return backend_class


def describe_backend(backend: Backend) -> dict[str, Any]:
    """What `restore_backend` needs, as JSON values."""
    args, options = backend._arguments
    backend_class = type(backend)
    record = {"class": f"{backend_class.__module__}:{backend_class.__qualname__}", "args": args, "options": options}
    try:
        return dict(json.loads(json.dumps(record)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"The arguments of {backend_class.__name__} must be JSON values: {error}") from None


def restore_backend(record: Mapping[str, Any]) -> Backend:
    """Only installed or already imported backends are restored: a registry's log must not choose code to import."""
    from importlib.metadata import entry_points

    module, _, name = record["class"].partition(":")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if found is None:
        for entry in entry_points(group="registry.backends"):
            if entry.attr == name and entry.module.partition(".")[0] == module.partition(".")[0]:
                found = entry.load()
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise RegistryError(f"backend {record['class']} is not installed here")
    return found(*record["args"], **record["options"])

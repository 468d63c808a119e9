"""The messages between the three processes of a worker, and the channel that carries them."""

import pickle
import socket
import struct
from dataclasses import field
from enum import Enum
from typing import Any, NamedTuple

import pyarrow as pa

from registry.base.immutable import immutable
from registry.sources.entries import Stretch
from registry.store.format.ids import IdSet
from registry.store.format.maps import Version
from registry.store.format.notes import Note
from registry.store.format.submissions import Options

_HEADER = struct.Struct("<QQq")  # the sizes of the pickle and of the buffer; the buffer's place in the tray, or -1
_NO_TRAY = memoryview(b"")
_SMALL_BUFFER = 32 << 10
# A burst's outcomes are complete only when it ends. So an executor's task of up to this many has bursts of one call.
MOST_SINGLY = 2048


class Channel:
    """A buffer goes through a tray of shared memory while that has room, which is far quicker than the socket."""

    def __init__(self, end: socket.socket, out_tray: memoryview = _NO_TRAY, in_tray: memoryview = _NO_TRAY) -> None:
        self.socket, self._out_tray, self._in_tray = end, out_tray, in_tray
        self._used = 0
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # fewer turns for each message

    def fileno(self) -> int:
        return self.socket.fileno()

    def clear_tray(self) -> None:
        """At the start of a task, when each end has received all that the other has sent."""
        self._used = 0

    def send(self, message: Any) -> None:
        """Arrow's buffers go beside the pickle, so that they are not copied into it."""
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        (beside,) = [buffer.raw() for buffer in buffers] or [memoryview(b"")]
        if _SMALL_BUFFER < len(beside) <= len(self._out_tray) - self._used:
            start, self._used = self._used, self._used + len(beside)
            self._out_tray[start : self._used] = beside
            self.socket.sendall(_HEADER.pack(len(data), len(beside), start) + data)
            return
        self.socket.sendall(_HEADER.pack(len(data), len(beside), -1) + data)
        if beside:
            self.socket.sendall(beside)

    def receive(self) -> Any:
        """None once the other end has gone, even in the middle of a message."""
        if (header := self._exactly(_HEADER.size)) is None:
            return None
        data_size, size, start = _HEADER.unpack(header)
        data = self._exactly(data_size)
        beside = self._exactly(size) if start < 0 else self._from_tray(start, size)
        return None if data is None or beside is None else pickle.loads(data, buffers=[beside])

    def _from_tray(self, start: int, size: int) -> memoryview:
        copy = _allocated(size)
        copy[:] = self._in_tray[start : start + size]
        return copy

    def _exactly(self, size: int) -> memoryview | None:
        rest = data = _allocated(size)
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except (ConnectionError, BlockingIOError):
                return None
            if not count:
                return None
            rest = rest[count:]
        return data


def _allocated(size: int) -> memoryview:
    return memoryview(pa.allocate_buffer(size)).cast("B")  # Arrow reuses its memory, and doesn't clear it


class Failure(NamedTuple):
    kind: str
    error: str
    place: str
    traceback: str
    log: bytes = b""
    seconds: float = 0.0
    exception: bytes = b""  # pickled, if it is small
    warnings: tuple[str, ...] = ()  # of a call that ended its process


@immutable
class Setup:
    """For a new child."""

    root: str
    registry_id: str
    version: Version
    options: Options
    memory_limit: int | None
    can_climb: bool  # a larger worker could take over a call that runs out of memory


@immutable
class Task:
    """Jobs for the child to call, in order."""

    submission: str
    jobs: IdSet
    arguments: Any  # Arrow IPC
    crashes: dict[int, int]  # by job
    forced_failures: dict[int, Failure]  # jobs to fail without calling
    keys: set[str]  # of the dict results so far
    resets: tuple[Note, ...]
    failures_left: float
    announce: bool  # each burst waits until its start is on disk
    singly: float  # how many calls get a burst of their own
    alone: frozenset[int] = frozenset()  # jobs to call between two hand-overs, as are those that have crashed


@immutable
class Outcomes:
    """Of the task's next `count` jobs, unless they are part of `Landed`."""

    count: int
    records: Any  # Arrow IPC
    bursts: list[tuple[int, float, float]]  # calls, when they started, and seconds for each
    failed: list[int] = field(default_factory=list)
    objects: tuple[str, ...] = ()
    memory: int = 0
    changed_consts: tuple[str, ...] = ()
    stretches: list[Stretch] = field(default_factory=list)
    spent: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(calls * each for calls, _, each in self.bursts)


class Begin(NamedTuple):
    """For a child whose calls wait: make one try. These come in lists, and an empty list ends the task."""

    position: int
    attempt: int
    may_retry: bool = False  # if it raises
    may_wait: bool = False  # if it is throttled
    failure: Failure | None = None  # to fail with, without calling


class Tried(NamedTuple):
    position: int
    is_last: bool  # so the job has its outcome
    spent: dict[str, float]
    failure: Failure | None = None
    throttle: float | None = None  # if the service asked for a pause: its seconds, or 0


@immutable
class Landed:
    """From such a child: the tries that have ended, in order of position, and the outcomes of those that are last."""

    tries: list[Tried]
    outcomes: Outcomes | None
    is_worn: bool


class Pause(Enum):
    """From the child: it makes no more calls of this task, and why."""

    READY = "it is ready for a task"
    WORN = "it is due to be recycled, or may hold what a file no longer does"
    NEEDS_MEMORY = "a call needs a larger worker"


@immutable
class MayICall:
    """From the child, which waits for True or False. With the job, if the burst has only one."""

    job_id: int | None


@immutable
class GaveUp:
    """From the child: it can't go on, through no call's fault."""

    text: str
    errno: int | None


@immutable
class Kill:
    """For the keeper."""


class EndCause(Enum):
    """Why a child ended. The values of the first three are kinds of failure."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    ASKED = "asked"  # or for another reason no job is to blame


class Ending(NamedTuple):
    """From the keeper, when the child has gone."""

    code: int  # negative for a signal
    cause: EndCause
    memory: int
    seconds: float  # that its last call had run

"""What the three processes of a worker share: memory, two scratch files, and messages."""

import fcntl
import mmap
import os
import pickle
import socket
import struct
import tempfile
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.store.ids import IdSet
from registry.store.model import Note, Options, Version

LAP = 4096  # the most calls that are made between two looks at the clock

# The slots of Board.slots.
CURSOR = 0  # which call of the lap is running
LAP_START = 1  # the lap's position in the task
LAP_NUMBER = 2
IN_LAP = 3
HALT = 4  # the supervisor wants the child back
OUTPUT_CUT = 5  # bytes that the keeper has cut from the middle of the output

_LENGTHS = struct.Struct("<QQ")
_OPEN, _SHUT = b"\1" * LAP, bytes(LAP)


class Board:
    """The child says here which call it is in. The others can end its lap by shutting the gate."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 64 + LAP)
        self.slots = memoryview(self._memory)[:64].cast("q")
        self.gate = memoryview(self._memory)[64:]
        self.output = _scratch_file()  # what calls write to stdout and stderr
        self.stack = _scratch_file()  # what the faulthandler writes

    def open_gate(self) -> None:
        self.gate[:] = _OPEN

    def shut_gate(self) -> None:
        self.gate[:] = _SHUT

    @property
    def position(self) -> int | None:
        return self.slots[LAP_START] + self.slots[CURSOR] if self.slots[IN_LAP] else None


def _scratch_file() -> int:
    descriptor, path = tempfile.mkstemp(prefix="batchreg-")
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # fewer turns for each message

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Any) -> None:
        """Arrow's buffers go beside the pickle, so that they are not copied on the way."""
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        (beside,) = [buffer.raw() for buffer in buffers] or [memoryview(b"")]
        self.socket.sendall(_LENGTHS.pack(len(data), len(beside)) + data)
        if beside:
            self.socket.sendall(beside)

    def receive(self) -> Any:
        """None once the other end has gone, even in the middle of a message."""
        if (header := self._exactly(_LENGTHS.size)) is None:
            return None
        data, beside = map(self._exactly, _LENGTHS.unpack(header))
        return None if data is None or beside is None else pickle.loads(data, buffers=[beside])

    def _exactly(self, size: int) -> bytearray | None:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except (ConnectionError, BlockingIOError):
                return None
            if not count:
                return None
            rest = rest[count:]
        return data


class Failure(NamedTuple):
    kind: str
    error: str
    place: str
    traceback: str
    log: bytes = b""
    seconds: float = 0.0


@dataclass(frozen=True)
class Setup:
    """For a new child."""

    root: str
    registry_id: str
    version: Version
    options: Options
    memory_limit: int | None
    can_climb: bool  # a larger worker could take over a call that runs out of memory


@dataclass(frozen=True)
class Task:
    """Jobs for the child to call, in order."""

    jobs: IdSet
    arguments: Any  # Arrow IPC
    crashes: dict[int, int]  # by job
    verdicts: dict[int, Failure]  # jobs to fail without calling
    keys: set[str]  # of the dict results so far
    resets: tuple[Note, ...]
    failures_left: float
    announce: bool  # each lap waits until its start is on disk
    singly: float  # how many calls get a lap of their own


@dataclass(frozen=True)
class Outcomes:
    """Of the task's next `count` jobs."""

    count: int
    records: Any  # Arrow IPC
    laps: list[tuple[int, float, float]]  # calls, when they started, and seconds for each
    failed: list[int] = field(default_factory=list)
    objects: tuple[str, ...] = ()
    memory: int = 0

    @property
    def seconds(self) -> float:
        return sum(calls * each for calls, _, each in self.laps)


class Signal(NamedTuple):
    """From the child: idle, recycle, memory, calling (with the job, if the lap has one) or error (with its text)."""

    what: str
    detail: Any = None


class Ending(NamedTuple):
    """From the keeper, when the child has gone."""

    code: int  # negative for a signal
    cause: str  # timeout, memory or asked; empty if it died unaided
    memory: int
    seconds: float  # that its last call had run

"""The keeper forks each child, watches it, and leaves nothing of it behind.

It is forked before the supervisor has threads, so its children start clean and with Arrow already
imported. It touches no shared file, so a slow file system can't delay a timeout. And it outlives a
killed supervisor just long enough to end the calls.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from registry.base import process, secrets
from registry.worker.child.capture import bound_output
from registry.worker.child.serving import STACK_SIGNAL, serve
from registry.worker.messages import Channel, EndCause, Ending, Kill, Setup
from registry.worker.shared_memory import (
    BATCH_DIED,
    BURST_END,
    BURST_NUMBER,
    BURST_START,
    CALL_ROWS,
    CURSOR,
    IN_BURST,
    SharedMemory,
)
from registry.worker.stop import STOP_SIGNALS

_TICK = 0.01
_SLOW_TICK = 0.04  # while calls are made singly and have no limits, since each look disturbs a busy core
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Keeper:
    """The supervisor's end."""

    def __init__(self) -> None:
        self.shared = SharedMemory()
        ours, theirs = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            ours.close()
            _keep(Channel(theirs), self.shared)
        theirs.close()
        self.control, self._pid, self._child = Channel(ours), pid, 0
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def start_child(self, setup: Setup) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            self.control.send(setup)
            socket.send_fds(self.control.socket, [b"."], [theirs.fileno()])
        self._child = self.control.receive() or 0
        return Channel(ours, self.shared.tasks, self.shared.outcomes)

    def kill_child(self) -> None:
        with suppress(OSError):
            self.control.send(Kill())

    def ending(self) -> Ending | None:
        """Waits for the child's end. None if the keeper itself was killed."""
        ending: Ending | None = self.control.receive()
        if ending:
            self._child = 0
        return ending

    def close(self) -> None:
        self.control.socket.close()
        if os.waitpid(self._pid, 0)[1]:
            _end_all(self._child)


def _keep(control: Channel, shared: SharedMemory) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)  # a kill aimed at the supervisor's group must leave us to clean up
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        while message := control.receive():
            if isinstance(message, Setup):  # anything else is a Kill that came too late
                _run_child(control, shared, message)
        code = 0
    except ConnectionError:
        code = 0
    except BaseException:
        sys.stderr.write(secrets.hide(traceback.format_exc()))
    finally:
        os._exit(code)


def _run_child(control: Channel, shared: SharedMemory, setup: Setup) -> None:
    descriptors = socket.recv_fds(control.socket, 1, 1)[1]
    if not descriptors:
        return
    keeper = os.getpid()
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)  # what a call sends to its own group stays there
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            control.socket.close()
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if os.getppid() == keeper:
                os.set_inheritable(descriptors[0], False)
                serve(Channel(socket.socket(fileno=descriptors[0]), shared.outcomes, shared.tasks), shared, setup)
        finally:
            os._exit(1)
    os.close(descriptors[0])
    try:
        control.send(pid)
        ending = _watch(pid, control, shared, setup)
    finally:
        _end_all(pid)
    control.send(ending)


def _watch(pid: int, control: Channel, shared: SharedMemory, setup: Setup) -> Ending:
    timeout, slots = setup.options.call_timeout, shared.slots
    call = (-1, -1)  # the burst's number and the cursor, at the last look
    stuck, memory = 0.0, 0  # seconds that this call has run; bytes
    cause: EndCause | None = None
    last = sampled = time.monotonic()
    oom_kills, tick, was_single = _oom_kills(), _TICK, False
    exits = [os.pidfd_open(pid)] if _has_pidfd() else []
    while (code := _reap(pid)) is None:
        if control.fileno() in select.select([control.fileno(), *exits], [], [], tick)[0]:
            if control.receive() is None:
                raise ConnectionError
            cause = cause or EndCause.ASKED
        now, current = time.monotonic(), (slots[BURST_NUMBER], slots[CURSOR])
        if slots[IN_BURST] and current[0] == call[0]:
            shared.withdraw_permit()  # the calls have turned slow: have the finished ones handed over
        if slots[IN_BURST] and current == call:
            stuck += min(now - last, 1)  # a long gap means that the whole job was suspended, through no call's fault
        else:
            stuck = 0
        call, last = current, now
        is_single = bool(slots[IN_BURST]) and slots[BURST_END] - slots[BURST_START] == 1
        tick = _SLOW_TICK if is_single and was_single and not (timeout or setup.memory_limit) else _TICK
        was_single = is_single
        bound_output(shared)
        if setup.memory_limit and sys.platform == "linux":
            memory = process.memory(pid)[1] or memory
        if now - sampled > 0.5:
            sampled, oom_kills = now, _oom_kills()
            memory = process.memory(pid)[1] or memory
        if not cause and timeout and stuck > timeout:
            cause = EndCause.TIMEOUT
            os.kill(pid, STACK_SIGNAL)
            select.select(exits, [], [], 1)
        elif not cause and setup.memory_limit and memory > setup.memory_limit:
            cause = EndCause.MEMORY
        if cause:
            os.kill(pid, signal.SIGKILL)
    for descriptor in exits:
        os.close(descriptor)
    if not cause and code == -signal.SIGKILL and _oom_kills() > oom_kills:
        cause = EndCause.MEMORY
    if cause is EndCause.TIMEOUT and (not slots[IN_BURST] or (slots[BURST_NUMBER], slots[CURSOR]) != call):
        cause = EndCause.ASKED  # it finished in the last instant, so another call would get the blame
    if cause is not EndCause.ASKED and slots[IN_BURST] and slots[CALL_ROWS] > 1:
        slots[BATCH_DIED], cause = 1, EndCause.ASKED  # no job is to blame yet: the next child halves that batch
    return Ending(code, cause or EndCause.CRASH, memory, stuck)


def _reap(pid: int) -> int | None:
    """The child's exit code, if it has ended. Orphans that we have adopted are reaped on the way."""
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == 0:
            return None
        if ended == pid:
            return os.waitstatus_to_exitcode(status)


def _end_all(group: int) -> None:
    """Kill a child's process group, and all that left it and so fell to us."""
    if group:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + 10  # a process stuck in the kernel can't be ended
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.002)


def _children() -> list[int]:
    found: list[int] = []
    if sys.platform != "linux":
        return found
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            after_name = stat.read().rpartition(b")")[2]
            parent = int(after_name.split()[1])
            if parent == os.getpid():
                found.append(int(name))
    return found


def _oom_kills() -> int:
    with suppress(OSError, IndexError), open("/proc/vmstat") as counters:
        return int(counters.read().partition("\noom_kill ")[2].split(maxsplit=1)[0])
    return 0


def _has_pidfd() -> bool:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)

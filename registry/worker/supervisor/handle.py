"""The supervisor's hold on its child."""

import math
import os
import select
import time
from contextlib import suppress

from registry.base.errors import RegistryError
from registry.worker.child.capture import peek_output, take_output
from registry.worker.keeper import Keeper
from registry.worker.messages import Channel, GaveUp, Landed, MayICall, Outcomes, Pause, Setup, Task
from registry.worker.shared_memory import BURST_NUMBER, BURST_START, CALL_ROWS, CURSOR, HALT, IN_BURST
from registry.worker.supervisor.blame import Death

Event = Outcomes | Landed | Pause | MayICall | GaveUp | Death


class ChildHandle:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._shared = keeper, keeper.shared
        self._channel: Channel | None = None
        self.setup: Setup | None = None  # of the child, while there is one
        self.is_busy = False
        self._is_ready = self._is_mute = False
        self._kill_at = math.inf

    @property
    def position(self) -> int | None:
        return self._shared.position if self.is_busy else None

    @property
    def burst(self) -> int:
        """Tells one call from the next, where calls are slow."""
        return self._shared.slots[BURST_NUMBER]

    @property
    def rows_in_call(self) -> int:
        return max(1, self._shared.slots[CALL_ROWS])

    def output(self) -> bytes:
        """What the running call has printed so far."""
        return peek_output(self._shared)

    def shorten_task(self, keep: int) -> int:
        """Take back all but the task's first jobs. Returns how many it keeps, which is more if it has begun more."""
        return self._shared.shorten_task(keep)

    def start(self, setup: Setup) -> None:
        self._shared.slots[IN_BURST] = 0
        try:
            self._channel = self._keeper.start_child(setup)
        except OSError:
            raise RegistryError("A process of this worker was killed.") from None
        self.setup, self._is_ready, self._is_mute, self._kill_at = setup, False, False, math.inf

    def assign(self, task: Task) -> None:
        assert self._channel
        self._channel.clear_tray()
        self._shared.begin_task()
        self._kill_at, self.is_busy = math.inf, True
        self.reply(task)

    def reply(self, message: object) -> None:
        assert self._channel
        with suppress(OSError):  # it has died, and the keeper will say how
            self._channel.send(message)

    def halt(self, grace: float = math.inf) -> None:
        """Have it come back after the call that it is in, or be killed if that takes more than `grace`."""
        self._shared.slots[HALT] = 1
        self._shared.withdraw_permit()
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def wait(self, seconds: float) -> Event | None:
        assert self._channel
        if time.monotonic() >= self._kill_at:
            self._kill_at = math.inf
            self._keeper.kill_child()
        sources = [self._keeper.control] if self._is_mute else [self._channel, self._keeper.control]
        ready = select.select(sources, [], [], max(0, seconds))[0]
        if self._channel in ready:  # first, because all that it sent before it died counts
            if (message := self._channel.receive()) is None:
                self._is_mute = True  # not always dead: a call may have closed its files, or become another program
                return None
            if isinstance(message, Pause | GaveUp):
                self.is_busy, self._is_ready, self._kill_at = False, True, math.inf
            event: Event = message
            return event
        return self._death(0) if ready else None

    def retire(self) -> None:
        if self._channel:
            self._channel.socket.close()
            self._death(2)

    def kill(self) -> None:
        if self._channel:
            with suppress(RegistryError):
                self._death(0)

    def _death(self, patience: float) -> Death:
        assert self._channel and self.setup
        if not select.select([self._keeper.control], [], [], patience)[0]:
            self._keeper.kill_child()
        ending, setup = self._keeper.ending(), self.setup
        self._channel.socket.close()
        self._channel, self.setup, self.is_busy = None, None, False
        if ending is None:
            raise RegistryError("A process of this worker was killed.")
        stack = os.pread(self._shared.stack, 1 << 16, 0).decode(errors="replace")
        os.ftruncate(self._shared.stack, 0)
        slots, log = self._shared.slots, take_output(self._shared)
        return Death(
            ending, slots[BURST_START] + slots[CURSOR], bool(slots[IN_BURST]), stack, log, setup, self._is_ready
        )

"""One worker as a task in somebody else's pool of processes."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from registry.base.backend import WorkerState
from registry.base.process import describe_exit, host

from ._environment import host_specific
from ._roster import terminate_group

RUNNING = "running"


class Mailbox(Protocol):
    """Where a task and the drivers leave notes for each other: pools have no way to stop a running task."""

    def report(self, id_: str, news: str) -> None: ...

    def is_cancelled(self, id_: str) -> bool: ...


@dataclass(frozen=True)
class WorkerTask:
    id: str
    mailbox: Mailbox
    command: Sequence[str] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)  # holds secrets, and pools log their tasks

    def run(self) -> None:
        self.mailbox.report(self.id, "cancelled" if self.mailbox.is_cancelled(self.id) else self._supervise())

    def _supervise(self) -> str:
        # Not the pool's whole environment, which limits each task to one thread.
        environment, null = {**host_specific(), **self.environment}, subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                self.command, stdin=null, stdout=null, stderr=null, env=environment, start_new_session=True
            )
        except OSError as error:
            return f"{host()} could not start {self.command[0]}: {error}"
        self.mailbox.report(self.id, RUNNING)
        while not self.mailbox.is_cancelled(self.id):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return describe_exit(process.wait(timeout=1), before_signal="killed by ")
        if process.poll() is None:
            terminate_group(process.pid)
        return describe_exit(process.wait(), before_signal="killed by ")


def state_of(news: str, *, cancelled: bool, dropped: str) -> WorkerState:
    """From a task's last report. `dropped` says why the pool no longer has it, if that is so."""
    if news not in ("", RUNNING):
        return WorkerState("gone", news)
    if cancelled and not news:
        return WorkerState("gone", "cancelled")
    if dropped:
        return WorkerState("gone", dropped)
    return WorkerState("running" if news else "queued")

"""When a worker has to stop, and why."""

import math
import os
import signal
import time

from registry.store.format.submissions import Cause

STOP_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGALRM,
)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)


class Stop:
    def __init__(self) -> None:
        self.signal = 0
        self.parent = 0  # if set, the worker ends with this process
        self._born = time.monotonic() - int(os.environ.pop("BATCHREG_SETUP_SECONDS", 0))
        self._walltime = math.inf
        self.finishing_seconds = 0.0  # that calls in flight get, once no more begin
        self.had_all_time = True  # as opposed to what was left of an allocation that it joined
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)
        # Both are inherited from whoever submitted, and would hide a stop signal or a child's death.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note(self, number: int, _: object) -> None:
        self.signal = self.signal or number

    def limit(self, walltime: float | None) -> None:
        self._walltime = walltime or math.inf
        start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
        if start.isdigit() and end.isdigit():
            left, whole = int(end) - time.time(), int(end) - int(start)
            if os.environ.pop("BATCHREG_OWN_JOB", ""):  # the controller's clock and this node's need not agree
                left = whole - self.age
            if left <= 0:
                return
            self._walltime = min(self._walltime, left + self.age)
            self.had_all_time = not walltime or self._walltime > 0.8 * walltime

    @property
    def age(self) -> float:
        return time.monotonic() - self._born

    @property
    def seconds_left(self) -> float:
        """Less a margin in which to flush, because some schedulers kill without warning."""
        margin = min(60, max(0.5, self._walltime / 20)) + min(self.finishing_seconds, self._walltime / 4)
        return self._walltime - margin - self.age

    @property
    def cause(self) -> Cause | None:
        """None while the worker may go on."""
        left = self.seconds_left
        # A warning may come minutes early. Early in a worker's life, the same signals mean preemption.
        if left <= 0 or (self.signal in _WARNINGS and left < min(self.age, 180 + self._walltime / 20)):
            return Cause.WALLTIME
        return Cause.PREEMPTED if self.signal or (self.parent and os.getppid() != self.parent) else None

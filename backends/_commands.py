"""Running another program's client, within a time limit."""

import contextlib
import os
import pwd
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from registry.base.errors import RegistryError
from registry.base.process import host
from registry.base.threads import start_thread
from registry.base.units import show_seconds


@dataclass(frozen=True)
class Reply:
    program: str
    code: int | None  # None when we ended it
    out: str
    err: str
    seconds: float

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.err}\n{self.out}", re.IGNORECASE))

    def only_says(self, pattern: str) -> bool:
        """Whether it succeeded, or failed with nothing but complaints of this harmless kind."""
        lines = [line for line in self.err.splitlines() if line.strip()]
        harmless = self.says(pattern) and all(re.search(pattern, line, re.IGNORECASE) for line in lines)
        return self.code == 0 or (self.code is not None and harmless)

    def __str__(self) -> str:
        # A long stdout is a listing, and those can hold the jobs' environments.
        words = " ".join((self.err.strip() or (self.out if len(self.out) < 500 else "")).split())[-1000:]
        ending = f"was stopped after {show_seconds(self.seconds)}" if self.code is None else f"exited with {self.code}"
        return f"`{self.program}` {ending}" + (f": {words}" if words else " and printed no reason")


def run(
    command: Sequence[str], *, environment: Mapping[str, str], timeout: float, stdin: str = "", stop_on: str = ""
) -> Reply:
    """`stop_on` matches the stderr of a client that would otherwise keep retrying."""
    began, pipe = time.monotonic(), subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
    except FileNotFoundError:
        raise RegistryError(
            f"`{command[0]}` is not on the PATH of {host()}. Run this where it is, such as on the cluster's login "
            "node, or choose another backend."
        ) from None
    except OSError as error:
        raise RegistryError(f"`{command[0]}` can't be run on {host()}: {error}") from None
    with process:
        try:
            code, out, err = _converse(process, os.fsencode(stdin), began + timeout, stop_on)
        finally:
            if process.returncode is None:
                # The group: at many sites the client is a wrapper script.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    return Reply(command[0], code, out.decode(errors="replace"), err.decode(errors="replace"), time.monotonic() - began)


def _converse(
    process: subprocess.Popen[bytes], stdin: bytes, deadline: float, stop_on: str
) -> tuple[int | None, bytes, bytes]:
    # `communicate` stops sending once it has timed out, so the input has a thread of its own.
    pipe, process.stdin = process.stdin, None

    def send() -> None:
        assert pipe is not None
        with contextlib.suppress(OSError), pipe:
            pipe.write(stdin)

    if not start_thread(send):
        send()
    while True:
        try:
            out, err = process.communicate(timeout=0.1)
            return process.returncode, out, err
        except subprocess.TimeoutExpired as so_far:
            out, err = so_far.stdout or b"", so_far.stderr or b""
        if time.monotonic() > deadline or (stop_on and re.search(stop_on.encode(), err)):
            return process.poll(), out, err


def user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return os.environ.get("USER") or str(os.getuid())

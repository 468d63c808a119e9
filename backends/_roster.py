"""The processes that this user started on this machine, kept where any later process can find them."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from registry.base.errors import RegistryError
from registry.base.process import birth, describe_exit, machine

from ._request import check_name

_KEPT_FOR = 7 * 86400
_SUFFIX = ".roster"


class _Detached(subprocess.Popen[bytes]):
    def __del__(self, *_: Any) -> None:
        """Outliving the driver is the point, so it deserves no ResourceWarning."""


_children: dict[str, _Detached] = {}  # started by this process, and not yet reaped
_exit_codes: dict[str, int] = {}


class RosterEntry(NamedTuple):
    pid: int
    birth: str
    notes: dict[str, Any]

    @property
    def id(self) -> str:
        return f"{self.pid}-{self.birth}"

    def is_alive(self) -> bool:
        return birth(self.pid) == self.birth

    def ending(self) -> str:
        """How it ended, which only its parent can know."""
        _reap()
        code = _exit_codes.get(self.id)
        return f"process {self.pid} has ended" if code is None else describe_exit(code, before_signal="killed by ")

    def terminate(self) -> None:
        if self.is_alive():
            terminate_group(self.pid)


def terminate_group(pid: int) -> None:
    # The whole group, as schedulers do: a shell that is still in its setup lines passes nothing on.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGTERM)
        os.killpg(pid, signal.SIGCONT)


def launch(name: str, command: Sequence[str], environment: Mapping[str, str], **notes: Any) -> RosterEntry:
    """Start a process in a session of its own, holding none of our pipes, and enter it under `name`."""
    null = subprocess.DEVNULL
    # Opened first, so that no process starts that could not be found again.
    with open(_path(name), "ab", buffering=0) as roster:
        child = _Detached(command, stdin=null, stdout=null, stderr=null, env=environment, start_new_session=True)
        entry = RosterEntry(child.pid, birth(child.pid) or "0", notes)
        _children[entry.id] = child
        try:
            roster.write(f"\n{json.dumps([machine(), *entry])}".encode())
        except OSError:
            child.kill()
            raise
    return entry


def entries(name: str) -> list[RosterEntry]:
    _reap()
    return list(_read(_path(name)))


def folder() -> str:
    """A fixed place comes first, because TMPDIR differs between one login or batch job and the next."""
    problems = []
    for parent in ("/tmp", "/var/tmp", os.environ.get("TMPDIR") or os.path.expanduser("~")):
        path = os.path.join(parent, f"batchreg-{os.geteuid()}")
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            found = os.lstat(path)
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
            continue
        # Whoever can write here chooses which processes we signal.
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077:
            return path
        problems.append(f"{path}: not a private folder of this user")
    raise RegistryError(
        f"There is no place for the list of this machine's workers ({'; '.join(problems)}). "
        "Set TMPDIR to a folder of your own."
    )


def tidy() -> None:
    """Forget names whose processes ended long ago, with the files kept for them. Looks once an hour at most."""
    home, now = folder(), time.time()
    stamp = os.path.join(home, ".tidied")
    with contextlib.suppress(FileNotFoundError):
        if now - os.stat(stamp).st_mtime < 3600:
            return
    with contextlib.suppress(OSError):
        with open(stamp, "w"):
            pass
        for file in os.listdir(home):
            path, roster = os.path.join(home, file), os.path.join(home, file.partition(".")[0] + _SUFFIX)
            if now - os.stat(path).st_mtime > _KEPT_FOR and not any(entry.is_alive() for entry in _read(roster)):
                os.unlink(path)


def _path(name: str) -> str:
    check_name(name)
    return os.path.join(folder(), name + _SUFFIX)


def _read(path: str) -> Iterator[RosterEntry]:
    try:
        with open(path, "rb") as roster:
            lines = roster.read().splitlines()
    except FileNotFoundError:
        return
    for line in lines:
        try:
            where, *fields = json.loads(line)
        except ValueError:  # empty, or cut short by a full disk
            continue
        if where == machine():
            yield RosterEntry(*fields)


def _reap() -> None:
    for id_, child in list(_children.items()):
        code = child.poll()
        if code is not None:
            _exit_codes[id_] = code
            _children.pop(id_, None)

"""Facts about processes on this machine."""

import functools
import math
import os
import select
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any


@functools.cache
def machine() -> str:
    """Names the space in which our process ids mean something: a host name alone would confuse containers."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{host()}/{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return host()


def host() -> str:
    return os.uname().nodename


def birth(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with its id. None if it is gone or a zombie."""
    if not _has_proc():
        state, _, started = _ps(pid, "stat=,lstart=").partition(" ")
        return "-".join(started.split()) if state and not state.startswith("Z") else None
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return fields[19].decode() if fields and fields[0] not in b"ZX" else None


def identify() -> dict[str, Any]:
    """This process, in a form that `is_gone` can judge later."""
    return {"machine": machine(), "user": os.getuid(), "pid": os.getpid(), "birth": birth(os.getpid())}


def is_here(process: dict[str, Any]) -> bool:
    # Other users' processes may be hidden from us, so we can't judge those.
    return process["machine"] == machine() and os.getuid() in (0, process["user"])


def is_gone(process: dict[str, Any]) -> bool:
    """True only with proof."""
    return is_here(process) and birth(process["pid"]) != process["birth"]


def await_any_exit(processes: Iterable[dict[str, Any]], seconds: float) -> None:
    """Sleep, but no longer than until one of these that lives now has ended, where the system can tell us."""
    seconds = max(0, seconds)
    if not hasattr(os, "pidfd_open"):
        return time.sleep(seconds)
    exits, descriptors = select.poll(), []
    for each in processes:
        with suppress(OSError):
            if not is_gone(each):
                descriptors.append(os.pidfd_open(each["pid"]))
                exits.register(descriptors[-1], select.POLLIN)
    try:
        if descriptors:
            exits.poll(1000 * seconds)
        else:
            time.sleep(seconds)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def describe_exit(code: int, *, before_signal: str = "") -> str:
    """A return code of `subprocess` in words: "exit code 3", or the signal's name after `before_signal`."""
    if code >= 0:
        return f"exit code {code}"
    try:
        return before_signal + signal.Signals(-code).name
    except ValueError:
        return f"{before_signal}signal {-code}"


def memory(pid: int) -> tuple[int, int]:
    """Resident bytes: all of them, and those that no file backs."""
    if not _has_proc():
        resident = int(_ps(pid, "rss=") or 0) * 1024
        return resident, resident
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
            resident, shared = map(int, statm.read().split()[1:3])
    except (FileNotFoundError, ProcessLookupError):
        return 0, 0
    page = os.sysconf("SC_PAGE_SIZE")
    return resident * page, (resident - shared) * page


def usable_cores() -> int:
    """The cores that this process may run on, within the quotas of its cgroups."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cpu_quotas()])


def cpu_quotas(root: str = "/") -> Iterator[int]:
    """In whole cores: that of our cgroup and of each above it, in either version.

    joblib's count sees only the topmost, and so misses a systemd slice's, and importing it would double our start-up.
    """
    for line in _text(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top, files = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        steps = path.split("/")
        for depth in range(len(steps), 0, -1):
            folder = os.path.join(root, "sys/fs/cgroup", top, *steps[:depth])
            numbers = " ".join(_text(folder, file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():  # no quota is "max" or -1
                yield max(1, math.ceil(int(numbers[0]) / int(numbers[1])))


def _text(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


@functools.cache
def _has_proc() -> bool:
    """Without /proc, each question about a process starts `ps`."""
    return os.path.exists("/proc/self/stat")


def _ps(pid: int, fields: str) -> str:
    import subprocess

    command = ["ps", "-p", str(pid), *(word for field in fields.split(",") for word in ("-o", field))]
    environment = {**os.environ, "LC_ALL": "C", "TZ": "UTC"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False).stdout.strip()


def is_our_user(owner: int, folder: str) -> bool:
    """Whether a file of this owner in this folder is ours, or root's. NFS may show our own files as another's."""
    if owner in (0, os.geteuid()):
        return True
    import tempfile

    with suppress(OSError), tempfile.TemporaryFile(dir=folder, prefix="registry.json.", suffix=".tmp") as probe:
        return os.fstat(probe.fileno()).st_uid == owner
    return False

"""A scheduler whose jobs are forks of the process that submits them, for tests that need hundreds of workers."""

import importlib
import os
import pkgutil
import runpy
import shlex
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import registry
from registry import Backend, WorkerState
from registry.base.process import birth
from registry.supervise import steward_process

role = "driver"  # of this process; or "worker" or "steward"


def import_all():
    """So that no fork has to."""
    for module in pkgutil.walk_packages(registry.__path__, "registry."):
        if "__main__" not in module.name:
            importlib.import_module(module.name)


class Job(NamedTuple):
    """The scheduler keeps an empty file of this name, in the working folder."""

    name: str
    role: str
    pid: str
    birth: str

    @property
    def is_alive(self):
        return birth(int(self.pid)) == self.birth

    @property
    def state(self):
        if not self.is_alive:
            return "gone"
        return "queued" if self.role == "steward" and not Path(f"started.{self.pid}").exists() else "running"

    def signal(self, number):
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(int(self.pid), number)


def jobs(name="batchreg-*"):
    return [Job(*path.name.split(".")) for path in sorted(Path().glob(f"{name}.*"))]


def await_ends(some):
    while any(job.is_alive for job in some):
        time.sleep(0.005)


def await_all():
    """A job is entered before the one that started it ends, so a list that has not grown is whole."""
    known = None
    while known != (known := jobs()):
        await_ends(known)


class Forked(Backend):
    _is_local = True

    def start(self, command, count, *, name, resources, environment=None):
        script = shlex.split(command[-1].splitlines()[-1])[4:]
        commit = command[-1].partition("BATCHREG_COMMIT=")[2].split()[0]

        def work(index):
            os.environ.update(environment or {}, BATCHREG_INDEX=str(index), BATCHREG_COMMIT=commit)
            sys.argv = script
            runpy.run_path(script[0], run_name="__main__")

        return [_fork(name, "worker", work, index) for index in range(count)]

    def start_after(self, command, *, after, name, resources, environment=None, delay=0.0):
        def look_after(workers):
            time.sleep(min(delay, 0.2))
            await_ends(workers)
            Path(f"started.{os.getpid()}").touch()
            steward_process.main(*shlex.split(command[-1].splitlines()[-1])[-3:])

        return _fork(name, "steward", look_after, [job for each in after for job in jobs(each)])

    def poll(self, name):
        return {job.pid: WorkerState(job.state) for job in jobs(name)}

    def cancel(self, name, ids=None):
        for job in jobs(name):
            if ids is None or job.pid in ids:
                job.signal(signal.SIGTERM)


def _fork(name, new_role, action, argument):
    global role
    entered, enter = os.pipe()
    if not (pid := os.fork()):
        try:
            role = new_role
            os.setsid()
            Path(".".join(Job(name, role, str(os.getpid()), birth(os.getpid())))).touch()
            os.close(enter)
            action(argument)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(enter)
    os.read(entered, 1)
    os.close(entered)
    return str(pid)

"""The test's side: finding a worker's processes, running drivers, and checking answers."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from support import ROOT, run_python, until, worker_processes

from registry import Backend, WorkerState


class Worker(NamedTuple):
    supervisor: psutil.Process
    keeper: psutil.Process
    child: psutil.Process


def held_worker():
    """The one worker, once a call of its is in `hold` and its supervisor has dealt with the calls before."""
    until(Path("held").exists)
    Path("held").unlink()
    processes = worker_processes()
    pids, tops = {process.pid for process in processes}, []
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # a call's own program may have ended since
            if process.ppid() not in pids:
                tops.append(process)
    (supervisor,) = tops
    # It sleeps only when its child has sent nothing more, and no flush is under way.
    until(lambda: supervisor.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP))
    (keeper,) = supervisor.children()
    return Worker(supervisor, keeper, min(keeper.children(), key=psutil.Process.create_time))


def release():
    Path("go").touch()


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def workers_end():
    until(lambda: not worker_processes())


def assert_squares(jobs, xs):
    """Each job counts once, with its own value."""
    table = jobs.reduce("SELECT x, result FROM results ORDER BY x")
    assert list(zip(table["x"], table["result"], strict=True)) == [(x, x * x) for x in xs]


def job(jobs, x):
    """The row of the `jobs` table."""
    (row,) = jobs.reduce("SELECT * FROM jobs WHERE x = ?", params=[x]).to_pylist()
    return row


def sweep(phase, mode, part="1/1", *s3_url):
    """Returns how many operations were made to go wrong."""
    return int(run_python("-P", ROOT / "tests/faults/sweep.py", phase, mode, part, *s3_url).stdout.split()[-1])


@contextmanager
def driver(script, *arguments):
    command = [sys.executable, script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


class ByHand(Backend):
    """A scheduler that starts nothing: the test runs the job script when, and as often as, it likes."""

    def __init__(self):
        self.commands, self.copies = [], []

    def start(self, command, count, *, name, resources, environment=None):
        self.commands.append(command)
        return [f"{len(self.commands)}.{index}" for index in range(count)]

    def poll(self, name):
        return {f"{len(self.commands)}.0": WorkerState("running")}

    def cancel(self, name, ids=None):
        pass

    def run(self, launch=0, index=0):
        environment = {**os.environ, "BATCHREG_INDEX": str(index)}
        self.copies.append(subprocess.Popen(self.commands[launch], env=environment, start_new_session=True))
        return self.copies[-1]

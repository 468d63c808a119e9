"""Makes each storage operation of one phase go wrong in turn, and checks that the work can then be finished.

    python sweep.py PHASE error|death|done

There are hundreds of runs, so drivers and workers are forked from this process, which has paid for the imports.
"""

import errno
import importlib
import mmap
import os
import pkgutil
import runpy
import select
import shlex
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from faults.calls import note, noted
from faults.storage import READS, intercept

import registry
from registry import Backend, Registry, RegistryError, WorkerState

XS = [3, 1, 4, 5, 9, 2]
ANSWER = [x * x for x in XS]

# Dying at these leaves the same files as at the next operation, and "failed but done" is the same as their error.
SKIPPED = {"error": (), "death": (*READS, "fsync", "close"), "done": (*READS, "fsync", "close")}

countdown = memoryview(mmap.mmap(-1, 8)).cast("q")  # operations until the fault, shared by all forks
armed = ""  # "driver" or "worker"


def fault(name, do, arguments):
    if armed != ("worker" if "BATCHREG_INDEX" in os.environ else "driver") or name in SKIPPED[MODE]:
        return do()
    countdown[0] -= 1
    if countdown[0]:
        return do()
    print("fault at", name, "from", traceback.extract_stack(limit=7)[0], flush=True)
    if MODE == "done" or name == "close":  # a descriptor is gone even if closing it fails
        do()
    elif name == "write":
        do(arguments[0][: len(arguments[0]) // 2])
    if MODE == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    raise OSError(errno.EIO, os.strerror(errno.EIO))


class Forked(Backend):
    _is_local = True

    def start(self, command, count, *, name, resources):
        script = shlex.split(command[-1].splitlines()[-1])[4:]
        commit = command[-1].partition("BATCHREG_COMMIT=")[2].split()[0]
        if not (pid := os.fork()):
            try:
                os.setsid()
                os.environ.update(BATCHREG_INDEX="0", BATCHREG_COMMIT=commit)
                sys.argv = script
                runpy.run_path(script[0], run_name="__main__")
            finally:
                os._exit(1)
        Path(f"{name}.{pid}").touch()
        return [str(pid)]

    def poll(self, name):
        pids = [path.suffix[1:] for path in Path().glob(f"{name}.*")]
        return {pid: WorkerState("running" if is_alive(int(pid)) else "gone") for pid in pids}

    def cancel(self, name, ids=None):
        pass


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def await_workers():
    for path in Path().glob("batchreg-*"):
        with suppress(ProcessLookupError):
            select.select([descriptor := os.pidfd_open(int(path.suffix[1:]))], [], [])
            os.close(descriptor)


def square(x):
    note(x)
    if x == 3:
        time.sleep(0.035)  # so that its chunk's buffer gets two frames
    return x * x


def define(path="reg", xs=XS):
    return Registry(path).map(square, xs)


def submit(jobs, **options):
    jobs.submit(chunks=2, workers=1, backend=Forked(), flush_interval=0, **options)
    await_workers()
    return jobs


def finish():
    assert not Registry("reg").status().failed
    assert list(submit(Registry("reg")).results()) == ANSWER
    assert_whole("reg")


def finish_once():
    status = submit(Registry("reg"), run_once=True).wait()
    assert status.done + status.lost + status.failed == len(XS), status
    assert status.done >= len(XS) - 1, status
    assert set(noted().values()) == {1}


def assert_whole(path):
    reg = Registry(path)
    assert reg.verify().ok
    assert list(reg.results()) == ANSWER


def run_twice():
    submit(define(xs=XS[:3])).wait()
    submit(define()).wait()


def run_and_sync():
    run_twice()
    Registry("reg").sync()


def run_and_damage():
    run_twice()
    min(Path("reg").glob("runs/*/data/*.parquet")).write_bytes(b"damaged")


def run_after_a_copy():
    submit(define(xs=XS[:3])).wait()
    Registry("reg").copy_to("reg2")
    submit(define()).wait()


def run_apart():
    submit(define(xs=XS[:3])).wait()
    submit(define("reg2", XS[2:])).wait()


def sync():
    Registry("reg").sync()


def clean():
    Registry("reg").clean(0)


def repair():
    Registry("reg").verify(repair=True)


def copy():
    Registry("reg").copy_to("reg2")


def merge():
    Registry("reg").merge("reg2")


def finish_tidying():
    assert_whole("reg")
    sync()
    clean()
    assert_whole("reg")
    assert len(list(Path("reg").rglob("*.parquet"))) == 3  # the results, and the arguments of two `map` calls


def finish_repair():
    repair()
    finish()


def finish_between(action, target):
    """The target is a sound registry as it is, and complete once the action is repeated."""

    def check():
        if Path(target, "registry.json").exists():
            values = list(Registry(target, readonly=True).results(default=None))
            assert values in ([], ANSWER[:3], ANSWER[:3] + [None] * 3, ANSWER)
        action()
        assert_whole(target)

    return check


def nothing():
    pass


# What comes before, who meets the fault, in doing what, and what must hold afterwards.
PHASES = {
    "map": (nothing, "driver", define, lambda: (define(), finish())),
    "submit": (define, "driver", lambda: submit(Registry("reg")), finish),
    "work": (define, "worker", lambda: submit(Registry("reg")), finish),
    "work-once": (define, "worker", lambda: submit(Registry("reg"), run_once=True), finish_once),
    "wait": (lambda: submit(define()), "driver", lambda: Registry("reg").wait(), finish),
    "sync": (run_twice, "driver", sync, finish_tidying),
    "clean": (run_and_sync, "driver", clean, finish_tidying),
    "repair": (run_and_damage, "driver", repair, finish_repair),
    "first-copy": (lambda: submit(define()), "driver", copy, finish_between(copy, "reg2")),
    "later-copy": (run_after_a_copy, "driver", copy, finish_between(copy, "reg2")),
    "merge": (run_apart, "driver", merge, finish_between(merge, "reg")),
}


def in_a_fork(action, arming=""):
    """Returns its exit code. A fault may raise a RegistryError, but no other."""
    global armed
    if not (pid := os.fork()):
        armed, code = arming, 0
        try:
            with suppress(*([RegistryError] if arming == "driver" else [])):
                action()
        except BaseException:
            traceback.print_exc()
            code = 1
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    await_workers()
    return code


def outline():
    """The names and contents of all files."""
    return frozenset((path, path.is_file() and path.read_bytes()) for path in Path().rglob("*"))


def sweep(prepare, who, action, check):
    here, saved = Path("here").resolve(), Path("saved").resolve()
    here.mkdir()
    os.chdir(here)
    intercept(str(here / "reg"), fault)
    assert in_a_fork(prepare) == 0
    here.rename(saved)
    checked = set()
    for number in count(1):
        os.chdir(shutil.copytree(saved, here))
        countdown[0] = number
        assert in_a_fork(action, who) in (0, -signal.SIGKILL), f"operation {number} raised a stray error"
        if countdown[0] > 0:
            return number - 1
        if (left := outline()) not in checked:  # many faults leave the very same files
            checked.add(left)
            assert in_a_fork(check) == 0, f"after operation {number}"
        shutil.rmtree(here)


if __name__ == "__main__":
    PHASE, MODE = sys.argv[1:]
    for module in pkgutil.walk_packages(registry.__path__, "registry."):
        if "__main__" not in module.name:
            importlib.import_module(module.name)
    print(sweep(*PHASES[PHASE]))

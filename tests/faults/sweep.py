"""Makes each storage operation of one phase go wrong in turn, and checks that the work can then be finished.

    python sweep.py PHASE error|death|done PART/PARTS [S3-URL]

There are hundreds of runs, so drivers, workers and stewards are forked from this process, which has paid for the
imports. A sweep can be run in several parts, each of which takes some of the operations.
"""

import errno
import mmap
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path

from faults import forked
from faults.calls import kill_worker, note, noted
from faults.forked import Forked
from faults.places import Bucket, Folder
from faults.storage import READS

from registry import Registry, RegistryError
from registry.worker.supervisor.claims import Claims

XS = [3, 1, 4, 5, 9, 2]
ANSWER = [x * x for x in XS]

# Dying at these leaves the same files as at the next operation, and "failed but done" is the same as their error.
SKIPPED = {"error": (), "death": (*READS, "fsync", "close"), "done": (*READS, "fsync", "close")}
IN_A_ROW = 4  # operations that one part takes, since neighbours often leave the same files

countdown = memoryview(mmap.mmap(-1, 8)).cast("q")  # operations until the fault, shared by all forks
armed = ""  # the role that meets it


def fault(name, do, arguments):
    if armed != forked.role or name in SKIPPED[MODE]:
        return do()
    countdown[0] -= 1
    if countdown[0]:
        return do()
    Path("fault").touch()
    print("fault at", name, "from", traceback.extract_stack(limit=7)[0], flush=True)
    if MODE == "done" or name == "close":  # a descriptor is gone even if closing it fails
        do()
    elif name == "write":
        do(arguments[0][: len(arguments[0]) // 2])
    if MODE == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def awaits_split():
    """Until the last job of the first chunk has been called, which takes a split, or the fault has come."""
    return os.path.exists("split") and not os.path.exists("fault") and 4 not in noted()


def square(x):
    note(x)
    if x == 3:
        time.sleep(0.035)  # so that its chunk's buffer gets two frames
    while x == 3 and awaits_split():
        time.sleep(0.005)
    if x == 9 and os.path.exists("doomed"):
        os.unlink("doomed")
        kill_worker()
    return x * x


def registry(name="reg", **options):
    return Registry(PLACE.address(name), **options)


def define(name="reg", xs=XS):
    return registry(name).map(square, xs)


def submit(jobs, workers=1, **options):
    jobs.submit(chunks=2, workers=workers, backend=Forked(), flush_interval=0, **options)
    forked.await_all()
    return jobs


def split(**options):
    Path("split").touch()
    Claims.may_get_more = lambda *_: awaits_split()  # or after each fault, a worker would wait for a dead one's answer
    submit(registry(), workers=2, **options)


def lose_a_worker_unattended():
    Path("doomed").touch()
    submit(registry(), unattended=True)


def finish(**options):
    assert not registry().status().failed
    assert list(submit(registry(), **options).results()) == ANSWER
    assert_whole("reg")


def finish_unattended():
    """It is the new steward that must finish, since nothing waits."""
    Path("doomed").unlink(missing_ok=True)
    submit(registry(), unattended=True)
    assert registry(readonly=True).status().done == len(XS)
    assert_whole("reg")


def finish_once():
    status = submit(registry(), run_once=True).wait()
    assert status.done + status.lost + status.failed == len(XS), status
    assert status.done >= len(XS) - 1, status
    assert set(noted().values()) == {1}


def assert_whole(name):
    reg = registry(name)
    assert reg.verify().ok
    assert list(reg.results()) == ANSWER
    assert sum(each.rows for each in reg._store.snapshot().result_files) == len(XS), "a job has two records"


def run_twice():
    submit(define(xs=XS[:3])).wait()
    submit(define()).wait()


def run_and_sync():
    run_twice()
    registry().sync()


def run_and_damage():
    run_twice()
    min(Path("reg").glob("runs/*/data/*.parquet")).write_bytes(b"damaged")


def run_after_a_copy():
    submit(define(xs=XS[:3])).wait()
    registry().copy_to(PLACE.address("reg2"))
    submit(define()).wait()


def run_apart():
    submit(define(xs=XS[:3])).wait()
    submit(define("reg2", XS[2:])).wait()


def sync():
    registry().sync()


def clean():
    registry().clean(0)


def repair():
    registry().verify(repair=True)


def copy():
    registry().copy_to(PLACE.address("reg2"))


def merge():
    registry().merge(PLACE.address("reg2"))


def finish_tidying():
    assert_whole("reg")
    sync()
    clean()
    assert_whole("reg")
    parquet = [path for path in PLACE.files("reg") if path.endswith(".parquet")]
    assert len(parquet) == 3  # the results, and the arguments of two `map` calls


def finish_repair():
    repair()
    finish()


def finish_between(action, target):
    """The target is a sound registry as it is, and complete once the action is repeated."""

    def check():
        if any(path.endswith("registry.json") for path in PLACE.files(target)):
            values = list(registry(target, readonly=True).results(default=None))
            assert values in ([], ANSWER[:3], ANSWER[:3] + [None] * 3, ANSWER)
        action()
        assert_whole(target)

    return check


def power(x, exponent=2, shift=0):
    note(x)
    return x**exponent + shift


def run_power():
    submit(registry().map(power, XS, const={"exponent": 2}))


def edit():
    """It ends as it began, but for a new argument and new names."""
    reg = registry()
    if "power" in reg:
        reg.map(power, XS, const={"exponent": 3}, on_change="rerun")
        reg.map(power, {"x": XS, "shift": [0] * len(XS)}, const={"exponent": 2}, on_change="rerun")
    reg.rename("power", "renamed", arguments={"x": "base"})


def finish_edits():
    edit()
    reg = registry()
    reg.clean(older_than=0)
    assert (list(reg.results()), reg.reduce("sum(base + shift)").item(), reg.verify().ok) == (ANSWER, sum(XS), True)


def nothing():
    pass


# What comes before, who meets the fault, in doing what, and what must hold afterwards.
PHASES = {
    "map": (nothing, "driver", define, lambda: (define(), finish())),
    "submit": (define, "driver", lambda: submit(registry()), finish),
    "work": (define, "worker", lambda: submit(registry()), finish),
    "work-once": (define, "worker", lambda: submit(registry(), run_once=True), finish_once),
    "split": (define, "worker", split, finish),
    "split-once": (define, "worker", lambda: split(run_once=True), finish_once),
    "wait": (lambda: submit(define()), "driver", lambda: registry().wait(), finish),
    "leave-steward": (define, "driver", lambda: submit(registry(), unattended=True), finish_unattended),
    "steward": (define, "steward", lose_a_worker_unattended, finish_unattended),
    "edit": (run_power, "driver", edit, finish_edits),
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
    ended, alive = os.pipe()  # all forks below hold it open, also the child of a killed supervisor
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
    forked.await_all()
    os.close(alive)
    os.read(ended, 1)
    os.close(ended)
    return code


def sweep(prepare, who, action, check, part, parts):
    """Returns how many operations were made to go wrong."""
    PLACE.intercept(fault)
    assert in_a_fork(prepare) == 0
    PLACE.save()
    checked = set()
    numbers = (number for number in count(1) if (number - 1) // IN_A_ROW % parts == part - 1)
    for faults, number in enumerate(numbers):
        countdown[0] = number
        assert in_a_fork(action, who) in (0, -signal.SIGKILL), f"operation {number} raised a stray error"
        if countdown[0] > 0:
            return faults
        if (left := PLACE.outline()) not in checked:  # many faults leave the very same files
            checked.add(left)
            assert in_a_fork(check) == 0, f"after operation {number}"
        PLACE.restore()


if __name__ == "__main__":
    PHASE, MODE, share, *url = sys.argv[1:]
    PLACE = Bucket(*url) if url else Folder()
    forked.import_all()
    print(sweep(*PHASES[PHASE], *map(int, share.split("/"))))

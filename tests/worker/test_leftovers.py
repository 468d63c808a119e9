"""A call gives what it would give in a plain loop, whichever calls ran before it."""

import ctypes
import faulthandler
import io
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
from faults.calls import note, noted
from support import counts, run_script

from registry import grid


def leave(what):
    if what == "folder":
        os.chdir("other")
    elif what == "folder, natively":
        ctypes.CDLL(None).chdir(b"other")
    elif what == "closed streams":
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            stream.close()
    elif what == "other streams":
        sys.stdin = sys.stdout = sys.stderr = io.StringIO("left over")
    elif what == "detached stdout":
        sys.stdout = io.TextIOWrapper(sys.stdout.detach())
    elif what == "closed descriptors":
        for descriptor in range(3):
            os.close(descriptor)
    elif what == "other descriptors":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(__file__, os.O_RDONLY), 0)
    elif what == "alarm":
        signal.alarm(100)
    elif what == "alarm, natively":
        ctypes.CDLL(None).alarm(100)
    elif what == "processor timer":
        signal.setitimer(signal.ITIMER_PROF, 100)
    elif what == "filter":
        warnings.simplefilter("error")
    else:
        raise AssertionError(what)


NATIVE = ["folder, natively", "alarm, natively"]
WRAPPED = ["folder", "closed streams", "detached stdout", "closed descriptors", "other descriptors", "other streams"]
WRAPPED += ["alarm", "processor timer", "filter"]


def looks_then_leaves(what, x, kinds):
    note(1000 * kinds.index(what) + x)
    found = [os.getcwd(), signal.getitimer(signal.ITIMER_REAL)[0], signal.getitimer(signal.ITIMER_PROF)[0]]
    found.append(warnings.filters[0][0] == "error" and warnings.filters[0][2] is Warning)
    if x in (60, 99):  # not in each call, since one that prints ends its burst
        found.append(sys.stdin.read())
        print("out", x)
        print("err", x, file=sys.stderr)
    if x in (50, 70):
        leave(what)
        if x == 70:
            raise ValueError("and failed")
    return repr(found)


@pytest.mark.parametrize("kinds", [WRAPPED, NATIVE], ids=["python", "native"])
def test_no_call_finds_what_another_left(reg, kinds):
    os.mkdir("other")
    jobs = reg.map(looks_then_leaves, grid(what=kinds, x=range(100)), const={"kinds": kinds}).submit(chunks=1)

    assert counts(jobs.wait(60)) == {"done": 99 * len(kinds), "failed": len(kinds)}
    clean = [os.getcwd(), 0.0, 0.0, False]
    assert set(jobs.results(default=None)) == {repr(clean), repr([*clean, ""]), None}
    for index in range(len(kinds)):
        assert [reg.log(100 * index + x) for x in (60, 99)] == [f"out {x}\nerr {x}\n" for x in (60, 99)]
    assert kinds == NATIVE or set(noted().values()) == {1}


def very_quick(x, stream=sys):
    if x == 20_000:
        stream.stdin = None
    elif x == 40_000:
        os.chdir("/")
    return stream.stdin is not None and (x != 40_001 or os.getcwd() != "/")


def test_leftovers_among_the_quickest_calls(reg):
    results = reg.map(very_quick, range(50_000)).submit(chunks=1).results()
    assert [x for x, is_clean in enumerate(results) if not is_clean] == [20_000]


def test_timers_that_would_end_a_later_call(reg):
    def sets_timers(x):
        if x == 0:
            faulthandler.dump_traceback_later(0.5, exit=True)
            threading.Timer(0.5, os._exit, [3]).start()
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            raise ValueError
        time.sleep(0.8)

    assert counts(reg.map(sets_timers, range(2)).submit(chunks=1, crash_limit=1).wait(60)) == {"done": 1, "failed": 1}


def test_a_call_that_handles_its_own_termination_is_run_again(reg):
    def stops_early(x):
        told = []

        def handler(*_):
            told.append(True)

        signal.signal(signal.SIGTERM, handler)
        if x == 3 and not os.path.exists("told"):
            Path("told").touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return not told and signal.getsignal(signal.SIGTERM) is handler

    assert list(reg.map(stops_early, range(6)).submit(chunks=1).results()) == [True] * 6


def test_a_failed_programs_output_is_in_the_traceback(reg):
    def runs(how):
        script = r"printf 'so %s\n' far; printf 'bad %s \377' header >&2; " + (
            "exec sleep 60" * (how == "slow") or "exit 3"
        )
        try:
            subprocess.run(["sh", "-c", script], check=True, capture_output=True, timeout=2 if how == "slow" else 60)
        except subprocess.CalledProcessError as error:
            if how == "wrapped":
                raise RuntimeError("no good") from error
            raise

    jobs = reg.map(runs, ["plain", "wrapped", "slow"]).submit(chunks=1)
    assert jobs.wait(60).failed == 3
    for text in jobs.reduce("SELECT job_traceback FROM jobs")["job_traceback"]:
        assert "so far" in text and r"bad header \xff" in text


def test_compiled_code_is_seeded():
    script = """
        import random, numba, numpy
        from registry import Registry
        @numba.njit
        def step():
            return numpy.random.random(), random.random()
        def draw(x):
            return [*step(), numpy.random.random(), random.random()]
        reg = Registry("reg")
        forward = list(reg.map(draw, range(5), seed=1).submit(chunks=1).results())
        print(len({value for row in forward for value in row}), reg.debug(3) == forward[3])
    """
    assert run_script(script) == "20 True"


def test_the_scripts_settings_reach_the_call():
    script = """
        import decimal, logging
        from registry import Registry
        logging.basicConfig(level=logging.INFO, filename="study.log")
        decimal.getcontext().prec = 3
        def f(x):
            logging.getLogger("study").info("record %s", x)
            return str(decimal.Decimal(1) / 7)
        reg = Registry("reg")
        print(*reg.map(f, range(2)).submit(chunks=1).results(), reg.log(1).count("record"), "record 1" in reg.log(1))
    """
    assert run_script(script) == "0.143 0.143 1 True"


def test_a_changed_const_is_recorded_and_an_unchanged_one_is_not(reg):
    import numpy as np
    import pandas as pd
    from scipy import sparse, stats

    def uses(x, weights, seen, large, frame, matrix, law, same):
        sys.modules["registry.worker.child.changes"]._FREE_SECONDS = 600  # or a slow look is the last one
        weights += x == 7
        seen.append(x)
        return float(
            large.sum() + frame.groupby("a").b.sum().sum() + (matrix @ matrix).sum() + law.rvs() + same["a"][0]
        )

    const = {"weights": np.zeros(3), "seen": [], "large": np.zeros(200_000), "same": {"a": [1]}, "law": stats.norm()}
    const |= {"frame": pd.DataFrame({"a": ["x", "y"], "b": [1, 2]}), "matrix": sparse.eye(3, format="csr")}
    with warnings.catch_warnings(action="ignore"):
        assert reg.map(uses, range(8), const=const, seed=1).submit(chunks=2, workers=1).wait(60).done == 8
    changed = [sorted(result_file.changed_consts) for result_file in reg._store.snapshot().result_files]
    assert sorted(changed) == [["seen"], ["seen", "weights"]]

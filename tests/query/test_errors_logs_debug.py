import ctypes
import os
import random
import signal
import sys
import time
import traceback

import pytest
from faults.kit import workers_end
from support import bytes_stored, configure, files_in

from registry import current_job, grid


def fragile(n):
    if n % 10 == 3:
        raise ValueError(f"bad value {n}")
    if n == 40:
        raise ValueError("bad value elsewhere")
    if n == 50:
        os.kill(os.getpid(), signal.SIGKILL)
    return {}[n] if n in (5, 6) else n


def test_errors_are_grouped_by_type_and_place_not_by_message(reg):
    reg.map(fragile, range(100)).submit(4, workers=1, crash_limit=1).wait()
    errors = reg.errors()
    assert errors["count"] == [10, 2, 1, 1]
    assert errors["job_error"][:3] == ["ValueError: bad value 3", "KeyError: 5", "ValueError: bad value elsewhere"]
    assert errors["job_error_kind"] == ["exception"] * 3 + ["crash"]
    assert errors["arguments"] == ["n=3", "n=5", "n=40", "n=50"]
    assert errors["place"][0].endswith(f"{os.path.basename(__file__)}:{fragile.__code__.co_firstlineno + 2} in fragile")
    assert reg.where("n BETWEEN 20 AND 39").errors()["job_id"] == [23]
    assert len(reg.where("n < 3").errors()) == 0


def test_many_identical_failures_stay_small(reg):
    reg.map(lambda n: 1 / 0, range(20_000)).submit(2, workers=1).wait()
    assert reg.errors()["count"] == [20_000]
    workers_end()
    reg.clean(older_than=0)
    assert bytes_stored("reg") < 60 * 20_000  # a traceback has 270 bytes


def chatty(what):
    time.sleep(0.01)
    if what == "python":
        print("out é")
        print("err", file=sys.stderr)
    elif what == "native":
        ctypes.CDLL(None).puts(b"from C")
    elif what == "child":
        os.system("echo from a shell >&2")
    elif what == "bytes":
        os.write(1, b"a\xff\x00z")
    elif what == "flood":
        print("head", "x" * 5_000_000, "tail")
    elif what == "crash":
        print("last words")
        os._exit(3)


def test_a_log_has_what_that_call_wrote_and_nothing_else(reg):
    kinds = ["python", "silent", "native", "child", "bytes", "crash", "flood"]
    reg.map(chatty, kinds).submit(1, crash_limit=1).wait()
    *logs, flood = map(reg.log, range(7))
    assert logs == ["out é\nerr\n", "", "from C\n", "from a shell\n", "a\ufffd\x00z", "last words\n"]
    assert flood.startswith("head xx") and flood.endswith("xx tail\n")
    assert "bytes left out" in flood and len(flood) < 70_000
    with pytest.raises(ValueError, match="There is no job 7"):
        reg.log(7)


def test_quick_calls_keep_their_own_logs_without_a_file_each(reg):
    reg.map(lambda n: print(n) if n % 7 == 0 else None, range(5000)).submit(1).wait()
    assert [reg.log(n) for n in (0, 1, 4899, 4900, 4901)] == ["0\n", "", "", "4900\n", ""]
    assert len(files_in("reg")) < 25


def test_logs_can_be_switched_off(reg):
    configure("logs = false")
    assert reg.map(chatty, ["python"]).submit().wait().done == 1
    assert reg.log(0) == ""


def draws(n, rep):
    drawn = [random.random(), current_job().rng.random()]
    if n == 2:
        raise ArithmeticError(drawn)
    return drawn


def test_debug_replays_the_draws_and_raises_from_the_users_frame(reg):
    reg.map(draws, grid(n=[1, 2], rep=range(2)), seed=5).submit(1).wait()
    workers_end()
    before = files_in("reg")
    assert reg.debug(1) == reg.result(1) != reg.result(0)
    with pytest.raises(ArithmeticError) as raised:
        reg.debug(3)
    *_, (frame, _) = traceback.walk_tb(raised.tb)
    assert (frame.f_code.co_name, frame.f_locals["n"], frame.f_locals["rep"]) == ("draws", 2, 1)
    recorded = reg.reduce("SELECT job_error FROM jobs WHERE job_id = 3").item()
    assert recorded == f"ArithmeticError: {frame.f_locals['drawn']}"
    assert files_in("reg") == before


def test_debug_runs_a_job_that_was_never_submitted(reg):
    reg.map(lambda x, power: x**power, [2, 3], const={"power": 3})
    assert reg.debug(1) == 27
    assert reg.status().new == 2

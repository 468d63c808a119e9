"""The loop has short cuts for results that are like the last ones. They must not show."""

import enum
import os
import sys
import warnings

from faults.calls import await_file, hold
from faults.kit import release
from support import counts, until

from registry import current_job


class Key(enum.StrEnum):
    A = "a"


ODD = [
    lambda x: {"a": float(x), "b": "text"},
    lambda x: {"b": "text", "a": x},
    lambda x: {Key.A: x, "b": "text"},
    lambda x: {"a": 2**70, "b": "\udc80"},
    lambda x: {"a": x},
    lambda x: {},
    lambda x: x,
    lambda x: None,
]
APART = 12_000  # enough for the loop to have settled on the usual form again


def mostly_alike(x, reused={}, items=[]):  # noqa: B006
    turn, rest = divmod(x, APART)
    if rest == APART - 1 and turn < len(ODD):
        return ODD[turn](x)
    items[:] = [x]
    reused.update(a=items if x == 110_000 else x, b="text")
    return reused


def test_dicts_among_many_alike_come_back_exactly(reg):
    def expected(x):
        return repr(mostly_alike(x))

    jobs = reg.map(mostly_alike, range(120_000)).submit(chunks=1)
    assert list(map(repr, jobs.results())) == list(map(expected, range(120_000)))


def test_failures_and_leftovers_among_dicts_that_are_alike(reg):
    def f(x):
        if x == 15_000:
            raise ValueError
        if x == 30_000:
            sys.stdout = None  # noticed after the burst, which is then called again
        if x == 45_000:
            os._exit(1)
        return {"x2": 2 * x, "has_stdout": sys.stdout is not None}

    jobs = reg.map(f, range(60_000)).submit(chunks=1, crash_limit=1)
    assert counts(jobs.wait(120)) == {"done": 59_998, "failed": 2}
    assert list(jobs.reduce("SELECT x FROM jobs WHERE job_state = 'failed' ORDER BY x")["x"]) == [15_000, 45_000]
    assert list(jobs.reduce("SELECT x FROM results WHERE x2 != 2 * x OR NOT has_stdout", partial=True)["x"]) == [30_000]


# These functions are so quick that thousands of their calls share a burst.


def test_the_quickest_calls_still_know_their_job_and_fail_alone(reg):
    def rare(x):
        match x // 100_003:
            case 1:
                return current_job().id
            case 2:
                warnings.warn("rare", stacklevel=1)
            case 3:
                raise ValueError
            case 4 if not (pid := os.fork()):
                return x
            case 4:
                os.waitpid(pid, 0)
            case 5:
                os._exit(1)
        return x

    def f(x):
        return x if x % 100_003 else rare(x)

    jobs = reg.map(f, range(600_000)).submit(chunks=1, crash_limit=1)
    assert counts(jobs.wait(120)) == {"done": 599_998, "failed": 2}
    failed = jobs.reduce("SELECT x, job_error_kind FROM jobs WHERE job_state = 'failed' ORDER BY x")
    assert (failed["x"], failed["job_error_kind"]) == ([300_009, 500_015], ["exception", "crash"])
    odd = "SELECT x FROM results WHERE result != x OR len(job_warnings) > 0"
    assert jobs.reduce(odd, partial=True)["x"] == [200_006]


def test_a_slow_call_among_the_quickest_is_named_and_holds_back_no_other(reg):
    def slow(x):
        if x == 399_999:
            await_file("held")  # or this worker may ask for more, and leave, before the other has any to offer
            return x
        print("slow", flush=True)
        hold()

    def f(x):
        return slow(x) if x in (100_003, 399_999) else x

    jobs = reg.map(f, range(400_000)).submit(chunks=2, workers=2, flush_interval=0)
    try:
        until(lambda: not jobs.where("x > 100_010 AND job_state != 'done'"))
        until(lambda: reg.log(100_003) == "slow\n")
    finally:
        release()
    assert jobs.reduce("count(result)").item() == 399_999

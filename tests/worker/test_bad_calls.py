"""A bad call fails alone, with its kind and the evidence."""

import pytest
from faults.calls import noted
from faults.kit import assert_squares, job
from faults.misbehaving import one_goes_wrong
from support import counts

from registry import IncompleteError

# How it goes wrong: the kind, words of the error, and whether the stack names the function.
TABLE = {
    "raises": ("exception", "ValueError: no good", True),
    "raises_unpicklable": ("exception", "Unpicklable: <unlocked _thread.lock", True),
    "raises_unprintable": ("exception", "Unprintable: <its message can't be printed>", True),
    "raises_surrogate": ("exception", r"ValueError: \udc80", True),
    "interrupts_itself": ("exception", "KeyboardInterrupt", True),
    "recurses": ("exception", "RecursionError", True),
    "exits": ("exception", "SystemExit: 0", True),
    "exits_hard": ("crash", "exit code 0", False),
    "segfaults": ("crash", "SIGSEGV", True),
    "aborts": ("crash", "SIGABRT", True),
    "is_killed": ("crash", "SIGKILL", False),
    "terminates_its_group": ("crash", "SIGTERM", False),
    "becomes_another_program": ("crash", "exit code 7", False),
    "closes_all_files": ("crash", "exit code 1", False),
    "asks_too_much_memory": ("memory", "MemoryError", True),
    "outgrows_the_limit": ("memory", "ran out of memory", False),
    "returns_generator": ("exception", "the result can't be stored", False),
    "returns_a_crash": ("crash", "SIGSEGV", False),
    "returns_an_exit": ("exception", "the result can't be stored", False),
    "sleeps": ("timeout", "call_timeout of 1", True),
    "sleeps_natively": ("timeout", "call_timeout of 1", True),
    "spins_with_signals_blocked": ("timeout", "call_timeout of 1", False),
    "stops_itself": ("timeout", "call_timeout of 1", False),
    "waits_for_a_child": ("timeout", "call_timeout of 1", True),
}


@pytest.mark.parametrize(("chunk_size", "total", "bad"), [(1, 5, 2), (500, 1000, 337)], ids=["1", "500"])
@pytest.mark.parametrize("how", TABLE)
def test_a_bad_call_fails_alone(reg, how, chunk_size, total, bad):
    kind, words, has_stack = TABLE[how]
    jobs = reg.map(one_goes_wrong, range(total), const={"how": how, "bad": bad})
    jobs.submit(
        chunk_size=chunk_size,
        workers=1,
        crash_limit=1,
        call_timeout=1 if kind == "timeout" else None,
        resources={"memory": "300MB"} if how == "outgrows_the_limit" else None,
    )

    assert counts(jobs.wait(60)) == {"done": total - 1, "failed": 1}
    row = job(jobs, bad)
    assert (row["job_state"], row["job_error_kind"]) == ("failed", kind)
    assert words in row["job_error"]
    assert not has_stack or f"in {how}" in row["job_traceback"]
    assert noted()[bad] == 1 or how == "closes_all_files"  # which shows only after the call, and is searched for
    assert_squares(jobs.where("job_state = 'done'"), [x for x in range(total) if x != bad])


def test_a_crash_is_named_with_its_arguments_wherever_the_user_looks(reg):
    jobs = reg.map(one_goes_wrong, range(100), const={"how": "is_killed", "bad": 37}).submit(chunks=1)

    said = str(jobs.wait(60))
    assert "job 37 (x=37): The call ended its process: SIGKILL" in said
    assert "memory" not in said
    assert jobs.errors()["arguments"] == ["x=37"]
    with pytest.raises(IncompleteError, match=r"(?s)1 of 100 jobs are not done.*x=37.*SIGKILL"):
        jobs.reduce("sum(result)")

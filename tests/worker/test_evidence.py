"""What is kept of a call besides its result: its warnings, however quick it is, and its exception."""

import os
import pickle
import threading
import warnings

from registry.store.format.records import WARNINGS, failures_of, read_records


def stored_warnings(reg):
    return {
        row["job_id"]: row[WARNINGS]
        for result_file in reg._store.snapshot().result_files
        for table in read_records(reg._store.files, result_file)
        for row in table.to_pylist()
        if row.get(WARNINGS)
    }


def warns(x):
    if x % 3 == 0:
        warnings.warn("slow", stacklevel=1)
    if x % 500 == 0:
        print("printed")
        for _ in range(3):
            warnings.warn("slow", stacklevel=1)
            warnings.warn("once", FutureWarning, stacklevel=1)
            warnings.warn("ignored", stacklevel=1)
    if x % 700 == 0:
        with warnings.catch_warnings(record=True):
            warnings.warn("its own affair", stacklevel=1)
    if x == 2001:
        warnings.warn("fatal", stacklevel=1)
    if x == 2004:
        os._exit(1)
    if x == 2005:
        for step in range(500):
            warnings.warn(f"step {step}", stacklevel=1)


def test_each_call_has_its_own_warnings(reg):
    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.filterwarnings("once", "once")
        warnings.filterwarnings("ignore", "ignored")
        warnings.filterwarnings("error", "fatal")
        jobs = reg.map(warns, range(3000))
    assert jobs.submit(chunks=2, workers=1).wait(60).failed == 2

    found = stored_warnings(reg)
    steps = found.pop(2005)
    assert steps[:100] == [f"UserWarning: step {step}" for step in range(100)]
    assert len(steps) == 101 and "left out" in steps[100]
    expected = {x: ["UserWarning: slow"] for x in range(0, 3000, 3)}
    assert found == expected | {x: ["UserWarning: slow", "FutureWarning: once"] for x in range(0, 3000, 500)}
    assert [reg.log(x).count("UserWarning: slow") for x in (998, 999, 1000, 1500)] == [0, 1, 1, 2]
    assert reg.log(1500).index("slow") < reg.log(1500).index("printed")


class Detailed(Exception):
    pass


def test_a_small_exception_is_kept_whole(reg):
    def raises(x):
        raise [KeyError("a", 1), Detailed({"at": 2}), ValueError(threading.Lock()), ValueError(os.urandom(1 << 17))][x]

    reg.map(raises, range(4)).submit(chunks=1, retries=1).wait(60)
    snapshot = reg._store.snapshot()
    plain, own, unpicklable, large = failures_of(reg._store.files, snapshot.result_files, snapshot.failed)
    assert repr(pickle.loads(plain.exception)) == "KeyError('a', 1)"
    assert repr(pickle.loads(own.exception)) == "Detailed({'at': 2})"
    assert repr(pickle.loads(unpicklable.exception)).startswith("ValueError(<unlocked _thread.lock")
    assert type(pickle.loads(large.exception)) is ValueError and len(large.exception) < 1 << 16
    assert (large.job_id, large.kind) == (3, "exception")
    assert "in raises" in plain.traceback

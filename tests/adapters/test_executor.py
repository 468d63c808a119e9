"""The executor keeps the standard library's contract, and stores what it computes."""

import asyncio
import functools
import os
import signal
import threading
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from faults.kit import workers_end
from support import bytes_stored, counts, run_script, until, write_script

from registry import Registry, RegistryError


@pytest.fixture
def pool(reg):
    with reg.executor(2) as executor:
        yield executor
        Path("go").touch()


def held(x, gate="go"):
    """Says that it has begun, and waits to be let through."""
    Path(f"began {x}").touch()
    while x and not os.path.exists(gate):
        time.sleep(0.01)
    return x


def noted(x, *more, **keywords):
    with open("calls", "a") as file:
        file.write(f"{x!r}\n")
    if x == "bad" and not os.path.exists("mended"):
        raise KeyError(x)
    return x, more, keywords


def calls():
    made = Path("calls").read_text().split()
    Path("calls").write_text("")
    return sorted(made)


class Scaler:
    def __init__(self, k):
        self.k = k

    def apply(self, x):
        return self.k * x

    __call__ = apply


def test_every_kind_of_callable_gives_what_a_direct_call_gives(reg, pool):
    def counter(n):
        def bump():
            nonlocal n
            n += 1

        return lambda: (bump(), bump(), n)[-1]

    def down(n):
        return n and n + down(n - 1)

    cases = [
        (pow, (2, 10), {}),
        (dict, (), {"result": 1, "job_id": 2, "a b": 3, "A": 4, "a": 5}),
        (lambda: 7, (), {}),
        (lambda x, k=3, *, j=4: (x, k, j), (1,), {"k": 9}),
        (functools.partial(noted, 1, b=2), (3,), {"c": [4]}),
        (Scaler(2).apply, (4,), {}),
        (Scaler(3), (4,), {}),
        ("a-b".split, ("-",), {}),
        (counter(5), (), {}),
        (down, (4,), {}),
        (np.add, (np.float32(1.5), 1), {}),
    ]
    submitted = [pool.submit(fn, *args, **kwargs) for fn, args, kwargs in cases]
    assert [repr(each.result()) for each in submitted] == [repr(fn(*args, **kwargs)) for fn, args, kwargs in cases]
    assert counts(reg.status()) == {"done": len(cases)}


def test_closures_make_one_map_and_show_in_sql(reg, pool):
    def make(k):
        return lambda x, j=k + 1: k * x + j

    assert [each.result() for each in [pool.submit(make(k), 2) for k in range(2000)]] == [*range(1, 6000, 3)]
    (name,) = reg.reduce("SELECT DISTINCT job_map FROM jobs")["job_map"]
    assert name.startswith("lambda_")
    assert reg.reduce("SELECT k, j, x FROM results WHERE result = 22").to_pylist() == [{"k": 7, "j": 8, "x": 2}]


def test_map_is_ordered_eager_in_its_inputs_and_lazy_in_its_results(pool):
    assert list(pool.map(pow, range(9000), [2] * 9001, chunksize=7)) == [n * n for n in range(9000)]
    assert list(pool.map(functools.partial(noted, 0, k=1), "ab")) == [(0, (c,), {"k": 1}) for c in "ab"]
    assert list(pool.map(abs, [])) == []
    source = iter(range(3))
    results = pool.map(abs, source)
    assert next(source, None) is None and list(results) == [0, 1, 2]
    endless = pool.map(abs, iter(lambda: -1, 0), buffersize=2)
    assert [next(endless) for _ in range(3)] == [1, 1, 1]
    for values in ([1, 0, 2], iter([1, 0, 2])):
        results = pool.map(lambda x: 1 / x, values)
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError):
            next(results)
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_map_that_times_out_drops_the_calls_that_wait(reg, kind):
    with reg.executor(1) as pool:
        with pytest.raises(TimeoutError):
            list(pool.map(held, kind(range(1, 50)), timeout=0.2))
        Path("go").touch()
    assert len(list(Path().glob("began *"))) <= 2


def test_a_slow_call_delays_no_other(pool):
    assert list(pool.map(held, [0] * 300)) == [0] * 300  # now it expects quick calls, and sends many at once
    before, slow, after = [pool.submit(held, 0) for _ in range(40)], pool.submit(held, 1), []
    after += [pool.submit(held, 0) for _ in range(200)]
    done, waiting = futures.wait([*before, *after], timeout=60)
    assert not waiting and slow.running() and not slow.cancel()
    with pytest.raises(TimeoutError):
        slow.result(0.01)
    seen = []
    slow.add_done_callback(seen.append)
    Path("go").touch()
    assert set(futures.as_completed([slow, *done])) == {slow, *done}
    until(lambda: seen == [slow])


def test_cancelling_and_shutting_down(reg):
    pool = reg.executor(1)
    submitted = [pool.submit(held, x) for x in range(1, 30)]
    until(Path("began 1").exists)
    assert submitted[5].cancel() and not submitted[0].cancel()
    pool.shutdown(wait=False, cancel_futures=True)
    for use in (lambda: pool.submit(abs, 1), lambda: pool.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            use()
    Path("go").touch()
    pool.shutdown()
    assert not futures.wait(submitted, timeout=0).not_done
    ran = [each.result() for each in submitted if not each.cancelled()]
    assert ran in ([1], [1, 2]) and len(list(Path().glob("began *"))) == len(ran) == len(reg.jobs)


def test_threads_and_asyncio(pool):
    async def gather():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(pool, pow, n, 2) for n in range(5)))

    assert asyncio.run(gather()) == [0, 1, 4, 9, 16]
    with futures.ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda k: sum(pool.submit(pow, k, n).result() for n in range(4)), [2, 3, 2, 3])
    assert list(sums) == [15, 40, 15, 40]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        time.sleep(100)
    if how == "odd":
        raise ValueError(Unloadable())
    return Unloadable() if how == "unloadable" else int(how)


def test_each_failure_breaks_only_its_own_future(reg):
    with reg.executor(2, call_timeout=3, crash_limit=1) as pool:
        hows = ["x", "crash", "hang", "odd", "unloadable", threading.Lock(), "7"]
        raised, crash, hang, odd, unloadable, lock, fine = (pool.submit(misbehave, how) for how in hows)
    assert fine.result() == 7
    with pytest.raises(ValueError, match="invalid literal") as caught:
        raised.result()
    assert "in misbehave" in str(caught.value.__cause__)
    for future, words in ((crash, "crash"), (hang, "timeout"), (odd, "ValueError: <")):
        assert type(future.exception()) is RegistryError and words in str(future.exception())
    assert "no number" in str(unloadable.exception()) and "pickle" in str(lock.exception())


def test_workers_that_cannot_start_fail_the_futures(reg):
    with pytest.raises(TypeError, match="retries"):
        reg.executor(retrys=1)
    with reg.executor(1, resources={"setup": ["exit 3"]}) as pool:
        assert isinstance(pool.submit(abs, 1).exception(timeout=120), RegistryError)


def test_another_run_makes_only_the_missing_and_failed_calls(reg, new_run):
    def run(*values):
        new_run()
        with Registry(reg._store.files.url).executor(1) as pool:
            submitted = [pool.submit(noted, value) for value in values]
        return [each.exception() or each.result()[0] for each in submitted]

    assert repr(run(1, 1, 1.0, "bad")) == "[1, 1, 1.0, KeyError('bad')]"
    assert calls() == ["'bad'", "1", "1", "1.0"]
    Path("mended").touch()
    assert repr(run("bad", True, 1, 1.0, 1, 1)) == "['bad', True, 1, 1.0, 1, 1]"
    assert calls() == ["'bad'", "1", "True"]
    assert run(1, "bad") == [1, "bad"] and calls() == []


PROGRAM = """
import os
from registry import Registry
RATE, TABLE, FLOOR = {}, [1], {}
def scaled(x):
    return x * RATE + TABLE[0] + {}
def floored(x):
    return eval("x + FLOOR")
pool = Registry("reg").executor(1)
out = [pool.submit(scaled, 1), pool.submit(lambda x: x + 1, 1), pool.submit(lambda x: x + 2, 1)]
out.append(pool.submit(lambda f: f(1), floored))
RATE = 100
out.append(pool.submit(scaled, 1))
TABLE[0] = 5
out.append(pool.submit(scaled, 1))
row = [1]
out.append(pool.submit(sum, row))
row.append(9)
for future in out:  # and no shutdown: the program ends when they have
    # One write for a line: this thread runs the callbacks of futures that are done, beside the executor's.
    future.add_done_callback(lambda done: os.write(1, b"%d %d\\n" % (out.index(done), done.result())))
"""


def test_other_code_globals_or_arguments_never_get_stored_results():
    def run(*edits):
        return [int(line.split()[1]) for line in sorted(run_script(PROGRAM.format(*edits)).splitlines())]

    assert run(2, 10, 0) == [3, 2, 3, 11, 101, 105, 1]
    assert run(3, 20, 0) == [4, 2, 3, 21, 101, 105, 1]
    assert run(3, 20, 1) == [5, 2, 3, 21, 102, 106, 1]


def spoil(data, i):
    array = data["x"] if isinstance(data, dict) else data
    array += i
    return float(array[0]), float(array[-1])


def test_a_large_argument_is_stored_once_and_each_call_has_its_own(reg, pool):
    data = np.random.default_rng(0).random(1 << 19)
    first, last = data[0], data[-1]
    submitted = [pool.submit(spoil, data if i % 2 else {"x": data, "i": i}, i) for i in range(12)]
    assert [each.result() for each in submitted] == [(first + i, last + i) for i in range(12)]
    assert list(pool.map(spoil, [data] * 3, [20, 21, 22])) == [(first + i, last + i) for i in (20, 21, 22)]
    pool.shutdown()
    workers_end()
    reg.clean(older_than=0)
    assert data.nbytes < bytes_stored("reg") < 1.2 * data.nbytes
    data[-1] = 7
    reg.jobs.reset()
    assert list(reg.submit().results())[:2] == [(first, last), (first + 1, last + 1)]
    with reg.executor(1) as again:
        assert again.submit(spoil, data, 1).result() == (first + 1, 8)


class Measured(np.ndarray):
    def __reduce__(self):
        return measured, (self.unit,)


def measured(unit):
    array = np.ones(1).view(Measured)
    array.unit = unit
    return array


def test_arguments_that_are_equal_but_not_the_same_never_share_a_result(reg, new_run):
    def show(value):
        return repr((value, getattr(value, "unit", None), getattr(value, "otypes", None))).partition(" at 0x")[0]

    def types_of(vectorized):
        return vectorized([1]).dtype.kind

    masked = [np.ma.array([1], mask=[True], fill_value=fill) for fill in (5, 6)]
    firsts = [{"a": 1, "b": 2}, 100, 0.5, [1], {"k": 1}, 0.0, measured("m"), masked[0]]
    seconds = [{"b": 2, "a": 1}, np.int8(100), np.float32(0.5), [np.int8(1)], {"k": True}, -0.0, measured("km")]
    for values, kind in ((firsts, "l"), ([*seconds, masked[1]], "d"), (firsts, "l")):
        new_run()
        with reg.executor(1) as pool:
            submitted = [pool.submit(show, value) for value in values]
            typed = pool.submit(types_of, np.vectorize(lambda x: x, otypes=kind))
        assert [each.result() for each in submitted] == list(map(show, values))
        assert typed.result() == np.dtype(kind).kind
    assert counts(reg.status()) == {"done": 18}


CHANGES = """
import decimal, functools, os, time
import numpy as np
from registry import Registry
import local

ORDER, BIG, HUGE, SHIFT, UNSET = {"a": 1, "b": 2}, list(range(5000)), np.zeros(1 << 18), 0, object()
class Model:
    k = 1
    def __call__(self): return self.k + SHIFT
def make():
    n = 0
    def get(): return n
    def put(value):
        nonlocal n
        n = value
    return get, put
get, put = make()
def helper(j=0, *, m=0): return j, m, helper.note
helper.note = 0
def everything():
    return list(ORDER), BIG[7], HUGE[9], Model.k, get(), helper(), local.read(), str(1 / decimal.Decimal(3))
def wait():
    while not os.path.exists("go"): time.sleep(0.01)
def nested():
    return lambda x=UNSET: x is UNSET
model, checks = Model(), []
with Registry("reg").executor(1) as pool:
    pool.submit(wait)  # so that the executor is never idle
    for change in [
        "", "ORDER['a'] = ORDER.pop('a')", "BIG[7] = 0", "HUGE[9] = 1", "put(3)", "helper.__defaults__ = (4,)",
        "helper.__kwdefaults__['m'] = 5", "helper.note = 6", "local.LEVEL = 7", "decimal.getcontext().prec = 5",
        "Model.k = 8", "SHIFT = 10", "model.k = 20", "Model.__call__ = lambda self: -1",
    ]:
        exec(change)
        holders = [model, model.__call__, functools.partial(lambda f: f(), model), nested()]
        for fn in [everything] + (holders if "odel" in change or change[:1] in "S" else []):
            checks.append((change, pool.submit(fn), fn()))
    HUGE[9] = 99
    open("go", "w").close()
print([(change, future.result(), right) for change, future, right in checks if future.result() != right])
"""


def test_each_call_sees_the_script_as_it_was_when_the_call_was_submitted():
    write_script("LEVEL = 0\ndef read(): return LEVEL", "local.py")
    assert run_script(CHANGES) == "[]"
    jobs = len(Registry("reg").jobs)
    assert run_script(CHANGES) == "[]" and len(Registry("reg").jobs) == jobs


def test_arguments_that_share_a_part_still_share_it(pool):
    def train(weights, optimiser):
        optimiser["weights"].append(1)
        return weights

    weights = [0]
    optimiser = {"weights": weights}
    submitted = [
        pool.submit(train, weights, optimiser),
        pool.submit(functools.partial(train, optimiser=optimiser), weights),
        pool.submit(lambda: (optimiser["weights"].append(1), weights)[1]),
        pool.submit(train, [0], optimiser),
    ]
    assert [each.result() for each in submitted] == [[0, 1], [0, 1], [0, 1], [0]]
    assert list(pool.map(train, [weights, [0]], [optimiser] * 2)) == [[0, 1], [0]]


def test_numpy_scalars_keep_their_types_and_show_in_sql(reg, pool):
    values = np.arange(3, dtype=np.float32)
    results = pool.map(lambda x: {"half": x / 2, "is_one": x == 1}, values)
    assert repr(list(results)) == repr([{"half": x / 2, "is_one": x == 1} for x in values])
    assert reg.reduce("SELECT x, half FROM results WHERE is_one").to_pylist() == [{"x": 1, "half": 0.5}]


def test_calls_behind_a_slow_one_end_while_others_keep_coming(pool):
    assert list(pool.map(held, [0] * 300)) == [0] * 300
    slow, behind = pool.submit(held, 1), [pool.submit(held, 0) for _ in range(8)]
    coming, deadline = [pool.submit(time.sleep, 0.02) for _ in range(20)], time.monotonic() + 60
    while not all(each.done() for each in behind):
        assert time.monotonic() < deadline
        coming.append(pool.submit(time.sleep, 0.02))
        coming.pop(0).result()
    assert not slow.done()

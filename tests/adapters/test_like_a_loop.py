"""The executor and `parallel` give what the same program gives without them."""

import functools
import os
import signal
import threading
import time
import types
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from joblib import Parallel, delayed
from support import counts, run_script, until, write_script

from registry import Registry
from registry.executor import call_code


def draw(_):
    return os.urandom(8)


def test_each_executor_draws_anew_unless_the_last_was_stopped(reg, new_run):
    def cell(error=None):
        with Registry("reg").executor(1) as pool:
            drawn[:] = pool.map(draw, [0, 0, {"a": 1}, "long" * 99])
            if error:
                raise error
        return list(drawn)

    drawn = []
    first, second = cell(), cell()
    with reg.executor(1) as outer:  # what it takes in the meantime stays its own
        with pytest.raises(ValueError):
            cell(ValueError)
        third = list(drawn)
        with pytest.raises(KeyboardInterrupt):
            cell(KeyboardInterrupt)
        assert drawn == third == cell()
        last = outer.submit(draw, 0).result()
    assert len({*first, *second, *third, last}) == 13 == len(reg.jobs)
    new_run()
    assert [cell(), cell(), cell()] == [first, second, third]


def wait_for_go(_):
    Path("began").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)


def test_ctrl_c_while_the_with_waits_gives_the_repeats_back(reg):
    def interrupt():
        until(lambda: pool._is_shut_down and Path("began").exists())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), reg.executor(1) as pool:
        first = pool.submit(draw, 0).result()
        pool.submit(wait_for_go, 0)
        threading.Thread(target=interrupt).start()
    Path("go").touch()
    with reg.executor(1) as again:
        assert again.submit(draw, 0).result() == first
        again.submit(wait_for_go, 0).result()
    assert counts(reg.status()) == {"done": 2}


def test_variants_with_one_crc_share_no_result(reg, new_run, monkeypatch):
    monkeypatch.setattr(call_code, "zlib", types.SimpleNamespace(crc32=lambda _: zlib.crc32(b"the same")))
    orders = [{"a": 1, "b": 2}, {"b": 2, "a": 1}]
    for values in (orders[:1], orders[1:], orders):
        new_run()
        with reg.executor(1) as pool:
            assert list(pool.map(list, values)) == list(map(list, values))
    assert len(reg.jobs) == 2


TABLE = {k: [k] for k in range(5000)}


def look_up(k):
    return TABLE[k][0]


def test_code_is_frozen_again_only_after_a_change(reg, monkeypatch):
    frozen, freeze = [], call_code.freeze
    monkeypatch.setattr(call_code, "freeze", lambda *args, **kwargs: frozen.append(1) or freeze(*args, **kwargs))
    with reg.executor(1) as pool:
        pool.submit(look_up, 0).result()  # its imports may change the warning filters
        pool.submit(look_up, 0).result()
        frozen.clear()
        assert [pool.submit(look_up, k).result() for k in range(3)] == list(pool.map(look_up, range(3))) == [0, 1, 2]
        assert not frozen
        monkeypatch.setitem(TABLE, 4321, [-1])
        assert pool.submit(look_up, 4321).result() == -1 and len(frozen) == 1
        for setting in ("warn", "raise"):
            with np.errstate(divide=setting):
                assert pool.submit(np.geterr).result()["divide"] == setting


RANDOM_PROGRAM = """
import collections, functools, os, random, sys, time
import numpy as np
from registry import Registry
import local

ARRAY, TABLE, QUEUE = np.zeros(300_000), {k: [k] for k in range(500)}, collections.deque([0])
STRIDED, SHIFT = np.zeros(600)[::2], 0
class Model:
    scale = [1]
    def __init__(self): self.weights = np.zeros(200_000)
    def apply(self, x): return self.weights[12_345] * self.scale[0] + SHIFT, repr(x)[:40]
def read(x):
    return ARRAY[54_321], TABLE[7][0], next(iter(TABLE)), list(QUEUE), STRIDED[9], local.read(), repr(x)[:40]
def late(x):
    return LATE
def pick(data, x):
    return data[77_777], 1 / SHIFT, repr(x)[:40]
def wait():
    while not os.path.exists("go"): time.sleep(0.01)
def outcome(call):
    try:
        return repr(call())
    except (NameError, ZeroDivisionError) as error:
        return type(error).__name__

model, data, rng, checks = Model(), np.zeros(200_000), random.Random(int(sys.argv[1])), []
CHANGES = [
    "ARRAY[54_321] = step", "TABLE[7][0] = step", "TABLE[first] = TABLE.pop(first)", "QUEUE.append(step)",
    "STRIDED[9] = step", "SHIFT = step", "LATE = step", "Model.scale[0] = step", "model.weights[12_345] = step",
    "data[77_777] = step", "local.STATE['level'] = step", "local.LEVELS[1] = step",
]
VALUES = [1, 1.0, True, np.int8(1), "1", None, [1], (1,), {"a": 1, "b": 2}, {"b": 2, "a": 1}, -0.0, 0.0]
with Registry("reg").executor(2) as pool:
    pool.submit(wait)  # the executor is never idle, until halfway
    for step, change in enumerate(rng.sample(CHANGES, len(CHANGES)), 1):
        first = next(iter(TABLE))
        exec(change)
        for fn in [read, late, model.apply, functools.partial(pick, data)]:
            values, way = rng.choices(VALUES, k=2), rng.choice([list, iter, None])
            if way and fn is not late and SHIFT:
                got = [pool.map(fn, way(values)).__next__] * 2
            else:
                got = [pool.submit(fn, value).result for value in values]
            checks += [(change, call, outcome(lambda: fn(value))) for call, value in zip(got, values)]
        if step == len(CHANGES) // 2:
            open("go", "w").close()
            pool.submit(abs, 0).result()
    print([(change, got, right) for change, call, right in checks if (got := outcome(call)) != right], len(checks))
"""


def test_a_random_program_gives_what_a_plain_loop_gives():
    write_script("STATE, LEVELS = {'level': 0}, [0, 0]\ndef read(): return STATE['level'], LEVELS[1]", "local.py")
    assert run_script(RANDOM_PROGRAM, "0") == "[] 96"
    jobs = len(Registry("reg").jobs)
    assert run_script(RANDOM_PROGRAM, "0") == "[] 96" and len(Registry("reg").jobs) == jobs


def fill(out, k):
    out[k] = k + 1
    return threading.get_ident()


def test_calls_that_share_memory_run_as_without_us(reg):
    with reg.parallel(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for options in ({"prefer": "threads"}, {"require": "sharedmem"}):
            for n_jobs in (None, 2):
                out = np.zeros(3)
                threads = Parallel(n_jobs, **options)(delayed(fill)(out, k) for k in range(3))
                assert out.tolist() == [1, 2, 3] and (threading.get_ident() in threads) == (n_jobs is None)
        assert not caught
        for _ in range(2):
            assert Parallel(2, backend="threading")([delayed(abs)(-1)]) == [1]
        assert len(caught) == 1 and "nothing of its calls is stored" in str(caught[0].message)
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        Parallel(1, backend="loky")([delayed(abs)(-1)])
    assert len(reg.jobs) == 0


def test_a_writable_memory_map_is_refused_wherever_it_is(reg, monkeypatch):
    shared = np.memmap("out.dat", dtype=float, shape=4, mode="w+")
    monkeypatch.setitem(TABLE, 0, shared)
    calls = [
        delayed(fill)(shared, 0),
        delayed(fill)(np.asarray(shared)[1:], 0),
        delayed(len)({"deep": [shared]}),
        delayed(functools.partial(fill, shared))(0),
        delayed(lambda: fill(shared, 0))(),
        delayed(look_up)(0),
        delayed(lambda f: f(0))(look_up),
    ]
    with reg.parallel(1):
        for call in calls:
            with pytest.raises(ValueError, match=r"writable memory map .*out\.dat"):
                Parallel()([call])
        harmless = [np.memmap("out.dat", dtype=float, mode=mode) for mode in "rc"] + [shared.copy(), shared + 1]
        assert Parallel()(delayed(len)(array) for array in harmless) == [4] * 4


def test_joblib_sees_a_small_change_in_a_large_array(reg):
    data = np.zeros(300_000)

    def calls():
        for step in range(4):
            data[12_345] = step
            yield delayed(np.sum)(data)
            yield delayed(abs)(0)  # joblib takes as many calls at once as it has workers

    with reg.parallel(1):
        assert Parallel(2, batch_size=1, pre_dispatch="all")(calls())[::2] == [0, 1, 2, 3]


def test_calls_that_draw_from_one_generator_take_turns(reg):
    def draws():
        shared = np.random.default_rng(0)
        with Parallel() as parallel:
            in_turn = parallel(delayed(np.random.Generator.random)(shared) for _ in range(3))
            return in_turn + parallel([delayed(lambda rng: rng.random())(own) for own in shared.spawn(2)])

    right = draws()
    with reg.parallel(1):
        assert draws() == right and len(set(right)) == 5
    assert len(reg.jobs) == 2


def test_a_seeded_estimator_gives_what_it_gives_without_us(reg, monkeypatch):
    from sklearn.decomposition import LatentDirichletAllocation

    words = np.random.default_rng(0).poisson(1, (30, 12))

    def fit(n_jobs):
        return LatentDirichletAllocation(3, max_iter=2, random_state=0, n_jobs=n_jobs).fit(words).components_

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # so that joblib starts no processes of its own
    right = [fit(None), fit(-1)]
    with reg.parallel(2):
        np.testing.assert_allclose([fit(None), fit(-1)], right, rtol=1e-9)

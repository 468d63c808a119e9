import os
import random

import numpy as np
import pytest
from support import run_script

from registry import Registry, RegistryError, current_job, grid


def draws(n, rep, method="a"):
    return [random.random(), np.random.random(), current_job().rng.random()]


def by_row(jobs):
    return {(row["n"], row["rep"]): row["result"] for row in jobs.reduce().to_pylist()}


def test_draws_depend_only_on_the_seed_and_the_row(reg):
    first = by_row(reg.map(draws, grid(n=[1, 3], rep=range(150)), seed=1).submit(chunks=1))
    for chunks in (7, 300):
        other = Registry(f"reg{chunks}").map(draws, grid(rep=range(200), n=np.array([3, 2, 1], "int8")), seed=1)
        assert by_row(other.submit(chunks=chunks)).items() >= first.items()
    assert reg.debug(151) == first[3, 1]
    values = [value for row in first.values() for value in row]
    assert len(set(values)) == 900
    assert np.abs(np.corrcoef(np.array(list(first.values())).T) - np.eye(3)).max() < 0.2
    assert not set(values) & set(reg.map(draws, [1], [0], seed=2, name="two").submit().reduce("result").item())


def test_seed_by_pairs_methods_and_repeats_differ(reg):
    paired = reg.map(draws, grid(n=[1], rep=[0, 1], method=["a", "b"]), seed=1, seed_by=["rep", "n"]).submit()
    a0, b0, a1, b1 = paired.results()
    assert a0 == b0 != a1 == b1
    once, twice = reg.map(draws, [1, 1], [0, 0], seed=1, name="repeats").submit().results()
    assert a0 == once != twice


def test_a_retry_draws_the_same(reg):
    def flaky(x):
        job, value = current_job(), random.random()
        if job.attempt == 1:
            (job.dir / "first").write_text(repr(value))
            raise OSError
        return (job.dir / "first").read_text() == repr(value)

    assert all(reg.map(flaky, range(3), seed=5).submit(retries=1).results())


def test_a_library_that_the_call_imports_is_seeded_too():
    script = """
        import sys
        from registry import Registry
        def late(x):
            import numpy.random, torch
            return [numpy.random.random(), torch.seed % 10**9]
        jobs = Registry(sys.argv[1]).map(late, range(4), seed=1)
        print(list(jobs.submit(chunks=int(sys.argv[1]), workers=4).results()))
    """
    with open("torch.py", "w") as stand_in:
        stand_in.write("def manual_seed(value):\n    global seed\n    seed = value\n")
    assert run_script(script, 1) == run_script(script, 4)


def test_without_a_seed_no_two_workers_share_a_stream():
    script = """
        from registry import Registry, current_job
        import numpy, random, seeds_on_import
        def draw(x):
            return [random.random(), numpy.random.random(), current_job().rng.random(), seeds_on_import.ZERO]
        jobs = Registry("reg").map(draw, range(6)).submit(chunks=6, recycle_calls=1)
        print(len({value for values in jobs.results() for value in values[:3]}))
    """
    with open("seeds_on_import.py", "w") as module:
        module.write("import random, numpy\nrandom.seed(0)\nnumpy.random.seed(0)\nZERO = 0.0\n")
    assert run_script(script) == "18"


def test_current_job(reg):
    jobs = reg.map(lambda x: (current_job().id, current_job().attempt, current_job().seed), range(5000), name="f")
    assert list(jobs.submit(chunks=2).results()) == [(job_id, 1, None) for job_id in range(5000)]
    with pytest.raises(RegistryError, match="only inside a job"):
        current_job()


def test_thread_pools_are_capped_unless_the_user_set_them(reg, monkeypatch):
    def limits(x):
        import pyarrow

        return [int(os.environ["OPENBLAS_NUM_THREADS"]), int(os.environ["MKL_NUM_THREADS"]), pyarrow.cpu_count()]

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "5")
    assert next(reg.map(limits, [0]).submit(resources={"cpus": 1}).results()) == [1, 5, 1]
    assert next(reg.map(limits, [1]).submit(resources={"cpus": 4, "processes": 2}).results()) == [2, 5, 2]

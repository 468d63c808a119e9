"""Programs that were written for joblib or a pool, with one line changed."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from faults.kit import kill
from joblib import Parallel, delayed
from support import counts, run_script, until, worker_processes, write_script

SEARCH = """
import contextlib, json, os, sys, time
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from registry import Registry

class Noted(Ridge):
    def fit(self, X, y):
        if len(X) < 20_000 and "BATCHREG_INDEX" in os.environ:
            while self.alpha >= 1000 and not os.path.exists("go"):
                time.sleep(0.01)
            with open("fits", "a") as file:
                file.write(f"{self.alpha}:{y[0]}:{y[-1]}\\n")
        return super().fit(X, y)

X, y = make_regression(20_000, 10, noise=9, random_state=0)
with Registry("reg").parallel(2) if sys.argv[1] == "ours" else contextlib.nullcontext():
    search = GridSearchCV(Noted(), {"alpha": [1, 10, 100, 1000, 10_000, *map(int, sys.argv[2:])]}, cv=3).fit(X, y)
print(json.dumps(search.cv_results_["mean_test_score"].tolist()))
"""


def test_a_killed_grid_search_makes_only_the_missing_fits(reg):
    with subprocess.Popen([sys.executable, write_script(SEARCH), "ours"]) as driver:
        try:
            until(lambda: reg.status().done == 9 or driver.poll() is not None, timeout=180)
        finally:
            driver.kill()
    kill(worker_processes())
    assert len(Path("fits").read_text().split()) == 9
    Path("go").touch()
    scores = json.loads(run_script(SEARCH, "ours", "5"))
    assert scores == pytest.approx(json.loads(run_script(SEARCH, "plain", "5")), rel=1e-12)
    fits = Path("fits").read_text().split()
    assert len(fits) == len(set(fits)) == 18 and counts(reg.status()) == {"done": 18}


def inner_sum(n):
    backend = type(joblib.parallel.get_active_backend()[0]).__name__
    return sum(Parallel(n_jobs=2)(delayed(abs)(-i) for i in range(n))), backend, os.getpid()


def test_parallel_in_all_its_forms(reg):
    with reg.parallel(2):
        assert Parallel()(delayed(pow)(n, 2) for n in range(500)) == [n * n for n in range(500)]
        assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]
        sums, backends, pids = zip(*Parallel()(delayed(inner_sum)(n) for n in (3, 4)), strict=True)
        assert sums == (3, 6) and set(backends) == {"ThreadingBackend"} and os.getpid() not in pids

        endless = Parallel(return_as="generator")(delayed(pow)(n, 3) for n in itertools.count())
        assert list(itertools.islice(endless, 3)) == [0, 1, 8]
        with pytest.raises(ZeroDivisionError):  # which must not disturb the generator
            Parallel()(delayed(divmod)(1, n) for n in range(-5, 5))
        assert list(itertools.islice(endless, 30)) == [n**3 for n in range(3, 33)]
        with pytest.warns(UserWarning, match="tasks"):
            endless.close()

        with pytest.raises(ValueError, match="initializer"):
            Parallel(initializer=print)([delayed(abs)(1)])
        with Parallel(return_as="generator_unordered") as kept:
            for _ in range(2):
                assert sorted(kept(delayed(abs)(n) for n in (-2, -1))) == [1, 2]
    assert type(joblib.parallel.get_active_backend()[0]).__name__ == "LokyBackend"


def test_resuming_is_by_call_whatever_the_batches(reg, new_run):
    def draw(n):
        return os.urandom(8)

    def run(batch_size):
        new_run()
        with reg.parallel(1):
            return Parallel(batch_size=batch_size)(delayed(draw)(n % 5) for n in range(20))

    first = run(1)
    assert len(set(first)) == 20 and run(7) == first and len(reg.jobs) == 20


def test_differential_evolution(reg):
    from scipy.optimize import differential_evolution

    def bowl(x, centre):
        return float(np.sum((x - centre) ** 2))

    def best(workers):
        options = {"args": (0.5,), "rng": 1, "maxiter": 5, "popsize": 4, "updating": "deferred", "polish": False}
        found = differential_evolution(bowl, [(-2, 2)] * 2, workers=workers, **options)
        return found.x.tolist(), found.fun, found.nfev

    with reg.executor(2) as pool:
        assert best(pool.map) == (expected := best(map))
    assert counts(reg.status()) == {"done": expected[-1]}


def test_an_optuna_loop_is_replayed_from_what_is_stored(reg, new_run):
    import optuna

    def objective(x):
        return (x - 1) ** 2, os.urandom(8)

    def run():
        new_run()
        study, marks = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4)), []
        with reg.executor(2) as pool:
            for _ in range(4):
                trials = [study.ask() for _ in range(4)]
                asked = [pool.submit(objective, x=trial.suggest_float("x", -5, 5)) for trial in trials]
                for trial, future in zip(trials, asked, strict=True):
                    study.tell(trial, future.result()[0])
                    marks.append(future.result()[1])
        assert study.best_value == (study.best_params["x"] - 1) ** 2
        return study.best_params, marks

    assert run() == run()
    assert counts(reg.status()) == {"done": 16}

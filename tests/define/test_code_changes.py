"""What counts as a change to the code, and what doesn't."""

import json
import os
import subprocess
import sys

import pytest

FILES = {
    "run.py": """
import dataclasses, functools, json
import helpers
from registry.freezing.freeze import freeze

RATE, UNUSED = 2, 10
NAMES = {"a", "b", "c", "d"}
LENGTHS = {name: len(name) for name in NAMES}

@dataclasses.dataclass
class Model:
    depth: int = 3
    def size(self):
        return self.depth + 100

@functools.cache
def scale(x):
    return x * RATE

def make(offset):
    def fit(x, power=2):
        import lazy
        parts = [scale(x), Model().size(), helpers.shift(x), lazy.twice(x), helpers.Config.level]
        return sum(parts) ** power + offset + (x in {"p", "q", "r"}) + len(NAMES) + len(LENGTHS)
    return fit

fit = make(7)
# more
print(json.dumps(freeze(fit, {"data": [1, 2]}).dependencies))
""",
    "helpers.py": """
import sqlite3
STEP = 1
SPARE = 20
DB = sqlite3.connect(":memory:", timeout=5)
class Config:
    level = 4
def shift(x):
    return x + STEP + DB.total_changes
def idle():
    return 30
""",
    "lazy.py": """
FACTOR = 2
def twice(x):
    return x * FACTOR
def idle():
    return 40
""",
}


def parts(folder, files, hash_seed="0"):
    for name, text in files.items():
        (folder / name).write_text(text)
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output([sys.executable, "-B", "run.py"], cwd=folder, env=environment))


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return parts(tmp_path_factory.mktemp("before"), FILES)


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("run.py", "** power", "* power", "function fit"),
        ("run.py", "make(7)", "make(8)", "function fit"),
        ("run.py", "x * RATE", "x / RATE", "helper scale"),
        ("run.py", "= 2, 10", "= 3, 10", "global RATE"),
        ("run.py", '"d"}', '"dd"}', "global LENGTHS, global NAMES"),
        ("run.py", "int = 3", "int = 4", "class Model"),
        ("run.py", "+ 100", "+ 101", "class Model"),
        ("run.py", "[1, 2]", "[1, 2.0]", "const data"),
        ("run.py", "# more", "helpers.STEP = 5", "global helpers.STEP"),
        ("run.py", "# more", "helpers.Config.level = 5", "class helpers.Config"),
        ("run.py", "# more", "import lazy; lazy.FACTOR = 5", "global lazy.FACTOR"),
        ("helpers.py", "STEP = 1", "STEP = 2", "global helpers.STEP"),
        ("helpers.py", "x + STEP", "x - STEP", "helper helpers.shift"),
        ("helpers.py", "timeout=5", "timeout=6", "global helpers.DB"),
        ("lazy.py", "FACTOR = 2", "FACTOR = 3", "global lazy.FACTOR"),
        ("lazy.py", "x * FACTOR", "x + FACTOR", "helper lazy.twice"),
        ("run.py", "= 2, 10", "= 2, 11", ""),
        ("run.py", "    return x * RATE", "\n    # Why not.\n    return (x *\n        RATE)", ""),
        ("run.py", "# more", "fit(1)", ""),
        ("helpers.py", "0\n", "1\n\n", ""),
        ("lazy.py", "40", "41", ""),
    ],
)
def test_an_edit_changes_just_its_own_part(tmp_path, before, file, old, new, changed):
    assert old in FILES[file]
    after = parts(tmp_path, {**FILES, file: FILES[file].replace(old, new)}, hash_seed=str(len(new)))
    assert ", ".join(sorted(key for key in before | after if before.get(key) != after.get(key))) == changed


def test_frames_and_fitted_models_are_the_same_in_every_run(tmp_path):
    script = """
import json
from random import gauss
import numpy as np, pandas as pd, polars as pl, scipy.stats
from numpy.random import normal
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GridSearchCV
from registry.freezing.freeze import freeze

frame = pd.DataFrame({"x": np.arange(20.0), "g": pd.Categorical(list("ab") * 10), "t": list("abcd") * 5})
forest = RandomForestRegressor(2, random_state=0)
search = GridSearchCV(forest, {"max_depth": [1, 2]}, cv=2).fit(frame[["x"]], frame.x)
prior = scipy.stats.norm(1, 2)

def fit(x, table):
    return search.predict(frame[["x"]]) + prior.rvs() + normal() + gauss()

print(json.dumps(freeze(fit, {"table": pl.from_pandas(frame)}).dependencies))
"""
    assert parts(tmp_path, {"run.py": script}, "1") == parts(tmp_path, {"run.py": script}, "2")

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = """\
import os, sys, time

def fit(n, method, scale=1):
    if n % 2:
        print("fitting", n, "by", method)
    if n >= 5 and method == "lasso":
        raise ArithmeticError(f"no convergence for {n}")
    return n * scale

def gated(n, method):
    while n > 1 and not os.path.exists("go"):
        time.sleep(0.02)
    return n
"""
PARAMETERS = "n,method\n" + "".join(f"{n},{method}\n" for method in ("ols", "lasso") for n in range(1, 7))


class Program:
    """The installed batchreg."""

    path = str(Path(sys.executable).with_name("batchreg"))

    def __call__(self, *arguments, code=0, input="", **options):
        options = {"text": True, "capture_output": True, "input": input, **options}
        done = subprocess.run([self.path, *map(str, arguments)], check=False, **options)
        assert done.returncode == code, f"{done.stdout}{done.stderr}"
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout, parse_constant=pytest.fail)

    def counts(self, *arguments):
        return {state: count for state, count in self.json("status", *arguments).items() if count}

    def refusal(self, *arguments, code=2):
        done = self(*arguments, code=code)
        assert done.stdout == ""
        assert "Traceback" not in done.stderr
        return done.stderr


@pytest.fixture(scope="session")
def batchreg():
    return Program()


def write_inputs(folder):
    (folder / "model.py").write_text(MODEL)
    (folder / "params.csv").write_text(PARAMETERS)


@pytest.fixture
def inputs(tmp_path):
    write_inputs(tmp_path)


@pytest.fixture(scope="session")
def finished_study(batchreg, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    write_inputs(folder)
    environment = {**os.environ, "XDG_CONFIG_HOME": str(folder), "BATCHREG_BACKEND": "local"}
    batchreg("map", "study", "model.py:fit", "params.csv", cwd=folder, env=environment)
    batchreg("submit", "study", "--chunks", 3, "--workers", 1, "--setup", "echo ready", cwd=folder, env=environment)
    batchreg("wait", "study", code=1, cwd=folder, env=environment)
    return folder


@pytest.fixture
def study(finished_study, inputs):
    """Jobs 0 to 9 are done, and 10 and 11 have failed."""
    shutil.copytree(finished_study / "study", "study")

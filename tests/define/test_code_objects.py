"""Objects of libraries that users bring, as arguments, const, globals and results."""

import sys
from pathlib import Path

import pytest
from support import run_python, run_script, write_script

PRELUDE = """
import os, sys, warnings
from registry import ChangedError, Registry
warnings.simplefilter("error", UserWarning)
reg = Registry("reg")
def run(jobs):
    return list(jobs.submit(workers=1, chunks=1).results())
"""


def script(text, *arguments, **options):
    return run_script(PRELUDE + text, *arguments, **options)


def test_undefined_functions_of_sympy():
    pytest.importorskip("sympy")
    text = """
import sympy as sp
x, f = sp.Symbol("x"), sp.Function("f")
g = sp.Function("g", **{sys.argv[1]: True})
TERM, SQUARE = g(x) ** 2, sp.lambdify(x, x**2)
def derive(expression, factor):
    return sp.diff(expression * factor + TERM, x) + SQUARE(2), f
values = [x * f(x), sp.Function("f", real=True)(x), f(x)]
try:
    jobs = reg.map(derive, values, const={"factor": f(2 * x)})
    print(jobs.status().new, run(jobs) == [derive(value, f(2 * x)) for value in values])
except ChangedError as error:
    print(error)
"""
    assert [script(text, "real"), script(text, "real")] == ["3 True", "0 True"]
    assert "What changed: SymPy function g (its assumptions)." in script(text, "positive")


def test_a_file_that_xarray_has_opened_counts_by_its_bytes():
    xr = pytest.importorskip("xarray")
    text = """
import xarray as xr
LAZY, LOADED, const = (xr.open_dataset("t.nc", engine="scipy") for _ in range(3))
LOADED.load()
def total(day, data):
    return day + data["t"].values.sum() + LAZY.t.values.sum() + LOADED.t.sum() + len(LAZY.t.attrs)
jobs = reg.map(total, [const.t.isel(day=day) for day in range(2)], const={"data": const}, on_change="rerun")
print(jobs.status().new, *map(float, run(jobs)))
"""
    xr.Dataset({"t": ("day", [1.0, 2.0])}).to_netcdf("t.nc", engine="scipy")
    assert [script(text), script(text)] == ["2 10.0 11.0", "0 10.0 11.0"]
    xr.Dataset({"t": ("day", [1.0, 3.0])}).to_netcdf("t.nc", engine="scipy")
    assert script(text) == "2 13.0 15.0"


def test_a_unit_registry_works_from_a_module_and_is_otherwise_refused_by_name():
    pytest.importorskip("pint")
    units = "import pint\nureg = pint.UnitRegistry()\nureg.define('dog = 7 * m')\npint.set_application_registry(ureg)"
    write_script(units, "units.py")
    text = """
import pint
from units import ureg
own = pint.UnitRegistry()
def speed(length):
    return (length / (2 * ureg.Msecond)).to("m/Ms")
jobs = reg.map(speed, [2 * ureg.dog, 3 * ureg.km])
print(jobs.status().new, run(jobs) == [7 * ureg("m/Ms"), 1500 * ureg("m/Ms")])
for fn, const in [(lambda x: own.m, {}), (lambda x, given: 0, {"given": [own]}), (lambda x, u=own: 0, {})]:
    try:
        reg.map(fn, [1], const=const, name="other")
    except TypeError as error:
        print(str(error).partition(" can't be pickled")[0])
"""
    refusals = ["The global own", "The const given", "The default 0 of <lambda>"]
    assert script(text).splitlines() == ["2 True", *refusals]
    assert script(text).splitlines() == ["0 True", *refusals]


def test_a_waiting_job_keeps_the_globals_of_its_formula_when_another_process_maps():
    text = """
import pandas as pd
LOW, MIDDLE, HIGH = 1, 2, 3
def count(query):
    return len(pd.DataFrame({"v": range(5)}).query(query))
reg.map(count, sys.argv[1:])
if "HIGH" in sys.argv[1]:
    print(run(reg.jobs))
"""
    assert [script(text, f"v > @{name}") for name in ("LOW", "MIDDLE", "HIGH")] == ["", "", "[3, 2, 1]"]


def test_large_arrays_are_shared_until_written_to():
    text = """
import numpy as np, psutil, scipy.sparse
warnings.simplefilter("ignore")
SCRATCH, TWIN = np.zeros(4_000_000), np.zeros(4_000_000)
def copied():
    return sum(part.anonymous for part in psutil.Process().memory_maps() if "/objects/" in part.path) >> 20
def fill(k, counts):
    before = copied() if sys.platform == "linux" else 0
    SCRATCH[:] = k
    return before, float(SCRATCH.sum()), float(TWIN.sum()), float(counts.max())
counts = scipy.sparse.csr_array(np.arange(250_000.0).reshape(500, 500))[:, np.arange(500)[::-1]]
print(run(reg.map(fill, [1], const={"counts": counts})))
"""
    assert script(text) == "[(0, 4000000.0, 0.0, 249999.0)]"
    stored = [path.read_bytes() for path in Path("reg/objects").iterdir() if path.stat().st_size == 32_000_000]
    assert [any(data) for data in stored] == [False]


def test_workers_start_when_deprecations_are_errors():
    text = "print(list(reg.map(abs, [-1, 2]).submit(workers=1).results()))"
    assert script(text, env={"PYTHONWARNINGS": "error::DeprecationWarning"}) == "[1, 2]"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")
def test_a_sentinel_stays_itself():
    write_script("THEIRS = sentinel('THEIRS')", "helpers.py")
    text = """
from helpers import THEIRS
AUTO, UNUSED, GIVEN = sentinel("AUTO", repr="<auto>"), sentinel("UNUSED"), sentinel("GIVEN")
def look(x, given):
    return x is AUTO, x is given, x is THEIRS, repr(AUTO), x, [AUTO, given]
values = [AUTO, UNUSED, GIVEN, THEIRS, 1]
jobs = reg.map(look, values, const={"given": GIVEN})
print(jobs.status().new, run(jobs) == [look(value, GIVEN) for value in values])
try:
    reg.map(look, [sentinel("AUTO")], const={"given": GIVEN})
except TypeError as error:
    print("refused")
"""
    assert [script(text).split(), script(text).split()] == [["5", "True", "refused"], ["0", "True", "refused"]]
    reader = "from registry import Registry; print(next(iter(Registry('reg').results()))[4])"
    assert run_python("-c", reader).stdout.strip() == "<auto>"


def test_an_exception_arrives_as_it_was_wherever_it_is_held():
    errors = """
class Refused(OSError):
    __slots__ = ("tries",)
    def __init__(self, code, *, tries=0):
        super().__init__(f"refused with {code}")
        self.code, self.tries = code, tries
KEPT = Refused(0)
"""
    write_script(errors, "errors.py")
    text = """
import errors
class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step
GLOBAL, errors.KEPT = Diverged(1, 0.5), errors.Refused(503, tries=2)
def closing_over(error):
    return lambda: error
def tell(argument, maker, const, default=Diverged(5, 0.5)):
    found = [GLOBAL, argument, maker(), const[0], default]
    kept = errors.KEPT
    return [(type(e) is Diverged, str(e), e.step) for e in found], (str(kept), kept.code, kept.tries)
arguments, const = [Diverged(2, 0.5), closing_over(Diverged(3, 0.5))], {"const": [Diverged(4, 0.5)]}
jobs = reg.map(tell, *([item] for item in arguments), const=const)
print(jobs.status().new, run(jobs) == [tell(*arguments, **const)])
"""
    assert [script(text), script(text)] == ["1 True", "0 True"]

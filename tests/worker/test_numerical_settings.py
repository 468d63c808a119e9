"""The precision of JAX and mpmath, and NumPy generators that are made without a seed."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np

from registry import grid

PRECISION = """
import jax, jax.numpy as jnp, mpmath
from registry import Registry

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_dtype_promotion", "strict")
mpmath.mp.dps = 40
STEP = jnp.asarray(1 + 1e-9)

def precise(x):
    return float(STEP * x - x), str(jax.config.jax_numpy_dtype_promotion), str(mpmath.sqrt(2))

reg, wanted = Registry("reg"), precise(1.0)
assert wanted[0] > 0
assert list(reg.map(precise, [1.0]).submit(workers=1).results()) == [wanted]
jax.config.update("jax_enable_x64", False)
mpmath.mp.dps = 15
assert reg.debug(0) == wanted
assert not jax.config.jax_enable_x64 and mpmath.mp.dps == 15
"""


def test_calls_and_their_globals_have_the_scripts_precision():
    Path("study.py").write_text(PRECISION)
    subprocess.run([sys.executable, "study.py"], check=True)


def fresh_draw(_=None):
    return np.random.default_rng().random()


def test_generators_without_a_seed_take_one_from_the_job(reg):
    Path("makes_a_generator.py").write_text("import numpy\nRNG = numpy.random.default_rng()\n")

    def draw(method, rep):
        sys.path.append(".")
        __import__("makes_a_" + "generator")  # in the worker's first job only
        return fresh_draw(), fresh_draw(), np.random.Generator(np.random.Philox()).random(), np.random.random()

    def forks(n):
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            return pool.map(fresh_draw, range(n), chunksize=1)

    draws = reg.map(draw, grid(method=["x", "y"], rep=range(3)), seed=1, seed_by="rep")
    forked = reg.map(forks, [3], seed=1)
    reg.submit(workers=1).wait()
    got = list(draws.results())
    assert got[:3] == got[3:] and len({number for row in got for number in row}) == 12
    assert len(set(*forked.results())) == 3

    path, bits = sys.path[:], np.random.bit_generator.randbits
    assert reg.debug(1) == got[1]
    assert sys.path == path and np.random.bit_generator.randbits.__func__ is bits.__func__

"""`batch=` gives each job what a single call gives it."""

import random

import numpy as np
import pandas as pd
import pytest

from registry import grid


def frame(x, k):
    return pd.DataFrame({"x": x, "k": k, "y": x * 3 + k})


def in_km(x):
    import astropy.units

    return x * astropy.units.km


def in_metres(x):
    import pint

    return pint.Quantity(x, "m")


def labelled(x, k):
    import xarray

    return xarray.DataArray(x * 3 + k, coords={"x": x}).sortby("x")


def line(x, k):
    return x * 3 + k


# For each form: the function of arrays, and that of one row.
FORMS = {
    "plain": (line, line),
    "sorted": (lambda x, k: frame(x, k).sort_values("x")["y"], line),
    "reversed": (lambda x, k: frame(x, k)["y"][::-1], line),
    "labelled": (lambda x, k: pd.Series(line(x, k), index=x), line),
    "labelled and sorted": (lambda x, k: pd.Series(line(x, k), index=x).sort_index(), line),
    "grouped": (lambda x, k: frame(x, k).groupby("x")["y"].sum(), line),
    "grouped twice": (lambda x, k: frame(x, k).groupby(["k", "x"])["y"].sum(), line),
    "applied": (lambda x, k: frame(x, k).groupby("k")["y"].apply(lambda y: y), line),
    "xarray": (labelled, line),
    "frame": (lambda x, k: frame(x, k).sort_values("y")[["y"]], lambda x, k: {"y": line(x, k)}),
    "dict": (lambda x, k: {"y": frame(x, k)["y"].sort_values(), "z": k}, lambda x, k: {"y": line(x, k), "z": k}),
    "rows of three": (lambda x, k: np.array([x, k, x * k]).T, lambda x, k: np.array([x, k, x * k])),
    "astropy": (lambda x, k: in_km(x), lambda x, k: in_km(x)),
    "pint": (lambda x, k: in_metres(x / 2), lambda x, k: in_metres(x / 2)),
    "structured": (lambda x, k: np.rec.fromarrays([x, k]), lambda x, k: np.rec.fromarrays([[x], [k]])[0]),
}


def shown(value):
    return type(value).__name__, str(value)


def test_every_form_of_return_gives_what_single_calls_give(reg):
    def whole(x, k, form):
        (name,) = set(form)  # each form has a chunk of its own
        return FORMS[name][0](x, k)

    chance, rows = random.Random(22), []
    for form in FORMS:
        # The first batch's x are a reordering of its positions, so that an index can be read in two ways.
        xs = [1, 2, 0, *chance.sample(range(3, 99), 9)]
        rows += [(x, chance.randrange(2), form) for x in xs]
    jobs = reg.map(whole, *zip(*rows, strict=True), batch=3).submit(workers=1, chunks=len(FORMS))
    got = [(form, shown(value)) for (_, _, form), value in zip(rows, jobs.results(), strict=True)]
    assert got == [(form, shown(FORMS[form][1](x, k))) for x, k, form in rows]


@pytest.mark.parametrize("outputs", [2, 3])
def test_rows_along_another_axis_or_in_a_lost_order_are_refused(reg, outputs):
    wrong = [
        lambda x: np.array([x] * outputs),
        lambda x: [x] * outputs,
        lambda x: {"a": np.array([[x]] * outputs)},
        lambda x: pd.DataFrame([x] * outputs),
    ]
    jobs = reg.map(lambda how, x: wrong[how[0]](x), grid(how=range(4), x=range(6)), batch=3, name="transposed")
    lost = reg.map(lambda x, k: frame(x, k).set_index("k")["y"].sort_index(), range(3), [1, 0, 1], batch=3, name="lost")
    reg.submit(workers=1).wait()
    assert (jobs.status().failed, lost.status().failed) == (24, 3)
    assert "can't be put back" in lost.errors()["job_error"][0]


def test_whole_numbers_among_floats_arrive_as_floats_where_that_is_exact(reg):
    columns = {"a": [0, 0.5, 1], "b": [0, *np.linspace(0.5, 1, 2)], "c": [2**53 + 1, 0.5, 1], "d": [True, 0.5, 1]}

    def kinds(**arrays):
        return {name: [str(array.dtype)] * 3 for name, array in arrays.items()} | {"sum": arrays["a"] + arrays["b"]}

    dtypes = {"a": "float64", "b": "float64", "c": "object", "d": "object"}
    jobs = reg.map(kinds, columns, batch=3).submit(chunks=1)
    assert list(jobs.results()) == [dtypes | {"sum": total} for total in (0, 1, 2)]

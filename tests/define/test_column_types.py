"""A cell of a column keeps its unit, its mask, its fields and its precision."""

import datetime as dt

import astropy.units
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
from astropy.table import MaskedColumn

COUNT = 20  # more than are stored in the first block


def test_cells_arrive_as_a_loop_gives_them(reg):
    numbers = np.arange(COUNT, dtype=float)
    is_third = numbers == 2
    coarse = np.datetime64("2024-01-01", "ns") + np.arange(COUNT) * 1000
    fine = coarse + (numbers == COUNT - 1).astype(int)
    structured = np.array([(n, n / 2) for n in range(COUNT)], [("n", int), ("half", float)])
    as_looped = {
        "astropy": numbers * astropy.units.km,
        "pint": pint.Quantity(numbers, "m"),
        "structured": structured,
        "records": structured.view(np.recarray),
        "numpy_times": fine,
        "pandas_times": pd.Series(fine),
        "zoned": pd.DatetimeIndex(fine, tz="UTC"),
        "spans": pd.Series(fine - coarse),
    }
    moments = [dt.datetime(2024, 1, 1, microsecond=n) for n in range(COUNT)]
    others = {
        "arrow_times": (pa.array(fine), list(pd.Series(fine))),
        "polars_times": (pl.Series(fine), list(pd.Series(fine))),
        "coarse": (pd.Series(coarse), moments),
        "masked_times": (np.ma.array(coarse, mask=is_third), [*moments[:2], None, *moments[3:]]),
        "masked_column": (MaskedColumn(numbers, mask=is_third), [0.0, 1.0, None, *numbers[3:].tolist()]),
    }
    cases = {name: (column, list(column)) for name, column in as_looped.items()} | others

    def describe(**cells):
        return {name: repr(cell) for name, cell in cells.items()}

    jobs = reg.map(describe, {name: column for name, (column, _) in cases.items()}).submit(workers=1)
    got = list(jobs.results())
    for name, (_, wanted) in cases.items():
        assert [row[name] for row in got] == list(map(repr, wanted)), name


def test_another_unit_is_another_job(reg):
    for unit in ("km", "m", "km"):
        reg.map(lambda length: length, np.ones(1) * astropy.units.Unit(unit), name="lengths")
    assert len(reg["lengths"]) == 2

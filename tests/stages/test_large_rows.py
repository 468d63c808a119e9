"""A stage takes rows by their bytes, so arrays pass on within DuckDB's memory."""

import datetime as dt
from pathlib import Path

import numpy as np

from registry import Registry

COUNT = 120


def test_arrays_larger_than_the_memory_pass_on_in_job_order():
    Path("batchreg.toml").write_text('[duckdb]\nmemory = "100MB"\n')
    reg = Registry("reg")

    def embed(i):
        length = 3 if i < 20 else 125_000  # small rows first, which promise too much
        return {"vector": np.full(length, i / 2), "took": dt.timedelta(microseconds=i), "mixed": i % 2 or "even"}

    def total(i, vector, took):
        return i, float(vector[-1]), took

    vectors = reg.map(embed, range(COUNT))
    stage = reg.map(total, vectors.select("SELECT * EXCLUDE (mixed) FROM results WHERE vector[1] <> 4"))
    stage.submit(workers=1, unattended=False).wait()
    assert list(stage.results()) == [(i, i / 2, dt.timedelta(microseconds=i)) for i in range(COUNT) if i != 8]

"""Fit a regression to each group of a big table, and get the coefficients back as one table.

    python docs/examples/fit_groups.py [REGISTRY_FOLDER]

The driver streams the Parquet file and each worker reads only its own groups, so the file may be larger than memory.
Needs NumPy and pandas.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from registry import Registry, groups

SITES = 60
ROWS = 600_000
TERMS = ["intercept", "dose", "age"]


def fit(group):
    """Least squares for one site. A group of a Parquet file is an Arrow table; a data frame becomes rows in SQL."""
    design = np.column_stack([np.ones(len(group)), group["dose"], group["age"]])
    estimate, squares, _, _ = np.linalg.lstsq(design, group["response"].to_numpy(), rcond=None)
    variance = squares[0] / (len(group) - len(TERMS)) * np.diag(np.linalg.inv(design.T @ design))
    return pd.DataFrame({"term": TERMS, "estimate": estimate, "std_error": np.sqrt(variance)})


def make_data():
    """The sites' rows are mixed, and the dose works differently at each site."""
    rng = np.random.default_rng(1)
    site, dose, age = rng.integers(SITES, size=ROWS), rng.random(ROWS), rng.uniform(20, 80, ROWS)
    response = 1 + rng.normal(2, 0.5, SITES)[site] * dose - 0.02 * age + rng.normal(size=ROWS)
    return pd.DataFrame({"site": site, "dose": dose, "age": age, "response": response})


def main(scratch, folder):
    data, path = make_data(), scratch / "trial.parquet"
    data.to_parquet(path)

    reg = Registry(folder)
    jobs = reg.map(fit, groups(path, by="site")).submit()
    print(jobs.reduce("avg(estimate) AS mean, stddev(estimate) AS spread, avg(std_error) AS std_error", by="term"))

    fitted = jobs.reduce().to_pandas().set_index(["site", "term"]).sort_index()
    direct = pd.concat({site: fit(group).set_index("term") for site, group in data.groupby("site")}).sort_index()
    assert list(fitted.index) == list(direct.index)
    np.testing.assert_allclose(fitted[direct.columns], direct, rtol=1e-9)
    print(f"All {len(fitted)} coefficients equal those of a direct computation.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1] if len(sys.argv) > 1 else Path(scratch, "registry"))

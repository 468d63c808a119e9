"""A comparison of methods: problems x algorithms x replications, where all algorithms see the same data.

Usage: compare_methods.py [REGISTRY]. Needs scikit-learn.
"""

import sys

import numpy as np
from sklearn.datasets import make_regression
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import GridSearchCV

from registry import Registry, current_job, grid

PROBLEMS = {
    "sparse": make_regression(200, 40, n_informative=4, noise=20, random_state=1),
    "dense": make_regression(200, 40, n_informative=40, noise=20, random_state=2),
}
ALGORITHMS = {"alpha": [0.01, 0.1, 1.0], "l1_ratio": [0.1, 0.9]}


def split(rng, size):
    order = rng.permutation(size)
    return order[size // 4 :], order[: size // 4]


def score(problem, alpha, l1_ratio, rep, data):
    x, y = data[problem]
    train, test = split(current_job().rng, len(y))
    model = ElasticNet(alpha=alpha, l1_ratio=l1_ratio).fit(x[train], y[train])
    return {"r2": model.score(x[test], y[test]), "train": train, "test": test}


reg = Registry(sys.argv[1] if len(sys.argv) > 1 else "runs/methods")
jobs = reg.map(
    score,
    grid(problem=list(PROBLEMS), **ALGORITHMS, rep=range(10)),
    const={"data": PROBLEMS},
    seed=1,
    seed_by=["problem", "rep"],  # not by the algorithm, so the comparison is paired
)
table = jobs.submit().reduce("avg(r2) AS r2, stddev(r2) AS sd", by=["problem", "alpha", "l1_ratio"])
print(table)

# The same splits, given to scikit-learn's own search, must give the same scores.
for problem, (x, y) in PROBLEMS.items():
    splits = jobs.reduce("SELECT DISTINCT train, test FROM results WHERE problem = ?", params=[problem])
    assert len(splits) == 10, "every algorithm saw the same ten splits"
    search = GridSearchCV(ElasticNet(), ALGORITHMS, cv=list(zip(splits["train"], splits["test"], strict=True)))
    ours = [row["r2"] for row in table.to_pylist() if row["problem"] == problem]
    np.testing.assert_allclose(ours, search.fit(x, y).cv_results_["mean_test_score"], rtol=1e-12)
print("The scores equal GridSearchCV's.")

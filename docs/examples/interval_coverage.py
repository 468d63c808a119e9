"""How often do the Wald and Wilson 95% intervals cover a binomial proportion?

Run it twice: the second time nothing is computed. Usage: interval_coverage.py [REGISTRY [REPLICATIONS]]
"""

import random
import sys
from math import comb, sqrt

from registry import Registry, grid

Z = 1.959963984540054


def covers(successes, n, p):
    estimate = successes / n
    wald = abs(estimate - p) <= Z * sqrt(estimate * (1 - estimate) / n)
    wilson = abs(estimate - p) <= Z * sqrt(p * (1 - p) / n)
    return {"wald": wald, "wilson": wilson}


def simulate(n, p, rep):
    return covers(sum(random.random() < p for _ in range(n)), n, p)


def exact(interval, n, p):
    return sum(comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1) if covers(k, n, p)[interval])


reg = Registry(sys.argv[1] if len(sys.argv) > 1 else "runs/coverage")
replications = int(sys.argv[2]) if len(sys.argv) > 2 else 125_000
jobs = reg.map(simulate, grid(n=[10, 20, 40], p=[0.05, 0.1, 0.2, 0.5], rep=range(replications)), seed=1)
print(f"{len(jobs):,} calls, of which {jobs.status().done:,} are done already")
jobs.submit(chunks=300)
table = jobs.reduce("avg(wald) AS wald, avg(wilson) AS wilson", by=["n", "p"])

print("\n  n     p      Wald    exact    Wilson    exact")
for row in table.to_pylist():
    n, p = row["n"], row["p"]
    pairs = (f"{row[name]:.5f}  {exact(name, n, p):.5f}" for name in ("wald", "wilson"))
    print(f"{n:3}  {p:4}   {'   '.join(pairs)}")

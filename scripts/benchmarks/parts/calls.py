"""Single calls, beside Pool.map."""

from bench import table
from programs import OURS, POOL, against_pool


def run(bench):
    table("work", OURS, POOL, "ratio", "target")
    against_pool(bench, "1,457,500 calls of 2x, in 292 chunks", "double", 1_457_500, 1.8, chunks=292)
    against_pool(bench, "10^7 calls", "double", 10**7, 0.8)
    against_pool(bench, "3 x 10^7 calls", "double", 3 * 10**7, 0.55)
    against_pool(bench, "20,000 calls of 1 ms: `sum(range(80_000))`", "sum", 20_000, 1.08)
    against_pool(bench, "the same, a hash", "hash", 20_000, 1.08)
    against_pool(bench, "the same, a list comprehension", "list", 20_000, 1.08)
    against_pool(bench, "3 x 10^6 calls, a grid of three axes in, a dict out (`starmap`)", "grid", 3 * 10**6, 0.9)
    against_pool(bench, "500,000 calls with `seed=` (Pool: `random.seed` in each call)", "seeded", 500_000, 1.8)

"""Single calls with lists, text and arrays, beside Pool.map."""

from bench import table
from programs import OURS, POOL, against_pool


def run(bench):
    table("work", OURS, POOL, "ratio", "target")
    against_pool(bench, "3 x 10^6 calls, three lists in, a dict of three out (`starmap`)", "several", 3 * 10**6)
    against_pool(bench, "the same, a tuple of two out (`starmap`)", "tuples", 3 * 10**6, 1.2)
    against_pool(bench, "3 x 10^6 strings in and out", "strings", 3 * 10**6, 1.2)
    against_pool(bench, "300,000 arrays of 100 floats out", "arrays", 300_000)

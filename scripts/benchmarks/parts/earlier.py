"""Start-up, small stages and grouping by an argument, beside the last release."""

from bench import compared, table
from measure import measure
from parts import stages

ON_REQUEST = True

HEAD = """
from registry import Registry, grid
reg = Registry("store")
def f(n, rep):
    return n * 0.5
"""
SMALL = HEAD + 'assert reg.map(lambda x: 2 * x, range(1000)).submit(workers=2).reduce("sum(result)").item() == 999_000'
ROWS = {
    "a grid": "grid(n=list(range(0, 1000, 10)), rep=range(10**5))",
    "a list": "[i % 100 * 10 for i in range(10**7)], list(range(10**7))",
}
GROUPED = HEAD + 'assert reg.reduce("avg(result) AS mean", by="n")["mean"] == list(range(0, 500, 5))'


def run(bench):
    table("work", "now", "the last release", "ratio", "target")
    bench.beside_earlier("1,000 calls from start to answer", SMALL, 0.75)
    bench.beside_earlier("three stages of 10^4 calls", stages.program(stages.STAGES, 10**4), 0.6)
    for label, rows in ROWS.items():
        timers = []
        for earlier in (False, True):
            folder = bench.fresh("grouped")
            measure(f"{HEAD}reg.map(f, {rows}).submit(workers=2).wait()", folder, earlier=earlier)
            timers.append(lambda folder=folder, earlier=earlier: measure(GROUPED, folder, earlier=earlier).seconds)
        compared(f"`avg(result)` by an argument, over 10^7 jobs of {label}", *bench.in_turn(*timers), 1.3)

"""Rounds of four quick calls, as an optimiser asks for them: on warm workers, and with new workers for each."""

import json
from statistics import median

from bench import row, table
from measure import measure

ROUNDS = """
import contextlib, json, os, time
from registry import Registry

def objective(x):
    return (x - 3) ** 2

def size():
    paths = [os.path.join(folder, name) for folder, _, names in os.walk("store") for name in names]
    return len(paths), sum(os.path.getsize(path) for path in paths if not path.endswith(".tmp"))

reg, seconds, sizes = Registry("store"), [], []
with {workers}:
    for number in range(1, {rounds} + 1):
        xs = [number + step / 4 for step in range(4)]
        began = time.perf_counter()
        values = list(reg.map(objective, xs).submit().results())
        seconds.append(time.perf_counter() - began)
        assert values == [objective(x) for x in xs]
        if number in (100, 1000):
            sizes.append(size())
print(json.dumps([seconds, sizes]))
"""


def rounds(bench, count, workers, **options):
    return json.loads(measure(ROUNDS.format(rounds=count, workers=workers), bench.fresh("rounds"), **options).printed)


def run(bench):
    cold, _ = rounds(bench, 21, "contextlib.nullcontext()")
    warm, (early_size, late_size) = rounds(bench, 1000, "reg.workers(2)")
    before, first, last = median(cold[1:]), median(warm[1:21]), median(warm[-20:])
    table("rounds of four calls", "measured", "compared with", "ratio", "target")
    for label, ours, other, unit, target in [
        ("rounds 2 to 21 on two warm workers; on new ones", 1000 * first, 1000 * before, "ms", 1 / 6),
        ("rounds 981 to 1,000; rounds 2 to 21", 1000 * last, 1000 * first, "ms", 2),
        ("files after 1,000 rounds; after 100", late_size[0], early_size[0], "files", 10),
        ("bytes after 1,000 rounds; after 100", late_size[1] / 1024, early_size[1] / 1024, "KB", 10),
    ]:
        verdict = f"{target:.3g}" + ("" if ours <= target * other else ", **missed**")
        row(label, f"{ours:,.0f} {unit}", f"{other:,.0f} {unit}", f"{ours / other:.2f}", verdict)

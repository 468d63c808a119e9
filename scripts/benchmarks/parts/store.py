"""The file operations of short chunks, and of thousands of simulated workers."""

from bench import row, table
from measure import measure

CHUNKS = 300
# This makes every process note each of its operations on the registry.
COUNTER = """
import os, sys
root = os.path.join(os.environ["BENCHMARK_FOLDER"], "store")
who = "workers" if "BATCHREG_INDEX" in os.environ else "driver"
tally = os.open(f"{root}.{who}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
def note(event, arguments):
    is_operation = event in {"open", "os.listdir", "os.link", "os.rename", "os.remove", "os.mkdir", "stat"}
    if event == "fsync" or (is_operation and str(arguments[0]).startswith(root)):
        os.write(tally, b".")
sys.addaudithook(note)
def noted(real):
    return lambda *args, **more: (note(real.__name__, args), real(*args, **more))[1]
os.stat, os.fsync = noted(os.stat), noted(os.fsync)
"""
SHORT_CHUNKS = f"""
from registry import Registry
Registry("store").map(lambda x: 2 * x, range(1_500_000)).submit(chunks={CHUNKS}, workers=2).wait()
"""


def per_short_chunk(bench):
    folder = bench.fresh("short")
    measure(SHORT_CHUNKS, folder, prelude=COUNTER)
    return [(folder / f"store.{who}").stat().st_size / CHUNKS for who in ("workers", "driver")]


def run(bench):
    from store_load import simulate

    table(f"operations for each of {CHUNKS} short chunks", "by workers", "by the driver", "target")
    ours = per_short_chunk(bench)
    row("batch-registry", *(f"{count:.1f}" for count in ours), "5" if sum(ours) <= 5 else "5, **missed**")
    rates = ("all, a second, while busy", "in the last minute, 9 of 10 idle")
    table("workers", "each, at its start", *rates, "each, from its last call on", "target")
    for workers in (300, 10_000):
        figures = simulate(bench.fresh("load"), workers)
        verdict = "1,000 a second" + ("" if max(figures.steady, figures.last_minute) < 1000 else ", **missed**")
        row(f"{workers:,}", *(f"{count:.0f}" for count in figures), verdict)

"""Times batch-registry beside its peers, and prints the tables of docs/performance.md.

Programs take turns, so that a noisy machine slows all alike, and each time is the median of its runs.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import chart
from measure import measure
from programs import GROUPS, GROUPS_FILE, SLURM, STATUS, program

OURS, POOL = "batch-registry", "Pool.map"
MB = 1 << 20


def table(*header):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compared(label, ours, other, target=None):
    verdict = "" if target is None else f"{target:g}" + ("" if ours <= target * other else ", **missed**")
    row(label, f"{ours:.2f} s", f"{other:.2f} s", f"{ours / other:.2f}", verdict)


class Benchmark:
    def __init__(self, scratch, runs, chart_path):
        self.scratch, self.runs, self.chart_path = scratch, runs, chart_path
        self.latest = {}

    def fresh(self, name):
        """Always a new folder: ext4 makes files slowly where many were just deleted."""
        self.latest[name] = Path(tempfile.mkdtemp(dir=self.scratch))
        return self.latest[name]

    def in_turn(self, *timers):
        return [median(times) for times in zip(*([timer() for timer in timers] for _ in range(self.runs)), strict=True)]

    def timer(self, tool, work, jobs, chunks=300):
        return lambda: measure(program(tool, work, jobs, chunks), self.fresh(tool)).seconds

    def against_pool(self, label, work, jobs, target=None, chunks=300):
        compared(label, *self.in_turn(self.timer(OURS, work, jobs, chunks), self.timer(POOL, work, jobs)), target)

    def targets(self):
        table("work", OURS, POOL, "ratio", "target")
        self.against_pool("1,457,500 calls of 2x, in 292 chunks", "double", 1_457_500, 4, chunks=292)
        files = sum(path.is_file() for path in (self.latest[OURS] / "store").rglob("*"))
        self.against_pool("10^7 calls", "double", 10**7, 1)
        self.against_pool("3 x 10^7 calls", "double", 3 * 10**7, 0.75)
        self.against_pool("20,000 calls of 1 ms", "slow", 20_000, 1.15)
        self.against_pool(
            "3 x 10^6 calls, three arguments in, a dict of three out (`starmap`)", "several", 3 * 10**6, 1.5
        )
        self.against_pool("the same, a tuple of two out (`starmap`)", "tuples", 3 * 10**6, 1.5)
        print(f"\nThe 292 chunks left {files} files: {files / 292:.2f} a chunk (target 4).")

    def types(self):
        table("work", OURS, POOL, "ratio", "target")
        self.against_pool("3 x 10^6 strings in and out", "strings", 3 * 10**6)
        self.against_pool("300,000 arrays of 100 floats out", "arrays", 300_000)
        self.against_pool("500,000 calls with `seed=` (Pool: `random.seed` in each call)", "seeded", 500_000)

    def scale(self):
        big, small = self.fresh("big"), self.fresh("small")
        measure(program(OURS, "double", 1000), small)
        first = measure(program(OURS, "double", 10**8), big, memory=True)
        ours, pool, again, extended, big_status, small_status = self.in_turn(
            self.timer(OURS, "double", 10**7),
            self.timer(POOL, "double", 10**7),
            lambda: measure(program(OURS, "double", 10**8), big).seconds,
            lambda: measure(program(OURS, "double", 10_100_000), self.latest[OURS]).seconds,
            lambda: measure(STATUS.format(jobs=10**8), big).seconds,
            lambda: measure(STATUS.format(jobs=1000), small).seconds,
        )
        table("work, and what it is compared with", OURS, "the other", "ratio", "target")
        compared("10^8 calls (one run); our own 10^7", first.seconds, ours, 11)
        compared("that finished script again; Pool's 10^7", again, pool, 1.5)
        compared("10^7 done jobs extended by 1%; Pool's 10^7", extended, pool, 1)
        compared("`status` of 10^8 done jobs; of 1,000", big_status, small_status, 2)
        print(
            f"\nThe largest process at 10^8 had {max(first.driver_memory, first.worker_memory) // MB} MB (target 1 GB)."
        )

    def peers(self):
        sizes = {OURS: 10**7, POOL: 10**7, "dask.bag": 3 * 10**6, "joblib": 500_000, "pipefunc": 30_000}
        sizes["joblib.Memory"] = 10_000
        times = self.in_turn(*(self.timer(tool, "double", jobs) for tool, jobs in sizes.items()))
        costs = {tool: 1e6 * seconds / sizes[tool] for tool, seconds in zip(sizes, times, strict=True)}
        table("tool", "calls", "time", "a call")
        for tool, seconds in zip(sizes, times, strict=True):
            row(tool, f"{sizes[tool]:,}", f"{seconds:.2f} s", f"{costs[tool]:.3g} µs")
        if self.chart_path:
            self.chart_path.write_text(chart.bars(costs))

    def groups(self):
        folder = self.fresh("groups")
        measure(GROUPS_FILE, folder)
        first, again = measure(GROUPS, folder, memory=True), measure(GROUPS, folder)
        print(
            f"\n300 groups of 400,000 rows ({(folder / 'big.parquet').stat().st_size / 1e9:.1f} GB): "
            f"{first.seconds:.0f} s in all, of which `map` took {float(first.printed):.1f} s; "
            f"mapping again took {float(again.printed):.2f} s (target: a tenth). The driver peaked at "
            f"{first.driver_memory // MB} MB, and a worker's process at {first.worker_memory // MB} MB (target 400)."
        )

    def store(self):
        from store_load import simulate

        table("workers", "each, at its start", "all together, a second", "each, at its end")
        for workers in (300, 3000):
            row(f"{workers:,}", *(f"{count:.0f}" for count in simulate(self.fresh("load"), workers)))

    def slurm(self):
        cost = measure(SLURM, self.fresh("slurm"))
        print(
            f"\nOn Slurm, 1,457,500 calls in 292 chunks took {cost.seconds:.0f} s, "
            f"and `submit` returned in {float(cost.printed):.2f} s (target 5)."
        )


def main():
    usual = ["targets", "types", "scale", "peers", "groups", "store"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(usual)} (the default), and slurm, which needs a Slurm")
    parser.add_argument("--runs", type=int, default=3, help="of each program (default: 3)")
    parser.add_argument("--folder", help="where to work (default: the temporary folder); needs 6 GB")
    parser.add_argument("--chart", type=Path, help="write the chart of the peers to this SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*usual, "slurm"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        benchmark = Benchmark(Path(scratch).resolve(), arguments.runs, arguments.chart)
        for part in arguments.parts or usual:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()

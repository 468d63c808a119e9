"""What the parts of the benchmark share: folders, taking turns, and printing tables."""

import shutil
import tempfile
from pathlib import Path
from statistics import median

from measure import measure

MB = 1 << 20


def table(*header):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compared(label, ours, other, target=None):
    verdict = "" if target is None else f"{target:g}" + ("" if ours <= target * other else ", **missed**")
    row(label, f"{ours:.2f} s", f"{other:.2f} s", f"{ours / other:.2f}", verdict)


class Bench:
    def __init__(self, scratch, runs, chart_path):
        self.scratch, self.runs, self.chart_path = scratch, runs, chart_path
        self.latest = {}

    def fresh(self, name):
        """Always a new folder: ext4 makes files slowly where many were just deleted."""
        self.latest[name] = Path(tempfile.mkdtemp(dir=self.scratch))
        return self.latest[name]

    def in_turn(self, *timers):
        """The median of each timer's seconds. They take turns, so that a noisy machine slows all alike."""
        return [median(times) for times in zip(*([timer() for timer in timers] for _ in range(self.runs)), strict=True)]

    def timer(self, source, name="program", *, earlier=False, keep=True):
        """Times a whole program, in a fresh folder each time. `latest[name]` is the last of those folders."""

        def seconds():
            cost = measure(source, self.fresh(name), earlier=earlier)
            if not keep:  # it would fill the disk
                shutil.rmtree(self.latest[name], ignore_errors=True)
            return cost.seconds

        return seconds

    def beside_earlier(self, label, source, target=None):
        compared(label, *self.in_turn(self.timer(source), self.timer(source, earlier=True)), target)

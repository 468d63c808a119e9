"""A seeded storm of 1,000 kills of workers, stewards and drivers, after which each answer must be exact.

A study has two stages, and uneven calls so that chunks are split. Its processes get SIGKILL, one at a time, until its
script has once run to its end; then the next study begins. A killed driver stays away for some turns, so that the
steward has work. Meanwhile the study may be edited, or an edit undone: its code, or a file that some calls read.
The answer must be that of the study as it ends. The seed fixes the pauses and the kinds of victim;
what those are doing then is up to the machine.
"""

import json
import os
import random
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
from bench import row, table

ON_REQUEST = True
KILLS, JOBS, SEED, MOST_EDITS = 1000, 300, 1, 3
WEIGHTS = {"worker": 7, "steward": 1.5, "driver": 1.5}
STUDY = f"""
import json, time
from pathlib import Path
from registry import ChangedError, Registry

def square(x):
    offset = int(Path("offset.txt").read_text()) if x % 50 == 49 else 0
    time.sleep(0.15 if x < 30 else 0.01)
    return FACTOR * x * x + offset

def add(x, y):
    time.sleep(0.15 if x >= {JOBS - 30} else 0.01)
    return x + y

def answer():
    reg = Registry("store")
    squares = reg.map(square, range({JOBS}), on_change="rerun")
    sums = reg.map(add, squares.select("SELECT x, result AS y FROM results"), on_change="rerun")
    Path("mapped").touch()
    for jobs, chunks in ((squares, 3), (sums, 60)):
        jobs.submit(chunks=chunks, workers=3, flush_interval=0.05, crash_limit=999, unattended=True)
    return json.dumps(sums.reduce("SELECT x, y, result FROM results ORDER BY x").to_pylist())

try:
    print(answer())
except ChangedError as error:
    assert "were running when" in str(error), error
    Path("mapped").unlink()
    time.sleep(1)
    print(answer())
"""


class Study:
    def __init__(self, folder):
        from registry import Registry

        self.folder, self.reg, self._done = folder, Registry(folder / "store"), 0
        self.edits, self._factor, self._offset = 0, 1, 0
        self._write()
        (folder / "batchreg.toml").write_text("launch_limit = 999")
        self.driver = None

    def _write(self):
        (self.folder / "study.py").write_text(STUDY.replace("FACTOR", str(self._factor)))
        (self.folder / "offset.new").write_text(str(self._offset))
        (self.folder / "offset.new").replace(self.folder / "offset.txt")
        (self.folder / "mapped").unlink(missing_ok=True)

    def edit(self, chance):
        """A second edit of the same thing undoes the first."""
        if chance.random() < 0.5:
            self._factor = 3 - self._factor
        else:
            self._offset = 7 - self._offset
        self.edits, self._done = self.edits + 1, 0
        self._write()

    def start_driver(self):
        with open(self.folder / "answer.json", "w") as answer, open(self.folder / "errors.txt", "w") as errors:
            if self.edits:  # its `map` may yet find a result that came late
                (self.folder / "mapped").unlink(missing_ok=True)
                self._done = 0
            environment = {**os.environ, "BENCHMARK_FOLDER": str(self.folder)}
            command = [sys.executable, "study.py"]
            self.driver = psutil.Popen(command, cwd=self.folder, env=environment, stdout=answer, stderr=errors)

    @property
    def is_over(self):
        return self.driver is not None and self.driver.poll() is not None

    def processes(self):
        """By kind. Each of a worker's three processes is there."""
        found = {"worker": [], "steward": [], "driver": [self.driver] if self.driver and not self.is_over else []}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                environment = process.environ()
                if environment.get("BENCHMARK_FOLDER") == str(self.folder) and "BATCHREG_INDEX" in environment:
                    is_steward = any("registry.supervise.steward_process" in word for word in process.cmdline())
                    found["steward" if is_steward else "worker"].append(process)
        return found

    def done(self):
        """It may fall only through a `map` that follows an edit."""
        was_mapped, now = (self.folder / "mapped").exists(), self.reg.status().done
        is_settled = was_mapped and (self.folder / "mapped").exists()
        assert now >= self._done or not is_settled, f"{self._done - now} finished jobs were lost"
        self._done = now if is_settled else 0
        return now

    def await_progress(self):
        """Or on a slow machine, no process would outlive its imports."""
        done, deadline = self.done(), time.monotonic() + (30 if self.driver else 3)
        while self.done() == done and not self.is_over and time.monotonic() < deadline:
            time.sleep(0.1)

    def check(self):
        assert self.driver.wait() == 0, (self.folder / "errors.txt").read_text()
        ys = [self._factor * x * x + (self._offset if x % 50 == 49 else 0) for x in range(JOBS)]
        expected = [{"x": x, "y": y, "result": x + y} for x, y in enumerate(ys)]
        assert json.loads((self.folder / "answer.json").read_text()) == expected
        assert self.done() == 2 * JOBS
        assert self.reg.verify().ok
        deadline = time.monotonic() + 60
        while any((alive := self.processes()).values()):
            assert time.monotonic() < deadline, f"processes outlived their run: {alive}"
            time.sleep(0.1)

    def parts_split_off(self):
        first_steps = self.folder.glob("store/runs/*/chunks/*.0")
        return sum(path.stem.isdigit() and int(path.stem) >= 10**8 for path in first_steps)


def storm(study, chance):
    kills = Counter()
    while not study.is_over:
        if not study.driver and chance.random() < 0.3:
            if study.done() and study.edits < MOST_EDITS and chance.random() < 0.6:
                study.edit(chance)
            study.start_driver()
        if chance.random() < 0.25:
            study.await_progress()
        time.sleep(chance.uniform(0, 0.3))
        (kind,) = chance.choices(list(WEIGHTS), WEIGHTS.values())
        if victims := study.processes()[kind]:
            with suppress(psutil.NoSuchProcess):
                chance.choice(victims).kill()
                kills[kind] += 1
            if kind == "driver" and study.driver.wait() < 0:  # unless it has just ended by itself
                study.driver = None
        study.done()
    study.check()
    return kills


def run(bench):
    chance, kills, began = random.Random(SEED), Counter(), time.monotonic()
    studies = edits = parts = 0
    while kills.total() < KILLS:
        study = Study(bench.fresh("kills"))
        kills += storm(study, chance)
        studies, edits, parts = studies + 1, edits + study.edits, parts + study.parts_split_off()
        print(f"{kills.total():,} kills so far", file=sys.stderr, flush=True)
    table("kills", *(f"of {kind}s" for kind in WEIGHTS), "studies, each exact", "edits", "parts split off", "minutes")
    counts = (kills.total(), *(kills[kind] for kind in WEIGHTS), studies, edits, parts)
    row(*(f"{count:,}" for count in counts), f"{(time.monotonic() - began) / 60:.0f}")

"""A seeded storm of 1,000 kills of workers, stewards and drivers, after which each answer must be exact.

A study has two stages, and uneven calls so that chunks are split. Its processes get SIGKILL, one at a time, until its
script has once run to its end; then the next study begins. A killed driver stays away for some turns, so that the
steward has work. The seed fixes the pauses and the kinds of victim; what those are doing then is up to the machine.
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
KILLS, JOBS, SEED = 1000, 300, 1
WEIGHTS = {"worker": 7, "steward": 1.5, "driver": 1.5}
STUDY = f"""
import json, time
from registry import Registry

def square(x):
    time.sleep(0.15 if x < 30 else 0.01)
    return x * x

def add(x, y):
    time.sleep(0.15 if x >= {JOBS - 30} else 0.01)
    return x + y

reg = Registry("store")
squares = reg.map(square, range({JOBS}))
sums = reg.map(add, squares.select("SELECT x, result AS y FROM results"))
for jobs, chunks in ((squares, 3), (sums, 60)):
    jobs.submit(chunks=chunks, workers=3, flush_interval=0.05, crash_limit=999, unattended=True)
print(json.dumps(sums.reduce("SELECT x, y, result FROM results ORDER BY x").to_pylist()))
"""
ANSWER = [{"x": x, "y": x * x, "result": x + x * x} for x in range(JOBS)]


class Study:
    def __init__(self, folder):
        from registry import Registry

        self.folder, self.reg, self._done = folder, Registry(folder / "store"), 0
        (folder / "study.py").write_text(STUDY)
        (folder / "batchreg.toml").write_text("launch_limit = 999")
        self.driver = None

    def start_driver(self):
        with open(self.folder / "answer.json", "w") as answer, open(self.folder / "errors.txt", "w") as errors:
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
        before, self._done = self._done, self.reg.status().done
        assert self._done >= before, f"{before - self._done} finished jobs were lost"
        return self._done

    def await_progress(self):
        """Or on a slow machine, no process would outlive its imports."""
        done, deadline = self.done(), time.monotonic() + (30 if self.driver else 3)
        while self.done() == done and not self.is_over and time.monotonic() < deadline:
            time.sleep(0.1)

    def check(self):
        assert self.driver.wait() == 0, (self.folder / "errors.txt").read_text()
        assert json.loads((self.folder / "answer.json").read_text()) == ANSWER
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
    chance, kills, studies, parts, began = random.Random(SEED), Counter(), 0, 0, time.monotonic()
    while kills.total() < KILLS:
        study = Study(bench.fresh("kills"))
        kills += storm(study, chance)
        studies, parts = studies + 1, parts + study.parts_split_off()
        print(f"{kills.total():,} kills so far", file=sys.stderr, flush=True)
    table("kills", *(f"of {kind}s" for kind in WEIGHTS), "studies, each exact", "parts split off", "minutes")
    counts = (kills.total(), *(kills[kind] for kind in WEIGHTS), studies, parts)
    row(*(f"{count:,}" for count in counts), f"{(time.monotonic() - began) / 60:.0f}")

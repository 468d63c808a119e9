"""What edits cost, and what it costs to know each result's sources. The last release watches none."""

import json

from bench import compared, row, table
from measure import measure

EDITS = """
import json, os, time
from registry import Registry, grid

def f(x, factor, sd=1):
    return x * factor

def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began

def mapped(factor, rows=grid(x=range(10**7)), name="f"):
    return reg.map(f, rows, const={"factor": factor}, on_change="rerun", name=name)

reg = Registry("r")
mapped(1).submit(workers=2).wait()
seconds = {"an unchanged `map`": timed(lambda: mapped(1))}
seconds["setting all aside"] = timed(lambda: mapped(2))
seconds["bringing all back"] = timed(lambda: mapped(1))
seconds["adding an argument"] = timed(lambda: mapped(1, grid(x=range(10**7), sd=[1])))
seconds["renaming"] = timed(lambda: reg.rename("f", "g", arguments={"x": "y"}))
assert reg.status().done == 10**7

reg, growth = Registry("many"), []
with reg.workers(1):
    for edit in range(1, 301):
        mapped(edit, grid(x=range(4))).submit().wait()
        if edit in (100, 300):
            size = sum(entry.stat().st_size for entry in os.scandir("many/log"))
            growth.append((size, timed(lambda: str(Registry("many").status()))))
print(json.dumps([seconds, growth]))
"""
QUICK = """
from registry import Registry
Registry("r").map(lambda x: 2 * x, range(10**7)).submit(workers=2).reduce("sum(result)")
"""
OWN_FILES = """
import os, time
from registry import Registry

def size(n):
    with open(f"{data}/{{n}}") as file:
        return len(file.read())

os.chdir(os.path.dirname("{data}"))
reg = Registry("r%d" % os.getpid())
assert reg.map(size, range(100_000)).submit(workers=2).reduce("count(*)").item() == 100_000
"""
CHECK = """
began = time.perf_counter()
reg.map(size, range(100_000))
checked = time.perf_counter()
for n in range(100_000):
    os.stat(f"data/{n}")
print(checked - began, time.perf_counter() - checked)
"""
FINISHED = """
import numpy, pandas, sklearn
from registry import Registry

def f(x):
    return numpy.sqrt(x), pandas.__name__, sklearn.__name__

Registry("r").map(f, range(10)).submit(workers=1).wait()
"""


def run(bench):
    seconds, (early, late) = json.loads(measure(EDITS, bench.fresh("edits")).printed)
    table("on 10^7 done jobs (one run)", "time")
    for label, each in seconds.items():
        row(label, f"{each:.2f} s")
    table("after so many edits", "100", "300")
    row("the log", f"{early[0] >> 10:,} KB", f"{late[0] >> 10:,} KB")
    row("`status`, in a new `Registry`", f"{early[1]:.2f} s", f"{late[1]:.2f} s")

    data = bench.fresh("project") / "data"
    data.mkdir()
    for n in range(100_000):
        (data / str(n)).write_text(str(n))
    own_files = OWN_FILES.format(data=data)
    table("work", "watched", "compared with", "ratio", "target")
    bench.beside_earlier("10^7 calls that open nothing; unwatched", QUICK, 1.02)
    bench.beside_earlier("100,000 calls that each read a small file; unwatched", own_files, 1.3)
    checking = map(float, measure(own_files + CHECK, bench.fresh("check")).printed.split())
    compared("checking those files; a loop of `os.stat` (one run)", *checking, 3)
    folders = {earlier: bench.fresh("finished") for earlier in (False, True)}
    again = [
        lambda earlier=earlier: measure(FINISHED, folders[earlier], earlier=earlier).seconds for earlier in folders
    ]
    for first_run in again:
        first_run()
    compared("a finished script with NumPy, pandas and scikit-learn; unwatched", *bench.in_turn(*again))

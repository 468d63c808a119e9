"""The script that wrote the registry beside it, under version 3. Part of a released fixture: never edit it.

`python study.py REGISTRY` runs the study, and prints its answers as JSON. It leaves two jobs queued for
`batchreg work`. With `--history` it only runs the earlier versions that the stored study went through.
"""

import dataclasses
import functools
import glob
import json
import os
import random
import sys
from pathlib import Path

from registry import Registry, current_job, grid

KEY = os.environ["STUDY_API_KEY"]


@dataclasses.dataclass
class Box:
    content: dict


def note(name):
    with open("calls.txt", "a") as calls:
        calls.write(f"{name}\n")


def first_draft(n):
    note("draw")
    return n + random.random()


def draw(size, sd=1):
    note("draw")
    return size + sd * random.random()


def scaled(x, scale):
    note("scaled")
    return x * scale


@functools.cache
def samples():
    return len(glob.glob("data/*.txt")) + int(Path("data/a.txt").read_text())


def convert(sample):
    note("convert")
    value = int(Path(f"data/{sample}.txt").read_text()) + samples()
    Path(f"out/{sample}.txt").write_text(f"{value} {os.environ['STUDY_ARM']}")
    return value


def boxed(weights):
    note("boxed")
    return [Box(weights)]


def unboxed(boxes):
    note("unboxed")
    return "".join(boxes[0].content)


async def ask(prompt):
    note("ask")
    current_job().spend(tokens=len(prompt))
    return len(KEY)


def quick(level, i):
    return level * i


def later(x):
    note("later")
    return -x


def run(jobs, **options):
    return list(jobs.submit(workers=1, **options).results())


def history(reg):
    run(reg.map(first_draft, grid(n=[10, 20]), seed=1, name="draft"))
    for scale in (1, 2):
        run(reg.map(scaled, range(3), const={"scale": scale}, on_change="rerun"))
    sheet = Path("sheet.csv").read_text()
    Path("sheet.csv").write_text(f"{sheet}c\n")
    Path("data/c.dat").touch()
    reg.map(convert, "sheet.csv")
    Path("sheet.csv").write_text(sheet)
    Path("data/c.dat").unlink()


def study(reg):
    reg.rename("draft", "draw", arguments={"n": "size"})
    draws = reg.map(draw, grid(size=[10, 20], sd=[1, 2]), seed=1, on_change="keep")
    boxes = reg.map(boxed, grid(weights=[{"b": 1, "a": 2}]))
    asked = reg.map(ask, ["one", "three"])
    many = reg.map(quick, [i % 3 for i in range(10_000)], list(range(10_000)))
    run(many, chunks=1)
    return {
        "draw": [round(each, 6) for each in run(draws)],
        "scaled": run(reg.map(scaled, range(3), const={"scale": 2})),
        "convert": run(reg.map(convert, "sheet.csv", ignore=["logs/*"])),
        "unboxed": run(reg.map(unboxed, boxes.select("result AS boxes"))),
        "ask": run(asked, concurrency=2, limits={"calls": "100/s", "tokens": 1000}),
        "quick": many.reduce("sum(result) AS total, sum(i) AS i", by="level").to_pylist(),
    }


if __name__ == "__main__":
    os.makedirs("out", exist_ok=True)
    reg = Registry(sys.argv[1])
    if "--history" in sys.argv:
        history(reg)
    else:
        print(json.dumps(study(reg)))
        reg.map(later, range(2)).submit(workers=0)

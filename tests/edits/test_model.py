"""Any history of edits gives what a fresh registry would, and makes no call twice for the same sources."""

import random
from pathlib import Path

import pytest
from edits.study import called, calls, write
from support import model_seeds

from registry import grid


def measure(factor, sd=1, **row):
    (x,) = row.values()
    data = int(Path(f"data/{x}.txt").read_text())
    called(x, sd, factor, data)
    return x + 10 * sd + 100 * factor + 1000 * data


@pytest.mark.parametrize("seed", model_seeds(2))
def test_edits_undos_and_maintenance(reg, seed):
    rng, made = random.Random(seed), set()
    name, argument, factor, sds, data = "m", "x", 1, None, dict.fromkeys(range(4), 0)
    for step in range(14):
        edit = rng.choice(["const", "const", "file", "file", "argument", "rename", "upkeep", "reset"])
        if edit == "const":
            factor = 3 - factor
        elif edit == "file":
            data[rng.randrange(4)] ^= 1
        elif edit == "argument":
            sds = rng.choice([None, [1, 2], [2]])
        elif edit == "rename":
            reg.rename(name, f"m{step}", arguments={argument: f"x{step}"})
            name, argument = f"m{step}", f"x{step}"
        elif edit == "upkeep":
            reg.sync(), reg.clean(older_than=0)
        elif name in reg:
            reg[name].reset(), made.clear()
        for x, value in data.items():
            write(f"data/{x}.txt", value)
        xs = rng.sample(range(4), rng.randint(2, 4))
        rows = grid(**{argument: xs}, **({"sd": sds} if sds else {}))
        jobs = reg.map(measure, rows, const={"factor": factor}, name=name, on_change="rerun").submit(workers=1)
        expected = [x + 10 * sd + 100 * factor + 1000 * data[x] for x in xs for sd in sds or [1]]
        assert list(jobs.results()) == expected, (step, edit)
        answer = jobs.reduce(f"count(*) AS n, sum(result - {argument}) AS rest").to_pylist()
        assert answer == [{"n": len(expected), "rest": sum(value - value % 10 for value in expected)}]
        new = calls()
        assert made.isdisjoint(new), (step, edit)
        made.update(new)

"""Random graphs of stages under random commands and kills, against a plain recomputation."""

import os
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from faults.kit import kill, workers_end
from support import configure, model_seeds, worker_processes

from registry import IncompleteError, Registry, groups

KINDS = ("chain", "diamond", "const", "groups")
OPTIONS = {"workers": 1, "chunks": 2, "crash_limit": 99, "unattended": False}


def note(name, *arguments):
    with open("calls.txt", "a") as file:
        file.write(f"{name} {arguments}\n")


def top(x):
    if os.path.exists(f"bad.{x}"):
        raise ValueError("bad")
    note("top", x)
    return {"k": x % 3, "v": int(Path(f"value.{x}").read_text())}


def step(a, b, name, whole=None):
    total = 0 if whole is None else whole.item()
    note(name, a, b, total)
    return {"k": a, "v": (3 * b + total) % 7}


def fold(group, name):
    note(name, group["a"][0], group["v"])
    return {"k": group["a"][0], "v": sum(group["v"]) % 7}


class Study:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.reg = Registry("reg")
        self.xs, self.values, self.ever = [0, 1, 2, 3], dict.fromkeys(range(8), 0), set()
        for x in self.values:
            self.set_value(x)
        self.graph = {}  # name: kind, its two parents, and what its query leaves out
        for kind in self.random.sample(KINDS, 3):
            names = ["top", *self.graph]
            self.graph[f"s{len(names)}"] = [kind, names[-1], self.random.choice(names), 0]
        self.finished = {}  # by map: the calls whose results were there at the last finish, and still should be
        self.has_submitted = False
        self.script(self.reg)

    def set_value(self, x):
        self.values[x] = self.random.randrange(7)
        Path("draft").write_text(str(self.values[x]))
        Path("draft").replace(f"value.{x}")

    def script(self, reg):
        self.ever |= set(self.xs)
        maps = {"top": reg.map(top, self.xs)}
        for name, (kind, first, second, without) in self.graph.items():
            where, const = f"WHERE (p.v % 4 <> {without} OR p.k = 0)", {"name": name}
            sql = f"SELECT k AS a, v AS b FROM results p {where}"
            if kind == "diamond":
                other = f"(SELECT k, max(v) AS m FROM {second} GROUP BY k)"
                sql = f"SELECT k AS a, v + m AS b FROM results p JOIN {other} USING (k) {where}"
            if kind == "const":
                const["whole"] = maps[second].select("sum(v)")
            if kind == "groups":
                table = maps[first].select(f"SELECT k AS a, v FROM results p {where} ORDER BY v")
                maps[name] = reg.map(fold, groups(table, by="a"), const=const, name=name)
            else:
                maps[name] = reg.map(step, maps[first].select(sql), const=const, name=name)
        self.maps = maps

    def recompute(self):
        """By map: its results, and its calls."""
        rows = {"top": [(x % 3, self.values[x]) for x in self.xs]}
        calls = {"top": [(x,) for x in self.xs]}
        for name, (kind, first, second, without) in self.graph.items():
            kept = [(k, v) for k, v in rows[first] if v % 4 != without or k == 0]
            if kind == "groups":
                calls[name] = [(a, sorted(v for k, v in kept if k == a)) for a in {k for k, _ in kept}]
                rows[name] = [(a, sum(vs) % 7) for a, vs in calls[name]]
                continue
            if kind == "diamond":  # by its name, the top map has all the rows that it was ever given
                other = [(x % 3, self.values[x]) for x in self.ever] if second == "top" else rows[second]
                most = dict(sorted(other))
                kept = [(k, v + most[k]) for k, v in kept if k in most]
            total = sum(v for _, v in rows[second]) if kind == "const" else 0
            calls[name] = [(k, v, total) for k, v in kept]
            rows[name] = [(k, (3 * v + total) % 7) for k, v in kept]
        return {name: Counter(each) for name, each in rows.items()}, {
            name: Counter(f"{name} {call}" for call in each) for name, each in calls.items()
        }

    def check(self, reg):
        """Whatever is answered is right, and what says that it is complete is."""
        expected = self.recompute()[0]
        for name in self.graph:
            status = reg[name].status()
            with suppress(IncompleteError):
                got = Counter((row["k"], row["v"]) for row in reg[name].reduce(partial=True).to_pylist())
                assert got <= expected[name], name
                assert got == expected[name] or status.waiting or status.done < status.total, name

    def edit_rows(self):
        self.xs = [0, *self.random.sample(range(1, 8), 4)]
        self.script(self.reg)

    def edit_value(self):
        x = self.random.choice(self.xs)
        self.set_value(x)
        self.reg["top"].where(f"x = {x}").reset()
        self.finished.get("top", {}).pop(f"top {(x,)}", None)

    def edit_query(self):
        self.random.choice(list(self.graph.values()))[3] = self.random.randrange(4)
        self.script(self.reg)

    def reset(self):
        name = self.random.choice(list(self.maps))
        self.maps[name].reset()
        self.finished.pop(name, None)

    def remove(self):
        name = self.random.choice(list(self.graph))
        if self.random.random() < 0.5:
            self.maps[name].remove()
            self.script(self.reg)
        else:
            self.reg.where(f"job_map = '{name}' AND job_id % 2 = 0").remove()
        self.finished.pop(name, None)

    def fail(self):
        self.edit_rows()
        x = self.random.choice(self.xs)
        Path(f"bad.{x}").touch()
        self.reg["top"].where(f"x = {x}").reset()
        self.finished.get("top", {}).pop(f"top {(x,)}", None)
        self.submit()
        assert self.reg.wait(120).waiting == len(self.graph)
        Path(f"bad.{x}").unlink()

    def submit(self):
        self.has_submitted = True
        self.random.choice([self.reg, self.maps["s3"]]).submit(**OPTIONS)
        with suppress(TimeoutError):
            self.reg.wait(self.random.choice([0, 0.5, 1]))

    def cancel(self):
        self.submit()
        self.random.choice([self.reg, *self.maps.values()]).cancel()

    def kill(self):
        self.submit()
        kill(worker_processes())

    def tidy(self):
        self.reg.sync()
        self.reg.clean(0)
        assert self.reg.verify().ok

    def copy(self):
        shutil.rmtree("copy", ignore_errors=True)
        self.reg.copy_to("copy")
        self.check(Registry("copy", readonly=True))

    def finish(self):
        def drive(reg):
            assert reg.submit(**OPTIONS).wait(120).waiting == 0

        # What was left over may still fail or be cancelled, and only a later submit takes that up.
        self.reg.wait(120)
        with ThreadPoolExecutor() as drivers:
            list(drivers.map(drive, [self.reg, Registry("reg")][: self.random.choice([1, 2])]))
        rows, calls = self.recompute()
        made = Counter(Path("calls.txt").read_text().splitlines())
        Path("calls.txt").write_text("")
        for name, jobs in self.maps.items():
            assert Counter((row["k"], row["v"]) for row in jobs.results()) == rows[name], name
            # After submits in between, rows may have come and gone: a changed group or const, or one more repeat.
            if name == "top" or not self.has_submitted:
                old = self.finished.get(name, Counter())
                assert not [call for call in old if made[call] > max(0, calls[name][call] - old[call])]
        self.finished, self.has_submitted = calls, False


EDITS = ("edit_rows", "edit_value", "edit_query", "reset", "remove")
UPSETS = ("fail", "submit", "cancel", "kill", "tidy", "copy")


@pytest.mark.filterwarnings("ignore:This covers the whole registry")
@pytest.mark.parametrize("seed", model_seeds(4))
def test_every_answer_equals_a_plain_recomputation(seed):
    configure("launch_limit = 99")
    study = Study(seed)
    pick = study.random.choice
    commands = ["finish", pick(EDITS), pick(EDITS), "finish"]
    commands += [*(pick(kinds) for _ in range(3) for kinds in (EDITS, UPSETS)), "finish"]
    try:
        for command in commands:
            print(command)
            getattr(study, command)()
            study.check(Registry("reg", readonly=True))
    finally:
        study.reg.cancel()
        workers_end()

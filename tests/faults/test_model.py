"""Random sequences of commands and kills, against a plain dict. Kills strike stewards too."""

import os
import tempfile
import time
from pathlib import Path

import pytest
from faults.kit import kill, workers_end
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import command_of, configure, model_seeds, until, worker_processes

from registry import Registry

SOME = st.sets(st.integers(0, 23), min_size=6, max_size=20)
UNDER_WAY = {"queued", "running", "lost"}


def stamped(x):
    """The stamp tells a result from one of before the job's last reset."""
    stamp = int(Path(f"stamp.{x}").read_text())
    time.sleep(0.3 if x % 8 == 0 else 0.04)  # uneven, so that chunks are split
    return {"square": x * x, "stamp": stamp}


def stamps_in(reg):
    rows = reg.reduce("SELECT * FROM results", partial=True).to_pylist()
    assert all(row["square"] == row["x"] ** 2 for row in rows)
    assert len({row["x"] for row in rows}) == len(rows)
    return {row["x"]: row["stamp"] for row in rows}


def states_in(reg):
    return {row["x"]: row["job_state"] for row in reg.reduce("SELECT * FROM jobs").to_pylist()}


def may_be_steward(process):
    """A command line reads empty during exec."""
    command = command_of(process)
    return not command or any("registry.supervise.steward_process" in word for word in command)


class Study(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=os.environ["BATCHREG_TEST"]))
        self.reg = Registry("reg")
        self.model = {}  # x: new, submitted, cancelled or done
        self.stamps = dict.fromkeys(range(24), 0)
        self.resets = 0
        self.copy = None
        self.restamp(self.stamps)

    def teardown(self):
        self.reg.cancel()
        workers_end()

    def restamp(self, xs):
        self.resets += 1
        for x in xs:
            self.stamps[x] = self.resets
            self.write_stamp(x)

    def write_stamp(self, x):
        Path("draft").write_text(str(self.stamps[x]))
        Path("draft").replace(f"stamp.{x}")

    def select(self, xs):
        return self.reg.where(f"x IN {sorted(xs)}")

    def move(self, xs, befores, after):
        self.model |= {x: after for x in xs if self.model.get(x) in befores}

    @initialize(xs=SOME)
    def begin(self, xs):
        self.map(xs)
        self.submit(xs, 3, 1, False)

    @rule(xs=SOME)
    def map(self, xs):
        assert len(self.reg.map(stamped, sorted(xs))) == len(xs)
        self.move(xs, [None], "new")

    @precondition(lambda self: self.model)
    @rule(xs=SOME, chunks=st.integers(1, 4), workers=st.integers(1, 3), unattended=st.booleans())
    def submit(self, xs, chunks, workers, unattended):
        """Jobs that are under way get more workers, which can only take over parts of others' chunks."""
        self.select(xs).submit(chunks=chunks, workers=workers, flush_interval=0, crash_limit=99, unattended=unattended)
        self.move(xs, ["new", "cancelled"], "submitted")
        done = self.reg.status().done
        until(lambda: (status := self.reg.status()).done > done or not status.queued + status.running)

    @precondition(lambda self: "submitted" in self.model.values())
    @rule(which=st.integers(0, 5))
    def kill(self, which):
        kill(sorted(worker_processes(), key=lambda process: process.pid)[which % 3 :: 1 + which // 3])

    @precondition(lambda self: "submitted" in self.model.values())
    @rule(xs=SOME)
    def cancel(self, xs):
        self.select(xs).cancel()
        self.move(xs, ["submitted"], "cancelled")

    @precondition(lambda self: self.model)
    @rule(xs=SOME)
    def reset(self, xs):
        self.select(xs).reset()
        self.move(xs, ["submitted", "cancelled", "done"], "new")
        self.restamp(xs)

    @precondition(lambda self: self.model)
    @rule(xs=SOME)
    def remove(self, xs):
        self.select(xs).remove()
        self.model = {x: state for x, state in self.model.items() if x not in xs}
        self.restamp(xs)

    @precondition(lambda self: "submitted" in self.model.values())
    @rule()
    def wait(self):
        self.reg.wait(60)
        self.move(self.model, ["submitted"], "done")

    @precondition(lambda self: self.model)
    @rule(which=st.integers(0, 2))
    def log_out(self, which):
        """With nobody waiting, a steward makes up for killed workers."""
        self.wait()
        self.reset(xs := set(self.model))
        self.submit(xs, 2, 2, True)
        workers = [each for each in worker_processes() if not may_be_steward(each)]
        kill(sorted(workers, key=lambda process: process.pid)[which::2])
        until(lambda: Registry("reg", readonly=True).status().done == len(xs))
        self.move(xs, ["submitted"], "done")

    @rule(then_clean=st.booleans())
    def sync(self, then_clean):
        self.reg.sync()
        if then_clean:
            self.reg.clean(0)
        assert self.reg.verify().ok

    @precondition(lambda self: self.model)
    @rule()
    def copy_to(self):
        self.reg.copy_to("copy")
        copy = Registry("copy", readonly=True)
        self.copy = (set(states_in(copy)), stamps := stamps_in(copy))
        assert self.copy[0] == self.model.keys()
        assert stamps.items() <= self.stamps.items()
        assert all(x in stamps for x, state in self.model.items() if state == "done")

    @precondition(lambda self: self.copy)
    @rule()
    def merge(self):
        self.wait()
        self.agrees()
        self.reg.merge("copy")
        xs, stamps = self.copy
        self.move(xs, [None], "new")
        for x in (x for x in stamps if self.model[x] != "done"):
            self.model[x], self.stamps[x] = "done", stamps[x]
            self.write_stamp(x)

    @invariant()
    def agrees(self):
        """To a process that has just opened the registry. Workers may finish jobs at any time."""
        reg = Registry("reg", readonly=True)
        states = states_in(reg)
        assert states.keys() == self.model.keys()
        self.move([x for x in states if states[x] == "done"], ["submitted", "cancelled"], "done")
        assert {x: "submitted" if state in UNDER_WAY else state for x, state in states.items()} == self.model
        stamps = stamps_in(reg)
        assert stamps.items() <= self.stamps.items()
        assert all(x in stamps for x, state in self.model.items() if state == "done")


@pytest.mark.timeout(1200)
@pytest.mark.filterwarnings("ignore:This covers the whole registry", "ignore:.*running already")
@pytest.mark.parametrize("number", model_seeds(6))
def test_the_registry_behaves_as_a_dict(number):
    """Five examples for each number, so that they spread over the cores."""
    configure("launch_limit = 99")
    run_state_machine_as_test(
        seed(number)(lambda: Study()),
        settings=settings(max_examples=5, stateful_step_count=20, phases=[Phase.generate]),
    )

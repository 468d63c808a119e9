"""Features used together. Each pair works, or is refused with the reason."""

import enum
import os
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support import configure, counts

from registry import ChangedError, IncompleteError, Registry, command, grid, groups


@pytest.fixture(autouse=True)
def few_processes():
    configure("max_workers = 1\nunattended = false")


class Kind(enum.Enum):
    PLAIN = 1
    FANCY = 2


@dataclass(frozen=True)
class Config:
    depth: int
    kind: Kind


CONFIGS = [Config(depth, kind) for depth in (1, 2, 3) for kind in Kind]


def train(cfg):
    if cfg.depth == 3:
        warnings.warn("too deep", stacklevel=1)
    return {"metrics": {"loss": cfg.depth * cfg.kind.value}}


def calls():
    """The lines that calls have written since the last look."""
    lines = Path("calls").read_text().splitlines() if Path("calls").exists() else []
    Path("calls").unlink(missing_ok=True)
    return sorted(lines)


def test_batches_above_and_in_a_stage(reg):
    def square(x):
        return {"y": x * x, "pair": np.stack([x, -x], axis=1)}

    def shift(y, pair, total):
        with open("calls", "a") as file:
            file.writelines(f"{each}\n" for each in y)
        return y + np.array([each.sum() for each in pair]) + total.item()

    def study(xs):
        registry = Registry("reg")
        squares = registry.map(square, xs, batch=True)
        total = {"total": squares.select("min(y)")}
        return list(registry.map(shift, squares.select("y, pair"), const=total, batch=True).submit().results())

    assert study([1, 2, 3]) == [2, 5, 10]
    assert calls() == ["1", "4", "9"]
    assert study([1, 3, 4]) == [2, 10, 17]
    assert calls() == ["16"]
    with pytest.raises(ValueError, match="groups"):
        reg.map(lambda group: group, groups(reg["square"].select(), by="x"), batch=True)


def test_a_stage_of_programs_follows_the_files_that_the_programs_above_wrote():
    def study():
        registry = Registry("reg")
        first = command("head -1 {} > {}.first; echo {}.first", shell=True)
        heads = registry.map(first, ["a", "b"], track="input", on_change="rerun")
        upper = command("echo {path} >>calls; tr a-z A-Z < {path}", shell=True)
        paths = heads.select("result AS path")
        return list(registry.map(upper, paths, track="path", on_change="rerun").submit().results())

    Path("a").write_text("one\nrest")
    Path("b").write_text("two\nrest")
    assert (study(), calls()) == (["ONE", "TWO"], ["a.first", "b.first"])
    Path("a").write_text("one\nanother rest")
    Path("b").write_text("three\nrest")
    assert (study(), calls()) == (["ONE", "THREE"], ["b.first"])
    Path("a.first").write_text("edited by hand")
    assert (study(), calls()) == (["ONE", "THREE"], [])  # an output of the first map, which makes it again


def test_a_jobs_folder_passes_a_file_to_the_next_stage():
    def study():
        registry = Registry("reg")
        copy = command("cp {} {job_dir}/out; echo {job_dir}/out", shell=True)
        copies = registry.map(copy, ["a"], track="input", on_change="rerun")
        return list(registry.map(command("cat {}"), copies.select("result AS input")).submit().results())

    Path("a").write_text("old")
    assert study() == ["old"]
    Path("a").write_text("newer")
    assert study() == ["newer"]


def test_dots_and_warnings_in_select_and_cost(reg):
    fits = reg.map(train, CONFIGS)
    with warnings.catch_warnings(action="default"):
        quiet = fits.select("SELECT cfg, metrics.loss AS loss FROM results WHERE len(job_warnings) = 0")
        seen = reg.map(lambda cfg, loss: (cfg, loss), quiet, name="seen")
    fits.submit(2, cost="cfg.depth * cfg.kind.value")
    seen.submit(2, cost="cfg.depth")
    assert list(seen.results()) == [(cfg, cfg.depth * cfg.kind.value) for cfg in CONFIGS[:4]]
    costs = fits.reduce("SELECT sum(cfg.depth * cfg.kind.value) AS cost FROM jobs GROUP BY job_chunk")["cost"]
    assert sum(costs) == 18 and max(costs) <= 10
    assert seen.reduce("sum(loss)", by="cfg.kind.name").to_arrow().to_pydict() == {
        "cfg.kind.name": ["FANCY", "PLAIN"],
        "sum(loss)": [6, 3],
    }


def test_as_completed_follows_a_stage_and_refuses_a_blocked_one(reg):
    tops = reg.map(lambda x: {"y": 6 // x}, [1, 2, 3], name="top")
    stage = reg.map(lambda y: -y, tops.select("y"), name="below").submit()
    assert sorted((arguments["y"], value) for arguments, value in stage.as_completed()) == [(2, -2), (3, -3), (6, -6)]

    reg = Registry("reg")
    tops = reg.map(lambda x: {"y": 6 // x}, [0, 1], name="top")
    stage = reg.map(lambda y: -y, tops.select("y"), name="below").submit()
    with pytest.raises(IncompleteError, match="blocked"):
        next(stage.as_completed(default=None))


def test_stages_batches_and_programs_run_on_warm_workers(reg):
    with reg.workers(1, resources={"setup": "export WARM=10"}):
        scaled = reg.map(lambda x: {"y": x * int(os.environ["WARM"])}, [1, 2], batch=True)
        echoed = reg.map(command("echo {y} $WARM", shell=True), scaled.select("y"))
        assert list(echoed.submit().results()) == ["10 10", "20 10"]


@pytest.mark.parametrize("warm", [False, True])
def test_a_split_under_run_once_calls_nothing_twice(reg, warm):
    def call(n):
        with open("calls", "a") as file:
            file.write(f"{n:02}\n")
        while n == 0 and "19" not in Path("calls").read_text().split():  # only another worker can get there
            time.sleep(0.02)
        return n

    configure("")
    jobs = reg.map(call, range(40))
    if warm:
        with reg.workers(2):
            jobs.submit(2, run_once=True).wait(90)
    else:
        jobs.submit(2, workers=2, run_once=True).wait(90)
    assert list(jobs.results()) == list(range(40))
    assert calls() == [f"{n:02}" for n in range(40)]


def test_batches_notice_a_tracked_file(reg):
    def sizes(path):
        return [os.path.getsize(each) for each in path]

    Path("a").write_text("1")
    Path("b").write_text("22")
    assert list(reg.map(sizes, ["a", "b"], batch=True, track="path").submit().results()) == [1, 2]
    Path("b").write_text("333")
    with pytest.raises(ChangedError, match="file 'b'"):
        Registry("reg").map(sizes, ["a", "b"], batch=True, track="path")
    jobs = Registry("reg").map(sizes, ["a", "b"], batch=True, track="path", on_change="rerun")
    assert counts(jobs.status()) == {"done": 1, "new": 1}
    assert list(jobs.submit().results()) == [1, 3]


def test_a_program_takes_a_batch_as_json_and_must_print_a_list(reg):
    lists = reg.map(command("echo {}", parse="json"), range(50), batch=True)
    text = reg.map(command("printf %.1s {}"), [7], batch=True)
    reg.submit()
    assert list(lists.results()) == list(range(50))
    assert counts(text.wait()) == {"failed": 1}


@pytest.mark.parametrize("place", ["here", "s3"])
def test_all_at_once_survives_sync_clean_and_a_copy(place, request):
    def study(location):
        registry = Registry(location)
        with warnings.catch_warnings(action="default"):
            fits = registry.map(train, CONFIGS)
        doubled = registry.map(
            lambda cfg, loss: {"twice": 2 * loss}, fits.select("cfg, metrics.loss AS loss"), name="doubled", batch=True
        )
        program = command("echo {twice} >>calls; echo $(cat {path}){twice}", shell=True, parse="json")
        registry.map(program, grid(doubled.select("DISTINCT twice"), path=["prefix"]), track="path")
        query = """
            SELECT cfg.kind.name AS kind, sum(echo.result) AS total, sum(len(train.job_warnings)) AS warned
            FROM train JOIN doubled USING (cfg) JOIN echo USING (twice) GROUP BY ALL ORDER BY ALL
        """
        assert [tuple(row.values()) for row in registry.submit().reduce(query).to_pylist()] == [
            ("FANCY", 14 + 18 + 112, 1),
            ("PLAIN", 12 + 14 + 16, 1),
        ]
        return registry

    if place == "s3":
        request.getfixturevalue("s3")
    Path("prefix").write_text("1")
    registry = study(location := "s3://testbed/pairs" if place == "s3" else "reg")
    assert calls() == ["12", "2", "4", "6", "8"]
    registry.sync()
    registry.clean(0)
    registry.copy_to("copy")
    for again in (location, "copy"):
        assert study(again).verify().ok
    assert calls() == []

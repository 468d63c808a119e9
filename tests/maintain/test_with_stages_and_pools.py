"""Maintenance keeps all that format 2 added: fields, warnings, tracked files, stages, warm workers and split chunks."""

import json
import os
import shutil
import sys
import time
import warnings
from pathlib import Path

import pytest
from faults.kit import workers_end
from support import counts, files_in, run_python, until

from registry import ChangedError, Registry, RegistryError, current_job, grid, groups
from registry.maintain.inventory import inventory
from registry.store.format.documents import to_json
from registry.store.format.needed import paths_of

RELEASE = Path(__file__).parents[1] / "release"


def measure(path, cfg):
    if cfg["depth"] == 2:
        warnings.warn("deep", stacklevel=1)
    return {"size": len(Path(path).read_text()), "metrics": {"val": {"acc": cfg["depth"] / 4}}}


def define(reg, paths=("a", "b")):
    return reg.map(measure, grid(path=list(paths), cfg=[{"depth": 1}, {"depth": 2}]), track="path")


@pytest.fixture(autouse=True)
def inputs(sandbox):
    for size, name in enumerate("abc", 1):
        Path(name).write_text("x" * size)


def by_depth(reg):
    query = "sum(size), avg(metrics.val.acc), sum(len(job_warnings))"
    return [tuple(row.values()) for row in reg["measure"].reduce(query, by="cfg.depth").to_pylist()]


def named_in(value):
    """The files that some JSON names, by its shape alone."""
    if isinstance(value, dict):
        yield from [value["path"]] if "crc32" in value else (f"objects/{name}" for name in value.get("objects", ()))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from named_in(item)


def tidied_copy(reg, folder="copy"):
    """A copy, made after all the upkeep that there is. No record may forget to list a file."""
    reg.sync()
    reg.clean(older_than=0)
    snapshot, log = reg._store.snapshot(), reg._store.log
    for record in (snapshot.state, *map(log.commit_at, range(1, snapshot.state.number + 1))):
        assert set(paths_of(record)) == set(named_in(json.loads(to_json(record))))
    assert {item.path for item in inventory(snapshot)} >= set(paths_of(snapshot.state))
    reg.copy_to(folder)
    copy = Registry(folder)
    assert reg.verify().ok and copy.verify().ok
    return copy


def test_fields_warnings_and_tracked_files_outlast_upkeep(reg):
    define(reg).submit(chunks=4, workers=1).wait()
    copy = tidied_copy(reg)
    assert len(list(Path("copy").glob("results/*/*.parquet"))) == 1
    assert by_depth(reg) == by_depth(copy) == [(1, 3, 0.25, 0), (2, 3, 0.5, 2)]
    Path("b").write_text("other")
    with pytest.raises(ChangedError, match="'b'"):
        define(copy)

    next(Path("copy", item.path) for item in inventory(copy._store.snapshot()) if "input" in item.holds).unlink()
    assert "reset its jobs yourself" in str(copy.verify(repair=True))
    with pytest.raises(ChangedError, match="'b'"):  # the calls' own record of what they read is whole
        define(copy)
    Path("b").write_text("xx")
    assert counts(define(copy).status()) == {"done": 4}
    assert copy.verify().ok


def test_merge_brings_them_along_and_refuses_other_content(reg):
    define(reg).submit(chunks=1).wait()
    define(Registry("other"), "bc").submit(chunks=1).wait()
    assert reg.merge("other").jobs == 2
    assert by_depth(reg) == [(1, 6, 0.25, 0), (2, 6, 0.5, 3)]
    before = files_in("reg")
    assert reg.merge("other").jobs == 0
    assert files_in("reg") == before

    Path("c").write_text("other")
    with pytest.raises(ChangedError, match="'c'"):
        define(reg, "abc")
    define(Registry("third"), "c")
    with pytest.raises(ChangedError, match="tracked file 'c'"):
        reg.merge("third")
    assert files_in("reg") == before


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code was frozen by Python 3.11")
def test_results_of_release_one_never_pass_for_having_no_fields_or_warnings(monkeypatch):
    shutil.copytree(RELEASE / "format-1-study", ".", dirs_exist_ok=True)
    monkeypatch.setenv("STUDY_CALLS", str(Path("calls.txt").resolve()))
    reg = Registry("stored")
    first = min(reg["nested"].reduce("job_id")["job_id"])
    reg["nested"].where(f"job_id = {first}").reset()
    run_python("study.py", "stored")
    merged = Registry("merged")
    merged.merge("stored")
    for each in (reg, tidied_copy(reg), tidied_copy(merged, "merged-copy")):
        nested = each["nested"]
        assert list(nested.results()) == [{"metrics": {"loss": 0.5}}, {"metrics": {"loss": 1.0}}]
        for query in ("metrics.loss", "job_warnings"):
            with pytest.raises((RegistryError, ValueError), match="reset"):
                nested.reduce(query)
        assert sorted(each["apply"].reduce("SELECT DISTINCT opt.name AS n FROM results")["n"]) == ["ADAM", "SGD"]


def pid(x):
    return os.getpid()


def test_upkeep_between_rounds_of_warm_workers(reg):
    with reg.workers(1):
        pids = set(reg.map(pid, [0]).submit().results())
        assert counts(tidied_copy(reg).status()) == {"done": 1}
        pids |= set(reg.map(pid, [1]).submit().results())
    assert len(pids) == 1
    workers_end()
    Registry("copy").sync()
    assert counts(tidied_copy(reg).status()) == {"done": 2}
    assert [path for path in files_in("reg") if path.startswith("runs/") and "history" not in path] == []


def slow_at_first(x):
    while x == 0 and not os.path.exists("go"):
        time.sleep(0.01)
    return x


def test_upkeep_of_a_run_whose_chunks_are_split_and_joined(reg):
    jobs = reg.map(slow_at_first, range(2000)).submit(chunks=100, workers=2, flush_interval=0)
    try:
        until(lambda: jobs.status().done > 1980)
        steps = [step for run in reg._store.snapshot().runs.values() for step in run.steps.values()]
        assert any(step.offers for step in steps) and any(step.joined > 1 for step in steps)
        copy = tidied_copy(reg)
    finally:
        Path("go").touch()
    assert jobs.reduce("sum(result)").item() == 1999000
    assert copy.submit().reduce("sum(result)").item() == 1999000
    reg.sync()
    assert jobs.reduce("SELECT count(job_host) FROM jobs WHERE job_chunk = x // 20").item() == 2000


def score(x):
    return {"g": x % 2, "model": {"weight": x}}


def use(model, table):
    (current_job().dir / "mark").touch()
    return model["weight"] + len(table)


def total(group):
    return len(group)


def pipeline(reg, below):
    scores = reg.map(score, range(4))
    rows = scores.select("SELECT model FROM results WHERE x < ? ORDER BY x DESC", params=[below])
    used = reg.map(
        lambda model, k, table: use(model, table) + k[0],
        grid(rows, k=[(0,), (10,)]),
        const={"table": scores.select("g")},
        name="use",
    )
    return used, reg.map(total, groups(scores.select("g, model"), by="g"))


def test_stages_stay_whole_with_the_jobs_that_they_have_set_aside(reg):
    pipeline(reg, 4)
    reg.submit().wait()
    used, totals = pipeline(Registry("reg"), 2)
    assert sorted(used.submit().results()) == [4, 5, 14, 15]
    copy = tidied_copy(reg)
    for each, folder in ((reg, "reg"), (copy, "copy")):
        assert (each.status().waiting, counts(each.status())) == (0, {"done": 10})
        assert len(list(Path(folder).glob("dirs/*/*/mark"))) == 8
    used, totals = pipeline(copy, 4)
    started = time.time()
    assert sorted(used.submit().results()) == [4, 5, 6, 7, 14, 15, 16, 17]
    assert copy.reduce("SELECT max(epoch(job_started)) FROM jobs").item() < started
    totals.reset()
    assert list(totals.submit().results()) == [2, 2]
    plain = Registry("plain")
    with pytest.raises(RegistryError, match="'use' is a stage in"):
        plain.merge("reg")
    assert len(plain.jobs) == 0
    plain.map(abs, [1], name="use")
    with pytest.raises(RegistryError, match="'use' is a stage here"):
        reg.merge("plain")


def test_a_stage_is_mended_after_any_of_its_files_is_lost(reg):
    pipeline(reg, 4)
    reg.submit().wait()
    reg.sync()
    state = reg._store.log.read()
    for path in {path for stage in state.stages.values() for path in paths_of(stage)}:
        Path("reg", path).unlink()
    assert not reg.verify().ok
    reg.verify(repair=True)
    used, _ = pipeline(Registry("reg"), 4)
    used.reset()
    assert sorted(used.submit().results()) == [4, 5, 6, 7, 14, 15, 16, 17]
    assert reg.verify().ok


def test_a_damaged_step_costs_nothing_that_was_split_off_and_finished(reg):
    reg.map(slow_at_first, range(40)).submit(chunks=2, workers=2)
    try:
        until(lambda: reg.status().done > 30)
    finally:
        Path("go").touch()
    Registry("reg", readonly=True).wait()
    workers_end()  # a flush ends the wait before the seal
    (run,) = reg._store.snapshot().runs.values()
    own = sum(len(each.done) for each in run.steps[0].result_files)
    Path("reg/runs", run.submission.id, f"chunks/0.{run.steps[0].number}").write_bytes(b"damaged")
    fresh = Registry("reg")
    assert fresh.verify(repair=True).jobs == own < 10
    assert counts(fresh.status()) == {"done": 40 - own, "new": own}
    assert fresh.submit().reduce("sum(result)").item() == 780


def test_the_way_out_that_merge_gives_for_stages_works(reg):
    pipeline(reg, 4)
    reg.submit(workers=1).wait()
    reg.copy_to("copy")
    for name in ("use", "total"):
        Registry("copy")[name].remove()
    merged = Registry("merged")
    assert merged.merge("copy").jobs == 4
    used, _ = pipeline(merged, 2)
    assert counts(merged["score"].status()) == {"done": 4}
    assert sorted(used.submit(workers=1).results()) == [4, 5, 14, 15]


def test_a_stage_that_waits_survives_upkeep_and_its_copy_goes_on_only_when_submitted(reg):
    rows = reg.map(slow_at_first, range(3)).select("result AS x")
    below = reg.map(lambda x: -x, rows, name="below").submit(workers=1)
    try:
        copy = tidied_copy(reg)
    finally:
        Path("go").touch()
    until(lambda: not reg.status().waiting and reg.status().done == 6)  # by the steward, since nobody waits
    assert list(below.results()) == [0, -1, -2]
    assert (copy.status().waiting, counts(copy["below"].status())) == (1, {})
    assert list(copy["below"].submit(workers=1).results()) == [0, -1, -2]

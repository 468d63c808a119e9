"""A map gains an argument or is renamed, and no seed moves. `info` and `recheck` tell what is there."""

import json
import random
import shutil
from pathlib import Path

import pytest
from edits.study import called, calls, run, write
from support import ROOT, run_python

from registry import ChangedError, IncompleteError, Registry, RegistryError, grid


def draw(n, rep):
    called(n, rep)
    return random.random()


def draw_with_sd(n, rep, sd=1.0):
    called(n, rep, sd)
    return sd * random.random()


def draw_renamed(size, rep):
    return random.random()


def batchreg(*words):
    return run_python("-m", "registry", *words).stdout


def test_a_new_argument_calls_only_its_new_values_and_can_be_taken_out_again(reg):
    fresh = run(Registry("fresh").map(draw, grid(n=[5], rep=range(3)), seed=1))
    run(reg.map(draw, grid(n=[5], rep=range(2)), seed=1)), calls()
    jobs = reg.map(draw_with_sd, grid(sd=[1.0, 2.0], n=[5], rep=range(3)), seed=1, name="draw", on_change="keep")
    values = run(jobs)
    assert (values[:3], calls()) == (fresh, ["5 0 2.0", "5 1 2.0", "5 2 1.0", "5 2 2.0"])
    assert not {value / 2 for value in values[3:]} & set(fresh)
    reg.sync()
    assert jobs.reduce("count(*) AS jobs", by="sd").to_pylist() == [{"sd": 1.0, "jobs": 3}, {"sd": 2.0, "jobs": 3}]
    jobs.where("job_outdated").reset()
    assert run(jobs) == values
    assert "Seeds have stayed" in str(reg.info())
    undone = reg.map(draw_with_sd, grid(n=[5], rep=range(3)), seed=1, name="draw", on_change="rerun")
    assert (list(undone.results()), len(reg)) == (fresh, 3)


def test_old_jobs_take_the_value_that_each_was_called_with(reg):
    def f(x, sd=9):
        return x * sd

    run(reg.map(f, [1], const={"sd": 2}))
    run(reg.map(f, [1, 10], const={"sd": 3}, on_change="keep"))
    jobs = reg.map(f, {"x": [1, 10, 10], "sd": [2, 3, 2]}, on_change="keep")
    assert (jobs.status().done, run(jobs)) == (2, [2, 30, 20])


def test_a_stage_gains_an_argument(reg):
    above = reg.map(abs, [5], name="above")
    first = run(reg.map(draw, grid(above.select("result AS n"), rep=[0]), seed=1))
    rows = grid(above.select("result AS n"), rep=[0], sd=[1.0, 2.0])
    calls()
    assert run(reg.map(draw_with_sd, rows, seed=1, name="draw", on_change="keep"))[:1] == first
    assert calls() == ["5 0 2.0"]


def test_renaming_keeps_results_and_seeds_and_can_stay_in_a_script(reg):
    fresh = run(Registry("fresh").map(draw, grid(n=[5, 6], rep=range(2)), seed=1))
    jobs = reg.map(draw, grid(n=[5, 6], rep=[0]), seed=1)
    run(reg.map(lambda x: x, jobs.select("sum(n) AS x"), name="below"))
    assert json.loads(batchreg("rename", "reg", "draw", "cover", "--argument", "n=size", "--json")) == {"renamed": True}
    reg.rename("draw", "cover", arguments={"n": "size"})
    reg.rename("cover", arguments={"n": "size"})
    assert (reg.maps, reg["cover"].reduce("sum(size)").item()) == (["cover", "below"], 11)
    with pytest.raises(IncompleteError, match="renamed"):
        reg["below"].reduce()
    reg["cover"].where("size = 5").reset()
    assert run(reg["cover"]) == fresh[::2]
    jobs = reg.map(draw_renamed, grid(size=[5, 6], rep=range(2)), seed=1, name="cover", on_change="keep")
    assert (jobs.status().done, run(jobs)) == (2, fresh)
    assert run(reg.map(lambda x: x, jobs.select("sum(size) AS x"), name="below", on_change="keep")) == [22]


def test_jobs_that_are_queued_run_through_a_rename_and_a_new_argument(reg):
    fresh = run(Registry("fresh").map(draw, grid(n=[5], rep=[0, 1]), seed=1))
    reg.map(draw, grid(n=[5], rep=[0, 1]), seed=1).submit(workers=0)
    reg.rename("draw", arguments={"n": "size"})
    jobs = reg.map(lambda size, rep, n=7: 0, grid(size=[5], rep=[0, 1], n=[7]), seed=1, name="draw", on_change="keep")
    batchreg("work", "reg", "--processes", "1")
    assert list(jobs.results()) == fresh
    assert jobs.reduce("DISTINCT size, n").to_pylist() == [{"size": 5, "n": 7}]


def test_a_bad_request_changes_nothing(reg):
    reg.map(draw, grid(n=[5], rep=[0])), reg.map(abs, [1])
    before = reg._store.log.read().number
    with pytest.raises(ChangedError, match="Give the function a default"):
        reg.map(lambda n, rep, sd: 0, grid(n=[5], rep=[0], sd=[1]), name="draw", on_change="keep")
    for to, arguments, words in [
        ("abs", None, "There is a map 'abs' already"),
        (None, {"n": "rep"}, "has an argument 'rep' already"),
        (None, {"n": "rep", "rep": "n"}, "both an old name and a new one"),
        (None, {"nn": "size"}, "Did you mean 'n'"),
        (None, {"n": "result"}, "can't be named"),
    ]:
        with pytest.raises(ValueError, match=words):
            reg.rename("draw", to, arguments=arguments)
    assert reg._store.log.read().number == before


@pytest.mark.parametrize("study", ["format-1-study", "format-2-study"])
def test_the_maps_of_earlier_formats_can_be_renamed_and_described(study):
    shutil.copytree(next((ROOT / "tests/release" / study).rglob("registry.json")).parent, "old")
    reg = Registry("old")
    state = reg._store.log.read()
    map_ = next(each for each in state.maps.values() if each.name not in state.stages)
    query = 'SELECT job_id, "{}" AS value FROM results ORDER BY job_id'
    before = reg[map_.name].reduce(query.format(map_.arguments[0]), partial=True).to_pylist()
    reg.rename(map_.name, "anew", arguments={map_.arguments[0]: "first"})
    assert before and reg["anew"].reduce(query.format("first"), partial=True).to_pylist() == before
    assert "argument first" in batchreg("info", "old") and reg.verify().ok


def test_info_tells_what_results_were_made_from_and_recheck_what_no_record_can(reg):
    import numpy as np

    def fit(n, method, shift):
        outside = Path("drift").exists() and n == 2
        return {"value": np.float64(n + shift + int(Path("data.txt").read_text())), "drift": outside}

    write("data.txt", 1)
    jobs = reg.map(fit, grid(n=[1, 2], method=["a", "b"]), const={"shift": 3})
    run(jobs)
    assert jobs.sample(1, by="method").recheck()["method"] in (["a", "b"], ["b", "a"])
    Path("drift").touch()
    assert jobs.recheck()["same"] == [True, True, False, False]
    write("data.txt", 2)
    (facts,) = json.loads(batchreg("info", "reg", "--json", "--source"))
    (version,) = facts["versions"]
    assert (facts["arguments"]["n"]["values"], facts["const"]) == (["1", "2"], {"shift": "3"})
    assert (facts["result_columns"], version["libraries"]["numpy"]["version"]) == (["value", "drift"], np.__version__)
    assert version["used"] == [{"kind": "file", "name": "data.txt", "differs": True}]
    assert "def fit(n, method, shift)" in "".join(version["source"].values())
    for fn, options, words in [(abs, {"run_once": True}, "run_once"), (lambda x: write("out", x), {}, "wrote 'out'")]:
        run(jobs := reg.map(fn, [1]), **options)
        with pytest.raises(RegistryError, match=words):
            jobs.recheck()

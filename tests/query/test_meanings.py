"""Queries whose names, or whose jobs, could be taken for others."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from registry import IncompleteError, RegistryError, grid


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize("is_synced", [False, True])
def test_removing_a_job_with_a_long_argument_leaves_the_others_arguments(reg, is_synced):
    def size(text):
        return len(str(text)) // (text != "fails")

    reg.map(size, ["early", None]).submit(workers=1).wait()
    reg.map(size, ["a", 7, "fails"])
    long = reg.map(size, ["x" * 1000])
    reg.submit(workers=1).wait()
    if is_synced:
        reg.sync()
    long.remove()
    assert reg.reduce("text", partial=True)["text"] == ["early", None, "a", "7"]
    assert reg.reduce("SELECT text FROM jobs ORDER BY job_id")["text"] == ["early", None, "a", "7", "fails"]
    assert list(reg.where("text = 'a' AND job_seconds >= 0").results()) == [1]


def test_a_name_for_two_values_is_refused(reg, tmp_path):
    def clean(sample, value):
        return {"sample": sample, "value": abs(value)}

    jobs = reg.map(clean, {"sample": ["a", "b"], "value": [1, -2]})
    assert len(jobs.where("argument_value < 0")) == 1
    frames = reg.map(lambda n: pd.DataFrame({"n": [n, 5]}), [1], name="frames")
    jobs.submit(workers=1, cost="abs(value)").wait()
    with pytest.raises(RegistryError, match="result_n or argument_n"):
        frames.submit(workers=1).reduce("sum(n)")
    for use in (
        lambda: jobs.reduce("sum(value)"),
        lambda: jobs.reduce("count(*)", by="VALUE"),
        lambda: reg.reduce("SELECT sample FROM (FROM clean) ORDER BY value"),
        lambda: jobs.where("value > 0"),
        lambda: jobs.export(tmp_path / "out.csv", "value"),
        lambda: reg.map(lambda **row: 0, jobs.select(), name="all").submit(unattended=False).results(),
    ):
        with pytest.raises(RegistryError, match=r"differ in job 1.*result_value or argument_value"):
            use()
    assert jobs.reduce("sample, argument_value, result_value AS value").to_pylist()[1] == {
        "sample": "b",
        "argument_value": -2,
        "value": 2,
    }
    assert jobs.reduce("SELECT result_value AS value FROM results ORDER BY value DESC")["value"] == [2, 1]
    assert jobs.reduce("FROM results WHERE argument_value < 0").columns == jobs.reduce().columns
    assert jobs.reduce("SELECT sum(value) FROM jobs").item() == -1
    assert jobs.where("sample = 'a'").reduce("value").item() == 1
    stage = reg.map(lambda value: value, jobs.select("result_value AS value"), name="next")
    assert list(stage.submit(workers=1, unattended=False).results()) == [1, 2]


def test_an_argument_that_is_returned_keeps_its_name(reg):
    objects = [{"x": 1}, Point(2), np.eye(2), None]
    arguments = grid(cfg=objects, n=[1], path=[Path("a")], v=[(1, 2)], f=[float("nan")])
    jobs = reg.map(lambda **row: {**row, "n": 1.0, "v": [1, 2]}, arguments, name="echo").submit(workers=1)
    counted = jobs.reduce(
        "count(cfg) AS cfg, sum(cfg.x) AS x, sum(n) AS n, min(path) AS path, count(v) + count(f) AS k"
    )
    assert counted.to_pylist() == [{"cfg": 3, "x": 3, "n": 4, "path": "a", "k": 8}]
    assert jobs.reduce("count(*) AS k", by="argument_cfg.x")["k"] == [1, 1, 2]


def test_jobs_chosen_by_missing_results_answer_only_in_part(reg, tmp_path):
    def fit(gene):
        return {"mean": gene}

    with pytest.warns(UserWarning, match="no job is done"):
        too_early = reg.map(fit, range(4)).where("mean > ?", [1])
    reg.submit(workers=1).wait()
    fits = reg.map(fit, range(6))
    early = fits.where("mean > ? AND gene <> ?", [1, 5])
    assert fits.where("mean > ? AND gene < 4", [1]).reduce("count(*)").item() == 2
    assert fits.where("job_state = 'done' AND mean > 1").reduce("count(*)").item() == 2
    others = [fits.where("mean IS NULL"), fits.where("gene > (SELECT avg(mean) FROM results)")]
    reg.submit(workers=1).wait()
    for jobs in (too_early, early, early.where("gene > 2"), early.sample(1), *others):
        for use in (jobs.reduce, jobs.select, jobs.results, jobs.as_completed().__next__):
            with pytest.raises(IncompleteError, match=r"where\(.*reads results"):
                use()
    with pytest.raises(IncompleteError, match="1 job that it had to judge"):
        early.export(tmp_path / "out.csv")
    assert early.reduce("gene", partial=True)["gene"] == [2, 3]
    assert list(early.results(default=None)) == [{"mean": 2}, {"mean": 3}]
    stage = reg.map(lambda gene: gene, early.select("gene", partial=True), name="check")
    assert list(stage.submit(workers=1, unattended=False).results()) == [2, 3]
    assert fits.where("mean > 1").reduce("count(*)").item() == 4
    early.reset()
    assert fits.status().new == 2


def test_a_number_matches_no_text(reg):
    values = [7, "007", "7e0", "7.0", "abc", 2.5, "true", None]
    jobs = reg.map(lambda x, cfg: repr(x), {"x": values, "cfg": [{"x": x} for x in values]}, name="f")
    jobs.submit(workers=1).wait()
    for x in ("x", "cfg.x"):
        tests = [f"{x} = 7", f"7.0 = {x}", f"{x} IN (7, 8)", f"{x} = $seven", f"{x} = 3 + 4", f"{x} = job_id + 7"]
        answer = jobs.reduce(
            f"[{', '.join(tests)}] AS equal, {x} <> 7 AS other, {x} = true AS yes", params={"seven": 7}
        )
        assert answer["equal"] == [[True] * 6, *[[False] * 6] * 6, [None] * 6]
        assert answer["other"] == [False, *[True] * 6, None]
        assert answer["yes"] == [*[False] * 7, None]
        assert list(jobs.where(f"{x} = '007'").results()) == ["'007'"]
        inner = f"SELECT result FROM (SELECT {x} AS v, result FROM results) WHERE v = 7"
        assert jobs.reduce(inner)["result"] == ["7"]
    joined = jobs.reduce("SELECT result FROM results JOIN (VALUES (7), (8)) AS wanted(x) USING (x)")
    assert joined["result"] == ["7"]

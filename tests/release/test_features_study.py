"""A study that uses each feature of the format, with its script. Neither they nor these values change."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from stages.steps import calls
from support import counts, files_in, run_python

from registry import ChangedError, Registry

frozen_here = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code was frozen by Python 3.11")

QUICK = [(0, 0, 16_668_333), (1, 16_661_667, 16_661_667), (2, 33_330_000, 16_665_000)]
ANSWERS = {
    "draw": [10.617965, 10.506522, 20.893287, 21.919698],
    "scaled": [0, 2, 4],
    "convert": [4, 5],
    "unboxed": ["ba"],
    "ask": [16, 16],
    "quick": [dict(zip(("level", "total", "i"), row, strict=True)) for row in QUICK],
}


@pytest.fixture(autouse=True)
def study(sandbox, monkeypatch):
    shutil.copytree(Path(__file__).with_name("features-study"), ".", dirs_exist_ok=True)
    monkeypatch.setenv("STUDY_ARM", "control")
    monkeypatch.setenv("STUDY_API_KEY", "made-up-key-0123")


def run_study(location):
    assert json.loads(run_python("study.py", location).stdout) == ANSWERS
    return calls()


def test_it_holds_each_feature():
    commits = [json.loads(path.read_text())["body"] for path in Path("stored/log").glob("*[0-9].json")]
    features = {name for commit in commits for name in commit.get("features", ())}
    assert features == {"secrets", "launching", "edits", "waiting", "lean"}
    assert {"shelved", "shape", "aside", "origins", "tells_order"} <= {key for commit in commits for key in commit}
    result_files = [each for commit in commits for each in commit.get("pieces", ())]
    assert all(any(each[key] for each in result_files) for key in ("has_runs", "stretches", "spent"))
    assert {"job_sources", "r--order"} <= {name for each in result_files for name in each["columns"]}


def test_it_opens_whole_and_unchanged():
    before, reg = files_in("stored"), Registry("stored")
    assert counts(reg.status()) == {"done": 10_013, "queued": 2}
    assert reg["quick"].reduce("sum(result) AS total, sum(i) AS i", by="level").to_pylist() == ANSWERS["quick"]
    assert reg["quick"].reduce("SELECT count(job_seconds) FROM jobs").item() == 10_000
    outdated = reg["draw"].reduce("SELECT size, sd FROM jobs WHERE job_outdated ORDER BY 1")
    assert outdated.to_pylist() == [{"size": 10, "sd": 1}, {"size": 20, "sd": 1}]
    assert reg["ask"].reduce("sum(job_spent.tokens)").item() == 8
    assert all(name in str(reg["convert"].info()) for name in ("data/b.txt", "out/a.txt", "STUDY_ARM"))
    assert reg.verify().ok
    assert files_in("stored") == before


@frozen_here
def test_its_script_recomputes_nothing_also_after_upkeep():
    assert run_study("stored") == {}
    reg = Registry("stored")
    reg.sync(), reg.clean(older_than=0), reg.copy_to("copy")
    assert run_study("copy") == {}


@frozen_here
def test_its_sources_and_what_is_set_aside_still_count():
    script = Path("study.py").read_text()
    Path("study.py").write_text(script.replace('const={"scale": 2})', 'const={"scale": 1}, on_change="rerun")'))
    assert (json.loads(run_python("study.py", "stored").stdout)["scaled"], calls()) == ([0, 1, 2], {})
    Path("data/b.txt").write_text("20")
    refusal = run_python("study.py", "stored", check=False).stderr
    assert f"{ChangedError.__name__}: Map 'convert' has 1 job" in refusal and "data/b.txt" in refusal


@frozen_here
def test_its_frozen_code_draws_and_answers_as_before_without_the_script():
    Path("study.py").unlink()
    reg = Registry("stored")
    reg.jobs.reset()
    assert counts(reg.submit(workers=1).wait()) == {"done": 10_015}
    assert sorted(round(each, 6) for each in reg["draw"].results()) == sorted(ANSWERS["draw"])
    assert [list(reg[name].results()) for name in ("ask", "convert", "later")] == [[16, 16], [4, 5], [0, -1]]

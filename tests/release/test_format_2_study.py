"""A study that uses all that format 2 added, with its script. Neither they nor these values change."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from stages.steps import calls
from support import counts, files_in, run_python

from registry import IncompleteError, Registry

frozen_here = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code was frozen by Python 3.11")

ANSWERS = {
    "older": [[0.5, 1], [0.25, 2]],
    "train": [[1, 1.75, 0], [2, 3.5, 2], [3, 5.25, 0]],
    "opt": [["ADAM", 3], ["SGD", 3]],
    "size": [4, 12],
    "echo": [["a b", 3], ["$HOME", 5]],
    "short": 780,
    "warm": [1, 2],
    "apply": [7, 8, 16, 26],
    "total": [[1, 15], [10, 42]],
    "mixed": [["scale", "str"], ["0.1", "float"], [None, "NoneType"]],
    "scale": 22.5,
    "fragile": [0, 1],
    "after": [0, 10, 20, 30, 40, 50, 60, 70],
    "stood in": [8, 8, 25, 1, 10],
}
UNFINISHED = {"mixed": 1, "scale": 2, "fragile": 1, "slow": 1, "after": 8}
STAGES = ("after", "total", "apply")


@pytest.fixture(autouse=True)
def study(sandbox, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-2-study"), ".", dirs_exist_ok=True)
    monkeypatch.setenv("STUDY_CALLS", str(Path("calls.txt").resolve()))


def run_study(location):
    """Returns the calls that it took."""
    done = run_python("study.py", location)
    assert json.loads(done.stdout) == ANSWERS
    return calls()


def keys_in_use(value):
    if isinstance(value, dict):
        yield from (f"kind {value['kind']}",) if "kind" in value else ()
        yield from (key for key, item in value.items() if item and (key, item) != ("joined", 1))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from keys_in_use(item)


def test_it_holds_all_that_format_2_added():
    paths = [*Path("stored/log").iterdir(), *Path("stored/runs").glob("*/chunks/*[0-9]")]
    found = {key for path in paths for key in keys_in_use(json.loads(path.read_text()))}
    assert {f"kind {kind}" for kind in ("upgrade", "stage", "rows", "hold", "steward")} <= found
    assert {"description", "tracked", "batch", "const", "group_by", "aside", "pool", "offers", "joined"} <= found


def test_it_opens_whole_and_unchanged():
    before = files_in("stored")
    reg = Registry("stored")
    status = reg.status()
    assert (status.done, status.new, status.failed, status.total, status.waiting) == (83, 3, 1, 88, 1)
    accuracy = reg["train"].reduce("sum(metrics.val.acc) AS acc, sum(len(job_warnings)) AS warned", by="cfg.depth")
    assert [list(row.values()) for row in accuracy.to_pylist()] == ANSWERS["train"]
    assert reg["older"].reduce("obj.lr AS lr")["lr"] == [0.5, 0.25]
    assert reg.reduce("SELECT sum(result) FROM apply").item() == sum(ANSWERS["apply"])
    assert reg["slow"].reduce("sum(line.slope)", partial=True).item() == 26
    assert reg["fragile"].errors()["job_error"] == ["KeyError: 'not now'"]
    with pytest.raises(IncompleteError, match="after"):
        len(reg["after"])
    assert reg.verify().ok
    assert files_in("stored") == before


@frozen_here
def test_its_frozen_code_finishes_it_without_the_script():
    Path("study.py").unlink()
    reg = Registry("stored")
    reg.wait()
    status = reg.submit().wait()
    assert (counts(status), status.waiting) == ({"done": 96}, 0)
    assert calls() == UNFINISHED
    assert sorted(reg["after"].results()) == ANSWERS["after"]

    reg.jobs.reset()
    assert counts(reg.submit().wait()) == {"done": 96}
    assert sum(calls().values()) == 94  # `older` notes none
    assert sorted(reg["apply"].results()) == ANSWERS["apply"]


@frozen_here
def test_its_script_finishes_it_and_then_recomputes_nothing():
    assert run_study("stored") == UNFINISHED
    assert run_study("stored") == {}

    # The rows that were set aside come back done; only the groups that they join have changed.
    definitions = Path("study.py").read_text().partition('if __name__ == "__main__"')[0]
    Path("study.py").write_text(f"{definitions}reg = Registry('stored'); pipeline(reg, reg['train'], 3)")
    run_python("study.py")
    assert calls() == {"total": 2}
    assert sorted(Registry("stored")["apply"].results()) == [7, 8, 9, 16, 26, 36]


def tidy(reg):
    reg.sync()
    reg.clean(older_than=0)
    assert reg.verify().ok


@frozen_here
def test_it_is_the_same_after_sync_clean_copy_and_merge():
    tidy(Registry("stored"))
    Registry("stored").copy_to("copy")
    assert run_study("copy") == UNFINISHED
    copy = Registry("copy")
    for name in STAGES:  # which merge refuses
        copy[name].remove()
    Registry("merged").merge("copy")
    tidy(Registry("merged"))
    assert run_study("merged") == {"apply": 4, "total": 2, "after": 8}


def test_the_same_study_on_s3(s3, tmp_path):
    url = f"{s3.env['TB_S3_URL']}/{tmp_path.name}"
    assert sum(run_study(url).values()) == 94
    tidy(Registry(url))
    assert run_study(url) == {}
    Registry(url).copy_to("copy")
    assert run_study("copy") == {}

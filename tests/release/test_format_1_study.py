"""A whole study in format 1, with its script. Neither they nor these values change."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import counts, files_in, run_python, run_script

from registry import Registry

frozen_here = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code was frozen by Python 3.11")


@pytest.fixture(autouse=True)
def study(sandbox, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1-study"), ".", dirs_exist_ok=True)
    monkeypatch.setenv("STUDY_CALLS", str(Path("calls.txt").resolve()))
    Path("calls.txt").touch()


def calls():
    return Counter(Path("calls.txt").read_text().split())


def check_objects():
    """From a script that has none of the study's own classes and functions."""
    printed = run_script("""
        import json
        from registry import Registry
        reg = Registry("stored")
        built = [
            [row["model"].predict(2), row["opt"].name, row["fn"](3), row["closure"](10), repr(row["config"])]
            for row in reg["build"].results()
        ]
        print(json.dumps([built, [line.predict(1) for line in reg["slow"].results(default=None) if line]]))
    """)
    built, lines = json.loads(printed)
    assert built == [
        [102, "ADAM", 1.5, 11, "Config(depth=1, rates=(0.1,))"],
        [104, "ADAM", 1.5, 12, "Config(depth=2, rates=(0.1, 0.2))"],
    ]
    return lines


def check_plain_values(reg):
    assert list(reg["whoami"].results()) == [{"id": 0, "attempt": 1, "x2": 10}, {"id": 1, "attempt": 1, "x2": 20}]
    applied = [f"{value} {opt} cos" for value in (3.0, 18, 7, 64, 6) for opt in ("SGD", "ADAM")]
    assert list(reg["apply"].results()) == applied
    axes = [["Grid", "grid", "4"], ["Rows", "rows", "4"], ["Groups", "groups", "4"]]
    assert list(reg["count_axes"].results()) == axes
    assert list(reg["nested"].results()) == [{"metrics": {"loss": 0.5}}, {"metrics": {"loss": 1.0}}]
    assert reg["total"].reduce("g, result").to_pylist() == [{"g": "a", "result": 5}, {"g": "b", "result": 2}]


def test_it_opens_whole_and_unchanged():
    before = files_in("stored")
    reg = Registry("stored")
    assert counts(reg.status()) == {"new": 2, "done": 28, "lost": 3}
    check_plain_values(reg)
    assert reg.verify().ok
    assert files_in("stored") == before


@frozen_here
def test_its_objects_load_without_the_script():
    assert check_objects() == [100, 101, 102]


@frozen_here
def test_its_frozen_code_finishes_it_without_the_script():
    Path("study.py").unlink()
    reg = Registry("stored")
    assert counts(reg.submit().wait()) == {"done": 33}
    assert calls() == {"again": 2, "slow": 3}
    assert list(reg["again"].results()) == [113, 116]
    assert check_objects() == [100, 101, 102, 103, 104, 105]


@frozen_here
def test_its_script_finishes_it_and_then_recomputes_nothing():
    for _ in range(2):
        assert run_python("study.py", "stored").stderr == ""
        assert calls() == {"again": 2, "slow": 3}
    reg = Registry("stored")
    assert counts(reg.status()) == {"done": 33}
    check_plain_values(reg)


@frozen_here
def test_its_jobs_give_the_same_values_again():
    reg = Registry("stored")
    draws = list(reg["draw"].results())
    assert len({draw for draw, _ in draws}) == 4
    reg.jobs.reset()
    run_python("study.py", "stored")
    assert sum(calls().values()) == 33
    assert list(reg["draw"].results()) == draws
    check_plain_values(reg)

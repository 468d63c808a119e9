import os
from pathlib import Path

from support import files_in

from registry import Registry


def total(path):
    return Registry(path).reduce("sum(result)", partial=True).item()


def test_sync_and_clean_leave_fewer_files_and_the_same_answers(batchreg, study):
    before = files_in("study")
    batchreg("sync", "study", "--dry-run")
    assert files_in("study") == before
    assert batchreg.json("sync", "study")["files"] == 3
    synced = files_in("study")
    assert batchreg.json("clean", "study")["files"] == 0
    assert batchreg.json("clean", "study", "--older-than", 0, "--dry-run")["files"] > 3
    assert files_in("study") == synced
    assert batchreg("clean", "study", "--older-than", 0).stdout
    assert len(files_in("study")) < len(before)
    assert total("study") == 31
    assert batchreg("log", "study", 10).stdout == "fitting 5 by lasso\n"
    assert batchreg("log", "study", "--worker", "all").stdout.endswith("ready\n")
    batchreg("report", "study", "out.html")
    assert "3 attempts at chunks" in Path("out.html").read_text()


def test_verify_exits_with_1_while_there_is_damage(batchreg, study):
    assert batchreg.json("verify", "study")["damaged"] == []
    (victim,) = Path("study").glob("runs/*/data/0.*.parquet")
    victim.write_bytes(victim.read_bytes()[:-10])
    assert victim.name in batchreg("verify", "study", code=1).stdout
    batchreg("verify", "study", "--repair", "--dry-run", code=1)
    assert batchreg.json("verify", "study", "--repair")["jobs"] == 4
    assert batchreg.counts("study") == {"total": 12, "new": 4, "done": 6, "failed": 2}


def test_copy_and_merge(batchreg, study):
    batchreg("copy", "study", "copy", "--dry-run")
    assert not os.path.exists("copy")
    batchreg("copy", "study", "copy")
    assert total("copy") == 31
    batchreg("reset", "copy", "--where", "n <= 2", "--yes")
    assert "There is no registry" in batchreg.refusal("merge", "copy", "study", "stuyd", code=1)
    batchreg("merge", "copy", "study", "--dry-run")
    assert total("copy") == 25
    assert [summary["jobs"] for summary in batchreg.json("merge", "copy", "study", "study")] == [4, 0]
    assert total("copy") == 31

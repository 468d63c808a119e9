import os
import random
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pytest
from support import configure, counts, files_in, until

from registry import ChangedError, Registry, RegistryError, current_job, grid, groups


def draw(a, b):
    if b == 13:
        raise ValueError("unlucky")
    return {"u": random.random(), "mark": os.urandom(4)}


def gated(x, gate):
    # Each call is slow enough to be a burst of its own, and the last before the gate to be handed over.
    time.sleep(0.06 if x == 24 else 0.001)
    while x >= 25 and not os.path.exists(gate):
        time.sleep(0.01)
    return x


def summed(reg):
    return reg.reduce("sum(result)").item()


def test_a_later_copy_sends_only_what_is_new(reg):
    reg.map(abs, range(100)).submit(chunks=10).wait()
    reg.copy_to("copy")
    stamps = {path: Path("copy", path).stat().st_ino for path in files_in("copy")}
    assert reg.copy_to("copy").files == 0
    reg.map(abs, range(110)).submit(chunks=1).wait()
    assert reg.copy_to("copy").files <= 6
    assert {path: Path("copy", path).stat().st_ino for path in stamps} == stamps
    assert summed(Registry("copy")) == sum(range(110))
    assert Registry("copy").verify().ok


def test_a_copy_with_work_of_its_own_is_refused_but_housekeeping_is_no_work(reg):
    reg.map(abs, range(10)).submit(chunks=2).wait()
    reg.copy_to("copy")
    Registry("copy").sync()
    Registry("copy").clean(older_than=0)
    reg.map(abs, range(20)).submit().wait()
    reg.copy_to("copy")
    assert summed(Registry("copy")) == 190

    Registry("copy").map(abs, [1000])
    before = files_in("copy")
    with pytest.raises(RegistryError, match=r"work of its own.*merge"):
        reg.copy_to("copy")
    assert files_in("copy") == before


def test_wrong_destinations_are_refused(reg):
    Registry("other")
    Path("full").mkdir()
    Path("full/mine").touch()
    for dest, message in (
        ("other", "another registry"),
        ("full", "not empty"),
        ("reg/inner", "inside"),
        ("reg", "itself"),
    ):
        with pytest.raises((RegistryError, ValueError), match=message):
            reg.copy_to(dest)


def test_job_folders_are_copied(reg):
    reg.map(lambda x: (current_job().dir / "plot").write_text("x"), [0], name="plots").submit().wait()
    reg.copy_to("copy")
    assert Path("copy/dirs/0/0.0/plot").read_text() == "x"


@pytest.mark.parametrize("copy", [Registry.copy_to, lambda reg, dest: shutil.copytree("reg", dest)], ids=["ours", "cp"])
def test_a_live_registry_is_copied_resumed_and_merged_back(reg, tmp_path, copy):
    configure("lost_after = 3")
    gate = tmp_path / "gate"
    reg.map(gated, range(100), const={"gate": str(gate)}).submit(chunks=5, workers=1, flush_interval=0.1)
    until(lambda: reg.status().done == 25)
    until(lambda: _copied(copy, reg))
    assert Registry("copy", readonly=True).reduce("count(*)", partial=True).item() == 25
    resumed = Registry("copy")
    resumed.cancel()
    assert (reg.status().running, reg.status().queued) == (1, 74), (
        "the copy's cancel must not reach the original's workers"
    )
    reg.cancel()
    gate.touch()
    assert summed(resumed.submit()) == 4950
    assert (reg.merge("copy").jobs, reg.merge("copy").jobs) == (75, 0)
    assert list(reg.results()) == list(range(100))


def _copied(copy, reg):
    try:
        copy(reg, "copy")
    except shutil.Error:  # a heartbeat's draft went away
        shutil.rmtree("copy")
        return False
    return True


def test_a_copy_can_be_resumed_at_once(reg, tmp_path):
    gate = tmp_path / "gate"
    reg.map(gated, range(100), const={"gate": str(gate)}).submit(chunks=4, workers=1)
    until(lambda: reg.status().done == 25)
    reg.copy_to("copy")
    gate.touch()
    assert summed(Registry("copy").submit()) == summed(reg) == 4950


def test_merge_matches_by_identity_and_keeps_its_own_results(reg):
    other = Registry("other")
    reg.map(draw, grid(a=["x", "y"], b=range(10)), seed=1).where("b < 5").submit().wait()
    other.map(abs, [-1, -1]).submit().wait()
    other.map(draw, grid(b=range(14, -1, -1), a=["y", "z"]), seed=1).submit(chunks=4).wait()
    other.where("a = 'z' AND b = 2").remove()
    own = reg.reduce("SELECT a, b, mark FROM results ORDER BY ALL", partial=True).to_pylist()

    reg.merge("other")
    assert counts(reg["draw"].status()) == {"new": 5, "done": 10 + 9 + 13, "failed": 2}
    assert list(reg["abs"].results()) == [1, 1]
    assert reg.where("a < 'z' AND b < 5").reduce("SELECT a, b, mark FROM results ORDER BY ALL").to_pylist() == own
    before = files_in("reg")
    reg.merge(other)
    assert files_in("reg") == before

    shutil.rmtree("other")
    reg.submit().wait()
    fresh = Registry("fresh").map(draw, reg["draw"].reduce("SELECT a, b FROM jobs"), seed=1).submit()
    fresh.wait()
    question = "SELECT a, b, u FROM results ORDER BY ALL"
    assert reg["draw"].reduce(question, partial=True).to_pylist() == fresh.reduce(question, partial=True).to_pylist()
    assert reg.verify().ok


def test_merge_refuses_other_code_and_changes_nothing(reg):
    reg.map(lambda x: x, [1], name="f")
    other = Registry("other")
    other.map(abs, [1])
    other.map(lambda x: -x, [2], name="f")
    with pytest.raises(ChangedError, match="'f' is not the same"):
        reg.merge("other")
    with pytest.raises(RegistryError, match="no registry"):
        reg.merge("typo")
    assert (len(reg), os.path.exists("typo")) == (1, False)


def test_merge_brings_the_rows_of_groups(reg):
    reg.map(len, groups(pa.table({"g": [1, 2, 2]}), by="g"))
    Registry("other").map(len, groups(pa.table({"g": [3, 2, 2, 3, 3]}), by="g"))
    Registry("odd").map(len, groups(pa.table({"g": [2]}), by="g"))
    reg.merge("other")
    with pytest.raises(ChangedError, match="other rows"):
        reg.merge("odd")
    shutil.rmtree("other")
    assert reg.submit().reduce("SELECT result FROM results ORDER BY g")["result"] == [1, 2, 3]


def test_from_folder_to_sftp_to_s3_and_back(reg, sshd, s3, tmp_path):
    reg.map(gated, list(range(100)), const={"gate": str(tmp_path / "gate")}).submit(
        chunks=10, workers=1, flush_interval=0.1
    )
    until(lambda: reg.status().done == 25)
    key = {"key_filename": sshd.env["TB_SSH_KEY"], "look_for_keys": False, "allow_agent": False}
    sftp, bucket = f"{sshd.env['TB_SFTP_URL']}/{tmp_path.name}", f"{s3.env['TB_S3_URL']}/{tmp_path.name}"
    for done in (25, 100):
        reg.copy_to(sftp, storage_options=key)
        far = Registry(sftp, storage_options=key)
        far.copy_to(bucket)
        Registry(bucket).copy_to("laptop")
        for each in (far, Registry(bucket), Registry("laptop")):
            assert each.reduce("sum(result)", partial=True).item() == sum(range(done))
            assert each.verify().ok
        (tmp_path / "gate").touch()
        reg.wait()
    with pytest.raises(RegistryError, match="only be read"):
        far.map(abs, [1])
    remote = Registry(bucket)
    remote.sync()
    remote.clean(older_than=0)
    assert summed(remote) == 4950


def test_a_copy_in_the_wrong_direction_is_refused(reg, tmp_path):
    reg.map(gated, range(30), const={"gate": str(tmp_path / "gate")}).submit(chunks=1)
    reg.copy_to("copy")
    for finish in (lambda: None, (tmp_path / "gate").touch, reg.wait, reg.sync, lambda: reg.clean(0)):
        finish()
        with pytest.raises(RegistryError, match="work of its own"):
            Registry("copy").copy_to("reg")
    assert summed(reg) == sum(range(30))


@pytest.mark.parametrize("look", [len, lambda reg: len(reg["abs"]), lambda reg: len(list(reg.results()))])
def test_the_commits_of_a_longer_log_are_never_added_to_the_state_of_the_old_one(reg, look):
    reg.map(abs, range(10)).submit(chunks=1).wait()
    reg.copy_to("copy")
    copy = Registry("copy")
    copy.sync()
    reg.map(abs, range(20)).submit(chunks=1).wait()
    reg.copy_to("copy")
    assert look(copy) == 20


def test_an_open_registry_notices_that_its_log_was_replaced(reg):
    reg.map(abs, range(10)).submit().wait()
    reg.copy_to("copy")
    copy = Registry("copy")
    copy.sync()
    reg.map(abs, range(20)).submit().wait()
    reg.copy_to(copy)
    assert summed(copy) == 190
    shutil.rmtree("copy")
    Registry("copy")
    copy.map(abs, [1])
    assert len(Registry("copy")) == 1


def test_a_repaired_copy_gets_its_damaged_files_again(reg):
    reg.map(abs, range(10)).submit(chunks=1).wait()
    reg.copy_to("copy")
    (path,) = Path("copy").glob("runs/*/data/*")
    path.write_bytes(bytes(path.stat().st_size))
    Registry("copy").verify(repair=True)
    reg.copy_to("copy")
    assert summed(Registry("copy")) == 45


def test_merge_refuses_results_that_were_kept_from_other_code(reg):
    other = Registry("other")
    other.map(lambda x: x, [1], name="f").submit().wait()
    for each in (other, reg):
        each.map(lambda x: 100 * x, [1], name="f", on_change="keep")
    with pytest.raises(ChangedError, match="never ran"):
        reg.merge(other)


def test_a_job_that_has_rewritten_its_file_is_copied_again_whatever_the_clocks_say(reg):
    def save(x):
        path = current_job().dir / "state"
        is_first = not path.exists()
        path.write_text("old" if is_first else "new")
        os.utime(path, (1e9, 1e9))
        assert not is_first

    for _ in range(2):
        reg.map(save, [1]).submit().wait()
        reg.copy_to("copy")
    assert [path.read_text() for path in Path("copy/dirs").rglob("state")] == ["new"]

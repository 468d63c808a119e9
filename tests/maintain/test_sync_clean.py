import os
import threading
import time
from pathlib import Path

import pytest
from faults.kit import workers_end
from support import ROOT, counts, files_in, run_python, until

from registry import Registry, RegistryError, current_job


def noisy(x):
    if x % 100 == 7:
        print("about to fail", x)
        raise ValueError(x)
    return {"double": 2 * x}


def gated(x, gate):
    while x >= 50 and not os.path.exists(gate):
        time.sleep(0.01)
    return x


def age(folder, seconds):
    for path in Path(folder).rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_finished_registry_becomes_a_few_files_and_says_the_same(reg):
    reg.map(noisy, range(3000)).submit(chunks=300, cost="1", workers=1).wait()  # so that none is joined or split
    workers_end()  # a last heartbeat may still be a draft
    questions = ["FROM jobs ORDER BY job_id", "FROM results ORDER BY job_id"]
    before = [reg.reduce(question, partial=True).to_pylist() for question in questions]
    many = files_in("reg")
    assert len(many) <= 4 * 300

    assert (reg.sync().files, set(many) - set(files_in("reg"))) == (300, set())
    assert reg.clean(older_than=0).files >= 900
    assert len(files_in("reg")) <= 30

    fresh = Registry("reg", readonly=True)
    assert [fresh.reduce(question, partial=True).to_pylist() for question in questions] == before
    assert (fresh.errors()["count"], fresh.log(107)) == ([30], "about to fail 107\n")
    assert fresh.verify().ok
    assert (reg.sync().files, reg.clean(older_than=0).files) == (0, 0)


def test_the_grace_period_runs_from_the_last_need_and_not_from_the_writing(reg):
    reg.map(abs, range(100)).submit(chunks=4).wait()
    workers_end()
    age("reg/runs", 7200)
    connection = reg.connect()
    reg.sync()
    assert reg.clean(older_than="1h").files == 0
    assert connection.sql("SELECT sum(result) FROM results").fetchall() == [(4950,)]


def test_a_reader_older_than_the_grace_period_gets_an_error(reg):
    values = reg.map(abs, range(100)).submit(chunks=4).results()
    reg.sync()
    reg.clean(older_than=0)
    with pytest.raises(RegistryError, match="verify"):
        list(values)


def test_beside_running_workers(reg, tmp_path):
    jobs = reg.map(gated, range(100), const={"gate": str(tmp_path / "gate")}).submit(chunks=10, workers=2)
    until(lambda: counts(jobs.status()) == {"done": 50, "running": 2, "queued": 48})  # so the done ones are sealed
    assert reg.sync().jobs == 50
    reg.clean(older_than=0)
    assert jobs.status().done == 50
    (tmp_path / "gate").touch()
    assert list(jobs.results()) == list(range(100))
    assert reg.verify().ok


def test_syncs_at_once_count_each_job_once(reg):
    reg.map(abs, range(1000)).submit(chunks=20).wait()
    threads = [threading.Thread(target=Registry("reg").sync) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reg.reduce("count(*) AS n, sum(result) AS s").to_pylist() == [{"n": 1000, "s": 499500}]


def test_a_reset_result_does_not_come_back_from_a_merged_file(reg):
    reg.map(lambda x: os.urandom(8), range(10), name="random").submit().wait()
    reg.sync()
    before = list(reg.results())
    reg.where("x < 3").reset()
    assert counts(reg.status()) == {"new": 3, "done": 7}
    reg.submit().wait()
    reg.sync()
    reg.clean(older_than=0)
    assert [old == new for old, new in zip(before, reg.results(), strict=True)] == [False] * 3 + [True] * 7


def test_clean_keeps_job_folders_until_a_reset_and_never_touches_a_users_file(reg):
    reg.map(lambda x: (current_job().dir / "kept").write_text("x"), range(2), name="writer").submit().wait()
    Path("reg/jobs/notes.txt").parent.mkdir(exist_ok=True)
    Path("reg/jobs/notes.txt").write_text("mine")
    reg.where("x = 0").reset()
    reg.clean(older_than=0)
    assert [path for path in files_in("reg") if path.endswith(("kept", ".txt"))] == [
        "dirs/0/1.0/kept",
        "jobs/notes.txt",
    ]


def test_files_follow_the_umask():
    before = os.umask(0o002)
    try:
        reg = Registry("shared")
        reg.map(abs, [1, -2, 3]).submit().wait()
        workers_end()
        reg.sync()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("shared").rglob("*")} == {0o664, 0o775}


def test_the_cron_script_goes_on_past_a_broken_registry():
    for name in ("root/a", "root/broken", "root/deep/b"):
        Registry(name).map(abs, range(10)).submit(chunks=2).wait()
    next(Path("root/broken").glob("runs/*/data/*")).unlink()
    done = run_python(ROOT / "scripts/sync_registries.py", "root", "--mirror", "mirror", check=False)
    assert (done.returncode, "root/broken" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert [Registry(f"mirror/{name}").reduce("sum(result)").item() for name in ("a", "deep/b")] == [45, 45]
    assert run_python(ROOT / "scripts/sync_registries.py", "root/deep").stdout.startswith("root/deep/b: Nothing")

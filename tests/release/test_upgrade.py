"""The upgrade from format 1 to format 2, against release one itself, which comes from the project's history."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zlib
from collections import Counter
from pathlib import Path

import pytest
from faults.kit import kill, workers_end
from support import ROOT, counts, run_python, until, worker_processes, write_script

from registry import Registry, RegistryError

RELEASE_ONE, RELEASE_TWO = "a1ebca4", "5b3cb2d"

STUDY = """
    import dataclasses, os, sys, time
    import pandas as pd
    from registry import Registry, current_job, groups

    @dataclasses.dataclass
    class Fit:
        x: int
        def twice(self):
            return 2 * self.x

    def helper(x):
        return x + 1

    def fit(x):
        with open("calls", "a") as calls:
            calls.write(f"{x}\\n")
        time.sleep(0.1 * (x == 0))  # so that its outcome is flushed before the next call
        if x == 0 and "--fail" in os.environ.get("STUDY", ""):
            raise ValueError("no")
        while x == 1 and not os.path.exists("go"):
            time.sleep(0.02)
        # After the gate come the values for which a worker imports more of its package.
        return x if x < 1 else {"fit": Fit(x), "fn": helper, "draw": current_job().rng.random()}

    def total(group):
        return int(group["y"].sum())

    reg = Registry("reg")
    reg.map(fit, range(4), seed=1)
    if "--groups" in os.environ.get("STUDY", ""):
        reg.map(total, groups(pd.DataFrame({"g": ["a", "b", "a"], "y": [1, 2, 4]}), by="g"))
    exec(sys.argv[1])
"""
SUBMIT = "reg.submit(chunks=2, workers=1, flush_interval=0)"


@pytest.fixture(scope="session")
def release_one(tmp_path_factory):
    return installed(RELEASE_ONE, tmp_path_factory.mktemp("release-one"))


def installed(commit, site):
    """A folder with its packages, as pip installs them."""
    site.mkdir(exist_ok=True)
    command = ["git", "-C", ROOT, "archive", commit, "registry", "backends"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:  # never a skip: nothing else tests the upgrade against the real release
        said = done.stderr.decode().strip()
        pytest.fail(f"These tests need commit {commit}. In a shallow clone, run `git fetch --unshallow`. {said}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(site, filter="data")
    (site / "backends").rename(site / "registry_backends")
    return site


@pytest.fixture
def old(release_one):
    """Runs Python with release one."""
    return lambda *arguments, **options: run_python(*arguments, env={"PYTHONPATH": str(release_one)}, **options)


@pytest.fixture
def study():
    yield write_script(STUDY, "study.py")
    Path("go").touch()


@pytest.fixture
def finished():
    shutil.copytree(Path(__file__).with_name("format-1"), "reg")


def marker(folder="reg"):
    return json.loads(Path(folder, "registry.json").read_text())


def kinds():
    paths = sorted(path for path in Path("reg/log").glob("*.json") if "checkpoint" not in path.name)
    return [json.loads(path.read_text())["body"]["kind"] for path in paths]


def contents():
    return {path: path.read_bytes() for path in Path("reg").rglob("*") if path.is_file()}


def calls():
    return Counter(map(int, Path("calls").read_text().split())) if Path("calls").exists() else Counter()


def assert_release_one_stops(old):
    before = contents()
    done = old("-c", "from registry import Registry; Registry('reg').clean(0)", check=False)
    assert done.returncode and "RegistryError" in done.stderr and "upgrade" in done.stderr.lower(), done.stderr
    assert contents() == before


def test_a_new_registry_is_format_2(old):
    Registry("reg").map(abs, range(3))
    assert (marker()["format"], kinds()) == (2, ["map"])
    assert_release_one_stops(old)


def test_the_first_write_upgrades_and_rewrites_nothing_but_the_marker(finished, old):
    before, was = contents(), marker()
    Registry("reg").map(abs, range(3))
    assert kinds()[-2:] == ["upgrade", "map"]
    assert marker() == {"format": 2, "id": was["id"]}
    assert [path.name for path, data in before.items() if path.read_bytes() != data] == ["registry.json"]
    assert Registry("reg").verify().ok
    assert_release_one_stops(old)


def test_a_script_that_finds_all_done_recomputes_nothing_and_writes_only_once(old, study, monkeypatch):
    monkeypatch.setenv("STUDY", "--groups")
    Path("go").touch()
    whole = f"{SUBMIT}; print(reg['fit'].reduce('count(*)').item(), list(reg['total'].results()))"
    old(study, whole)
    workers_end()
    assert run_python(study, whole).stdout == "4 [5, 2]\n"
    before = contents()
    assert run_python(study, whole).stdout == "4 [5, 2]\n"
    assert contents() == before
    assert (calls(), kinds().count("submit")) == (dict.fromkeys(range(4), 1), 1)

    run_python(study, f"reg['fit'].reset(); {SUBMIT}; reg.wait()")
    submitted = json.loads(sorted(Path("reg/log").glob("*.json"))[kinds().index("submit", 5)].read_text())
    path = submitted["body"]["submission"]["shares"][0]["version"]["code"]["path"]
    assert not any("release-one" in folder for folder in path)  # it ran what this script froze


def test_a_process_of_release_one_that_had_it_open_stops_even_behind_a_checkpoint(finished, release_one):
    script = write_script("""
        from registry import Registry, RegistryError
        reg = Registry("reg")
        print(reg.status().done, flush=True)
        input()
        for call in ("status()", "clean(0)", "sync()", "verify(True)", "map(abs, [1])", "jobs.reset()", "submit()"):
            try:
                eval(f"reg.{call}")
            except RegistryError as error:
                print("'upgrade'" in str(error))
    """)
    environment = {**os.environ, "PYTHONPATH": str(release_one)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen([sys.executable, script], **options) as process:
        assert process.stdout.readline() == "29\n"
        reg = Registry("reg")
        jobs = reg.map(abs, range(3))
        until(lambda: (jobs.reset(), list(Path("reg/log").glob("*.checkpoint.2.json")))[1])
        before = contents()
        assert process.communicate("\n")[0].split() == ["True"] * 7
    assert contents() == before


def test_an_upgrade_that_is_killed_at_any_step_is_finished_by_the_next_write(finished, old):
    killer = write_script("""
        import os, signal, sys, shutil
        sys.path.insert(0, sys.argv[1])
        from faults.storage import READS, intercept
        from registry import Registry

        def fault(name, do, arguments):
            global countdown
            countdown -= name not in (*READS, "fsync", "close")
            if not countdown:
                os.kill(os.getpid(), signal.SIGKILL)
            return do()

        for countdown in range(1, 100):
            folder = shutil.copytree("reg", os.path.abspath(f"killed-{countdown}"))
            if not (pid := os.fork()):
                intercept(folder, fault)
                Registry(folder)["draw"].reset()
                os._exit(0)
            if not os.waitpid(pid, 0)[1]:
                break
    """)
    run_python(killer, ROOT / "tests")
    stages = set()
    for folder in Path().glob("killed-*"):
        shutil.rmtree("reg")
        folder.rename("reg")
        stage = ("upgrade" in kinds(), marker()["format"], kinds()[-1] == "reset")
        if stage not in stages and stage[0]:
            assert_release_one_stops(old)
        elif stage not in stages:
            assert old("-c", "from registry import Registry; print(Registry('reg').status().done)").stdout == "29\n"
        stages.add(stage)
        reg = Registry("reg")
        assert reg.status().done == (25 if stage[2] else 29)
        reg["draw"].reset()
        assert (reg.status().done, marker()["format"], kinds().count("upgrade")) == (25, 2, 1)
        assert reg.verify().ok
    assert stages == {(False, 1, False), (True, 1, False), (True, 2, False), (True, 2, True)}


def assert_finished_once(reg, study):
    """Job 0 was flushed before the upgrade, and job 1 was being called."""
    assert counts(reg["fit"].wait()) == {"done": 4}, reg.errors()
    assert reg["fit"].reduce("count(*) AS n", by="x").to_pylist() == [{"x": x, "n": 1} for x in range(4)]
    assert calls()[0] == 1
    check = "print([row['fit'].twice() for row in list(reg['fit'].results())[1:]], reg.verify().ok)"
    assert run_python(study, check).stdout == "[2, 4, 6] True\n"
    assert marker()["format"] == 2


def test_a_run_that_is_live_during_the_upgrade_loses_no_record_and_counts_none_twice(old):
    script = write_script("""
        import os, sys, time
        from registry import Registry

        def triple(x):
            with open("calls", "a") as calls:
                calls.write(f"{x}\\n")
            while x % 100 == 30 and not os.path.exists("go"):
                time.sleep(0.02)
            time.sleep(0.01)
            return 3 * x

        reg = Registry("reg")
        reg.map(triple, range(400)).submit(chunks=20, workers=2, flush_interval=0)
    """)
    try:
        old(script)
        reg = Registry("reg")
        until(lambda: sum(calls()[x] for x in range(30, 400, 100)) == 2)
        written = {row["x"] for row in reg["triple"].reduce("x", partial=True).to_pylist()}
        assert written and marker()["format"] == 1
        kill(worker_processes(), signal.SIGSTOP)  # they end as soon as they see the upgrade
        reg.map(abs, [1])
        assert marker()["format"] == 2 and worker_processes()
    finally:
        kill(worker_processes(), signal.SIGCONT)
        Path("go").touch()
    reg["triple"].submit(workers=4)  # new workers, beside the old ones for as long as those last
    assert counts(reg["triple"].wait()) == {"done": 400}
    workers_end()

    assert reg["triple"].reduce("count(*), sum(result)").to_pylist()[0] == {"count_star()": 400, "sum(result)": 239_400}
    assert list(reg["triple"].results()) == [3 * x for x in range(400)]
    assert {calls()[x] for x in written} == {1}
    assert reg.verify().ok


def test_a_live_run_is_copied_in_its_format_and_can_be_cancelled(old, study):
    old(study, SUBMIT)
    reg = Registry("reg")
    until(lambda: reg.status().done)
    reg.copy_to("copy")
    assert old("-c", "from registry import Registry; print(len(Registry('copy').jobs))").stdout == "4\n"

    reg.cancel()
    workers_end()
    reg.copy_to("copy")
    assert (marker("copy")["format"], counts(Registry("copy").status())) == (2, {"done": 1, "cancelled": 3})


@pytest.mark.parametrize("worker", ["running", "dead"])
def test_new_workers_finish_a_run_of_format_1(old, study, worker):
    old(study, SUBMIT)
    reg = Registry("reg")
    until(lambda: calls()[1] and reg.status().done)
    if worker == "running":
        reg.map(abs, [1])
    else:
        kill(worker_processes())
    workers_end()  # a running one stops by itself, when it meets the upgrade
    Path("go").touch()
    assert_finished_once(reg, study)


@pytest.mark.parametrize("name", ["00000002.json", "00000001.checkpoint.2.json"])
def test_a_feature_that_this_version_lacks_is_refused_by_name(name):
    Registry("reg").map(abs, range(3))
    text = json.dumps({"kind": "reset", "jobs": [], "number": 1, "token": "", "features": ["teleport"]}).encode()
    Path("reg/log", name).write_bytes(b'{"crc32":"%08x","body":%s}\n' % (zlib.crc32(text), text))
    with pytest.raises(RegistryError, match=r"feature 'teleport'.*upgrade"):
        Registry("reg")


EDITED = """
    import random, sys
    import numpy as np
    from registry import Registry, grid

    def draw(n, cfg, sd=1.0):
        return float(np.sqrt(n)) + sd * random.random()

    def mapped(*, seed=1, on_change="error", **more):
        return Registry("reg").map(draw, grid(n=[1, 4], cfg=[{"a": 1, "b": 2}], **more), seed=seed, on_change=on_change)

    print(eval(sys.argv[1]))
"""


@pytest.mark.parametrize("commit", [RELEASE_ONE, RELEASE_TWO])
def test_an_earlier_releases_map_takes_edits_and_that_release_then_refuses_it(commit, tmp_path):
    script, earlier = write_script(EDITED), {"PYTHONPATH": str(installed(commit, tmp_path / "site"))}
    values = run_python(script, "list(mapped().submit(workers=1).results())", env=earlier).stdout
    undone = "[mapped(seed=seed, on_change='rerun').status().done for seed in (1, 2, 1)]"
    assert run_python(script, undone).stdout == "[2, 0, 2]\n"
    extended = "(jobs := mapped(sd=[1.0])).where('n = 1').reset() or list(jobs.submit(workers=1).results())"
    assert run_python(script, extended).stdout == values
    assert "pgrade" in run_python(script, "len(Registry('reg'))", env=earlier, check=False).stderr

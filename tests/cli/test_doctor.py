import os
import platform
from pathlib import Path

from support import configure, write_script

from registry.store.storage.locations import open_files


def by_name(checks):
    return {check["name"]: check for check in checks}


def test_a_sound_site_passes_and_nothing_is_left(batchreg):
    configure('lost_after = "2m"\n[resources]\nsetup = "export SITE=ours"')
    shown = batchreg("doctor").stdout
    assert [line.split()[:2] for line in shown.splitlines() if line[0] != " "] == [
        ["ok", f"{name}:"] for name in ("settings", "storage", "script", "job", "versions")
    ]
    assert str(Path("batchreg.toml").resolve()) in shown
    assert "lost_after = 120.0" in shown
    assert "export SITE=ours" in shown.partition("script:")[2]
    assert f"python: {platform.python_version()} on the node" in shown
    assert os.listdir() == ["batchreg.toml"]


def test_other_versions_on_the_node_are_named(batchreg, tmp_path):
    write_script("Name: solver\nVersion: 2.0\n", "site-packages/solver-2.0.dist-info/METADATA")
    write_script("import cloudpickle; cloudpickle.__version__ = '0.1'", "site-packages/sitecustomize.py")
    setup = f"export PYTHONPATH={tmp_path}/site-packages"
    versions = by_name(batchreg.json("doctor", "--setup", setup, code=1))["versions"]
    assert not versions["ok"]
    assert "cloudpickle: 0.1 on the node" in versions["details"]
    assert "solver: 2.0 on the node, missing here" in versions["details"]


def test_a_worker_that_cannot_start_is_explained(batchreg):
    configure("launch_limit = 1")
    job = by_name(batchreg.json("doctor", "--setup", "echo no such module; false", code=1))["job"]
    assert not job["ok"]
    assert "no such module" in job["details"]
    assert os.listdir() == ["batchreg.toml"]


def test_a_job_that_does_not_come_back_is_cancelled(batchreg):
    assert "FAILED  job: it was not back" in batchreg("doctor", "--setup", "sleep 600", "--timeout", 0.2, code=1).stdout
    assert os.listdir() == []


def test_mistakes_in_the_call_and_in_the_settings(batchreg):
    assert "There is no folder scartch" in batchreg.refusal("doctor", "scartch")
    assert "Did you mean 'slurm'?" in batchreg.refusal("doctor", "--backend", "slrum")
    configure("max_worker = 3")
    assert "Did you mean 'max_workers'?" in batchreg("doctor", code=1).stdout
    assert os.listdir() == ["batchreg.toml"]


def test_an_object_store_is_checked_and_left_empty(batchreg, s3, tmp_path):
    url = f"{s3.env['TB_S3_URL']}/{tmp_path.name}"
    assert [check["ok"] for check in batchreg.json("doctor", url)] == [True] * 5
    assert not list(open_files(url).walk())

"""A full disk or quota stops the work with that reason, keeps what was flushed, and leaves status working."""

import os
from pathlib import Path

import pytest
from faults.calls import noted, square
from faults.kit import assert_squares, held_worker, release, workers_end
from support import counts, run_python, until, write_script

from registry import Registry

FAULTS = ["write EDQUOT", "fsync EDQUOT", "close EDQUOT"]


@pytest.fixture(autouse=True)
def disk(scripts_import_from_tests, monkeypatch):
    """Every Python that this test starts finds the disk full while there is a file `full`."""
    source = f"from faults.storage import fill_on_demand\nfill_on_demand({os.getcwd()!r})"
    monkeypatch.setenv("PYTHONPATH", str(write_script(source, "site/sitecustomize.py").parent), prepend=os.pathsep)


def on_the_full_disk(statement, **options):
    return run_python("-c", f"from registry import Registry; reg = Registry('reg'); {statement}", **options)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_worker_runs_out_of_space(reg, fault):
    jobs = reg.map(square, range(20), const={"held": [5], "seconds": 0.06})
    jobs.submit(chunks=2, workers=1, flush_interval=0)
    held_worker()
    until(lambda: jobs.status().done == 5)
    Path("full").write_text(fault)
    release()
    workers_end()

    for call in ("status()", "wait(60)"):
        said = on_the_full_disk(f"print(reg.{call})").stdout
        assert "15 lost: a worker could not write" in said
        assert f"({fault.split()[1]})" in said
    assert on_the_full_disk("print(reg.reduce('sum(result)', partial=True).item())").stdout == "30\n"
    assert "Free some space" in on_the_full_disk("reg.submit()", check=False).stderr
    assert counts(Registry("reg").status()) == {"done": 5, "lost": 15}

    Path("full").unlink()
    assert_squares(jobs.submit(), range(20))
    assert all(noted()[x] == 1 for x in range(5))


def test_a_worker_that_starts_on_a_full_disk_says_so(reg):
    Path("full").write_text("write ENOSPC")

    status = reg.map(square, range(4)).submit(chunks=1).wait(60)
    assert counts(status) == {"lost": 4}
    assert "No space left on device" in str(status)


@pytest.mark.parametrize("fault", FAULTS)
def test_sync_runs_out_of_space(reg, fault):
    reg.map(square, range(20)).submit(chunks=4, workers=1).wait(60)
    Path("full").write_text(fault)

    assert "Disk quota exceeded (EDQUOT)" in on_the_full_disk("reg.sync()", check=False).stderr
    assert_squares(Registry("reg"), range(20))

    Path("full").unlink()
    reg.sync()
    reg.clean(0)
    assert_squares(Registry("reg"), range(20))

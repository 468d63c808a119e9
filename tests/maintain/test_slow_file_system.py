"""File operations, counted on a FUSE mount."""

import json
import os
import time
from pathlib import Path

import pytest
from support import counts, run_script, until

from registry import Registry, RegistryError

COUNTED = ("open", "create", "readdir", "link", "rename", "fsync", "unlink", "mkdir", "rmdir")


@pytest.fixture
def mount(slowfs, tmp_path):
    slowfs.run("delay", "--delay-ms", 0)
    yield f"{slowfs.env['TB_SLOWFS']}/{tmp_path.name}"
    slowfs.run("heal")


def operations(slowfs, action):
    slowfs.run("reset")
    action()
    stats = json.loads(slowfs.run("stats"))
    return sum(stats.get(name, 0) for name in COUNTED)


def test_a_chunk_costs_few_operations_however_many_jobs_it_has(slowfs, mount):
    def study(jobs):
        reg = Registry(f"{mount}-{jobs}")
        assert reg.map(abs, range(jobs)).submit(chunks=100).reduce("sum(result)").item() == jobs * (jobs - 1) // 2

    small, large = (operations(slowfs, lambda: study(jobs)) for jobs in (10**4, 10**6))  # noqa: B023
    assert max(small, large) <= 25 * 100
    assert large < 1.3 * small


@pytest.mark.timeout(900)
def test_status_in_a_new_process_is_cheap_after_many_maps(slowfs, mount):
    reg = Registry(mount.replace(slowfs.env["TB_SLOWFS"], slowfs.env["TB_SLOWFS_BACKING"]))
    for number in range(100):
        reg.map(abs, range(20), name=f"map {number}").submit(chunks=20, workers=1).wait()
    script = (
        f"from registry import Registry; status = Registry({mount!r}).status(); str(status); assert status.done == 2000"
    )
    assert operations(slowfs, lambda: run_script(script)) <= 50


def test_a_tick_of_wait_costs_the_same_however_many_chunks_are_finished(slowfs, mount, tmp_path):
    def last_one_waits(x, gate):
        while x == 199 and not os.path.exists(gate):
            time.sleep(0.01)

    def tick():
        with pytest.raises(TimeoutError):
            reg.wait(timeout=0)

    # The worker goes round the mount, so that only the watcher is counted.
    direct = Registry(mount.replace(slowfs.env["TB_SLOWFS"], slowfs.env["TB_SLOWFS_BACKING"]))
    jobs = direct.map(last_one_waits, range(200), const={"gate": str(tmp_path / "gate")})
    jobs.submit(chunks=200, workers=1, cost="200 - x // 199")  # chunks that are planned by cost are never joined
    until(lambda: counts(direct.status()) == {"done": 199, "running": 1})
    reg = Registry(mount)
    assert operations(slowfs, tick) >= 200
    assert operations(slowfs, tick) <= 6
    (tmp_path / "gate").touch()
    direct.wait()


def test_reduce_after_sync_does_not_depend_on_the_chunks(slowfs, mount):
    def cost(chunks):
        reg = Registry(f"{mount}-{chunks}")
        reg.map(abs, range(1000)).submit(chunks=chunks).wait()
        reg.sync()
        return operations(slowfs, lambda: Registry(f"{mount}-{chunks}").reduce("sum(result)"))

    assert cost(5) == cost(100)


@pytest.mark.parametrize("operation", ["open", "read", "getattr", "readdir"])
def test_stale_handles_are_retried_and_other_errors_are_never_read_as_absence(slowfs, mount, operation):
    Registry(mount).map(abs, range(100)).submit(chunks=4)
    Registry(mount, readonly=True).wait()  # it stays open, so readers have to list it

    def answer():
        return Registry(mount, readonly=True).reduce("count(*) AS n, sum(result) AS s", partial=True).to_pylist()

    inside = f"/{Path(mount).name}/runs/*"
    slowfs.run("fail", "--error", "ESTALE", "--ops", operation, "--glob", inside, "--times", 3)
    assert answer() == [{"n": 100, "s": 4950}]
    slowfs.run("fail", "--error", "EIO", "--ops", operation, "--glob", inside)
    with pytest.raises(RegistryError, match="Input/output error"):
        answer()

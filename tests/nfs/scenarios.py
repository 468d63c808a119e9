"""Each runs on the server of tests/services/nfs.sh: scenarios.py NAME. Each shows several things."""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "services"))
from hosts import SKEW_LIBRARY, Project, shell, until

CALLS = """
    import os, time

    def square(x):
        return {"y": x * x, "host": os.uname().nodename}

    def total(group):
        return sum(group["y"])

    def gated(x):
        '''Every tenth waits, and says where.'''
        if x % 10 == 5:
            open(f"at-{x}-{os.uname().nodename}", "w").close()
            while "go" not in os.listdir():
                time.sleep(0.3)
        time.sleep(0.05)
        return square(x)

    def uneven(x):
        time.sleep(0.5 if x < 30 else 0)
        return square(x)

    def count_sevens(x, table):
        gated(x)
        return table["v"].chunk(0).buffers()[1].to_pybytes().count(7)

    def stamped(x):
        with open(f"stamps-{os.uname().nodename}", "a") as file:
            file.write(f"{x}\\n")
        return x

    def greedy(x):
        time.sleep(0.02)
        return len(bytearray(b"x") * (1 << 30)) if x == 150 else x
"""


def squares(count):
    return sum(x * x for x in range(count))


def await_gates(project, count):
    until(lambda: len(list(project.here.glob("at-*"))) >= count)


def fences(project):
    steps = project.documents("r/runs/*/chunks/*[0-9]")
    return {attempt["worker"] for step in steps for attempt in step.get("attempts", ()) if attempt.get("why") == "died"}


def pipeline():
    """A driver on one host, warm workers with wrong clocks on two others, and a second driver."""
    project = Project(CALLS, "lost_after = 20")
    a, b = project.notebook("a"), project.notebook("b", skew=600)
    setup = f"[ $HOSTNAME = b ] && TB_SKEW=600 || TB_SKEW=-600; export TB_SKEW LD_PRELOAD={SKEW_LIBRARY}"
    a(f"reg = Registry('r'); pool = reg.workers(2, backend=ssh('b', 'c'), resources={{'setup': [{setup!r}]}})")
    a("pool.__enter__()")
    until(lambda: len(project.documents("r/runs/*/beats/*")) == 2)
    a("""
        squares = reg.map(square, range(100))
        totals = reg.map(total, groups(squares.select("x % 2 AS odd, y"), by="odd")).submit(unattended=False)
    """)
    assert sum(a("list(totals.results())")) == squares(100)

    # One chunk has all the slow calls, so the other host must be given part of it.
    a("slow = reg.map(uneven, range(60)).submit(chunks=2)")
    assert a("slow.reduce('SELECT count(DISTINCT host) FROM results WHERE x < 30').item()") == 2
    a("pool.__exit__()")
    assert (len(project.documents("r/runs/*/beats/*")), fences(project)) == (2, set())

    # Maintenance on a host whose clock is ahead spares what is young, and the reader goes on.
    assert b("reg = Registry('r'); reg.sync(); reg.clean('5min').files") == 0
    assert b("reg.clean(0).files") > 0
    assert a("squares.reduce('sum(y)').item()") == squares(100)

    # Each call sees what the other host has just committed.
    b("reg['square'].reset()")
    assert a("squares.status().new") == 100
    b("reg['square'].submit(workers=0)")
    a("reg.cancel()")
    assert b("reg['square'].status().cancelled") == 100


def troubles():
    """An outage and wrong clocks cost no worker. A power cut costs one, and no result."""
    project = Project(CALLS, "lost_after = 12")
    a = project.notebook("a")
    a("jobs = Registry('r').map(gated, range(20)).submit(chunks=2, workers=0, flush_interval=0)")
    works = [project.work("b", skew=600), project.work("c", skew=-600)]
    await_gates(project, 2)
    a.send("jobs.wait(400).done")
    time.sleep(3)  # the lengths of these silences are what is tested
    shell("server-down; ip link set dev to-c down")
    time.sleep(14)
    shell("server-up; on a touch /mnt/back; ip link set dev to-c up")
    returned = time.time()
    until(lambda: all(path.stat().st_mtime > returned + 4 for path in project.here.glob("r/runs/*/beats/*.0")))
    assert fences(project) == set()

    shell("host-down b")
    until(lambda: fences(project))
    (project.here / "go").touch()
    assert a.receive() == 20
    assert a("jobs.reduce('count(*) AS n, sum(y) AS y, count(DISTINCT host) AS hosts').to_pylist()") == [
        {"n": 20, "y": squares(20), "hosts": 2}
    ]
    assert (works[1].wait(), len(fences(project))) == (0, 1)
    shell("host-up b")


def shared_limit():
    """Two hosts, one with a wrong clock, keep to one rate, and a cancel loses no call."""
    project = Project(CALLS)
    a = project.notebook("a")
    a("jobs = Registry('r').map(stamped, range(400))")
    a("jobs.submit(chunks=2, workers=0, limits={'calls': '4/s'}, concurrency=2)")
    works = [project.work("b", skew=600), project.work("c")]
    until(lambda: len(list(project.here.glob("stamps-*"))) == 2)

    def made():
        return sum(len(path.read_text().split()) for path in project.here.glob("stamps-*"))

    began, before = time.monotonic(), made()
    until(lambda: made() >= before + 40)
    assert (made() - before) / (time.monotonic() - began) <= 4.8
    a("jobs.cancel()")
    assert [work.wait(60) for work in works] == [0, 0]
    assert a("jobs.status().done") == made()


def version_3():
    """A const that is mapped again stays under its reader, and a cancel is heard at once."""
    shell("host-down c; host-up c vers=3")
    project = Project(CALLS)
    a = project.notebook("a")
    a("import pyarrow as pa; reg, const = Registry('r'), {'table': pa.table({'v': pa.array(range(500_000))})}")
    a("jobs = reg.map(count_sevens, range(10_000), const=const).submit(chunks=1, workers=0, run_once=True)")
    work = project.work("c")
    await_gates(project, 1)
    inodes = {path.stat().st_ino for path in project.here.glob("r/objects/*")}
    a("reg.map(count_sevens, [0], const=const, name='again')")
    assert inodes <= {path.stat().st_ino for path in project.here.glob("r/objects/*")}
    shell("for group in /sys/fs/cgroup/c.*; do echo 300M >$group/memory.reclaim; done 2>/dev/null; true")
    (project.here / "go").touch()
    await_gates(project, 3)
    a("jobs.cancel()")
    assert work.wait(20) == 0
    assert a("jobs.status().failed") == 0 and 25 <= a("jobs.status().done") < 200
    shell("host-down c; host-up c")


def memory_kill():
    """A cgroup ends the whole worker, as a scheduler's memory limit does. A few launches find the call."""
    project = Project(CALLS, "lost_after = 8")
    group = Path("/sys/fs/cgroup", os.urandom(4).hex())
    group.mkdir()
    (group / "memory.max").write_text("500M")
    (group / "memory.oom.group").write_text("1")
    a = project.notebook("a")
    a(f"setup = ['echo 0 >{group}/cgroup.procs']; jobs = Registry('r').map(greedy, range(160))")
    assert a("jobs.submit(chunks=1, workers=1, crash_limit=1, resources={'setup': setup}).wait(400).done") == 159
    assert a("jobs.errors()['arguments']") == ["x=150"]
    assert len(list(project.here.glob("r/runs/*/logs/*"))) <= 5


def squashed_root():
    export = "exportfs -o rw,sync,no_subtree_check,fsid=0,{} 192.0.2.0/24:/srv/export; exportfs -f"
    project = Project(CALLS)
    shell(export.format("root_squash"))
    try:
        a = project.notebook("a")
        a("open('batchreg.toml', 'w').write('lost_after = 120'); from registry.base.config import load_config")
        assert a("os.stat('batchreg.toml').st_uid != 0, load_config().lost_after") == [True, 120]
    finally:
        shell(export.format("no_root_squash"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

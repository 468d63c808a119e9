"""Runs whose submitting process is gone, and that only their stewards look after."""

import os
import signal
from pathlib import Path

import pytest
from faults.kit import workers_end
from support import command_of, configure, counts, run_script, until, worker_processes

from registry import Registry
from registry.base.backend import backend_named
from registry.store.store import Store

SITES = [
    "local",
    "lsf",
    "pbs",
    "torque",
    *(pytest.param(kind, marks=pytest.mark.clusters) for kind in ("slurm", "sge")),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")

TROUBLES = """
    import glob, os, time
    from faults.calls import hold, kill_worker
    from registry import Registry

    def long(x):
        open(f"worker-{os.getppid()}", "w").close()
        if len(glob.glob("worker-*")) < 3:  # so it takes three wall times, however slowly workers start
            time.sleep(0.25)
        return os.getppid()

    def killed(x):
        if x == 2 and not os.path.exists("has-killed"):
            open("has-killed", "w").close()
            kill_worker()
        return x

    def large(x):
        data = b"x" * (450 << 20)
        time.sleep(0.5)
        return len(data) >> 20

    def unwanted(x):
        hold("never")

    reg = Registry("reg")
    reg.map(unwanted, [0]).submit()
    reg.map(long, range(100)).submit(workers=1, resources={"walltime": 10})
    reg.map(killed, range(4)).submit(workers=1)
    reg.map(large, [0]).submit(resources={"memory": ["400MB", "1GB"]})
    reg.map(abs, [0], name="hopeless").submit(resources={"setup": "echo launch >>hopeless; false"})
"""


def log():
    return Store("reg", readonly=True).log.read()


def live(backend, names):
    return [id_ for name in names for id_, job in backend.poll(name).items() if job.state != "gone"]


def submit_held(reg, **options):
    def held(x):
        from faults.calls import hold

        hold()
        return x

    jobs = reg.map(held, [7]).submit(**options)
    until(Path("held").exists)
    return jobs


def kill_workers(scheduler):
    for id_ in scheduler.tasks("running"):
        scheduler.end(id_, "preempted")


@pytest.fixture(autouse=True)
def importable_calls(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


@pytest.mark.parametrize("site", SITES, indirect=True)
def test_with_no_driver_each_trouble_is_met_and_nothing_stays_queued(site):
    kind, backend = site[0], backend_named(*site)
    configure(f'backend = "{kind}"\nunattended = true\nlost_after = 10\nlaunch_limit = 2')
    run_script(TROUBLES)
    reg, began = Registry("reg", readonly=True), log()
    names = [each.name for each in (*began.submissions.values(), *began.stewards.values())]
    assert {steward.is_detached for steward in began.stewards.values()} == {kind == "local"}

    until(Path("held").exists)
    if kind in ("local", "torque"):  # these don't tell that a person did it
        Registry("reg")["unwanted"].cancel()
    else:
        backend.cancel(names[0])
    until(lambda: not log().submissions and not log().stewards, timeout=180)
    until(lambda: not live(backend, names))

    assert len(set(reg["long"].results())) >= 3
    assert (list(reg["killed"].results()), Path("has-killed").exists()) == ([0, 1, 2, 3], True)
    assert list(reg["large"].results()) == [450]
    assert counts(reg["hopeless"].status()) == {"lost": 1}
    assert Path("hopeless").read_text() == "launch\n" * 2
    if kind not in ("local", "torque"):
        assert "1 lost: worker 0.0 is gone: it was cancelled at the scheduler" in str(reg["unwanted"].status())


def test_it_holds_no_node_while_workers_run_and_ends_with_a_cancel(stand_in, reg):
    scheduler = stand_in("slurm")
    jobs = submit_held(reg, backend="slurm")
    for _ in range(2):
        jobs.submit(unattended=True)
    assert (len(scheduler.tasks("running")), len(scheduler.tasks("queued"))) == (1, 1)
    assert "A steward looks after the jobs" in str(jobs.status())
    jobs.cancel()
    until(lambda: not scheduler.tasks("running"))
    assert (scheduler.tasks("queued"), log().stewards) == ({}, {})


def test_jobs_are_not_lost_while_it_is_on_its_way_and_a_driver_need_not_wait_for_it(stand_in, reg):
    scheduler = stand_in("slurm")
    jobs = submit_held(reg, backend="slurm", unattended=True)
    with scheduler.queue.state() as state:
        state["tasks"][-1]["begin"] = 1e12
    kill_workers(scheduler)
    workers_end()
    assert Registry("reg").status().lost == 0
    Path("go").touch()
    assert list(jobs.results()) == [7]
    assert (scheduler.tasks("queued"), log().stewards) == ({}, {})


def test_on_a_node_that_may_not_submit_it_says_so_and_a_wait_goes_on(stand_in, reg):
    configure("launch_limit = 2")
    scheduler = stand_in("slurm")
    jobs = submit_held(reg, backend="slurm", unattended=True)
    scheduler.set(submit_faults=["down"] * 2)
    Path("held").unlink()
    scheduler.end(next(iter(scheduler.tasks("running"))), "", signal.SIGKILL)
    until(lambda: "The steward can't do its work" in str(jobs.status()))
    assert "its node can't submit jobs" in str(jobs.status())
    Path("go").touch()
    assert list(jobs.results()) == [7]
    assert "steward" not in str(jobs.status())


def test_one_that_the_scheduler_refuses_is_a_warning_and_the_jobs_run(stand_in, reg):
    stand_in("slurm").set(submit_faults=["", "down"])
    with pytest.warns(UserWarning, match="No steward was left"):
        jobs = submit_held(reg, backend="slurm", unattended=True)
    assert "The steward can't do its work" in str(jobs.status())
    Path("go").touch()
    assert list(jobs.results()) == [7]


def test_one_that_was_killed_is_named_and_the_next_submit_leaves_another(reg):
    jobs = submit_held(reg, unattended=True)
    (first,) = until(
        lambda: [each for each in worker_processes() if "registry.supervise.steward_process" in command_of(each)]
    )
    first.kill()
    until(lambda: "The steward is gone" in str(jobs.status()))
    jobs.submit(unattended=True)
    assert "A steward looks after the jobs" in str(jobs.status())
    Path("go").touch()
    until(lambda: not log().submissions and not log().stewards)
    assert list(jobs.results()) == [7]


def test_it_works_with_a_backend_of_the_users_own_and_hands_on_the_submitters_environment():
    script = """
        import os, subprocess
        from faults.calls import kill_worker
        from registry import Backend, Registry, WorkerState

        class Own(Backend):
            def start(self, command, count, *, name, resources, environment=None):
                quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
                pid = subprocess.Popen(command, env={**os.environ, **environment, "BATCHREG_INDEX": "0"}, **quiet).pid
                with open("pids", "a") as pids:
                    print(pid, file=pids)
                return [str(pid)]

            def poll(self, name):
                from registry.base.process import birth
                return {pid: WorkerState("running") for pid in open("pids").read().split() if birth(int(pid))}

            def cancel(self, name, ids=None):
                pass

        def seen(x):
            shown = [os.environ[name] for name in ("SECRET", "GROWING", "OMP_NUM_THREADS")]
            with open("seen", "a") as file:
                print(*shown, file=file)
            return kill_worker() if len(open("seen").readlines()) == 1 else x

        resources = {"setup": "export GROWING=$GROWING+"}
        Registry("reg").map(seen, [0]).submit(backend=Own(), resources=resources, unattended=True)
    """
    run_script(script, env={"SECRET": "hunter-two"})
    until(lambda: not log().submissions and not log().stewards)
    first, second = Path("seen").read_text().splitlines()
    assert (first, first.split()[:2]) == (second, ["hunter-two", "+"])
    assert counts(Registry("reg").status()) == {"done": 1}
    workers_end()  # till then, temporary files come and go
    for folder, _, names in os.walk("reg"):
        assert not any(b"hunter-two" in Path(folder, name).read_bytes() for name in names)

"""Whole runs on a stand-in Slurm that misbehaves on demand."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest
from services.waiting import until

from registry import Registry, RegistryError


@pytest.fixture
def scheduler(stand_in, study):
    study.configure("slurm")
    yield stand_in("slurm")
    study.close()


def asked_for(flag, scheduler):
    return [re.search(rf"--{flag}=(\S+)", script)[1] for script in scheduler.scripts()]


def test_a_registry_in_the_temp_folder_warns(scheduler):
    scheduler.set(slots=0)
    with tempfile.TemporaryDirectory() as folder:
        jobs = Registry(folder).map(abs, [1])
        with pytest.warns(UserWarning, match="temp"):
            jobs.submit()


def test_a_working_folder_that_the_node_lacks_is_named_with_the_host(scheduler, study, monkeypatch):
    study.configure("slurm", launch_limit=1)
    (gone := study.folder / "login-only").mkdir()
    monkeypatch.chdir(gone)
    scheduler.set(slots=0)
    study.submit(1)
    monkeypatch.chdir(study.folder)
    gone.rmdir()
    scheduler.set(slots=1)
    said = str(study.reg.wait(timeout=60, progress=False))
    assert "login-only" in said
    assert os.uname().nodename in said


def test_results_that_show_after_the_job_has_left_the_queue_are_waited_for(scheduler, study):
    study.configure("slurm", lost_after=30)
    study.submit(1, held=True)
    study.wait_at_gate(1)
    with scheduler.queue.state() as state:  # the scheduler is done with it, though its last file is still to come
        state["tasks"][0].update(state="ended", code=0)
    with pytest.raises(TimeoutError):
        study.reg.wait(timeout=4, progress=False)
    assert "1 worker ended without a last heartbeat: COMPLETED" in str(study.reg.status())
    study.open_gate()
    assert study.is_exact()
    assert (len(scheduler.scripts()), study.repeats()) == (1, set())


def test_only_running_out_of_memory_climbs_the_memory_ladder(scheduler, study):
    study.submit(1, held=True, resources={"memory": ["1GB", "2GB", "4GB"], "walltime": ["1h", "2h"]})
    for launch, cause in enumerate(["preempted"] * 5 + ["memory"], 1):
        study.wait_at_gate(launch)
        [id_] = scheduler.tasks("running")
        scheduler.end(id_, cause, signal.SIGTERM if cause == "preempted" and launch % 2 else signal.SIGKILL)
        study.watch_until(lambda launch=launch: len(scheduler.scripts()) > launch)
    study.open_gate()
    assert study.is_exact()
    assert asked_for("mem", scheduler) == ["1024M"] * 6 + ["2048M"]
    assert asked_for("time", scheduler) == ["01:00:00"] * 7


def test_only_running_out_of_time_climbs_the_walltime_ladder(scheduler, study):
    study.submit(1, held=True, resources={"memory": ["1GB", "2GB"], "walltime": ["3s", "1h"]})
    study.watch_until(lambda: len(scheduler.scripts()) == 2)
    study.open_gate()
    assert study.is_exact()
    assert (asked_for("time", scheduler), asked_for("mem", scheduler)) == (["00:00:03", "01:00:00"], ["1024M"] * 2)


def test_max_workers_holds_across_arrays_and_idle_queued_workers_are_cancelled(scheduler, study):
    study.configure("slurm", max_workers=250)
    scheduler.set(max_array_size=100, slots=0)
    study.submit(300)
    assert len(scheduler.tasks()) == 250
    assert len(scheduler.scripts()) > 2
    scheduler.set(slots=2)
    assert study.is_exact()
    until(lambda: not scheduler.tasks("queued"), timeout=10)
    assert sum(task["cause"] == "cancelled" for task in scheduler.tasks().values()) > 200
    assert study.repeats() == set()


def test_workers_that_start_between_two_polls_are_not_cancelled_as_idle(scheduler, study):
    study.configure("slurm", lost_after=90)
    scheduler.set(slots=0)
    study.submit(2, held=True)
    until(lambda: "2 workers queued" in str(study.reg.status()))
    scheduler.set(slots=2)
    study.wait_at_gate(2)
    with pytest.raises(TimeoutError) as waited:
        study.reg.wait(timeout=0, progress=False)
    assert scheduler.calls("scancel") == []
    assert "workers queued" not in str(waited.value) and "worker queued" not in str(waited.value)
    study.open_gate()
    assert study.is_exact()
    assert (len(scheduler.scripts()), study.repeats()) == (1, set())


def test_the_workers_that_a_queue_limit_lets_in_take_all_chunks(scheduler, study):
    scheduler.set(max_queued=3, slots=0)
    study.submit(12)
    assert "QOSMaxSubmitJobPerUserLimit" in str(Registry("runs").status())
    scheduler.set(slots=3)
    assert study.is_exact()
    assert study.repeats() == set()


def test_a_bad_account_fails_at_once_and_leaves_the_jobs_new(scheduler, study):
    with pytest.raises(RegistryError, match="Invalid account"):
        study.submit(2, resources={"account": "nobody"})
    assert study.reg.status().new == 40


def test_failing_polls_resubmit_nothing(scheduler, study):
    study.configure("slurm", lost_after=1)
    scheduler.set(slots=0)
    study.submit(2)
    scheduler.set(failing_polls=3)
    study.watch_until(lambda: not scheduler.get("failing_polls"))
    scheduler.set(slots=2)
    assert study.is_exact()
    assert len(scheduler.calls("sbatch")) == 1


def test_a_job_that_is_forgotten_before_it_starts_is_replaced(scheduler, study):
    scheduler.set(slots=0)
    study.submit(2)
    scheduler.set(tasks=[], slots=2)
    until(lambda: study.reg.status().lost == 40)  # or one look may find only one of the two overdue
    assert study.is_exact()
    assert len(scheduler.scripts()) == 2


@pytest.mark.parametrize("polls_fail", [False, True])
def test_a_submit_that_timed_out_is_adopted(scheduler, study, polls_fail):
    scheduler.set(submit_faults=["reply lost"], failing_polls=int(polls_fail))
    study.submit(2)
    assert study.is_exact()
    assert len(scheduler.calls("sbatch")) == 1


def test_a_submit_that_never_arrived_is_made_good(scheduler, study):
    scheduler.set(submit_faults=["request lost"], failing_polls=1)
    study.submit(2)
    until(lambda: study.reg.status().lost == 40)  # or one look may find only one of the two overdue
    assert study.is_exact()
    assert len(scheduler.scripts()) == 1


def test_waiting_polls_politely(scheduler, study):
    scheduler.set(slots=0)
    study.configure("slurm", lost_after=90)
    study.submit(100)
    before = len(scheduler.calls())
    with pytest.raises(TimeoutError):
        study.reg.wait(timeout=5, progress=False)
    assert len(scheduler.calls()) - before <= 5


def test_a_copy_leaves_the_originals_jobs_alone(scheduler, study):
    scheduler.set(slots=0)
    study.submit(2)
    shutil.copytree("runs", "copy")
    before = len(scheduler.calls())
    Registry("copy").status()
    Registry("copy").cancel()
    assert (len(scheduler.calls()), len(scheduler.tasks("queued"))) == (before, 2)


def test_cancelling_one_registry_spares_another(scheduler, study):
    scheduler.set(slots=0)
    study.submit(2)
    ours = list(scheduler.tasks())
    with pytest.warns(UserWarning, match="temp"):
        Registry("other").map(abs, [1, 2, 3]).submit(chunks=3).cancel()
    assert list(scheduler.tasks("queued")) == ours


def test_a_dry_run_shows_the_script_and_submits_nothing(scheduler, study):
    reg = Registry("runs")
    reg.map(abs, range(10))
    command = [sys.executable, "-m", "registry", "submit", "runs", "--chunks", "5", "--dry-run"]
    assert "#SBATCH --array=0-4" in subprocess.check_output(command, text=True)
    assert (scheduler.calls("sbatch"), reg.status().new) == ([], 10)


def test_processes_share_a_workers_cores_and_gpus(scheduler, study):
    def share(x):
        open(f"seen.{os.environ['CUDA_VISIBLE_DEVICES']}", "w").close()
        while sum(name.startswith("seen.") for name in os.listdir()) < 2:
            os.sched_yield()
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]

    resources = {"cpus": 6, "gpus": 4, "processes": 2, "setup": "export CUDA_VISIBLE_DEVICES=0,1,2,3"}
    with pytest.warns(UserWarning, match="temp"):
        jobs = Registry("runs").map(share, range(2)).submit(chunks=2, workers=1, resources=resources, call_timeout=30)
    assert sorted(jobs.results()) == [("0,1", "3"), ("2,3", "3")]

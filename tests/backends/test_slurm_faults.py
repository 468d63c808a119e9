"""The exact answer after each thing that a real Slurm can do to a run."""

import subprocess

import pytest
from services.waiting import until

from registry import Registry


def slurm_says(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def queue(field, states="running"):
    return slurm_says("squeue", "-h", "-r", "-t", states, "-o", field)


def is_purged(id_):
    return b"Invalid job id" in subprocess.run(["squeue", "-j", id_], capture_output=True).stderr


@pytest.fixture(params=[pytest.param(kind, marks=pytest.mark.clusters) for kind in ("slurm", "bare_slurm")])
def cluster(request, study):
    service = request.getfixturevalue(request.param)
    until(lambda: not queue("%i", "running,pending,completing"))
    study.configure("slurm")
    yield service
    study.close()  # while this cluster's variables are still set


def submit_and_hold(study, **options):
    """Two workers, each half way through its chunk, with the first half on disk."""
    study.submit(2, held=True, **options)
    study.wait_at_gate(2)
    until(lambda: study.reg.status().done == 20, timeout=30)
    return queue("%i")


def test_a_killed_job_and_a_purged_one(cluster, study):
    first, second = submit_and_hold(study)
    slurm_says("scancel", "--signal=KILL", first)
    study.watch_until(lambda: len(study.repeats()) >= 1)

    slurm_says("scancel", "--signal=KILL", *queue("%i"))
    until(lambda: is_purged(second), timeout=120)
    study.open_gate()
    assert study.is_exact()
    assert study.repeats() == {10, 30}


def test_a_node_set_down(cluster, study):
    submit_and_hold(study)
    node = queue("%N")[0]
    slurm_says("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    try:
        until(lambda: queue("%i", "pending"))
        study.open_gate()
        # Slurm holds a requeued job back for two minutes.
        slurm_says("scontrol", "update", f"jobid={','.join(queue('%i', 'pending'))}", "starttime=now")
        assert study.is_exact()
    finally:
        slurm_says("scontrol", "update", f"nodename={node}", "state=resume")
    assert study.repeats() <= {10, 30}


def test_a_controller_outage(cluster, study):
    submit_and_hold(study)
    [name] = set(queue("%j"))
    cluster.run("ctl-down")
    try:
        with pytest.raises(TimeoutError):
            study.reg.wait(timeout=5, progress=False)
        study.open_gate()
        assert study.is_exact()
    finally:
        cluster.run("ctl-up")
    assert study.repeats() == set()
    assert len(slurm_says("squeue", "-h", "-r", "-t", "all", "-n", name, "-o", "%i")) <= 2


def test_slurms_own_wall_time_kill(cluster, study):
    # The worker was told of no wall time, so it doesn't stop first.
    first, _ = submit_and_hold(study)
    slurm_says("scontrol", "update", f"jobid={first}", "endtime=now+1")
    # Slurm may purge it two seconds after it has ended.
    until(lambda: first in queue("%i", "timeout") or first not in queue("%i", "all"), timeout=150)
    study.open_gate()
    assert study.is_exact()
    assert study.repeats() <= {10, 30}


def test_jobs_that_cannot_start_show_slurms_reason(cluster, study):
    study.submit(2, resources={"queue": "short", "walltime": "1h"})
    until(lambda: "PartitionTimeLimit" in str(study.reg.status()))
    study.reg.cancel()
    assert (study.reg.status().cancelled, queue("%i", "pending")) == (40, [])


def test_a_failing_setup_line_is_shown_and_given_up(cluster, study):
    study.configure("slurm", launch_limit=2)
    study.submit(1, resources={"setup": ["echo tried >>tries", "echo no such environment >&2; exit 1"]})
    status = study.reg.wait(timeout=90, progress=False)
    assert (status.lost, status.failed) == (20, 0)
    assert "no such environment" in str(status)
    assert (study.folder / "tries").read_text().split() == ["tried"] * 2


def test_a_million_and_a_half_calls_in_292_chunks(slurm, study):
    study.configure("slurm", lost_after=30)
    study.reg = Registry("runs")
    study.reg.map(lambda x: x * x, range(1_457_500))
    with pytest.warns(UserWarning, match="temp"):
        study.reg.submit(chunks=292)
    assert study.reg.reduce("sum(result)").item() == sum(x * x for x in range(1_457_500))
    until(lambda: not queue("%i", "pending"), timeout=10)

"""Sites with quotas, smallest jobs and few large jobs, on a real Slurm; and what needs no scheduler at all."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
from faults.kit import kill
from registry_backends import LSF, PBS, SGE, HTCondor, Slurm
from support import configure, counts, until, worker_processes

from registry import Registry

pytestmark = pytest.mark.filterwarnings("ignore:.*temporary folder")


def ask(*command):
    return subprocess.check_output(command, text=True).strip()


def new_qos(*limits):
    name = f"q{uuid.uuid4().hex[:6]}"
    ask("sacctmgr", "-i", "add", "qos", name, *limits)
    ask("sacctmgr", "-i", "modify", "user", "root", "set", f"qos+={name}")
    trial = ["sbatch", "--test-only", f"--qos={name}", "-c2", "--wrap", "true"]
    until(lambda: not subprocess.run(trial, capture_output=True, check=False).returncode)
    return f"--qos={name}"


def submit_unattended(reg, chunks, **resources):
    """No worker finishes a call in the first launch, so only a steward can finish the run."""

    def late(x):
        while not os.path.exists("go"):
            time.sleep(0.1)
        return x

    jobs = reg.map(late, range(chunks))
    jobs.submit(backend="slurm", unattended=True, chunks=chunks, resources={"walltime": ["4s", "1min"], **resources})
    until(lambda: list(Path("reg/runs").glob("*/logs/1.*")), timeout=60)
    Path("go").touch()
    until(lambda: jobs.status().done == chunks, timeout=60)
    reg.cancel()


def test_a_quota_keeps_places_for_the_steward_and_its_successor(reg, limited_slurm):
    with pytest.warns(UserWarning, match="2 workers, so that its steward fits in your quota.*SubmitJob"):
        # The first workers must still fill the quota when the steward is submitted.
        submit_unattended(reg, 6, walltime=["8s", "1min"], extra=[new_qos("MaxSubmitJobsPerUser=3")])
    assert not any(steward.problem for steward in reg._store.log.read().stewards.values())


@pytest.mark.parametrize("flags", [[], ["Flags=DenyOnLimit"]])
def test_a_steward_is_no_smaller_than_the_queue_allows(reg, limited_slurm, flags):
    submit_unattended(reg, 1, cpus=2, extra=[new_qos("MinTRESPerJob=cpu=2", *flags)])


def test_only_the_first_workers_wait_for_the_users_own_job_and_jobs_have_their_maps_name(reg, slurm):
    first = ask("sbatch", "--parsable", "--hold", "-o", "/dev/null", "--wrap", "true")
    jobs = reg.map(abs, [1], name="fit: gènes")
    jobs.submit(backend="slurm", unattended=True, resources={"extra": [f"--dependency=afterok:{first}"]})
    waits = dict(line.split() for line in ask("squeue", "-h", "-o", "%j %E").splitlines())
    assert [waits[name].partition(":")[0] for name in waits if name.startswith("fit_g_nes-")] == ["afterok"]
    assert [waits[name].partition(":")[0] for name in waits if name.endswith("-s")] == ["afterany"]
    reg.cancel()
    ask("scancel", first)


@pytest.mark.parametrize(
    ("backend", "extra", "kept"),
    [
        (Slurm, ["--dependency=afterok:7 --qos=long", "-d", "singleton", "--begin now+60", "-H"], ["--qos=long"]),
        (SGE, ["-hold_jid 7,8", "-h", "-a 01011200 -l arch=x"], ["-l arch=x"]),
        (LSF, ['-w "done(7) && ended(8)"', "-b 20:00", "-H", "-R avx"], ["-R avx"]),
        (PBS, ["-W depend=afterok:7", "-h", "-W umask=077"], ["-W umask=077"]),
        (HTCondor, ["hold = true", "request_disk = 1GB"], ["request_disk = 1GB"]),
    ],
)
def test_flags_that_make_a_job_wait_are_known(backend, extra, kept):
    assert backend()._without_waits({"extra": extra}) == {"extra": kept}


@pytest.mark.parametrize("ending", ["and terminated", "and terminated by ann@login1", None])
def test_pbs_has_three_ways_to_say_that_a_person_deleted_a_job(ending):
    comment = f"Job run at Wed Dec 30 at 01:00 on (n1:ncpus=1) {ending}" if ending else "Subjob terminated"
    assert PBS()._state({"job_state": "F", "Exit_status": "271", "comment": comment}).reason.startswith("cancelled")


def test_one_job_has_many_nodes_and_outlives_one_of_them(reg, slurm):
    def on_node(x):
        node = os.environ["SLURMD_NODENAME"]
        Path(f"{node}.{os.environ['BATCHREG_INDEX']}.began").touch()
        while not os.path.exists("go"):
            time.sleep(0.1)
        return node

    configure("lost_after = 3")
    jobs = reg.map(on_node, range(30)).submit(backend="slurm", chunks=6, workers=2, resources={"nodes": 3})
    began = until(lambda: len(found := list(Path().glob("*.began"))) == 3 and found)
    assert sorted(path.name.split(".")[1] for path in began) == ["0", "1", "2"]
    (job,) = [line for line in ask("squeue", "-h", "-o", "%j %D").splitlines() if line.startswith("on_node-")]
    assert job.endswith(" 3")

    node = next(path.name.split(".")[0] for path in began if ".2." in path.name)
    kill([each for each in worker_processes() if node_of(each) == node])
    ask("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    try:
        until(lambda: node not in map(node_of, worker_processes()))
        with pytest.raises(TimeoutError):  # this frees its chunk, before the others can run out of work and leave
            jobs.wait(0)
        Path("go").touch()
        assert counts(jobs.wait(120)) == {"done": 30}
        assert node not in set(jobs.results())
        assert len(list(Path().glob("*.began"))) == 3  # the others went on, and nobody else was started
    finally:
        ask("scontrol", "update", f"nodename={node}", "state=resume")


def node_of(process):
    try:
        return process.environ().get("SLURMD_NODENAME")
    except psutil.Error:
        return None


def test_other_backends_refuse_nodes_and_point_to_the_work_command(reg):
    with pytest.raises(ValueError, match=r"workers=0.*batchreg work"):
        reg.map(abs, [1]).submit(resources={"nodes": 2})
    assert counts(reg.status()) == {"new": 1}


def test_with_no_workers_the_jobs_and_their_stages_wait_for_the_work_command(reg):
    first = reg.map(lambda x: {"y": 2 * x}, range(4), name="first")
    second = reg.map(lambda y: y + 1, first.select("y"), name="second")
    reg.submit(workers=0)
    with pytest.raises(TimeoutError, match="batchreg work"):
        reg.wait(0.2)
    assert counts(Registry("reg").status()) == {"queued": 4} and not worker_processes()
    subprocess.run([sys.executable, "-m", "registry", "work", "reg", "--processes", "1"], check=True)
    assert list(second.results()) == [1, 3, 5, 7]

    first.reset()
    first.submit(workers=0)
    assert counts(first.submit(workers=1).wait(60)) == {"done": 4}

"""The Slurm and Grid Engine backends, against what those really say."""

import os
import signal
import subprocess

import pytest
from registry_backends import SGE, Slurm
from services.waiting import until

from registry import RegistryError

SLEEP = ["sleep", "200"]


def reaching(state, backend, name, id_):
    """The reason given once a worker is in that state. Each look is by a new backend, as from a later process."""
    return until(lambda: (worker := backend().poll(name).get(id_)) and worker.state == state and worker).reason


@pytest.fixture(params=[pytest.param(kind, marks=pytest.mark.clusters) for kind in ("slurm", "sge")])
def backend(request, name):
    request.getfixturevalue(request.param)
    made = {"slurm": Slurm, "sge": SGE}[request.param]()
    yield made
    made.cancel(name)


def test_arrays_are_split_at_the_sites_limit(backend, name, tmp_path):
    ids = backend.start(["bash", "-c", f"echo $BATCHREG_INDEX >>{tmp_path}/ran"], 14, name=name, resources={})
    assert len({backend._job_of(id_) for id_ in ids}) == 2
    until(lambda: all(worker.state == "gone" for worker in backend.poll(name).values()))
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(14))


def test_a_job_that_can_never_start_is_held_with_the_reason(backend, name):
    ids = backend.start(SLEEP, 2, name=name, resources={"cpus": 64})
    assert {"Slurm": "PartitionConfig", "Grid Engine": "no suitable queues"}[backend._title] in reaching(
        "held", type(backend), name, ids[0]
    )


def test_a_held_task_can_be_cancelled_alone(backend, name):
    ids = backend.start(SLEEP, 4, name=name, resources={"extra": "--hold" if backend._title == "Slurm" else "-h"})
    assert reaching("held", type(backend), name, ids[0])
    backend.cancel(name, ids[1:3])
    assert {id_ for id_, worker in backend.poll(name).items() if worker.state != "gone"} == {ids[0], ids[3]}


def test_a_worker_that_a_person_cancelled_is_told_from_one_that_was_killed(backend, name, tmp_path):
    script = f"trap exit TERM USR2; echo $$ >{tmp_path}/$BATCHREG_INDEX; sleep 200 & wait"
    ids = backend.start(["bash", "-c", script], 2, name=name, resources={})
    pids = [until(lambda path=tmp_path / index: path.exists() and path.read_text()) for index in "01"]
    subprocess.run(["scancel" if backend._title == "Slurm" else "qdel", ids[0]], check=True)
    os.kill(int(pids[1]), signal.SIGKILL)
    assert [reaching("gone", type(backend), name, id_).startswith("cancelled") for id_ in ids] == [True, False]


def test_an_unknown_queue_is_refused_in_the_schedulers_words(backend, name):
    with pytest.raises(RegistryError, match=r"Invalid partition name|unknown queue"):
        backend.start(SLEEP, 2, name=name, resources={"queue": "nope"})


def test_a_queued_job_can_start_though_it_asks_for_everything(backend, name):
    resources = {"memory": "1GB", "cpus": 2, "walltime": "1h", "account": "lab"}
    [id_] = backend.start(SLEEP, 1, name=name, resources=resources)
    assert backend.poll(name)[id_].state in ("queued", "running")
    assert reaching("running", type(backend), name, id_) == ""


def test_a_hung_controller_that_took_the_job_does_not_get_it_twice(slurm, name):
    backend, controller = Slurm(), int((slurm.dir / "pids/slurmctld").read_text().split()[0])
    earlier = backend.start(SLEEP, 2, name=name, resources={"extra": "--hold"})
    submit, replies = backend._submit, []

    def submit_while_hung(*args):
        os.kill(controller, signal.SIGSTOP)
        try:
            replies.append(submit(*args))
        finally:
            os.kill(controller, signal.SIGCONT)
        return replies[-1]

    backend._submit = submit_while_hung
    ids = backend.start(SLEEP, 2, name=name, resources={"extra": "--hold"})
    assert [reply.says("timed out") for reply in replies] == [True]
    assert sorted(backend.poll(name)) == sorted(earlier + ids)
    backend.cancel(name)


def test_accounting_explains_a_job_that_slurm_has_purged(slurm, name):
    [id_] = Slurm().start(SLEEP, 1, name=name, resources={"extra": "--no-requeue --nodelist=n4"})
    reaching("running", Slurm, name, id_)
    subprocess.run(["scontrol", "update", "nodename=n4", "state=down", "reason=test"], check=True)
    subprocess.run(["scontrol", "update", "nodename=n4", "state=resume"], check=True)
    until(lambda: b"Invalid job id" in subprocess.run(["squeue", "-j", id_], capture_output=True).stderr, timeout=120)
    assert reaching("gone", Slurm, name, id_).startswith("preempted: NODE_FAIL")


def test_a_job_that_waits_for_grid_engines_slots_is_not_called_held(sge, name):
    [blocker] = SGE().start(SLEEP, 1, name=name, resources={"cpus": 8})
    reaching("running", SGE, name, blocker)
    ids = [SGE().start(SLEEP, 1, name=name, resources={"memory": size})[0] for size in ("1GB", "900TB")]
    workers = SGE().poll(name)
    SGE().cancel(name)
    assert [workers[id_].state for id_ in ids] == ["queued", "queued"]
    assert "mem_free" in workers[ids[1]].reason


def test_grid_engine_explains_an_error_state(sge, name, tmp_path):
    backend = SGE()
    [id_] = backend.start(SLEEP, 1, name=name, resources={"extra": f"-o {tmp_path}/missing/out"})
    assert "can't open output file" in reaching("held", type(backend), name, id_)
    backend.cancel(name)


def test_grid_engine_warns_before_the_wall_time(sge, name, tmp_path):
    command = ["bash", "-c", f"trap 'touch {tmp_path}/warned; exit' USR1; sleep 200 & wait"]
    # The warning comes a tenth of it before the kill, and a daemon that sleeps through that time only kills.
    SGE().start(command, 1, name=name, resources={"walltime": 40})
    assert until((tmp_path / "warned").exists, timeout=120)


def test_grid_engine_names_the_wall_time_as_the_cause(sge, name):
    [id_] = SGE().start(SLEEP, 1, name=name, resources={"walltime": 2})
    assert reaching("gone", SGE, name, id_).startswith("walltime")


@pytest.mark.parametrize("code", [99, 100])
def test_grid_engines_reserved_exit_codes_neither_rerun_nor_park_a_job(sge, name, code):
    [id_] = SGE().start(["bash", "-c", f"exit {code}"], 1, name=name, resources={})
    assert reaching("gone", SGE, name, id_) == "exit status 1"


def test_a_grid_engine_outage_is_no_answer(sge, name):
    sge.run("ctl-down")
    try:
        with pytest.raises(RegistryError, match="gave no answer"):
            SGE().poll(name)
    finally:
        sge.run("ctl-up")

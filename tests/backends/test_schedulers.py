"""Limits, refusals and lost replies, against the stand-ins."""

import time
from types import SimpleNamespace

import pytest
from registry_backends import LSF, Slurm, _commands
from services.waiting import until

from registry import RegistryError
from registry.base.errors import UncertainStart

SLEEP = ["sleep", "200"]


@pytest.fixture(params=["slurm", "lsf", "pbs", "torque"])
def scheduler(request, stand_in):
    return stand_in(request.param)


@pytest.fixture
def backend(scheduler):
    made = scheduler.backend()
    made._patience = 1
    return made


@pytest.fixture
def short_hang(scheduler, backend, monkeypatch):
    """A command's time runs out as soon as it hangs. A short limit would also end one that is only slow."""

    def monotonic():
        return time.monotonic() + backend._timeout * (scheduler.folder / "hanging").exists()

    monkeypatch.setattr(_commands, "time", SimpleNamespace(monotonic=monotonic))


def states(backend, name):
    return {id_: worker.state for id_, worker in backend.poll(name).items()}


def test_300_workers_are_one_submission_and_one_poll(scheduler, backend, name):
    scheduler.set(slots=0)
    ids = backend.start(SLEEP, 300, name=name, resources={})
    assert len(scheduler.scripts()) == 1
    before = len(scheduler.calls())
    assert states(backend, name) == dict.fromkeys(ids, "queued")
    assert len(ids) == 300
    assert len(scheduler.calls()) - before == (2 if "qsub" in scheduler.dialect.PROGRAMS else 1)  # qselect, then qstat


def test_an_array_limit_is_learnt_from_the_refusal(scheduler, backend, name, tmp_path):
    scheduler.set(max_array_size=4)
    ids = backend.start(["bash", "-c", f"echo $BATCHREG_INDEX >>{tmp_path}/ran"], 13, name=name, resources={})
    until(lambda: len(scheduler.tasks("ended")) == 13)
    assert ids == list(scheduler.tasks())
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(13))


def test_a_full_queue_takes_the_first_workers_and_says_why(scheduler, backend, name):
    scheduler.set(slots=0, max_queued=50)
    ids = backend.start(SLEEP, 300, name=name, resources={})
    assert ids == list(scheduler.tasks())
    assert len(scheduler.tasks()) == 50
    assert scheduler.dialect.MESSAGES["full"].splitlines()[0] in ids.refusal
    with pytest.raises(RegistryError, match="did not take"):
        backend.start(SLEEP, 2, name=name, resources={})


@pytest.mark.parametrize("fault", ["account", "down"])
def test_a_plain_refusal_is_tried_once_and_quoted(scheduler, backend, name, fault):
    scheduler.set(submit_faults=["down"] * (fault == "down"))
    with pytest.raises(RegistryError) as raised:
        backend.start(SLEEP, 8, name=name, resources={"account": "nobody"})
    assert not isinstance(raised.value, UncertainStart)
    assert scheduler.dialect.MESSAGES[fault].splitlines()[-1] in str(raised.value)
    assert len(scheduler.calls(scheduler.dialect.PROGRAMS[0])) == 1


@pytest.mark.parametrize("fault", ["reply lost", "hang"])
def test_a_submit_that_was_accepted_in_silence_is_adopted(scheduler, backend, name, fault, short_hang):
    scheduler.set(slots=0, submit_faults=["", fault])
    earlier = backend.start(SLEEP, 3, name=name, resources={})
    assert earlier + backend.start(SLEEP, 3, name=name, resources={}) == list(scheduler.tasks())
    assert len(scheduler.scripts()) == 2


def test_a_submit_whose_fate_is_unknown_is_not_sent_again(scheduler, backend, name):
    scheduler.set(slots=0, submit_faults=["", "request lost"])
    backend.start(SLEEP, 3, name=name, resources={})
    with pytest.raises(UncertainStart, match="not sent again"):
        backend.start(SLEEP, 3, name=name, resources={})
    assert len(scheduler.calls(scheduler.dialect.PROGRAMS[0])) == 2


@pytest.mark.parametrize("fault", ["failing_polls", "hanging_polls"])
def test_no_answer_is_an_error_and_never_an_empty_queue(scheduler, backend, name, fault, short_hang):
    scheduler.set(slots=0)
    ids = backend.start(SLEEP, 2, name=name, resources={})
    scheduler.set(**{fault: 1})
    with pytest.raises(RegistryError, match="gave no answer"):
        backend.poll(name)
    assert list(backend.poll(name)) == ids


def test_silence_from_bjobs_is_no_answer(stand_in, name):
    stand_in("lsf").set(silent_polls=1)
    with pytest.raises(RegistryError, match="gave no answer"):
        LSF().poll(name)


@pytest.mark.parametrize("count", [1, 2])
def test_a_held_job_says_so(scheduler, backend, name, count):
    flag = {"sbatch": "--hold", "bsub": "-H", "qsub": "-h"}[scheduler.dialect.PROGRAMS[0]]
    id_ = backend.start(SLEEP, count, name=name, resources={"extra": flag})[-1]
    worker = backend.poll(name)[id_]
    assert (worker.state, bool(worker.reason)) == ("held", True)


def test_a_later_process_learns_why_workers_ended(scheduler, backend, name):
    causes = ["memory", "walltime"] + ["preempted", "cancelled"] * (backend._title != "Torque")
    ids = backend.start(SLEEP, len(causes), name=name, resources={})
    until(lambda: len(scheduler.tasks("running")) == len(ids))
    for id_, cause in zip(ids, causes, strict=True):
        scheduler.end(id_, cause)
    until(lambda: not scheduler.tasks("running"))
    workers = scheduler.backend().poll(name)
    assert [(workers[id_].state, workers[id_].reason.split(":")[0]) for id_ in ids] == [("gone", c) for c in causes]


def test_pbs_without_history_just_forgets(stand_in, name):
    pbs = stand_in("pbs")
    pbs.set(history=False)
    pbs.backend().start(["true"], 2, name=name, resources={})
    until(lambda: len(pbs.tasks("ended")) == 2)
    assert pbs.backend().poll(name) == {}


def test_an_enclosing_allocation_does_not_leak(stand_in, name, monkeypatch):
    slurm = stand_in("slurm")
    dropped = {"SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_CPUS_PER_TASK", "SLURM_JOB_END_TIME", "SQUEUE_PARTITION"}
    dropped |= {"CUDA_VISIBLE_DEVICES", "SBATCH_JOB_NAME", "SBATCH_PARTITION"}
    kept = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    for variable in dropped | kept:
        monkeypatch.setenv(variable, "1")
    Slurm().start(["true"], 1, name=name, resources={"queue": "short"})
    assert set(slurm.calls("sbatch")[0]["variables"]) & (dropped | kept) == kept
    assert "SQUEUE_PARTITION" not in slurm.calls("squeue")[0]["variables"]


@pytest.mark.parametrize("words", ["temporarily unable to accept job", "job queue full"])
def test_sbatch_is_not_left_to_retry_a_full_cluster(stand_in, name, words):
    sbatch = stand_in("slurm").folder / "sbatch"
    sbatch.write_text(f"#!/bin/sh\necho Slurm {words}, sleeping and retrying >&2; sleep 200\n")
    with pytest.raises(RegistryError, match=f"did not take.*{words}"):
        Slurm().start(["true"], 4, name=name, resources={})


def test_a_slurm_at_its_job_count_gets_smaller_arrays(stand_in, name):
    sbatch = stand_in("slurm").folder / "sbatch"
    refuse = "echo Batch job submission failed: MaxJobCount limit reached >&2; exit 1"
    sbatch.write_text(f"#!/bin/sh\nif grep -q array=0-3; then {refuse}; fi; echo $$\n")
    assert len(Slurm().start(["true"], 4, name=name, resources={})) == 4


def test_a_job_that_a_slurm_federation_has_revoked_runs_only_if_another_copy_does(stand_in, name):
    rows = [f"{id_}|{state}|{name}|None" for id_, state in [(1, "REVOKED"), (2, "RUNNING"), (2, "REVOKED")]]
    (stand_in("slurm").folder / "squeue").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    assert states(Slurm(), name) == {"1": "gone", "2": "running"}


def test_an_array_that_torque_has_just_forgotten_is_no_outage(stand_in, name):
    torque = stand_in("torque")
    torque.set(slots=0)
    [id_] = torque.backend().start(SLEEP, 1, name=name, resources={})
    (torque.folder / "qselect").write_text(f"#!/bin/sh\necho '7[].head'; echo {id_}.head\n")
    assert states(torque.backend(), name) == {id_: "queued"}


def test_a_missing_client_is_named(name, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(RegistryError, match="`sbatch` is not on the PATH"):
        Slurm().start(["true"], 1, name=name, resources={})

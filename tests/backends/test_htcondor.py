"""What HTCondor does beyond the contract."""

import subprocess

import psutil
import pytest
from registry_backends import HTCondor
from registry_backends.htcondor import _state
from services.waiting import until

from registry import RegistryError, WorkerState

SLEEP = ["sleep", "200"]


@pytest.fixture
def backend(htcondor, open_folder, name):
    yield HTCondor()
    HTCondor().cancel(name)


def described(count=1, **resources):
    return HTCondor().script(["true"], count, name="job", resources=resources).splitlines()


def test_every_resource_becomes_a_submit_command():
    lines = described(300, walltime="26h", memory="4GB", cpus=4, gpus=2, account="lab", extra=["+Flavour = 1"])
    wanted = (
        "allowed_job_duration = 93600|request_memory = 4096MB|request_cpus = 4|request_gpus = 2|accounting_group = lab"
    )
    assert set(lines) >= set(wanted.split("|"))
    assert lines[-2:] == ["+Flavour = 1", "queue 300"]


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"queue": "long"}, "has no queues"),
        ({"account": "$(HOME)"}, "accounting group"),
        ({"extra": "--hold"}, "submit commands such as"),
        ({"extra": "queue 5"}, "submit commands such as"),
        ({"extra": "Batch_Name = mine"}, "can't set Batch_Name"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(resources, words):
    with pytest.raises(ValueError, match=words):
        described(**resources)


def test_a_later_process_learns_why_each_worker_waits_or_has_ended(backend, name):
    site_policy = ["periodic_hold = JobStatus == 2", 'periodic_hold_reason = "Job went over its memory request"']
    cases = [
        (SLEEP, {"walltime": 1}, "gone", "walltime: "),
        (SLEEP, {"extra": site_policy}, "held", "Job went over"),
        (SLEEP, {"extra": "hold = true"}, "held", "submitted on hold"),
        (SLEEP, {"cpus": 64}, "queued", "no match"),
        (["bash", "-c", "exit 3"], {}, "gone", "exit code 3"),
        (["bash", "-c", "kill -9 $$"], {}, "gone", "killed by signal 9"),
        (SLEEP, {"cpus": 64}, "gone", "cancelled: "),
    ]
    ids = [backend.start(command, 1, name=name, resources=resources)[0] for command, resources, *_ in cases]
    subprocess.run(["condor_rm", ids[-1]], check=True)

    # What passed a limit does not stay in the queue.
    until(lambda: subprocess.check_output(["condor_q", "-af:j", "JobStatus"], text=True).split()[::2] == ids[1:4])
    until(lambda: HTCondor().poll(name)[ids[1]].state == "held")  # it may start after the others have ended
    workers = until(lambda: (found := HTCondor().poll(name)).keys() == set(ids) and found[ids[3]].reason and found)
    for id_, (_, _, state, words) in zip(ids, cases, strict=True):
        assert (workers[id_].state, workers[id_].reason[: len(words)]) == (state, words)


def test_arrays_are_split_at_the_pools_limit_and_words_are_no_macros(backend, name, open_folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    words = "$(Process) $$(Memory) $ENV(HOME) $RANDOM_CHOICE(1,2)"
    script = 'echo "$1 ${OMP_NUM_THREADS:-unset}" >out.$BATCHREG_INDEX'
    ids = backend.start(["bash", "-c", script, "worker", words], 8, name=name, resources={})
    until(lambda: all(worker.state == "gone" for worker in backend.poll(name).values()))
    assert len({backend._job_of(id_) for id_ in ids}) == 2
    written = {path.name: path.read_text() for path in open_folder.iterdir()}
    assert written == {f"out.{index}": f"{words} unset\n" for index in range(8)}


def test_a_refusal_is_quoted_and_an_outage_is_no_answer(htcondor, backend, name, monkeypatch):
    with pytest.raises(RegistryError, match=r"did not take.*Parse error"):
        backend.start(SLEEP, 2, name=name, resources={"extra": "requirements = (("})
    master = psutil.Process(int((htcondor.dir / "pids/master").read_text().split()[0]))
    [schedd] = [daemon for daemon in master.children() if daemon.name() == "condor_schedd"]
    schedd.suspend()
    try:
        with monkeypatch.context() as impatient, pytest.raises(RegistryError, match="gave no answer: `condor_q`"):
            impatient.setattr(backend, "_timeout", 1)
            backend.poll(name)
    finally:
        schedd.resume()


def test_a_full_disk_is_no_lack_of_memory_and_memory_has_a_default():
    assert _state({"JobStatus": 5, "HoldReasonCode": 34, "HoldReasonSubCode": 104}).state == "held"
    assert _state({"JobStatus": 5, "HoldReasonCode": 34, "HoldReasonSubCode": 102}).reason.startswith("memory")
    assert "request_memory = 1024MB" in described()


def test_jobs_that_are_not_yet_made_are_queued_and_a_removal_with_a_reason_is_a_cancel(backend, name):
    ids = backend.start(SLEEP, 4, name=name, resources={"extra": ["max_materialize = 1"]})
    until(lambda: (states := backend.poll(name)).get(ids[0], WorkerState("queued")).state == "running" and states)
    assert [backend.poll(name)[id_].state for id_ in ids] == ["running", "queued", "queued", "queued"]
    subprocess.run(["condor_rm", "-reason", "wrong input", ids[0]], check=True, capture_output=True)
    until(lambda: backend.poll(name).get(ids[0], WorkerState("gone")).reason.startswith("cancelled"))


def test_functions_and_values_with_line_breaks_arrive(backend, name, open_folder):
    environment = {"BASH_FUNC_module%%": "() {  echo loaded\n}", "TWO": "it's\n$(b)"}
    command = ["/bin/bash", "-c", f'(module; echo "$TWO") >{open_folder}/draft; mv {open_folder}/{{draft,out}}']
    backend.start(command, 1, name=name, resources={}, environment=environment)
    until((open_folder / "out").exists)
    assert (open_folder / "out").read_text() == "loaded\nit's\n$(b)\n"

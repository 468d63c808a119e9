import os
import signal
import subprocess
import sys
import time

import pytest
from registry_backends import Local, _roster, local
from services.waiting import until

from registry import RegistryError
from registry.base.process import birth


@pytest.fixture
def backend(name):
    yield Local()
    Local().cancel(name)


def reporting(variable, path):
    return ["bash", "-c", f'echo "${variable}" >>{path}; exec sleep 200']


def lines(path, count):
    until(lambda: path.exists() and len(path.read_text().split()) == count)
    return path.read_text().split()


def test_a_killed_worker_is_gone_though_nobody_has_reaped_it(backend, name):
    [id_] = backend.start(["sleep", "200"], 1, name=name, resources={})
    pid = int(id_.split("-")[0])
    os.kill(pid, signal.SIGKILL)
    until(lambda: birth(pid) is None)
    look = f"from registry_backends import Local; print(Local().poll({name!r})[{id_!r}].state)"
    assert subprocess.check_output([sys.executable, "-c", look], text=True) == "gone\n"
    assert backend.poll(name)[id_].reason == "killed by SIGKILL"


def test_a_stopped_worker_can_be_cancelled(backend, name):
    [id_] = backend.start(["sleep", "200"], 1, name=name, resources={})
    os.kill(int(id_.split("-")[0]), signal.SIGSTOP)
    backend.cancel(name)
    assert until(lambda: backend.poll(name)[id_].state == "gone")


def test_another_machine_lists_nothing_and_signals_nothing(backend, name, monkeypatch):
    [id_] = backend.start(["sleep", "200"], 1, name=name, resources={})
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(_roster, "machine", lambda: "elsewhere")
        assert backend.poll(name) == {}
        backend.cancel(name)
    assert backend.poll(name)[id_].state == "running"


def test_workers_share_the_cores(backend, name, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    assert [backend._default_workers(wanted) for wanted in ({}, {"cpus": 3}, {"processes": 4}, {"cpus": 9})] == [
        8,
        2,
        2,
        1,
    ]
    command = reporting("BATCHREG_CORES", tmp_path / "cores")
    backend.start(command, 3, name=name, resources={"queue": "ignored", "extra": "--also"})
    backend.start(command, 1, name=name, resources={})
    assert lines(tmp_path / "cores", 4) == ["2"] * 4


def test_workers_get_gpus_of_their_own_and_a_replacement_gets_the_free_ones(backend, name, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    command, resources = reporting("CUDA_VISIBLE_DEVICES", tmp_path / "gpus"), {"gpus": 2}
    assert backend._default_workers(resources) == 2
    with pytest.raises(ValueError, match="need 6 GPUs"):
        backend.start(command, 3, name=name, resources=resources)
    ids = backend.start(command, 2, name=name, resources=resources)
    assert sorted(lines(tmp_path / "gpus", 2)) == ["4,5", "6,7"]
    backend.cancel(name, ids[1:])
    until(lambda: backend.poll(name)[ids[1]].state == "gone")
    backend.start(command, 1, name=name, resources=resources)
    assert lines(tmp_path / "gpus", 3)[-1] == "6,7"


def test_a_command_that_cannot_start_is_an_error(backend, name):
    with pytest.raises(RegistryError, match="could not start /nonexistent"):
        backend.start(["/nonexistent"], 2, name=name, resources={})


def test_old_names_are_forgotten_unless_they_have_a_live_worker(name, tmp_path, monkeypatch):
    monkeypatch.setattr(_roster, "folder", lambda: str(tmp_path))
    backend = Local()
    backend.start(["sleep", "200"], 1, name=name, resources={})
    [ended] = backend.start(["true"], 1, name="ended", resources={})
    until(lambda: backend.poll("ended")[ended].state == "gone")
    for path in tmp_path.iterdir():
        os.utime(path, (0, time.time() - 30 * 86400))
    _roster.tidy()
    kept = [path.stem for path in tmp_path.glob("*.roster")]
    backend.cancel(name)
    assert kept == [name]


def test_the_local_backend_imports_no_other():
    code = "import sys; from registry_backends import Local; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"joblib", "pyarrow", "registry_backends._scheduler", "registry_backends.ssh"} & set(modules)

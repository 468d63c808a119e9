import os
import socket

import pytest
from registry_backends import Joblib
from registry_backends._joblib_dask import DaskCluster
from services.waiting import until

from registry import RegistryError

PLUGIN = """
import joblib

def register():
    joblib.register_parallel_backend("mine", joblib.parallel.BACKENDS["threading"])
"""
# As much of Ray as we use, for a cluster of one CPU.
RAY = """
import sys, types, joblib

class Backend(joblib.parallel.BACKENDS["threading"]):
    def effective_n_jobs(self, n_jobs):
        if n_jobs > 1:
            raise ValueError("Tried to start a pool with more processes than the cluster has CPUs")
        return 1

def init(address): pass
def remote(function): return types.SimpleNamespace(remote=lambda task: (function, task))
def get(calls):
    for function, task in calls:
        task.environment["ON_RAY"] = "7"
        function(task)

sys.modules["ray.util.joblib"] = types.SimpleNamespace(
    register_ray=lambda: joblib.register_parallel_backend("ray", Backend), __spec__=None
)
"""
AT_START = dict(os.environ)


def endings(backend, name):
    until(lambda: all(worker.state == "gone" for worker in backend.poll(name).values()))
    return [worker.reason for worker in backend.poll(name).values()]


def test_a_backend_from_another_package_runs_workers(name, tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    backend = Joblib("mine", register="plugin:register")
    backend.start(["bash", "-c", "exit $BATCHREG_INDEX"], 2, name=name, resources={})
    assert endings(backend, name) == ["exit code 0", "exit code 1"]


def test_a_ray_cluster_with_one_cpu_is_asked_for_no_more_and_runs_the_workers_itself(name, tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text(RAY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    backend = Joblib(address="ray://127.0.0.1:1")
    backend.start(["bash", "-c", "exit $ON_RAY"], 2, name=name, resources={})
    assert endings(backend, name) == ["exit code 7"] * 2


def test_the_dask_cluster_leaves_no_variable_for_later_tests(dask_address):
    set_by_dask = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED", "MALLOC_TRIM_THRESHOLD_")
    assert [name for name in set_by_dask if os.environ.get(name) != AT_START.get(name)] == []


def test_a_failure_inside_joblib_is_the_workers_reason(name):
    backend = Joblib("mine", register="no_such_module:register")
    backend.start(["true"], 1, name=name, resources={})
    assert endings(backend, name) == ["joblib failed: ModuleNotFoundError: No module named 'no_such_module'"]


def test_workers_queue_for_dasks_threads_and_a_cancelled_one_never_starts(dask_address, name, tmp_path):
    backend = Joblib(address=dask_address)
    assert backend._default_workers({"cpus": 2}) == 2
    backend.start(["bash", "-c", f"touch {tmp_path}/$BATCHREG_INDEX; exec sleep 200"], 6, name=name, resources={})
    until(lambda: sorted(worker.state for worker in backend.poll(name).values()) == ["queued"] * 2 + ["running"] * 4)
    until(lambda: len(list(tmp_path.iterdir())) >= 4)  # a worker is running before its shell has done anything
    backend.cancel(name, [id_ for id_, worker in backend.poll(name).items() if worker.state == "queued"])
    backend.cancel(name)
    assert sorted(endings(backend, name)) == ["cancelled"] * 2 + ["killed by SIGTERM"] * 4
    assert len(list(tmp_path.iterdir())) == 4


def test_a_dask_scheduler_that_is_down_is_no_answer(name, monkeypatch):
    monkeypatch.setattr(DaskCluster, "timeout", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RegistryError, match="gave no answer"):
            Joblib(address=f"tcp://127.0.0.1:{closed.getsockname()[1]}").poll(name)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "lokey"}, "Did you mean 'loky'"),
        ({"backend": "dask"}, "needs the address"),
        ({"backend": "loky", "address": "x"}, "takes no address"),
        ({"register": "module"}, "module:function"),
    ],
)
def test_wrong_options_fail_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        Joblib(**options)


def test_gpus_cannot_be_honoured(name):
    with pytest.raises(ValueError, match="can't reserve gpus"):
        Joblib().start(["true"], 1, name=name, resources={"gpus": 1})

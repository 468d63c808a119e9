import inspect
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from faults.kit import ByHand
from registry_backends import Slurm
from support import configure, counts, files_in, run_script, until

from registry import Registry, RegistryError, grid
from registry.base.config import Config
from registry.dispatch.submit.options import OPTIONS
from registry.dispatch.submit.request import Request, make_request


def chunk_sizes(jobs):
    jobs.wait()
    return jobs.reduce("SELECT count(*) AS n FROM jobs GROUP BY job_map, job_chunk ORDER BY job_chunk")["n"]


def test_chunks(reg):
    assert chunk_sizes(reg.map(abs, range(10), name="a").submit(chunks=3)) == [3, 3, 4]
    assert chunk_sizes(reg.map(abs, range(10), name="b").submit(chunk_size=4)) == [4, 4, 2]
    assert chunk_sizes(reg.map(abs, range(2), name="c").submit(chunks=50)) == [1, 1]
    reg.jobs.reset()
    assert chunk_sizes(reg.submit(chunks=5)) == [5, 5, 5, 5, 2]


def test_workers_live_across_chunks_and_outlive_a_driver_without_a_main_guard():
    script = """
        import os, time
        from registry import Registry
        def where(x):
            while not os.path.exists("go"):
                time.sleep(0.01)
            return os.getpid()
        Registry("reg").map(where, range(40)).submit(chunks=20, workers=2)
    """
    run_script(script)
    Path("go").touch()
    viewer = Registry("reg", readonly=True)
    until(lambda: viewer.status().done == 40)
    assert viewer.reduce("count(DISTINCT result)").item() <= 2


def test_a_second_submit_takes_only_what_is_not_done(reg):
    def once(x):
        with open(f"call-{x}", "x"):
            return 1 / x

    reg.map(once, range(4)).submit().wait()
    os.remove("call-0")
    assert counts(reg.submit().wait()) == {"done": 3, "failed": 1}
    assert reg.errors()["job_error"] == ["ZeroDivisionError: division by zero"]


def test_a_sample_is_repeatable_and_status_then_estimates_the_rest(reg):
    jobs = reg.map(abs, range(10_000))
    pilots = [jobs.sample(20, seed=seed).reduce("SELECT list(x ORDER BY x) FROM jobs").item() for seed in (0, 0, 1)]
    assert pilots[0] == pilots[1] != pilots[2]
    jobs.sample(20).submit().wait()
    assert "the 9,980 new jobs will need about" in str(reg.status())
    assert len(jobs.sample(10**6)) == 10_000


@pytest.mark.parametrize("chunks", [4, 30])
def test_cost_balances_chunks_and_starts_with_the_dearest(reg, chunks):
    jobs = reg.map(lambda n, rep: n, grid(n=[1, 2, 100], rep=range(100)), name="f")
    jobs.where("n < 100 OR rep < 30").submit(chunks=chunks, cost="n").wait()
    table = reg.reduce(
        "SELECT sum(n) AS s, max(n) AS top FROM jobs WHERE job_state = 'done' GROUP BY job_chunk ORDER BY job_chunk"
    )
    assert (len(table), sum(table["s"]), table["top"][0]) == (chunks, 3300, 100)
    assert max(table["s"]) - min(table["s"]) <= 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chunks": 0}, ValueError, "at least 1"),
        ({"chunks": 2.5}, TypeError, "whole number"),
        ({"chunks": 1, "chunk_size": 1}, ValueError, "not both"),
        ({"chunk_size": 1}, ValueError, "larger ones"),
        ({"backend": "slurn"}, ValueError, "Did you mean 'slurm'"),
        ({"resources": {"mem": "1GB"}}, ValueError, "Did you mean 'memory'"),
        ({"resources": {"memory": 4000}}, TypeError, "with a unit"),
        ({"resources": {"walltime": "1:30"}}, ValueError, "no duration"),
        ({"resources": {"memory": ["2GB", "1GB"]}}, ValueError, "small to large"),
        ({"call_timeout": -1}, ValueError, "more than zero"),
        ({"recycle_slowdown": 1}, ValueError, "more than 1"),
        ({"cost": "y"}, ValueError, "no column 'y'"),
        ({"cost": "x - 1"}, ValueError, "for job 0 it is -1"),
    ],
)
def test_bad_options_change_nothing(reg, options, error, message):
    reg.map(lambda x: x, range(200_000))
    before = files_in("reg")
    with pytest.raises(error, match=message):
        reg.submit(**options)
    assert files_in("reg") == before


def test_the_backend_comes_from_the_call_then_the_environment_then_the_file(reg, monkeypatch):
    reg.map(abs, [1])
    configure('backend = "from-file"')
    Path("below").mkdir()
    monkeypatch.chdir("below")
    with pytest.raises(ValueError, match="from-file"):
        reg.submit()
    monkeypatch.setenv("BATCHREG_BACKEND", "from-environment")
    with pytest.raises(ValueError, match="from-environment"):
        reg.submit()
    assert reg.submit(backend="local").wait().done == 1


def test_the_config_file_caps_workers_and_gives_resources(reg):
    configure('max_workers = 1\n[resources]\nsetup = ["export FROM_SETUP=yes"]')
    jobs = reg.map(lambda x: os.environ["FROM_SETUP"] + os.environ["BATCHREG_INDEX"], range(8), name="f")
    assert set(jobs.submit(chunks=8, workers=4).results()) == {"yes0"}


@pytest.mark.parametrize("text", ["max_worker = 1", "logs = 'no'", "lost_after = 0", "[duckdb]\nthread = 1", "= ="])
def test_a_bad_config_file_is_named(reg, text):
    configure(text)
    with pytest.raises(RegistryError, match=r"batchreg\.toml can't be used"):
        reg.submit()


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_config_file_is_skipped(reg):
    reg.map(abs, [1])
    configure('[resources]\nsetup = "touch ran"')
    os.chown("batchreg.toml", 12345, -1)
    with pytest.warns(UserWarning, match="another user owns it"):
        reg.submit().wait()
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can give a file away")
def test_the_backend_of_another_users_submission_is_never_called():
    run_script("""
        import os, time
        from registry import Registry
        def held(x):
            while not os.path.exists("go"):
                time.sleep(0.01)
        Registry("reg").map(held, [0]).submit()
    """)
    os.chown(next(Path("reg/runs").iterdir()), 12345, -1)
    assert "user 12345 submitted these jobs" in str(Registry("reg").status())
    Path("go").touch()
    assert Registry("reg").wait().done == 1


class Refusing(ByHand):
    def start(self, command, count, *, name, resources, environment=None):
        raise RegistryError("no such partition")


@pytest.mark.filterwarnings("ignore:.*temporary folder")
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_refused_submit_leaves_failed_lost_and_cancelled_jobs_as_they_were(reg, is_closed):
    configure("launch_limit = 1")
    failing = reg.map(lambda x: 1 / x, [0, 1], name="failing").submit(workers=1)
    lost = reg.map(abs, [1], name="lost").submit(resources={"setup": "false"})
    reg.map(abs, [1], name="cancelled").submit(backend=ByHand()).cancel()
    reg.map(abs, [1], name="new")
    reg.wait() if is_closed else until(
        lambda: lost.status().lost and counts(failing.status()).keys() == {"done", "failed"}
    )
    commits = files_in("reg/log")
    with pytest.raises(RegistryError, match="no such partition"):
        reg.submit(backend=Refusing(), unattended=True)
    assert counts(reg.status()) == dict.fromkeys(["new", "done", "failed", "lost", "cancelled"], 1)
    assert files_in("reg/log") == commits
    assert counts(reg.submit().wait()) == {"done": 4, "failed": 1}


def test_a_request_goes_to_json_and_back():
    options = {"chunks": 3, "retries": 2, "crash_limit": 3, "resources": {"memory": ["1GB", "2GB"]}, "unattended": True}
    request = make_request(Config(), options | {"backend": Slurm(max_array_size=5)})
    restored = Request.from_json(json.loads(json.dumps(request.to_json())))
    assert replace(restored, backend=request.backend) == request
    assert (type(restored.backend), restored.to_json()) == (Slurm, request.to_json())
    assert request.named == ("backend", "chunks", "resources", "retries", "unattended")


def test_submit_has_the_options_of_the_table_with_the_defaults_that_workers_have():
    _, *parameters = inspect.signature(Registry.submit).parameters.values()
    assert [parameter.name for parameter in parameters] == [option.name for option in OPTIONS]
    assert make_request(Config(), {parameter.name: parameter.default for parameter in parameters}).named == ()


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can write files as another user")
def test_a_submitter_whose_files_all_belong_to_nobody_can_poll_and_cancel():
    """As on NFS with root_squash: the process is root's, and each file that it makes is nobody's."""
    start = """
        import ctypes, sys, time
        from registry import Registry
        libc = ctypes.CDLL(None)
        libc.prctl(28, 4, 0, 0, 0)  # PR_SET_SECUREBITS, so that it may still open what root may
        libc.setfsuid(65534)
        reg = Registry("reg")
    """
    run_script(start + "    reg.map(time.sleep, [600], name='f').submit()")
    assert next(Path("reg/runs").iterdir()).stat().st_uid == 65534
    said = run_script(start + "    import warnings; warnings.simplefilter('error'); print(reg.status()); reg.cancel()")
    assert "submitted these jobs" not in said
    assert counts(Registry("reg").status()) == {"cancelled": 1}

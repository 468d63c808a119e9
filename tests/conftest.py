import os
import re
from contextlib import suppress

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import until, worker_processes

from registry import Registry

pytest_plugins = ["services.fixtures"]

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# TEST_SEED=random tries new examples, and a failure prints how to repeat it.
IS_SEEDED = os.environ.get("TEST_SEED") != "random"
settings.register_profile(
    "seeded",
    derandomize=IS_SEEDED,
    print_blob=not IS_SEEDED,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--clusters", action="store_true", help="also start real servers and test against them")
    parser.addoption("--huge", action="store_true", help="also run the tests that need several GB")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for option in ("clusters", "huge"):
            if item.get_closest_marker(option) and not config.getoption(option):
                item.add_marker(pytest.mark.skip(reason=f"needs --{option}"))


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test works in its own folder, sees no settings of the user's, and may leave no process behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "no-config"))
    monkeypatch.setenv("BATCHREG_TEST", str(tmp_path))
    for name in list(os.environ):
        if re.fullmatch(
            r"\w+_THREADS|LOKY_\w+|CUDA_VISIBLE_DEVICES|SLURM_(JOB|MEM|CPUS)_\w+|BATCHREG_(BACKEND|CORES)", name
        ):
            monkeypatch.delenv(name)
    yield
    try:
        until(lambda: not worker_processes(), timeout=20)
    finally:
        for process in worker_processes():
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def reg(tmp_path, request):
    """Whatever a test does to it, its files must be sound afterwards, unless the test is marked `damages`."""
    yield Registry(tmp_path / "reg")
    if not request.node.get_closest_marker("damages"):
        summary = Registry(tmp_path / "reg", readonly=True).verify()
        assert summary.ok, summary

"""Several hosts on a real NFS. scenarios.py has what each does."""

import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "scenario", ["pipeline", "shared_limit", "version_3", "memory_kill", "squashed_root", "troubles"]
)
def test_on_nfs(nfs, scenario):
    nfs.run("run", "server", sys.executable, "-B", Path(__file__).with_name("scenarios.py"), scenario)

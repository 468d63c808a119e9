"""Fixtures for the servers.

Each, such as `s3` or `slurm`, puts a server's variables in the environment for one test. A server starts once for each
test process; a fixture with a wider scope asks for `s3_server` and so on, and uses `.env`.
"""

import pytest

from .service import running

# Small limits, so that arrays get split and ended jobs get forgotten within a test.
SLURM_SETTINGS = {"TB_MIN_JOB_AGE": 2, "TB_MAX_ARRAY_SIZE": 11, "TB_KILL_WAIT": 5, "TB_SLURM_EXTRA": "MessageTimeout=3"}
SERVERS = set()


def _fixtures(name, script, **settings):
    SERVERS.add(f"{name}_server")

    @pytest.fixture(scope="session", name=f"{name}_server")
    def server(request):
        if not request.config.getoption("clusters"):  # reached by getfixturevalue, which collection can't see
            pytest.skip("needs --clusters")
        with running(script, **settings) as service:
            yield service

    @pytest.fixture(name=name)
    def applied(request, monkeypatch):
        return request.getfixturevalue(f"{name}_server").apply(monkeypatch)

    SERVERS.add(name)
    return server, applied


s3_server, s3 = _fixtures("s3", "s3.sh")
sshd_server, sshd = _fixtures("sshd", "sshd.sh")
slowfs_server, slowfs = _fixtures("slowfs", "slowfs.py")
sge_server, sge = _fixtures("sge", "sge.sh", TB_MAX_ARRAY_SIZE=11)
htcondor_server, htcondor = _fixtures("htcondor", "htcondor.sh")
slurm_server, slurm = _fixtures("slurm", "slurm.sh", **SLURM_SETTINGS)
limited_slurm_server, limited_slurm = _fixtures(
    "limited_slurm", "slurm.sh", TB_MIN_JOB_AGE=15, TB_SLURM_EXTRA="AccountingStorageEnforce=limits,qos"
)
nfs_server, nfs = _fixtures("nfs", "nfs.sh", TB_NFS_LEASE=10)
bare_slurm_server, bare_slurm = _fixtures("bare_slurm", "slurm.sh", TB_ACCOUNTING=0, **SLURM_SETTINGS)


def pytest_itemcollected(item):
    if SERVERS.intersection(getattr(item, "fixturenames", ())):
        item.add_marker(pytest.mark.clusters)

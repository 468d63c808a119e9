import sys
from pathlib import Path

import pytest
from support import counts, write_script

# As on Lustre with noflock, or NFS without lockd.
NO_LOCKS = """
    import errno, fcntl, os, stat

    def refusing(lock):
        def on_no_file(descriptor, *arguments):
            open(os.environ["LOCKS_ASKED"], "w").close()
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.ENOLCK, "No locks available")
            return lock(descriptor, *arguments)
        return on_no_file

    fcntl.lockf, fcntl.flock = refusing(fcntl.lockf), refusing(fcntl.flock)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a pipe")
def test_workers_need_no_file_locks(reg, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write_script(NO_LOCKS, "site/sitecustomize.py").parent))
    monkeypatch.setenv("LOCKS_ASKED", str(Path("asked").resolve()))
    assert counts(reg.map(abs, range(5)).submit(chunks=1).wait()) == {"done": 5}
    assert Path("asked").exists()

"""One server, started and stopped by its script in this folder."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


class Service:
    """`env` is what a client needs, and `dir` holds the server's state and logs."""

    def __init__(self, script, folder, settings):
        path = Path(__file__).with_name(script)
        self._command = [sys.executable if path.suffix == ".py" else "bash", str(path)]
        # Taken now: what a test does to the environment later must not reach the daemons.
        self._environment = {**os.environ, **settings}
        self.dir = folder
        self.env = {}

    def run(self, verb, *args):
        """Run one of the verbs listed at the top of the script, and return what it printed."""
        command = [*self._command, verb, str(self.dir), *map(str, args)]
        done = subprocess.run(command, env=self._environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            logs = sorted(self.dir.glob("log/*.out"), key=os.path.getmtime)[-3:]
            tails = "".join(f"\n--- {log.name}\n{log.read_text(errors='replace')[-1500:]}" for log in logs)
            pytest.fail(f"{shlex.join(command)} failed:\n{done.stderr}{tails}", pytrace=False)
        if verb == "start":
            lines = (self.dir / "env").read_text().splitlines()
            self.env = dict(shlex.split(line)[1].split("=", 1) for line in lines)
        return done.stdout

    def apply(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self


@contextlib.contextmanager
def running(script, **settings):
    # Not under pytest's tmp_path: the path of a Unix socket has to be short.
    folder = Path(tempfile.mkdtemp(prefix=f"tb-{Path(script).stem}-", dir="/tmp"))
    folder.chmod(0o755)
    service = Service(script, folder, {name: str(value) for name, value in settings.items()})
    # Should this process be killed, the pipe closes without a line, and the server is stopped all the same.
    guard = subprocess.Popen(
        ["bash", "-c", 'read -r || { "$@" && rm -rf "$0"; }', folder, *service._command, "stop", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        service.run("start")
        yield service
    finally:
        service.run("stop")
        guard.communicate(b"stopped\n")
        shutil.rmtree(folder, ignore_errors=True)

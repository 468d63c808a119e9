"""What many tests need."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent

_seen_workers = set()  # (test, process): one that is ending loses its environment before it counts as dead


def until(condition, timeout=60):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def write_script(source, name="script.py"):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*arguments, env=None, check=True):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, check=False)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(source, *arguments, **options):
    """Run Python source as a user's script, in the test's folder, and return what it printed."""
    return run_python(write_script(source), *arguments, **options).stdout.strip()


def configure(text):
    Path("batchreg.toml").write_text(textwrap.dedent(text))


def worker_processes():
    """The live processes of the workers that this test started, and all that those started."""
    found, test = [], os.environ["BATCHREG_TEST"]
    for pid in psutil.pids():  # `process_iter` may give an ended process for a new one with its id
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            is_ours = (test, process) in _seen_workers or _is_worker_of(test, process)
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                _seen_workers.add((test, process))
                found.append(process)
    return found


def _is_worker_of(test, process):
    deadline = time.monotonic() + 3
    # An environment reads empty during exec.
    while not (environment := process.environ()) and process.cwd().startswith(test) and time.monotonic() < deadline:
        time.sleep(0.002)
    return environment.get("BATCHREG_TEST") == test and "BATCHREG_INDEX" in environment


def command_of(process):
    """Its command line, or none if it has ended: a process can end between being listed and being looked at."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def counts(status):
    """The states that have jobs."""
    states = ("new", "queued", "running", "done", "failed", "lost", "cancelled")
    return {state: getattr(status, state) for state in states if getattr(status, state)}


def model_seeds(usual):
    """For a model test. MODEL_SCALE multiplies how many there are, and TEST_SEED=random picks new ones."""
    count = round(usual * float(os.environ.get("MODEL_SCALE", 1)))
    # Each of pytest's processes must collect the same tests.
    first = int(os.environ.get("PYTEST_XDIST_TESTRUNUID", "")[:6] or os.urandom(3).hex(), 16)
    return range(first, first + count) if os.environ.get("TEST_SEED") == "random" else range(count)


def bytes_stored(folder):
    """Apart from the copy of the project's modules, which here are whichever tests this process has imported."""
    stored = (Path(folder, name).read_bytes() for name in files_in(folder))
    return sum(len(data) for data in stored if not data.startswith(b'{"modules"'))

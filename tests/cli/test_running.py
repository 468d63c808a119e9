import fcntl
import inspect
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

from support import configure, files_in, until, write_script

from registry import Jobs, Registry
from registry.cli import main


def test_submit_has_a_flag_for_every_option():
    resources = {"walltime", "memory", "cpus", "gpus", "processes", "queue", "account", "setup", "extra"}
    options = inspect.signature(Jobs.submit).parameters.keys() - {"self", "resources"}
    assert options | resources <= {parameter.name for parameter in main.commands["submit"].params}


def test_a_dry_run_prints_the_script_and_changes_nothing(batchreg, study):
    configure('[resources]\naccount = "lab"\nqueue = "long"')
    before = files_in("study")
    flags = "--backend slurm --dry-run --queue short --memory 2GB --memory 8GB --cpus 3 --extra=--nice=5 --walltime 2h"
    script = batchreg("submit", "study", *flags.split(), "--setup", "module load gcc").stdout
    for expected in ("--partition=short", "--account=lab", "--mem=2048", "--cpus-per-task=3", "--nice=5", "load gcc"):
        assert expected in script
    assert batchreg.json("submit", "study", "--dry-run", "--where", "n < 5") == {"script": None}
    assert files_in("study") == before


def test_status_and_wait_tell_of_failures(batchreg, study):
    lines = batchreg("status", "study").stdout.splitlines()
    assert [line.split()[:4] for line in lines[:2]] == [["map", "total", "done", "failed"], ["fit", "12", "10", "2"]]
    assert lines[2].endswith("job 10 (n=5, method='lasso'): ArithmeticError: no convergence for 5")
    zeros = dict.fromkeys(["new", "queued", "running", "lost", "cancelled", "waiting"], 0)
    assert batchreg.json("wait", "study", code=1) == {"total": 12, "done": 10, "failed": 2, **zeros}
    assert batchreg.json("wait", "study", "--map", "fit", "--where", "method = 'ols'")["done"] == 6


def test_wait_exits_with_1_for_lost_jobs_and_says_why(batchreg, inputs):
    configure("launch_limit = 1")
    batchreg("map", "runs", "model.py:fit", "params.csv")
    batchreg("submit", "runs", "--workers", 1, "--setup", "echo no such module; false")
    assert "no such module" in batchreg("wait", "runs", code=1).stdout
    assert [(row["count"], row["job_error_kind"]) for row in batchreg.json("errors", "runs")] == [(12, "lost")]


def test_a_timeout_leaves_the_jobs_running_until_they_are_cancelled(batchreg, inputs):
    batchreg("map", "runs", "model.py:gated", "params.csv")
    batchreg("submit", "runs", "--workers", 1, "--chunk-size", 1)
    assert batchreg("submit", "runs").stderr == "There is nothing to submit.\n"
    until(lambda: Registry("runs").status().done)
    late = batchreg("wait", "runs", "--timeout", "0.1", "--json", code=1)
    assert json.loads(late.stdout)["done"] == 1
    assert "not finished after 0.1 s, and continue" in late.stderr
    assert batchreg.json("cancel", "runs") == {"cancelled": 11}
    assert batchreg.counts("runs") == {"total": 12, "done": 1, "cancelled": 11}


def test_in_a_terminal_wait_shows_a_bar_and_the_first_failure_and_ctrl_c_spares_the_jobs(batchreg, inputs):
    source = """
        from model import gated
        def fit(n, method):
            assert n > 1, "too \\x1b[31msmall"
            return gated(n, method)
    """
    write_script(source, "strict.py")
    batchreg("map", "runs", "strict.py:fit", "params.csv")
    batchreg("submit", "runs", "--workers", 1, "--chunk-size", 1, "--where", "method = 'ols'")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    waiting = subprocess.Popen([batchreg.path, "wait", "runs"], stdout=theirs, stderr=theirs)
    try:
        until(lambda: shows(b"1/6 jobs") and shows(b"1 failed]"))
        assert shows(b"Job 0 (n=1, method='ols') failed: AssertionError: too")
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(30) == 130
        assert shows(b"batchreg cancel") and not shows(b"Traceback") and not shows(b"\x1b[31m")
    finally:
        Path("go").touch()
        with suppress(ProcessLookupError):
            waiting.kill()
        os.close(ours)
        os.close(theirs)
    assert batchreg.json("wait", "runs", code=1)["done"] == 5


def test_reset_says_what_it_will_destroy_and_asks(batchreg, study):
    unanswered = batchreg.refusal("reset", "study", code=1)
    assert "This will reset 12 jobs and destroy 10 results." in unanswered
    assert "Pass --yes" in unanswered
    batchreg("reset", "study", input="n\n", code=1)
    assert batchreg.counts("study") == {"total": 12, "done": 10, "failed": 2}
    assert batchreg.json("reset", "study", "--where", "n = 6", input="y\n") == {"reset": 2, "destroyed": 1}
    assert batchreg.counts("study") == {"total": 12, "new": 2, "done": 9, "failed": 1}


def test_remove_asks_too_unless_yes(batchreg, study):
    assert "This will remove 12 jobs and destroy 10 results." in batchreg.refusal("remove", "study", code=1)
    done = batchreg("remove", "study", "--where", "job_state = 'failed'", "--yes")
    assert done.stderr == "Removed 2 jobs, and destroyed 0 results.\n"
    assert batchreg.counts("study") == {"total": 10, "done": 10}

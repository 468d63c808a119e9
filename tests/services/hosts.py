"""For scripts that run on the server of nfs.sh, and drive its hosts."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

SKEW_LIBRARY = Path(os.environ.get("TB_SSH_CONFIG", "")).with_name("skew.so")

# It answers each line with the value of its last expression, as a notebook does.
_NOTEBOOK = """
import ast, json, os, time, traceback
from registry import *
from registry_backends import SSH
from calls import *

def ssh(*hosts):
    return SSH(list(hosts), options=["-F", os.environ["TB_SSH_CONFIG"]])

cells, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for cell in cells:
    try:
        tree = ast.parse(json.loads(cell))
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
        exec(compile(tree, "<cell>", "exec"))
        answer = True, eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<cell>", "eval"))
    except Exception:
        answer = False, traceback.format_exc()
    print(json.dumps(answer, default=lambda value: type(value).__name__), file=answers, flush=True)
"""


class Project:
    """A new folder on the export, with `calls.py` in it. `here` is the server's way to it."""

    def __init__(self, calls, settings=""):
        name = os.urandom(4).hex()
        self.here, self.path = Path("/srv/export", name), f"/mnt/{name}"
        self.here.mkdir()
        self.here.chmod(0o777)
        (self.here / "calls.py").write_text(textwrap.dedent(calls))
        if settings:
            (self.here / "batchreg.toml").write_text(settings)

    def start(self, host, *command, skew=0, **options):
        wrong_clock = ["skewed", str(skew)] if skew else []
        return subprocess.Popen(["on", host, "env", "-C", self.path, *wrong_clock, *command], text=True, **options)

    def work(self, host, *prefix, skew=0):
        return self.start(host, *prefix, sys.executable, "-m", "registry", "work", "r", "--processes", "1", skew=skew)

    def notebook(self, host, skew=0):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return Notebook(self.start(host, sys.executable, "-c", _NOTEBOOK, skew=skew, **pipes))

    def documents(self, pattern):
        paths = (path for path in self.here.glob(pattern) if path.suffix != ".tmp")
        return [json.loads(path.read_text())["body"] for path in paths]


class Notebook:
    """An interpreter on a host, which stays."""

    def __init__(self, process):
        self._process = process

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self._process.stdin, flush=True)

    def receive(self):
        is_value, answer = json.loads(self._process.stdout.readline())
        if not is_value:
            raise RuntimeError(answer)
        return answer

    def __call__(self, code):
        self.send(code)
        return self.receive()


def shell(line):
    subprocess.run(line, shell=True, check=True)


def until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.5)


def nfs_calls(host):
    """How many a host has sent so far."""
    statistics = subprocess.check_output(["on", host, "cat", "/proc/self/mountstats"], text=True)
    table = statistics.partition("mounted on /mnt ")[2].partition("per-op statistics\n")[2].partition("\n\n")[0]
    return sum(int(row[1]) for row in map(str.split, table.splitlines()) if row and row[0].endswith(":"))

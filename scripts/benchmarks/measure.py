"""Running one program, and what it cost."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

EARLIER = "5b3cb2d"  # the last release


class Cost(NamedTuple):
    seconds: float
    printed: str
    driver_memory: int
    worker_memory: int  # of the largest process of any worker


def measure(source, folder, *, memory=False, earlier=False, prelude=""):
    """Memory is sampled only on request, because sampling takes time from the two cores.

    Each Python process of the program runs `prelude` first.
    """
    python = earlier_python() if earlier else sys.executable
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(source)
    environment = {**os.environ, "BENCHMARK_FOLDER": str(folder)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile what an install has compiled once
    if prelude:
        (folder / "sitecustomize.py").write_text(prelude)
        environment["PYTHONPATH"] = str(folder)
    peaks, over = {True: 0, False: 0}, threading.Event()
    sampler = threading.Thread(target=_sample, args=(str(folder), peaks, over))
    os.sync()  # or this program's fsyncs would wait for what an earlier one wrote
    if memory:
        sampler.start()
    start = time.perf_counter()
    done = subprocess.run([python, "program.py"], cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    over.set()
    if memory:
        sampler.join()
    if done.returncode:
        raise SystemExit(f"This program failed:\n{source}\n{done.stderr}")
    return Cost(seconds, done.stdout, peaks[False], peaks[True])


def earlier_python():
    """A Python that has the last release, and this environment's other packages. It is made once, inside this one."""
    home = Path(sys.prefix) / f"release-{EARLIER}"
    python = home / "bin" / "python"
    link = Path(sysconfig.get_path("purelib", vars={"base": str(home)})) / "other-packages.pth"
    if not link.exists():
        venv.create(home, clear=True, symlinks=True)
        with tempfile.TemporaryDirectory() as folder:
            archive = f"{folder}/source.tar"
            subprocess.run(["git", "archive", "-o", archive, EARLIER], cwd=Path(__file__).parents[2], check=True)
            pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
            subprocess.run([*pip, "install", "--quiet", "--no-deps", archive], check=True)
        link.write_text(sysconfig.get_path("purelib"))
    return python


def _sample(folder, peaks, over):
    while not over.wait(0.25):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (environment := process.environ()).get("BENCHMARK_FOLDER") == folder:
                    is_worker = "BATCHREG_INDEX" in environment
                    peaks[is_worker] = max(peaks[is_worker], _peak(process))


def _peak(process):
    with suppress(OSError, IndexError), open(f"/proc/{process.pid}/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) * 1024
    return process.memory_info().rss

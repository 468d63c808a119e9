import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import configure, files_in, until

from registry.reading.logs import _Follower
from registry.worker.child.capture import KEPT


def call(n, label):
    if n == 0:
        raise ArithmeticError("no root")
    if n == 1:
        warnings.warn("far from the start", stacklevel=1)
    if n == 3:
        for gate, words in (("more", "first\nsec"), ("go", "ond\n")):
            print(words, end="")
            while not os.path.exists(gate):
                time.sleep(0.02)
        print("last")


@pytest.fixture
def running(reg):
    """Job 0 has failed, 1 and 2 are done, and 3 prints and waits for two files."""
    configure('lost_after = "3s"')
    with warnings.catch_warnings(action="default"):
        reg.map(call, range(4), ["a", "b", "c", "\x1b[2J" + "wide " * 30]).submit(chunk_size=1, workers=1)
    try:
        until(lambda: reg.status().done == 2 and reg.log(3) == "first\nsec")
        yield reg
    finally:
        finish()


def finish():
    Path("more").touch()
    Path("go").touch()


@contextmanager
def started(batchreg, *arguments, output):
    """The command must end by itself, and well."""
    with open(output, "wb") as file:
        process = subprocess.Popen([batchreg.path, *arguments], stdout=file, env={**os.environ, "TERM": "xterm"})
    try:
        yield
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()


def test_logs_of_running_calls_are_shown_and_followed(batchreg, running):
    assert batchreg("log", "reg", 3).stdout == "first\nsec"
    with (
        started(batchreg, "log", "reg", "3", "--follow", output="one"),
        started(batchreg, "log", "reg", "--where", "n > 1", "-f", output="all"),
    ):
        until(lambda: (Path("one").read_text(), Path("all").read_text()) == ("first\nsec", "3: first\n"))
        Path("more").touch()
        until(lambda: Path("one").read_text() == "first\nsecond\n")
        finish()
    assert Path("one").read_text() == running.log(3) == "first\nsecond\nlast\n"
    assert Path("all").read_text() == "3: first\n3: second\n3: last\n"


def test_following_a_log_that_outgrows_what_is_kept():
    printed = b"".join(b"%07d\n" % n for n in range(50_000))

    def log(size):
        if size <= 2 * KEPT:
            return printed[:size]
        return printed[:KEPT] + f"\n[... {size - 2 * KEPT:,} bytes left out ...]\n".encode() + printed[:size][-KEPT:]

    follower = _Follower()
    assert b"".join(follower.news(log(size)) for size in (5, 5, 60_000, 70_000, 70_000, 90_000)) == printed[:90_000]
    gap = f"\n[... {110_000 - KEPT:,} bytes left out ...]\n".encode()
    assert follower.news(log(200_000)) == gap + printed[200_000 - KEPT : 200_000]
    assert follower.news(b"another attempt") == b"another attempt"
    assert _Follower().news(log(200_000)) == log(200_000)


def test_watching_redraws_one_screen_on_a_terminal(batchreg, running):
    reading, writing = pty.openpty()
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.set_blocking(reading, False)
    drawn = bytearray()

    def last_screen():
        with suppress(OSError):
            while data := os.read(reading, 1 << 16):
                drawn.extend(data)
        screens = ["", *drawn.decode(errors="replace").split("\x1b[J")]
        return re.sub(r"\x1b\[\d*[AK]|\r", "", screens[-2])

    with started(batchreg, "status", "reg", "--watch", output=writing):
        screen = until(last_screen)
        assert re.match("call  █+×+░+  2 of 4 done, 1 failed", screen)  # noqa: RUF001
        assert "Workers: 1 busy, 0 idle" in screen
        assert re.search(r"Longest-running calls\n  [\d.]+ s  call  job 3  n=3, label='\\x1b\[2Jwide .*…\n", screen)
        assert "Failures\n  1  call  ArithmeticError: no root (n=0, label='a')\n" in screen
        assert "Warnings\n  1  call  UserWarning: far from the start\n" in screen
        assert max(map(len, screen.splitlines())) == 79
        finish()
        until(lambda: "3 of 4 done" in last_screen())
    assert "Longest-running" not in last_screen() and "░" not in last_screen()
    assert b"\x1b[%dA" % screen.count("\n") in drawn
    os.close(reading)


def test_watching_without_a_terminal_prints_each_change_and_only_looks(batchreg, running):
    with (
        started(batchreg, "status", "reg", "--watch", output="lines"),
        started(batchreg, "status", "reg", "--watch", "--json", output="json"),
    ):
        until(lambda: Path("lines").read_text() and Path("json").read_text())
        commits = files_in("reg/log")
        finish()
    lines = Path("lines").read_text().splitlines()
    assert [line[9:] for line in lines[:2]] == ["call: 2 of 4 done, 1 running, 1 failed", "call: 3 of 4 done, 1 failed"]
    assert lines[2].startswith("map ") and "no root" in lines[4]
    assert [json.loads(line)["done"] for line in Path("json").read_text().splitlines()] == [2, 3]
    assert commits and files_in("reg/log") == commits

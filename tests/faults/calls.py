"""What the functions under test share. Workers import this, so it imports nothing slow."""

import os
import signal
import time
from collections import Counter
from pathlib import Path


def note(x):
    """Record that a call began, where no kill can lose it."""
    with open("calls.txt", "a") as file:
        file.write(f"{x}\n")


def noted():
    """How often each call began."""
    lines = Path("calls.txt").read_text().splitlines() if Path("calls.txt").exists() else []
    return Counter(map(int, lines))


def hold(until="go"):
    """Block until the test makes that file. The file `held` tells it that a call has got here."""
    if not os.path.exists(until):
        Path("held").touch()
    await_file(until)


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


def await_keeper():
    """Block until the keeper has looked at this call twice. It sleeps once after each look."""

    def sleeps():
        return int(
            Path(f"/proc/{os.getppid()}/status").read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0]
        )

    enough = sleeps() + 3
    while sleeps() < enough:
        time.sleep(0.01)


def square(x, held=(), seconds=0):
    note(x)
    if x in held:
        hold()
    time.sleep(seconds)
    return x * x


def kill_worker():
    """As a cgroup's memory limit does: the supervisor, the keeper and the child all go."""
    keeper = os.getppid()
    supervisor = int(Path(f"/proc/{keeper}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(keeper, signal.SIGSTOP)
    for pid in (supervisor, keeper, os.getpid()):
        os.kill(pid, signal.SIGKILL)

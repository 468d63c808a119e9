"""Waiting on a condition."""

import time


def until(condition, timeout=60):
    """The condition's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(pause)
        pause = min(0.5, pause * 1.5)
    return value

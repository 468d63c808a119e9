"""Functions that wear their process out."""

import os
import resource
import time

from faults.calls import note

_hoard = []


def leaks(x, megabytes):
    note(x)
    _hoard.append(b"x" * (megabytes * 10**6))
    return {"pid": os.getpid(), "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def slows_down(x):
    """Fifty times slower from its twentieth call in a process."""
    _hoard.append(x)
    time.sleep(0.006 if len(_hoard) < 20 else 0.3)
    return leaks_nothing(x)


def stumbles_once(x):
    time.sleep(0.5 if x == 20 else 0.006)
    return leaks_nothing(x)


def leaks_nothing(x):
    note(x)
    return {"pid": os.getpid()}


def needs(x, megabytes, seconds=0.5):
    if x == 3:
        held = b"x" * (megabytes * 10**6)
        time.sleep(seconds)
        del held
    return x * x

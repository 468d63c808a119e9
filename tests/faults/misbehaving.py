"""Ways for a call to go wrong."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

from faults.calls import note


class Unpicklable(Exception):
    def __reduce__(self):
        raise RuntimeError("not today")


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class CrashesWhenPickled:
    def __reduce__(self):
        ctypes.string_at(0)


class ExitsWhenPickled:
    def __reduce__(self):
        sys.exit(5)


def raises():
    raise ValueError("no good")


def raises_unpicklable():
    raise Unpicklable(threading.Lock())


def raises_unprintable():
    raise Unprintable


def raises_surrogate():
    raise ValueError("\udc80 \0")


def interrupts_itself():
    signal.raise_signal(signal.SIGINT)


def recurses():
    recurses()


def exits():
    sys.exit(0)


def exits_hard():
    os._exit(0)


def segfaults():
    ctypes.string_at(0)


def aborts():
    os.abort()


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def terminates_its_group():
    os.killpg(0, signal.SIGTERM)
    time.sleep(600)


def becomes_another_program():
    os.execvp("sh", ["sh", "-c", "sleep 2.2; exit 7"])


def closes_all_files():
    os.closerange(3, 1024)


def asks_too_much_memory():
    return bytearray(1 << 60)


def outgrows_the_limit():
    hoard = b"x" * (400 << 20)
    time.sleep(600)
    return hoard


def returns_generator():
    return (x for x in range(3))


def returns_a_crash():
    return CrashesWhenPickled()


def returns_an_exit():
    return ExitsWhenPickled()


def sleeps():
    time.sleep(600)


def sleeps_natively():
    return ctypes.CDLL(None).sleep(600)  # any handled signal makes it return early


def spins_with_signals_blocked():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    return sum(range(10**15))


def stops_itself():
    os.kill(os.getpid(), signal.SIGSTOP)


def waits_for_a_child():
    subprocess.run(["sleep", "600"], start_new_session=True, check=False)


def one_goes_wrong(x, how, bad):
    if x == bad:
        note(x)
        return globals()[how]()
    return x * x

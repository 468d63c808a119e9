"""Functions that start processes and threads of their own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from faults.calls import hold, note


def forks_and_returns_twice(x):
    if pid := os.fork():
        os.waitpid(pid, 0)
    return x * x


def forks_and_exits(x):
    if not (pid := os.fork()):
        sys.exit(x)
    return x * os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def terminates_a_fork(x):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    process.start()
    process.terminate()
    process.join()
    return x * x if process.exitcode == -signal.SIGTERM else None


def uses_a_pool(x):
    with multiprocessing.get_context("fork").Pool(2) as pool:  # leaving the block sends SIGTERM
        return sum(pool.map(abs, [x] * x))


def uses_a_spawned_pool(x):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(pow, x, 2).result()


def uses_threads(x):
    threading.Thread(target=time.sleep, args=(600,)).start()
    with ThreadPoolExecutor(3) as pool:
        return sum(pool.map(abs, [x] * x))


def signals_its_own_group(x):
    sleeper = subprocess.Popen(["sleep", "600"])
    for number in (signal.SIGTERM, signal.SIGUSR1):
        before = signal.signal(number, signal.SIG_IGN)
        os.killpg(0, number)
        signal.signal(number, before)
    sleeper.wait()
    return x * x


def uses_an_alarm(x):
    rung = []
    signal.signal(signal.SIGALRM, lambda *_: rung.append(x * x))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while not rung:
        time.sleep(0.005)
    return rung[0]


def leaves_a_daemon(x):
    subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True, check=True)
    return x * x


def by_name(x, how):
    note(x)
    return globals()[how](x)


def holds_with_children(x):
    subprocess.Popen(["sleep", "600"])
    leaves_a_daemon(x)
    hold()
    return x * x

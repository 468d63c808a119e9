"""Sets a worker's process up, and runs a supervisor for each of its `processes`."""

import gc
import os
import signal
import sys
import time
import traceback
import warnings
from typing import NoReturn

from registry.base import secrets
from registry.base.environment import storage_options
from registry.base.errors import RegistryError
from registry.worker.stop import STOP_SIGNALS, Stop

THREAD_LIMITS = (
    "OMP_NUM_THREADS",  # Arrow follows this one too
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


def main(argv: list[str]) -> NoReturn:
    if argv[0] == "--post-log":
        from registry.store.storage.locations import open_files

        with open(argv[3], "rb") as log:
            open_files(argv[1], storage_options()).replace(argv[2], log.read())
        sys.exit()
    root, submission, launch, processes, cpus = argv[0], argv[1], int(argv[2]), int(argv[3]), int(argv[4])
    stop = Stop()
    _cap_threads(max(1, (cpus or int(os.environ.get("BATCHREG_CORES", 1))) // processes))
    index = int(os.environ["BATCHREG_INDEX"])
    # Arrow's allocator has a thread, and is safe to fork. From Python 3.15, `-W error` would make this warning fatal.
    warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning, r"registry\.worker\.(start|keeper)$")
    gc.disable()
    # All imports come before any fork, so that the node pays for them once.
    from registry.worker.keeper import Keeper
    from registry.worker.supervisor.heartbeat import Place
    from registry.worker.supervisor.supervising import supervise

    gc.freeze()
    gc.enable()

    def run(slot: int) -> NoReturn:
        code = 1
        try:
            _share_devices(slot, processes)
            code = supervise(root, submission, Place(launch, index, slot), Keeper(), stop)
        except RegistryError as error:
            print(f"batchreg: {error}", file=sys.stderr)
        except BaseException:
            sys.stderr.write(secrets.hide(traceback.format_exc()))
        finally:
            os._exit(code)

    if processes == 1:
        run(0)
    pids = set()
    for slot in range(processes):
        if not (pid := os.fork()):
            stop.parent = os.getppid()
            run(slot)
        pids.add(pid)
    os._exit(_relay_signals(pids, stop))


def _relay_signals(pids: set[int], stop: Stop) -> int:
    def relay(number: int, _: object) -> None:
        for pid in list(pids):
            os.kill(pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, relay)
    if stop.signal:
        relay(stop.signal, None)
    worst = 0
    while pids:
        for pid in list(pids):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # so that `relay` never meets a reaped id
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                pids.remove(pid)
                worst = max(worst, bool(status))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        time.sleep(0.05)
    return worst


def _cap_threads(cores: int) -> None:
    # The BLAS libraries fall back on OMP_NUM_THREADS, so a user who set that has set them all.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(cores)
    for name in THREAD_LIMITS:
        os.environ.setdefault(name, limit)


def _share_devices(slot: int, processes: int) -> None:
    devices = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
    if devices and processes > 1:
        share = len(devices) // processes
        mine = devices[slot * share : (slot + 1) * share] or [devices[slot % len(devices)]]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(mine)

"""The private interfaces of Python that we use, and one of Numba's. Look here first when a new version breaks us.

What the child replaces in Python's modules is in `worker.child.patches`.
"""

import _random
import atexit
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

NUMBA_HELPERS = "numba._helperlib"

_MODULE_LOCKS = sys.modules["_frozen_importlib"]._module_locks

# Python shows a warning once for each place, until it is told that the filters have changed.
forget_shown_warnings: Callable[[], None] = warnings._filters_mutated  # type: ignore[attr-defined]

# Takes a `random.Random` and an int. It is `seed` less its checks, and leaves `gauss_next` as it is.
seed_generator: Callable[[Any, int], None] = _random.Random.seed


def run_exit_functions() -> None:
    """For a process that ends by `os._exit`."""
    atexit._run_exitfuncs()


def before_threads_are_joined(action: Callable[[], None]) -> None:
    """At the program's end. `atexit` comes too late for what has to start threads or end them."""
    threading._register_atexit(action)  # type: ignore[attr-defined]


def is_lazy_module(module: object) -> bool:
    """Whether `importlib.util.LazyLoader` has yet to run it. A look at any of its attributes would."""
    return type(module) is importlib.util._LazyModule  # type: ignore[attr-defined]


def is_import_machinery(frame: FrameType) -> bool:
    return frame.f_code.co_filename == "<frozen importlib._bootstrap>"


def is_in_an_import() -> bool:
    """Python holds a lock for each module that it is importing, so mostly no frame need be looked at."""
    frame: FrameType | None = sys._getframe() if _MODULE_LOCKS else None
    while frame and not is_import_machinery(frame):
        frame = frame.f_back
    return frame is not None


def native_signal_module() -> Any:
    """What the functions of `signal` call, however they were imported."""
    return sys.modules["_signal"]


def seed_numba(for_random: bytes, for_numpy: bytes) -> None:
    """Its public way to seed is a compiled function, which would take each child a second to compile."""
    helpers = sys.modules[NUMBA_HELPERS]
    helpers.rnd_seed(helpers.rnd_get_py_state_ptr(), for_random)
    helpers.rnd_seed(helpers.rnd_get_np_state_ptr(), for_numpy)


def numba_states() -> dict[int, Any]:
    """Of its two generators, by address. Empty unless Numba is loaded."""
    helpers = sys.modules.get(NUMBA_HELPERS)
    if helpers is None:
        return {}
    addresses = helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr()
    return {address: helpers.rnd_get_state(address) for address in addresses}


def restore_numba_states(states: dict[int, Any]) -> None:
    for address, state in states.items():
        sys.modules[NUMBA_HELPERS].rnd_set_state(address, state)

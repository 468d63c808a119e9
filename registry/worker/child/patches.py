"""All that the child replaces in Python's modules, in order to hear of what a call does.

Each patch goes in before the user's code is loaded, which may keep the functions that it finds.
"""

import faulthandler
import functools
import os
import posix
import signal
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from registry.base import internals

Listener = Callable[..., object]  # is called first, with the positional arguments of the real function


def before_change_of_folder(listener: Listener) -> None:
    _wrap((os, posix), "chdir", listener)
    _wrap((os, posix), "fchdir", listener)


def before_close(listener: Listener) -> None:
    _wrap((os, posix), "close", listener)


def before_dup2(listener: Listener) -> None:
    _wrap((os, posix), "dup2", listener)


def before_timer(listener: Listener) -> None:
    modules = signal, internals.native_signal_module()
    _wrap(modules, "alarm", listener)
    _wrap(modules, "setitimer", listener)
    _wrap((faulthandler,), "dump_traceback_later", listener)


def before_timer_thread(listener: Listener) -> None:
    _wrap((threading.Timer,), "start", listener)


def before_signal_handlers(numbers: Collection[int], listener: Callable[[int], None]) -> None:
    """For the handlers that are set from now on. Whoever asks for a handler gets the one that was set."""
    native = internals.native_signal_module()
    real_signal, real_getsignal = native.signal, native.getsignal

    def set_handler(number: int, handler: Any) -> Any:
        if callable(handler) and number in numbers:
            handler = _HeardHandler(handler, listener)
        return _unwrapped(real_signal(number, handler))

    def get_handler(number: int) -> Any:
        return _unwrapped(real_getsignal(number))

    native.signal, native.getsignal = set_handler, get_handler


class _HeardHandler(NamedTuple):
    handler: Callable[..., Any]
    listener: Callable[[int], None]

    def __call__(self, number: int, frame: Any) -> Any:
        self.listener(number)
        return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _HeardHandler) else handler


def _wrap(owners: tuple[Any, ...], name: str, listener: Listener) -> None:
    real = getattr(owners[0], name)

    @functools.wraps(real)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        listener(*args)
        return real(*args, **kwargs)

    for owner in owners:
        setattr(owner, name, wrapper)

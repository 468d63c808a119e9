"""Hearing from the Python processes that a call starts, by a fork or through multiprocessing or loky."""

import functools
import os
import sys
from contextlib import suppress
from typing import Any

from registry.freezing import import_hooks
from registry.worker.child.watching import hooks
from registry.worker.child.watching.hooks import Use
from registry.worker.shared_memory import scratch_file

_SPAWNERS = ("multiprocessing.spawn", "loky.backend.spawn", "joblib.externals.loky.backend.spawn")
_LISTED = b"LISTED"


class Relay:
    """Listens in such a process, and passes on what it hears through a file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def use(self, path: Any, use: Use) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._tell(use.name.encode(), os.fsencode(path))

    def listed(self, pattern: bytes) -> None:
        self._tell(_LISTED, pattern)

    def ran(self, words: Any, folder: Any) -> None:
        from registry.worker.child.watching.words import hear_program

        with suppress(OSError, TypeError, ValueError):
            hear_program(self, words, folder)

    def read_variable(self, name: str) -> None:
        """Those that the code names were found when it was mapped."""

    def _tell(self, what: bytes, path: bytes) -> None:
        if b"\0" not in path:
            with suppress(OSError):
                os.write(self._descriptor, b"%s %s\0" % (what, os.path.abspath(path)))


class Offspring:
    def __init__(self) -> None:
        self._file = scratch_file()
        self._has_any = False
        self.relay: Relay | None = None  # only in a forked copy
        os.register_at_fork(before=self._expect, after_in_child=self._in_fork)
        greeting = _Greeting(f"/proc/{os.getpid()}/fd/{self._file}")
        for module in _SPAWNERS:
            import_hooks.when_imported(module, functools.partial(self._patch, module, greeting))

    def heard(self) -> list[tuple[Use | None, bytes]]:
        """Since the last time: how each path was used, or None for a pattern that was listed."""
        if not self._has_any or not (size := os.fstat(self._file).st_size):
            return []
        said = os.pread(self._file, size, 0)
        os.ftruncate(self._file, 0)
        lines = (line.partition(b" ") for line in dict.fromkeys(said.split(b"\0")[:-1]))
        return [(None if what == _LISTED else Use[what.decode()], path) for what, _, path in lines]

    def _expect(self) -> None:
        self._has_any = True

    def _in_fork(self) -> None:
        self.relay = Relay(self._file)

    def _patch(self, name: str, greeting: "_Greeting") -> None:
        module: Any = sys.modules[name]
        real = module.get_preparation_data

        def with_greeting(*arguments: Any, **keywords: Any) -> Any:
            self._expect()
            return real(*arguments, **keywords) | {"batchreg": greeting}

        module.get_preparation_data = with_greeting


class _Greeting:
    """Goes into the first pickle that a new interpreter loads, and makes it listen."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _listen, (self._path,)


def _listen(path: str) -> None:
    with suppress(OSError):  # only Linux has such paths
        hooks.install(Relay(os.open(path, os.O_WRONLY | os.O_APPEND)))

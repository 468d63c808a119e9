"""Does something to a library as soon as it is loaded, without being the one to load it."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from registry.base.internals import is_lazy_module

_waiting: dict[str, list[Callable[[], None]]] = {}


def is_loaded(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not is_lazy_module(module)


def when_imported(name: str, action: Callable[[], None]) -> None:
    if is_loaded(name):
        action()
        return
    _waiting.setdefault(name, []).append(action)
    sys.meta_path[:] = [_FINDER, *(each for each in sys.meta_path if each is not _FINDER)]


@contextmanager
def for_a_while() -> Iterator[None]:
    """What is asked for in this block and has not happened by its end never happens."""
    before = {name: list(actions) for name, actions in _waiting.items()}
    try:
        yield
    finally:
        _waiting.clear()
        _waiting.update(before)
        if not before and _FINDER in sys.meta_path:
            sys.meta_path.remove(_FINDER)


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader and not isinstance(spec.loader, type):  # a class loads all built-in modules
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                for action in _waiting.pop(module.__name__, ()):
                    action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()

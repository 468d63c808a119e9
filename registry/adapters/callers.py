"""What a worker calls for an executor, when that is not simply the user's function. Frozen code holds these by name."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any
from weakref import WeakSet


@dataclass(frozen=True)
class Caller:
    """Makes one call from a row: what the function holds, then the positional arguments, then the keywords."""

    function: Any  # None if the row begins with the function itself
    cells: tuple[str, ...]  # variables of the function's closure, which are empty in `function`
    defaults: int
    keyword_defaults: tuple[str, ...]
    positional: int
    keywords: tuple[str, ...]
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_packed: bool = False  # the row is a single tuple of all that

    def __call__(self, *row: Any) -> Any:
        values = iter(row[0] if self.is_packed else row)
        function = next(values) if self.function is None else self.function
        if self.cells or self.defaults or self.keyword_defaults:
            cells = {name: CellType(next(values)) for name in self.cells}
            function = with_cells(function, cells)
            function.__defaults__ = tuple(next(values) for _ in range(self.defaults)) or None
            function.__kwdefaults__ = {name: next(values) for name in self.keyword_defaults} or None
        positional = [next(values) for _ in range(self.positional)]
        with self.around():
            return function(*positional, **dict(zip(self.keywords, values, strict=False)))


def with_cells(function: FunctionType, cells: dict[str, CellType]) -> FunctionType:
    """A copy without defaults, in whose closure these cells replace its own."""
    own = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(cells.get(name, cell) for name, cell in own)
    return FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)


def inside_parallel() -> AbstractContextManager[Any]:
    """As with joblib's own backends, a `Parallel` inside a call gets threads, and not a pool of processes each."""
    from joblib.parallel import ThreadingBackend, parallel_config

    config: AbstractContextManager[Any] = parallel_config(backend=ThreadingBackend(nesting_level=1))
    return config


class Initialized:
    """Calls an executor's `initializer` before the first call that a process makes. Stored code names this class."""

    def __init__(self, target: Callable[..., Any], initializer: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.target, self.initializer, self.arguments = target, initializer, arguments

    def __call__(self, *values: Any) -> Any:
        if self not in _initialized:
            with _initializing:
                if self not in _initialized:
                    self.initializer(*self.arguments)
                    _initialized.add(self)
        return self.target(*values)


_initialized: WeakSet[Initialized] = WeakSet()
_initializing = threading.Lock()  # calls may be in flight on threads

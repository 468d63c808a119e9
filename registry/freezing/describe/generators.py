"""Warns of random generators that `seed=` doesn't reach. Each copy of one gives the same numbers again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from registry.base.errors import warn

_KINDS = {
    ("random", "Random"),
    ("torch", "Generator"),
    *(("numpy", name) for name in ("Generator", "RandomState", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")),
}
_NAMES = frozenset(name for _, name in _KINDS)
_WATCHED_ARGUMENTS = 10_000
_WAY_OUT = "Use current_job().rng, or make the generator in the call from current_job().seed, with seed= to repeat it."


class FoundGenerator(NamedTuple):
    generator: object
    label: str  # of the global, const or the like that holds it; empty inside an argument itself
    path: str  # from there to the generator, such as ".rng"


_found_in_arguments: ContextVar[list[FoundGenerator] | None] = ContextVar("_found_in_arguments", default=None)


def is_generator(kind: type) -> bool:
    for base in kind.__mro__:
        if base.__name__ in _NAMES and (base.__module__.partition(".")[0], base.__name__) in _KINDS:
            return kind.__name__ != "SystemRandom"
    return False


def describe(label: str, holders: Sequence[Any]) -> FoundGenerator | None:
    """`holders` lead to the generator, which is the last of them. None if it does no harm."""
    if any(is_generator(type(holder)) for holder in holders[:-1]):
        return None
    path, owner = "", None
    for holder, held in pairwise(holders):
        if type(holder) is dict:
            key = next((key for key, item in holder.items() if item is held), None)
            if owner is None:
                path += f"[{key!r}]"
            elif _is_left_by_fitting(owner, key):
                return None
            else:
                path += f".{key}"
        elif type(holder) in (list, tuple) and sum(is_generator(type(item)) for item in holder) > 1:
            return None  # one for each job, as `spawn` makes them
        owner = None if type(holder) in (dict, list, tuple, FunctionType, MethodType) else holder
    return FoundGenerator(holders[-1], label, path)


def _is_left_by_fitting(owner: object, attribute: object) -> bool:
    """A fitted estimator keeps the generator that it was fitted with, and makes a new one for the next fit."""
    is_private_or_fitted = isinstance(attribute, str) and "_" in (attribute[:1], attribute[-1:])
    return is_private_or_fitted and hasattr(type(owner), "get_params")


def warn_of_shared(found: Sequence[FoundGenerator]) -> None:
    if found:
        places = list(dict.fromkeys(_place(item.label, item.path) for item in found))
        warn(
            f"Jobs would share a random generator, in {' and '.join(places[:3])}. Each worker gets a copy of it, so "
            f"jobs on different workers will draw the same numbers. {_WAY_OUT}"
        )


@contextmanager
def watch_arguments(names: Sequence[str], repeated: bool) -> Iterator[None]:
    """Around the encoding of some arguments. `repeated` says that each row goes to several jobs, as in a grid."""
    found: list[FoundGenerator] = []
    token = _found_in_arguments.set(found)
    try:
        yield
    finally:
        _found_in_arguments.reset(token)
    seen: set[int] = set()
    for item in found:
        if repeated or id(item.generator) in seen:
            argument = f"argument {' or '.join(names)}"
            place = f"the {item.label}, which the {argument} uses" if item.label else _place(argument, item.path)
            warn(
                f"Several jobs would get one random generator, in {place}. Each gets a copy of it, so they will draw "
                f"the same numbers. {_WAY_OUT}"
            )
            return
        seen.add(id(item.generator))


@contextmanager
def unwatched() -> Iterator[None]:
    token = _found_in_arguments.set(None)
    try:
        yield
    finally:
        _found_in_arguments.reset(token)


def note_in_argument(found: Sequence[FoundGenerator]) -> None:
    noted = _found_in_arguments.get()
    if noted is not None and len(noted) < _WATCHED_ARGUMENTS:
        noted += found


def _place(label: str, path: str) -> str:
    return f"the {label} (at {path})" if path else f"the {label}"

"""Pickles annotations and what they are made of: type aliases, type parameters and forward references.

Python pickles these by name, or with all the script's globals. Stored pickles call this file's loaders by name.
"""

import builtins
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from registry.freezing.describe import origins

ALIAS = getattr(typing, "TypeAliasType", None)
SENTINEL = getattr(builtins, "sentinel", None)
_STARS = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}
BY_NAME = frozenset(filter(None, (ALIAS, SENTINEL, typing.NewType, *_STARS)))  # kinds that Python pickles so

_sentinels: dict[tuple[str, str], Any] = {}  # those that were made here, by module and name


def annotations_of(thing: Any) -> dict[str, Any]:
    """From Python 3.14 they are evaluated only now, and may name what does not exist."""
    if sys.version_info >= (3, 14):
        import annotationlib

        for form in (annotationlib.Format.FORWARDREF, annotationlib.Format.STRING):
            with suppress(Exception):
                return annotationlib.get_annotations(thing, format=form)
        return {}
    return dict(thing.__annotations__)


def value_of(holder: Any, name: str) -> Any:
    """A part of an alias or a type parameter, which is evaluated only now."""
    try:
        return getattr(holder, name)
    except Exception:
        return Any


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    return _forward_reference, (reference.__forward_arg__, reference.__forward_module__, reference.__forward_is_class__)


def reduce_sentinel(value: Any) -> Any:
    """For one that its name leads to. In each process it is one object, whichever pickle brings it first."""
    if type(value) is SENTINEL and _own_sentinel(value.__module__, value.__name__) is value:
        return _sentinel, (value.__module__, value.__name__, repr(value))
    return None


def _own_sentinel(module: str, name: str) -> Any:
    own = origins.look_up(module, name)
    return own if type(own) is SENTINEL else _sentinels.get((module, name))


def _sentinel(module: str, name: str, shown: str) -> Any:
    if SENTINEL is None:
        raise TypeError(f"The sentinel {name} needs Python 3.15 or later, and this is Python {origins.PYTHON}")
    if (own := _own_sentinel(module, name)) is None:
        own = _sentinels[module, name] = SENTINEL(name, repr=shown)
        own.__module__ = module
    return own


class HintReducer:
    """For one pickler. An alias or a parameter may mention itself, so it is made first and gets its parts later."""

    def __init__(self) -> None:
        self._of_aliases: dict[int, tuple[Any, int]] = {}

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        parts: list[Any] = []
        if kind is SENTINEL:
            return reduce_sentinel(value) or (kind, (value.__name__,))
        if kind is typing.NewType:
            return kind, (value.__name__, value.__supertype__), {"__module__": value.__module__}
        if id(value) in self._of_aliases:
            return _parameter_of, self._of_aliases[id(value)]
        if kind is ALIAS:
            self._of_aliases |= {id(item): (value, index) for index, item in enumerate(value.__type_params__)}
            parameters = ", ".join(_declaration(item, parts) for item in value.__type_params__)
            head = f"{value.__name__}[{parameters}]" if parameters else value.__name__
            statement = f"type {head} = {_slot(value_of(value, '__value__'), parts)}"
        elif getattr(value, "__infer_variance__", False) and sys.version_info >= (3, 12):
            statement = f"def generic[{_declaration(value, parts)}](): pass"
        else:  # made by a call, so its parts came before it
            return NotImplemented if kind is typing.TypeVar else (kind, (value.__name__,))
        slots: list[Any] = []
        return _declare, (statement, value.__module__, slots), (slots, parts), None, None, _fill_slots


def _slot(value: Any, parts: list[Any]) -> str:
    parts.append(value)
    return f"__parts__[{len(parts) - 1}]"


def _declaration(parameter: Any, parts: list[Any]) -> str:
    text = _STARS[type(parameter)] + str(parameter.__name__)
    if type(parameter) is typing.TypeVar:
        if isinstance(constraints := value_of(parameter, "__constraints__"), tuple) and constraints:
            text += f": ({', '.join(_slot(item, parts) for item in constraints)})"
        elif (bound := value_of(parameter, "__bound__")) is not None:
            text += f": {_slot(bound, parts)}"
    if getattr(parameter, "has_default", bool)():
        text += f" = {_slot(value_of(parameter, '__default__'), parts)}"
    return text


def _declare(statement: str, module: str, slots: list[Any]) -> Any:
    namespace: dict[str, Any] = {"__name__": module, "__parts__": slots, "__builtins__": builtins}
    exec(statement, namespace)
    made = list(namespace.values())[-1]
    return made if type(made) is ALIAS else made.__type_params__[0]


def _fill_slots(_: object, state: tuple[list[Any], list[Any]]) -> None:
    state[0].extend(state[1])


def _parameter_of(alias: Any, index: int) -> Any:
    return alias.__type_params__[index]


def _forward_reference(text: str, module: str | None, is_class: bool) -> Any:
    make: Callable[..., Any] = typing.ForwardRef
    return make(text, module=module, is_class=is_class)

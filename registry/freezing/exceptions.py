"""Pickling an exception as it is. Stored pickles name `_blank`, `_fill` and `LeftOut`.

Pickle's own way is to call the class with `args`. That garbles the message, or fails, whenever `__init__` takes other
arguments than it passes on. So we make a blank instance, and fill it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from registry.freezing.byvalue import Call

_State = tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]  # args, slots, and __dict__


@dataclass(frozen=True, repr=False)
class LeftOut:
    """In place of a part of an exception that could not be stored. It prints alike, so that the message stays."""

    as_str: str
    as_repr: str

    def __str__(self) -> str:
        return self.as_str

    def __repr__(self) -> str:
        return self.as_repr


def is_plain(error: BaseException) -> bool:
    """Whether pickle's own way is right. It drops the `name` of these two."""
    return type(error).__module__ == "builtins" and not isinstance(error, NameError | AttributeError)


def reduce(error: BaseException) -> Any:
    """For a pickler's `reducer_override`."""
    cls = type(error)
    if is_plain(error) or _native_base(cls).__module__ != "builtins":  # an extension's class has state we can't see
        return NotImplemented
    if _has_own_reduce(cls):
        own = error.__reduce_ex__(5)
        if isinstance(own, tuple) and len(own) == 2:  # with no state, it would lose notes and added attributes
            return *own, _state(error), None, None, _fill
        return NotImplemented
    group = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return _blank, (cls, *group), _state(error), None, None, _fill


def in_part(error: BaseException, stored: Callable[[Any], Any]) -> Call:
    """What loads as the exception with `stored(part)` for each argument and attribute, and a note if one is LeftOut."""
    args, slots, attributes = _state(error)
    args = tuple(map(stored, args))
    slots = {name: stored(value) for name, value in slots.items()}
    attributes = {name: stored(value) for name, value in attributes.items()}
    parts = {f"args[{at}]": value for at, value in enumerate(args)} | slots | attributes
    group: tuple[Any, ...] = ()
    if isinstance(error, BaseExceptionGroup):
        group = error.message, [in_part(inner, stored) for inner in error.exceptions]
    if names := [name for name, value in parts.items() if isinstance(value, LeftOut)]:
        note = f"Only the text was kept of what is too large or can't be pickled: {', '.join(names)}"
        attributes["__notes__"] = [*vars(error).get("__notes__", ()), note]
    return Call(_fill, Call(_blank, type(error), *group), (args, slots, attributes))


def _has_own_reduce(cls: type) -> bool:
    """One that a class inherits does not know its `__init__`."""
    for each in cls.__mro__:
        if each.__module__ != "builtins" and vars(each).keys() & {"__reduce__", "__reduce_ex__"}:
            return True
        if vars(each).keys() & {"__init__", "__new__"}:
            break
    return False


def _native_base(cls: Any) -> Any:
    """The nearest class whose instances are not made by Python code."""
    while not isinstance(vars(cls).get("__new__"), BuiltinFunctionType):
        cls = cls.__base__
    return cls


def _slots(cls: type) -> dict[str, Any]:
    """The descriptors of the attributes outside `__dict__`, such as `errno`."""
    # An AttributeError's `obj` is any object at all, and a group's attributes are given to `__new__`.
    skipped = (BaseException, BaseExceptionGroup)
    return {
        name: slot
        for each in reversed(cls.__mro__)
        for name, slot in vars(each).items()
        if isinstance(slot, MemberDescriptorType | GetSetDescriptorType) and not name.startswith("__")
        if each not in skipped and (each, name) != (AttributeError, "obj")
    }


def _state(error: BaseException) -> _State:
    slots = {}
    for name, slot in _slots(type(error)).items():
        with suppress(AttributeError):  # it is not set
            value = slot.__get__(error)
            # A built-in slot reads as None when it is not set, and setting it to None would show in the message.
            if value is not None or slot.__objclass__.__module__ != "builtins":
                slots[name] = value
    return vars(BaseException)["args"].__get__(error), slots, vars(error)


def _blank(cls: type, *group: Any) -> Any:
    return _native_base(cls).__new__(cls, *group)


def _fill(error: BaseException, state: _State) -> BaseException:
    """Past any `__setattr__` or property of the class."""
    args, slots, attributes = state
    vars(BaseException)["args"].__set__(error, args)
    for name, slot in _slots(type(error)).items():
        if name in slots:
            slot.__set__(error, slots[name])
    vars(error).update(attributes)
    return error

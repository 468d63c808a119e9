"""What the worker must set in the user's modules to make them as the driver has them."""

import sys
import traceback
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from registry.freezing import byvalue, origins
from registry.freezing.bundle import Bundle
from registry.freezing.fingerprint import SCALARS, UsedGlobal, Walk, is_plain
from registry.freezing.members import functions_in, written_members
from registry.freezing.sources import ModuleSource, assigned_names, definitions, find_source, literal

_EMPTY = ()  # every empty tuple is this one


class ModuleAssignment(NamedTuple):
    """`owner.name = value`, for the worker to make."""

    owner: Any  # a module, a class, a function or a dict
    name: str
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ([*self],)  # the worker doesn't import this module


def changed_constants(modules: dict[str, ModuleSource]) -> Iterator[tuple[ModuleType, str, Any]]:
    """Plain globals that are not what their source says. The methods of an argument may read any of them."""
    for name, source in modules.items():
        if source.text and type(module := sys.modules.get(name)) is ModuleType:
            for key in assigned_names(source.text):
                value = vars(module).get(key, origins.MISSING)
                if not key.startswith("_") and is_plain(value) and _differs(source.text, key, value):
                    yield module, key, value


def _differs(text: str, key: str, value: Any) -> bool:
    written = literal(text, key)
    return written is not origins.MISSING and Walk().digest(written) != Walk().digest(value)


def imported_state(walk: Walk) -> list[UsedGlobal]:
    """The globals that the driver has changed in modules that the function imports for itself.

    Those modules are compared by their source, so that it doesn't matter whether the driver has loaded them.
    """
    if not walk.imports:
        return []
    known = {(id(part.namespace), part.key) for part in walk.parts()}
    in_script = _within_reach()
    places = set(definitions(walk.imports))
    places |= {(item.module, key) for item in walk.imports for key in item.names}
    for name, key in sorted(places):
        module = sys.modules.get(name)
        if not module or not origins.is_user_module(module) or key not in vars(module) or key.startswith("__"):
            continue
        value, text = vars(module)[key], (source.text if (source := find_source(name)) else None)
        if text is None or not byvalue.is_importable(module):
            changed = True
        elif literal(text, key) is not origins.MISSING:
            changed = _differs(text, key, value)
        elif callable(value) or isinstance(value, ModuleType):
            changed = any(function.__globals__.get("__name__") in origins.SCRIPTS for function in functions_in(value))
        else:  # computed, so there is no telling, unless the script has no way to reach it
            changed = id(module) in in_script or (id(value) in in_script and type(value) not in SCALARS)
        if changed:
            walk.want([(vars(module), key)])
    return [part for part in walk.parts() if (id(part.namespace), part.key) not in known]


def _within_reach() -> set[int]:
    """The ids of what the script, and the user's functions that are calling us, have a name for."""
    ids = set(map(id, vars(sys.modules["__main__"]).values()))
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if origins.is_user_namespace(frame.f_globals):
            ids.update(map(id, [*frame.f_globals.values(), *frame.f_locals.values()]))
    return ids


def assignments_of(
    walk: Walk, used: list[UsedGlobal], bundle: Bundle, constants: list[tuple[Any, str, Any]]
) -> list[ModuleAssignment]:
    assignments = [ModuleAssignment(*constant) for constant in constants]

    def keep_apart(module: str, path: str, value: Any) -> None:
        kind = type(value)  # the value itself may be a proxy that does something when it is asked
        by_name = issubclass(kind, ModuleType) or (issubclass(kind, type | FunctionType) and origins.is_named(value))
        if type(value) not in SCALARS and not by_name and value is not _EMPTY and not origins.per_process_name(value):
            bundle.keep_apart(value, f"{module}.{path}", (module, path))

    for part in used:
        if part.namespace is not None and (module := origins.module_of(part.namespace)):
            if module.__name__ in bundle.imported:
                keep_apart(module.__name__, part.key, part.namespace[part.key])
            if module.__name__ in bundle.imported or module.__name__ in bundle.filled:
                assignments.append(ModuleAssignment(module, part.key, part.namespace[part.key]))
    # The script may have taken an object out of a module, and it has to stay the module's: think of a sentinel.
    for name in sorted(bundle.imported):
        if type(module := sys.modules.get(name)) is ModuleType:
            for key, value in vars(module).items():
                if not key.startswith("__"):
                    keep_apart(name, key, value)
    things: list[Any] = [*walk.classes, *walk.functions]
    for thing in filter(origins.is_named, things):
        if thing.__module__ in bundle.imported:
            for key, value in _adjustable(thing):
                keep_apart(thing.__module__, f"{thing.__qualname__}.{key}", value)
                assignments.append(ModuleAssignment(thing, key, value))
        elif thing.__module__ in bundle.filled and "." not in thing.__qualname__:
            assignments.append(ModuleAssignment(sys.modules[thing.__module__], thing.__qualname__, thing))
    # An object that holds a connection, say, is made again by the import. Its plain contents can still follow.
    for _, _, value in list(assignments):
        if (type(value) is dict or origins.is_user_class(type(value))) and bundle.is_left_to_import(value):
            contents = value if type(value) is dict else getattr(value, "__dict__", {})
            owner = value if type(value) is dict else byvalue.Call(getattr, value, "__dict__", {})
            assignments += [
                ModuleAssignment(owner, key, item) for key, item in contents.items() if is_plain([key, item])
            ]
    return assignments


def _adjustable(thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, FunctionType):
        yield from ((key, value) for key in ("__defaults__", "__kwdefaults__") if (value := getattr(thing, key)))
        yield from ((key, value) for key, value in vars(thing).items() if not key.startswith("__"))
        return
    for key, value in written_members(thing).items():
        patched = any(function.__globals__.get("__name__") in origins.SCRIPTS for function in functions_in(value))
        if patched or not hasattr(type(value), "__get__"):
            yield key, value

"""Which local modules to freeze, and what the worker must set in them to make them as the driver has them."""

import functools
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from registry.base.errors import warn
from registry.freezing import byvalue
from registry.freezing.bundle import Bundle
from registry.freezing.describe import origins
from registry.freezing.describe.fingerprint import SCALARS, UsedGlobal, Walk, is_plain
from registry.freezing.describe.origins import functions_in, is_user_module, written_members
from registry.freezing.describe.sources import ModuleSource, assigned_names, definitions, find_source, literal
from registry.freezing.describe.uses import absolute

# For modules that the function isn't seen to use. Past it they are imported from where they are.
SPARE_BYTES = 16 << 20

_IMPORTS = re.compile(
    r"from[ \t]+(?P<dots>\.*)(?P<module>[\w.]*)[ \t]+import[ \t]*(?P<names>\([^)]*\)|(?:.*\\\n)*.*)"
    r"|import[ \t]+(?P<plain>[\w., \t]+)"
    r"|import_module\(\s*['\"](?P<quoted>[\w.]+)"
)
_EMPTY = ()  # every empty tuple is this one


def local_modules(needed: Iterable[str], scripts: Iterable[str]) -> dict[str, ModuleSource]:
    """The modules that are needed, those that are loaded, and all that these and the scripts' texts may import."""
    found: dict[str, ModuleSource] = {}
    tried: set[str] = set()
    left_out = []

    def add(names: Iterable[str], room: float) -> None:
        todo = sorted(names, reverse=True)
        while todo:
            if (name := todo.pop()) in tried:
                continue
            tried.add(name)
            if not (source := find_source(name)):
                continue
            if len(source.text or "") > room:
                left_out.append(name)
                continue
            room -= len(source.text or "")
            found[name] = source
            todo += [*_imports(source.text or "", source.package(name)), name.rpartition(".")[0]]

    tried.add("")
    add(needed, float("inf"))
    loaded = [name for name, module in list(sys.modules.items()) if is_user_module(module) and _has_file(module)]
    package = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    add([*loaded, *(name for text in scripts for name in _imports(text, package))], SPARE_BYTES)
    if left_out:
        warn(
            f"There is too much local code to freeze all of it: {len(left_out)} modules that the function doesn't "
            f"seem to use, such as {left_out[0]}, are left out. Don't edit them while jobs are queued."
        )
    # A module loaded from a path may have a dotted name, and no packages above it.
    for name in list(found):
        while (name := name.rpartition(".")[0]) and name not in found and not _is_library(name):
            found[name] = ModuleSource(None, None, [])
    return dict(sorted(found.items()))


def _has_file(module: object) -> bool:
    return bool(object.__getattribute__(module, "__dict__").get("__file__"))


def _is_library(name: str) -> bool:
    return name in sys.modules and _has_file(sys.modules[name]) and not is_user_module(sys.modules[name])


@functools.lru_cache(maxsize=1024)
def _imports(text: str, package: str) -> tuple[str, ...]:
    """What a text might import. Parsing would be exact, but slow in a large project, and too many do no harm."""
    names = {name for match in _IMPORTS.finditer(text) for name in _names(match, package)}
    return tuple(sorted(name for name in names if all(map(str.isidentifier, name.split(".")))))


def _names(match: re.Match[str], package: str) -> Iterator[str]:
    if match["quoted"]:
        yield match["quoted"]
    elif match["plain"]:
        yield from (item.split()[0] for item in match["plain"].split(",") if item.strip())
    elif module := absolute(match["module"], len(match["dots"]), package):
        yield module
        yield from (f"{module}.{name}" for name in re.findall(r"\w+", match["names"]))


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
        value, source = vars(module)[key], find_source(name)
        text = source.text if source else None
        if text is None or not byvalue.is_importable(module):
            changed = True
        elif literal(text, key) is not origins.MISSING:
            changed = _differs(text, key, value)
        elif callable(value) or isinstance(value, ModuleType):
            changed = _has_scripts_code(value)
        else:  # computed, so there is no telling, unless the script has no way to reach it
            changed = id(module) in in_script or (id(value) in in_script and type(value) not in SCALARS)
        if changed:
            walk.want([(vars(module), key)])
    return [part for part in walk.parts() if (id(part.namespace), part.key) not in known]


def _has_scripts_code(value: Any) -> bool:
    """Whether it is or wraps a function of the script's, as what the script has patched into a module does."""
    return any(function.__globals__.get("__name__") in origins.SCRIPTS for function in functions_in(value))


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
        if _has_scripts_code(value) or not hasattr(type(value), "__get__"):
            yield key, value

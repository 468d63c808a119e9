"""What a function takes from outside itself: globals, attributes of modules, and imports."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from registry.freezing import lazy_imports
from registry.freezing.describe.origins import is_user_module
from registry.freezing.describe.syntax import nested_code

Namespace = dict[str, Any]


class Import(NamedTuple):
    module: str  # absolute
    names: frozenset[str]  # all that the importing code might take from it


class Uses(NamedTuple):
    globals: list[tuple[Namespace, str]]  # its own, and those that it reads from the user's modules
    submodules: list[str]  # of libraries: `import scipy.stats` binds only `scipy`
    imports: list[Import]


def uses_of(function: FunctionType) -> Uses:
    chains, imports, names = _scan(function.__code__)
    namespace, cells = function.__globals__, closure_of(function)
    uses = Uses([], [], [])
    for is_global, first, *attributes in chains:
        if is_global and first in namespace:
            follow_global(namespace, first, attributes, uses)
        elif not is_global and first in cells:
            _follow(cells[first], attributes, uses)
    for level, name in imports:
        if module := absolute(name, level, namespace.get("__package__")):
            uses.imports.append(Import(module, names))
    return uses


def follow_global(namespace: Namespace, name: str, attributes: list[str], uses: Uses) -> None:
    """Add to `uses` a global, and what a dotted name that begins with it leads to."""
    uses.globals.append((namespace, name))
    _follow(lazy_imports.resolved(namespace, name), attributes, uses)


def closure_of(function: FunctionType) -> Namespace:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def all_globals(module: ModuleType, seen: tuple[ModuleType, ...] = ()) -> Iterator[tuple[Namespace, str]]:
    """For a module that is handed around, as in getattr(helpers, name): any of it may be used."""
    for name in list(vars(module)):
        if name.isidentifier() and not name.startswith("__"):
            value = lazy_imports.resolved(vars(module), name)
            yield vars(module), name
            if is_user_module(value) and value.__name__.startswith(module.__name__ + ".") and value not in seen:
                yield from all_globals(value, (*seen, value))


def absolute(name: str, level: int, package: str | None) -> str | None:
    if not level:
        return name
    steps = package.split(".") if package else []
    if level > len(steps):
        return None
    return ".".join(steps[: len(steps) - level + 1] + ([name] if name else []))


def _follow(value: Any, attributes: list[str], uses: Uses) -> None:
    for name in attributes:
        if not isinstance(value, ModuleType):
            return
        lazy_imports.load_if_promised(value, name)
        if is_user_module(value):
            if name == "__dict__" or (name not in vars(value) and "__getattr__" in vars(value)):
                break
            if name in vars(value) and name not in ("__name__", "__file__", "__path__", "__spec__"):
                uses.globals.append((vars(value), name))
        elif (submodule := f"{value.__name__}.{name}") in sys.modules:
            uses.submodules.append(submodule)
        value = lazy_imports.resolved(vars(value), name) if name in vars(value) else None
    if is_user_module(value):
        uses.globals.extend(all_globals(value))


@functools.lru_cache(maxsize=4096)
def _scan(code: CodeType) -> tuple[list[tuple[Any, ...]], list[tuple[int, str]], frozenset[str]]:
    """Dotted names as (is global, name, attribute, ...); imports as (level, name); every name that occurs."""
    chains: list[list[Any]] = []
    imports: set[tuple[int, str]] = set()
    names: set[str] = set()
    for part in nested_code(code):
        names.update(part.co_names)
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        chain: list[Any] = []
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                chain.append(step.argval)
                continue
            chain = []
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and step.argval != "__name__":
                chains.append(chain := [True, step.argval])
            elif step.opname in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
                chains.append(chain := [False, step.argval])
            elif step.opname == "IMPORT_NAME":
                level = steps[index - 2].argval
                imports.add((level if isinstance(level, int) else 0, step.argval))
        if {"import_module", "__import__"} & set(part.co_names):
            texts = [text for text in part.co_consts if isinstance(text, str)]
            imports.update((0, text) for text in texts if all(map(str.isidentifier, text.split("."))))
    return sorted(set(map(tuple, chains))), sorted(imports), frozenset(names)

"""Reads the user's modules without running them.

A module that a function imports for itself may be meant for the nodes alone, so the driver must not import it.
"""

import ast
import functools
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from registry.freezing.describe.origins import MISSING, OURS, SCRIPTS, is_user_file, is_user_module
from registry.freezing.describe.syntax import parse, read_source, tree_digest
from registry.freezing.describe.uses import Import, absolute


class ModuleSource(NamedTuple):
    file: str | None
    text: str | None  # None if there is no file, or no longer
    folders: list[str] | None  # of a package

    def package(self, name: str) -> str:
        return name if self.folders is not None else name.rpartition(".")[0]


def find_source(name: str) -> ModuleSource | None:
    """The source of one of the user's modules, loaded or not. None for any other name."""
    if name in SCRIPTS or name.partition(".")[0] in OURS:
        return None
    if (module := sys.modules.get(name)) is not None:
        if not is_user_module(module):
            return None
        namespace = object.__getattribute__(module, "__dict__")
        file, folders = namespace.get("__file__"), namespace.get("__path__")
    else:
        if not (spec := _find_spec(name)):
            return None
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
        # Not list(): a namespace package's path would look for its parent among the loaded modules.
        folders = getattr(folders, "_path", folders)
        if not any(map(is_user_file, [file] if file else folders or ())):
            return None
    if file and file.endswith((".so", ".pyd", ".pyc")):
        return None
    return ModuleSource(file, read_source(file) if file else None, None if folders is None else list(folders))


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    try:
        if not parent:
            return importlib.util.find_spec(name)
        above = find_source(parent)
        return importlib.machinery.PathFinder.find_spec(last, above.folders) if above and above.folders else None
    except (ImportError, ValueError):
        return None


def assigned_names(text: str) -> Iterable[str]:
    return _assignments(text).keys()


def assignment(text: str, name: str) -> ast.expr | None:
    """What a module's only top-level `name = ...` says. It is found without parsing the whole module."""
    statements = _assignments(text).get(name, [])
    tree = parse(statements[0]) if len(statements) == 1 else None
    first = tree.body[0] if tree and tree.body else None
    return first.value if isinstance(first, ast.Assign | ast.AnnAssign) else None


def literal(text: str, name: str) -> Any:
    """The constant that a module's source gives to a name, or MISSING."""
    try:
        return ast.literal_eval(node) if (node := assignment(text, name)) else MISSING
    except (ValueError, TypeError, RecursionError):
        return MISSING


@functools.lru_cache(maxsize=1024)
def _assignments(text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for match in re.finditer(r"^(\w+) *(?::[^=\n]+)?=.*(?:\n(?![\w@]).*)*", text, re.MULTILINE):
        found.setdefault(match[1], []).append(match[0])
    return found


def definitions(imports: Iterable[Import]) -> dict[tuple[str, str], tuple[str, bytes]]:
    """(module, name) to (kind, digest), for the top-level statements that these imports lead to."""
    found: dict[tuple[str, str], tuple[str, bytes]] = {}
    read = functools.cache(find_source)
    todo, seen = list(imports), set()
    while todo:
        if (item := todo.pop()) in seen:
            continue
        seen.add(item)
        module, names = item
        if parent := module.rpartition(".")[0]:
            todo.append(Import(parent, names))
        if not (source := read(module)):
            continue
        if source.folders:
            todo.extend(Import(f"{module}.{name}", names) for name in names)
        bound = _bindings(source.text or "")
        for name in bound.keys() & {*names, "*"}:
            kind = {ast.FunctionDef: "helper", ast.ClassDef: "class"}.get(type(bound[name][0]), "global")
            found[module, name] = kind, b"".join(map(tree_digest, bound[name]))
            for statement in bound[name]:
                todo.extend(_leads(statement, module, source.package(module), names))
    return found


def _leads(statement: ast.stmt, module: str, package: str, wanted: frozenset[str]) -> Iterator[Import]:
    nodes = list(ast.walk(statement))
    names = frozenset(node.id for node in nodes if isinstance(node, ast.Name))
    names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    yield Import(module, names)
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        names |= wanted  # it binds a module here, and the code that came for it knows which attributes it wants
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, names) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (target := absolute(node.module or "", node.level, package)):
            yield Import(target, names | {alias.name for alias in node.names})


@functools.lru_cache(maxsize=256)
def _bindings(text: str) -> dict[str, list[ast.stmt]]:
    """For each global, the top-level statements that bind or alter it."""
    bound: dict[str, list[ast.stmt]] = {}
    if tree := parse(text):
        for statement in tree.body:
            if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
                continue
            statements: list[ast.stmt] = [statement]
            if isinstance(statement, ast.Import):
                statements = [ast.Import([alias]) for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom):
                statements = [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
            for single in statements:
                for name in set(_targets(single)):
                    bound.setdefault(name, []).append(single)
    return bound


def _targets(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
        # A decorator may file the definition in a table, where other code finds it.
        for decorator in node.decorator_list:
            if isinstance(called := getattr(decorator, "func", decorator), ast.Attribute):
                yield from _root(called)
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple | ast.List):
        yield from _root(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # as in TABLE.update(...)
        yield from _root(node.value.func)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _targets(child)


def _root(node: ast.AST) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id

"""The syntax tree of a function that is running.

A file may have been edited since it was imported, so no text is trusted until it compiles to the very code that runs.
"""

import __future__

import ast
import functools
import hashlib
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from registry.base.caches import BoundedCache

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_FUTURE = __future__.annotations.compiler_flag
_NESTED = 0x10
_RUNS_A_MAGIC = ("run_cell_magic", "run_line_magic")

# By id, as code objects from different texts can be equal. Holding the code keeps its id taken.
_described = BoundedCache[int, tuple[CodeType, bytes, str | None]](50_000)
_under_magic: dict[int, tuple[CodeType, bytes | None]] = {}


def digest_under_magic(code: CodeType) -> bytes | None:
    """The digest that this code would have in a plain cell. None if it did not come from a magic."""
    if "IPython" not in sys.modules or not code.co_filename.startswith("<") or source_of(code) is not None:
        return None
    if id(code) not in _under_magic:
        found = (digest_in(code, text) for text in _magic_bodies() if code.co_name.strip("<>") in text)
        _under_magic[id(code)] = code, next(filter(None, found), None)
    return _under_magic[id(code)][1]


def _magic_bodies() -> Iterator[str]:
    """The Python that each magic of this session was given, the latest first."""
    if (shell := sys.modules["IPython"].get_ipython()) is None:
        return
    # A cell that is run without history is still among the compiled ones.
    lines = [entry[2] for entry in list(sys.modules["linecache"].cache.values()) if len(entry) == 4]
    cells = [*("".join(cell) for cell in lines if len(cell) < 500), *shell.history_manager.input_hist_parsed]
    while cells:
        cell = cells.pop()
        tree = parse(cell) if "get_ipython().run_" in cell else None
        if tree:
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _RUNS_A_MAGIC:
                    body = node.args[-1] if node.args else None
                    if isinstance(body, ast.Constant) and isinstance(body.value, str):
                        cells.append(text := shell.transform_cell(body.value))  # it may begin with another magic
                        yield text


def code_digest(code: CodeType) -> bytes:
    return _describe(code)[1]


def source_of(code: CodeType) -> str | None:
    """The whole text that this code came from, if it can still be had."""
    return _describe(code)[2]


def digest_in(code: CodeType, text: str) -> bytes | None:
    """The digest that this code has as part of this text. None if it is no part of it."""
    node = _find(code, text)
    return tree_digest(node) if node else None


def is_edited(code: CodeType) -> bool:
    """Whether importing the code's file now would give other code."""
    text = read_source(code.co_filename)
    return text is None or (text != source_of(code) and _find(code, text) is None)


def read_source(path: str) -> str | None:
    try:
        with tokenize.open(path) as file:
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the user saw them at import
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def tree_digest(node: ast.AST) -> bytes:
    """Unlike ast.dump, this leaves out empty fields, which is how new versions of Python add theirs."""
    words: list[str] = []
    todo: list[Any] = [node]
    while todo:
        item = todo.pop()
        if isinstance(item, ast.Constant):
            words.append(hex(item.value) if type(item.value) is int else ascii(item.value))
        elif isinstance(item, ast.AST):
            fields = [(name, value) for name, value in ast.iter_fields(item) if value is not None and value != []]
            words.append(f"{type(item).__name__}({','.join(name for name, _ in fields)})")
            todo.extend(value for _, value in fields)
        elif isinstance(item, list):
            # Some versions put empty pieces of text into f-strings.
            kept = [part for part in item if not (isinstance(part, ast.Constant) and _is_filler(part, item))]
            words.append(f"[{len(kept)}")
            todo.extend(kept)
        else:
            words.append(ascii(item))
    return hashlib.sha256("\n".join(words).encode()).digest()[:16]


def _is_filler(part: ast.Constant, siblings: list[Any]) -> bool:
    return part.value == "" and any(isinstance(sibling, ast.FormattedValue) for sibling in siblings)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _describe(code: CodeType) -> tuple[CodeType, bytes, str | None]:
    if id(code) not in _described:
        for text in _texts(code.co_filename):
            if text and (node := _find(code, text)):
                _described[id(code)] = code, tree_digest(node), text
                break
        else:
            _described[id(code)] = code, hashlib.sha256(ascii(_view(code)).encode()).digest()[:16], None
    return _described[id(code)]


def _texts(filename: str) -> Iterator[str | None]:
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) == 4:  # notebook cells, frozen code
        yield "".join(entry[2])
    if not filename.startswith("<"):
        yield read_source(filename)
    elif filename == "<string>":
        yield command_text()


def command_text() -> str | None:
    """The program of `python -c`."""
    words = sys.orig_argv
    for index, word in enumerate(words[1:], 1):
        if word.startswith("-") and not word.startswith(("--", "-W", "-X")):
            flags, found, rest = word.partition("c")
            if "m" in flags:
                break
            if found:
                return rest or "".join(words[index + 1 : index + 2])
    return None


def _view(value: Any) -> Any:
    """What code does, without where it stands."""
    if isinstance(value, CodeType):
        return (
            value.co_name,
            value.co_code,
            value.co_exceptiontable,
            (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount),
            value.co_flags & ~(_NESTED | _FUTURE),
            (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars),
            _view(value.co_consts),
        )
    if isinstance(value, tuple):
        return tuple(map(_view, value))
    if isinstance(value, frozenset):
        return sorted(ascii(_view(item)) for item in value)
    return hex(value) if type(value) is int else ascii(value)


def _find(code: CodeType, text: str) -> _Function | None:
    view = _view(code)
    for by_statement in (False, True):
        namesakes = _compiled(text, code.co_flags & _FUTURE, by_statement).get(code.co_name, ())
        twins = [twin for twin in namesakes if _view(twin) == view]
        if twins:
            twin = min(twins, key=lambda twin: _distance(twin, code))
            return _node(twin, text)
    return None


def _distance(twin: CodeType, code: CodeType) -> tuple[bool, int, bool]:
    lines = abs(twin.co_firstlineno - code.co_firstlineno)
    return twin.co_qualname != code.co_qualname, lines, twin.co_linetable != code.co_linetable


@functools.lru_cache(maxsize=256)
def _compiled(text: str, flags: int, by_statement: bool) -> dict[str, list[CodeType]]:
    """A notebook compiles a statement at a time, which gives other bytecode for calls on imported modules."""
    found: dict[str, list[CodeType]] = {}
    if tree := parse(text):
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        for unit in [ast.Module([statement], []) for statement in tree.body] if by_statement else [tree]:
            try:
                with warnings.catch_warnings(action="ignore"):
                    compiled = compile(unit, "<source>", "exec", flags, dont_inherit=True)
            except (SyntaxError, ValueError, RecursionError):
                continue
            for code in nested_code(compiled):
                found.setdefault(code.co_name, []).append(code)
    return found


@functools.lru_cache(maxsize=256)
def _functions(text: str) -> dict[tuple[str, int], list[_Function]]:
    found: dict[tuple[str, int], list[_Function]] = {}
    for node in ast.walk(parse(text) or ast.Pass()):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found.setdefault((node.name, min(part.lineno for part in [node, *node.decorator_list])), []).append(node)
    return found


def _node(code: CodeType, text: str) -> _Function | None:
    nodes = _functions(text).get((code.co_name, code.co_firstlineno), [])
    if len(nodes) == 1:
        return nodes[0]
    # Several lambdas on one line: it is the innermost whose body holds the code's instructions.
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    ]

    def instructions_in(node: _Function) -> int:
        body = node.body if isinstance(node, ast.Lambda) else node
        start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
        return sum(start <= first and last <= end for first, last in spans)

    best = max(reversed(nodes), key=instructions_in, default=None)  # ast.walk gives outer nodes first
    return best if best and instructions_in(best) else None

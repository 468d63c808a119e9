"""The globals that code names only in strings: in a formula, after the @ of a pandas query, or for `eval`.

A word counts only where the string is evidently code. A label that happens to name a global is left alone.
"""

import ast
import dis
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from registry.freezing.describe import origins
from registry.freezing.describe.syntax import nested_code, parse
from registry.freezing.describe.uses import Uses, closure_of, follow_global, uses_of

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_WORD = re.compile(rf"(?<![\w.]){_DOTTED}")
_AFTER_AT = re.compile(rf"(?<!\w)@({_DOTTED})")
_CALLED = re.compile(rf"(?<![\w.])({_DOTTED})[(\[]")
_SQL_TABLE = re.compile(r"\b(?:from|join)\s+(\w+)", re.IGNORECASE)
_FORMAT_FIELD = re.compile(rf"(?:\{{|%\(|\$\{{?)({_DOTTED})")
_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
_TWO_WORDS = re.compile(r"\w\s+(?!(?:and|or|not|in|is|if|else|for)\b)\w")
_KEYWORD = re.compile(r"\b(?:and|or|not|in|is|if|else|for|lambda)\b")

_EVALUATES_ANYTHING = frozenset({"eval", "exec", "globals"})  # as built-in functions
_EVALUATES_EXPRESSIONS = frozenset({"eval", "evaluate"})  # as in pandas and numexpr
_TAKES_FORMULAS = frozenset({"dmatrix", "dmatrices", "model_matrix", "from_formula"})
_TAKES_SQL = frozenset({"sql", "execute", "query"})  # DuckDB and Polars find a table by its variable's name

_LONGEST = 10_000  # characters
_MOST_ITEMS = 10_000
_DEEPEST = 5
_ATOMS = frozenset({str, int, float, bool, type(None)})


class _Code(NamedTuple):
    strings: tuple[str, ...]
    names: frozenset[str]  # of globals and attributes
    built_ins: frozenset[str]
    variables: frozenset[str]


def named_in_strings(function: FunctionType, given: Iterable[str] = ()) -> Uses:
    """What a function's own strings name, and the strings that it may be `given`."""
    code, uses = _read(function.__code__, function.__doc__), Uses([], [], [])
    evaluates = code.built_ins or code.names & (_EVALUATES_EXPRESSIONS | _TAKES_FORMULAS | _TAKES_SQL)
    texts = {*code.strings, *(given if evaluates else filter(is_formula_or_query, given))}
    # Of a formula that is put together, each piece may call something.
    has_formula = bool(code.names & _TAKES_FORMULAS) or any(map(_is_formula, texts))
    for dotted in sorted({name for text in texts for name in _names(text, code, has_formula)}):
        first, *attributes = dotted.split(".")
        if first in function.__globals__ and first not in code.variables and not first.startswith("__"):
            follow_global(function.__globals__, first, attributes, uses)
    return uses


def given_to(function: FunctionType) -> list[str]:
    """The strings in a function's defaults, closure and globals."""
    held = [function.__defaults__, function.__kwdefaults__, closure_of(function)]
    held += [namespace[name] for namespace, name in uses_of(function).globals]
    return [text for text in contents(held) if isinstance(text, str)]


def contents(values: Iterable[Any]) -> Iterator[str | FunctionType]:
    """The strings and functions in these values, as far down and along as people put formulas."""
    for value in values:
        level: list[Any] = [value]
        for _ in range(_DEEPEST):
            yield from (item for item in level if type(item) is FunctionType)
            yield from (item for item in level if type(item) is str and len(item) <= _LONGEST)
            inner = (_items(item) for item in level if type(item) not in _ATOMS)
            level = list(itertools.islice(itertools.chain.from_iterable(inner), _MOST_ITEMS))


def _items(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | set | frozenset):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return dict.values(value)
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if kind.__name__ in ("ndarray", "Series") and getattr(value.dtype, "kind", "") in ("O", "U") and value.ndim == 1:
        return value[:_MOST_ITEMS].tolist()  # type: ignore[no-any-return]
    if kind is SimpleNamespace or origins.is_user_class(kind):
        try:
            return object.__getattribute__(value, "__dict__").values()  # type: ignore[no-any-return]
        except AttributeError:
            return ()
    return ()


def _names(text: str, code: _Code, has_formula: bool) -> Iterator[str]:
    if "@" in text:
        yield from _AFTER_AT.findall(text)
    if _is_formula(text) or (code.names & _TAKES_FORMULAS and _could_be_code(text)):
        yield from _unquoted_words(text)
    elif has_formula:
        yield from _CALLED.findall(text)
    if code.built_ins:
        if "globals" in code.built_ins:
            yield from _FORMAT_FIELD.findall(text)
        if _could_be_code(text) or _is_python(text):
            yield from _unquoted_words(text)
    elif code.names & _EVALUATES_EXPRESSIONS and re.search(r"[-+*/<>(&|]", text) and _is_python(text):
        yield from _unquoted_words(text)
    if code.names & _TAKES_SQL and re.match(r"\s*(select|with|from|create|insert|copy|pivot)\b", text, re.IGNORECASE):
        yield from _SQL_TABLE.findall(text)


def _unquoted_words(text: str) -> list[str]:
    return _WORD.findall(_QUOTED.sub("", text))


def is_formula_or_query(text: str) -> bool:
    return _is_formula(text) or ("@" in text and bool(_AFTER_AT.search(text)))


def _is_formula(text: str) -> bool:
    return "~" in text and not re.search(r"~\w*/", text) and _could_be_code(text)


def _could_be_code(text: str) -> bool:
    """Prose has words side by side. This also passes the pieces of an f-string, which don't parse."""
    return not _TWO_WORDS.search(_KEYWORD.sub("+", _QUOTED.sub("", text)))


def _is_python(text: str) -> bool:
    return isinstance(parse(text.strip()), ast.Module)


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, docstring: object) -> _Code:
    parts = list(nested_code(code))
    constants = contents(part.co_consts for part in parts)
    names = frozenset(name for part in parts for name in part.co_names)
    steps = (step for part in parts for step in dis.get_instructions(part)) if names & _EVALUATES_ANYTHING else ()
    return _Code(
        tuple(text for text in constants if isinstance(text, str) and text != docstring),
        names,
        _EVALUATES_ANYTHING.intersection(step.argval for step in steps if step.opname == "LOAD_GLOBAL"),
        frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars)),
    )

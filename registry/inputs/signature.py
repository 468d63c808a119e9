"""Whether a function can take these arguments, found out here and not on a node."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from registry.base.errors import suggest, warn
from registry.values.names import MAX_COLUMNS, is_text

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def function_name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def is_async(fn: Any) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def defaults_of(fn: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not Parameter.empty}


@dataclass(frozen=True)
class SignatureParameter:
    name: str
    kind: int  # as `inspect.Parameter` numbers them
    is_required: bool


@dataclass(frozen=True)
class Signature:
    """It is stored with a stage, whose arguments are checked when the function is no longer at hand."""

    function: str
    const: tuple[str, ...]
    parameters: tuple[SignatureParameter, ...] = ()
    is_binding: bool = False

    @classmethod
    def of(cls, fn: Callable[..., Any], const: Sequence[str]) -> "Signature":
        if not callable(fn):
            raise TypeError(
                f"map needs a function first, not {type(fn).__name__} {fn!r:.60}. Write map(fn, arguments)."
            )
        try:
            found = inspect.signature(fn).parameters.values()
        except (TypeError, ValueError):  # some built-ins have no signature
            return cls(function_name(fn), tuple(const))
        parameters = tuple(SignatureParameter(p.name, int(p.kind), p.default is p.empty) for p in found)
        # A decorator may fill in or rename the parameters of the function that it wraps.
        is_binding = not hasattr(fn, "__wrapped__") or not _changes_arguments(fn)
        return cls(function_name(fn), tuple(const), parameters, is_binding)

    @property
    def keywords(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.kind in _BY_NAME]

    def positional_names(self, count: int) -> list[str]:
        names = [parameter.name for parameter in self.parameters if parameter.kind in _POSITIONAL][:count]
        rest = next((p.name for p in self.parameters if p.kind == Parameter.VAR_POSITIONAL), "arg")
        return names + [f"{rest}{position}" for position in range(len(names), count)]

    def check(self, call: str, names: Sequence[str], *, is_open: bool = False) -> None:
        """`is_open` says that more names are to come."""
        keywords: Sequence[str] = []
        if call == "keyword":
            positional, keywords = 0, names
        elif call == "group":
            positional = 1
        else:
            positional = len(names)
        if both := set(keywords) & set(self.const):
            raise TypeError(f"{_listed(both)} is given both as an argument and in const. Leave one out.")
        if not self.is_binding:
            return
        kinds = {parameter.kind for parameter in self.parameters}
        slots = [parameter for parameter in self.parameters if parameter.kind in _POSITIONAL]
        given, filled = [*keywords, *self.const], {parameter.name for parameter in slots[:positional]}
        problems = []
        if positional > len(slots) and Parameter.VAR_POSITIONAL not in kinds:
            problems.append(f"it takes {len(slots)} by position, and {positional} were given")
        if twice := filled & set(given) & set(self.keywords):
            problems.append(f"{_listed(twice)} is given both by position and in const")
        unknown = [name for name in given if name not in self.keywords and Parameter.VAR_KEYWORD not in kinds]
        if unknown:
            problems.append(f"unknown: {_listed(unknown)}")
        required = [p for p in self.parameters if p.is_required and p.kind in (*_POSITIONAL, *_BY_NAME)]
        missing = [p.name for p in required if p.name not in filled and (p.name not in given or p.kind not in _BY_NAME)]
        if missing and not is_open:
            problems.append(f"missing: {_listed(missing)}")
        if problems:
            hint = f" {suggest(unknown[0], self.keywords)}" if unknown and self.keywords else ""
            if missing and positional == 1 and not hint:
                hint = " Give an iterable for each argument or, for a dict for each call, rows(dicts)."
            shown = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.function}({shown}) can't take these arguments: {'; '.join(problems)}.{hint}")


def _changes_arguments(fn: Callable[..., Any]) -> bool:
    try:
        outer = inspect.signature(fn, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(parameter.kind in (*_POSITIONAL, *_BY_NAME) for parameter in outer)


def check_names(names: Sequence[Any]) -> None:
    if not names:
        raise ValueError("The table has no columns, so there is nothing to call the function with.")
    if len(names) > MAX_COLUMNS:
        raise ValueError(
            f"A map can have {MAX_COLUMNS:,} arguments, not {len(names):,}. Pass a row as one list or array."
        )
    seen: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"The names of arguments must be text, not {name!r}")
        if not name or "\0" in name or not is_text(str(name)):
            raise ValueError(f"{name!r} can't be the name of an argument")
        if name.lower() == "result" or name.lower().startswith("job_"):
            raise ValueError(
                f"An argument can't be named {name!r}: SQL keeps `result` and `job_*` for its own columns. "
                "Rename it; in a query, write `result AS score`."
            )
        if names.count(name) > 1:
            raise ValueError(f"There are two arguments named {name!r}. Rename one.")
        first = seen.setdefault(name.lower(), name)
        if first != name:
            warn(
                f"SQL ignores the case of names, so there {name!r} gets a suffix ({name}_2) to tell it from {first!r}."
            )


def _listed(names: Any) -> str:
    return ", ".join(map(repr, sorted(names)))

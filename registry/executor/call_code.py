"""Which map a call of an executor belongs to: one for each combination of code and argument names."""

import functools
import hashlib
import inspect
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from registry.adapters.callers import Caller, Initialized, with_cells
from registry.base.caches import BoundedCache
from registry.executor.call_values import Keyed, StoredOnce, is_plain
from registry.freezing.describe import origins
from registry.freezing.describe.origins import functions_in
from registry.freezing.describe.sources import find_source
from registry.freezing.describe.strings import contents, is_formula_or_query
from registry.freezing.describe.syntax import code_digest
from registry.freezing.describe.uses import closure_of, uses_of
from registry.freezing.freeze import FrozenCode, freeze
from registry.freezing.live_code import LiveChanges, Moment
from registry.freezing.settings import script_settings
from registry.inputs.signature import Signature, function_name, is_async
from registry.store.store import Store

Around = Callable[[], AbstractContextManager[Any]]

Initializer = tuple[Callable[..., Any], tuple[Any, ...]]

_MOST_CODES = 256
_MOST_FORMULAS = 100  # items of an argument that is searched for them


class SplitCall(NamedTuple):
    """A call, with all that may differ from one call to the next in its `row`."""

    function: Any  # without its partials, and unbound
    key: Hashable  # equal for calls that can share a map
    row: list[Any]
    captures: "_Captures | None"  # None if the function is the row's first value
    positional: int
    keywords: tuple[str, ...]
    around: Around
    is_packed: bool = False
    bound: tuple[int, ...] = ()  # the places in `row` of what came with the function, and is no argument of the call

    def packed(self) -> "SplitCall":
        """For a row whose values share a part, as a model and its optimiser do, and so must be stored as one."""
        return self._replace(key=(self.key, "packed"), is_packed=True)


class _Captures(NamedTuple):
    """What a function has captured, in its closure and its defaults, that goes into the row."""

    cells: tuple[str, ...] = ()
    defaults: int = 0
    keyword_defaults: tuple[str, ...] = ()


_NOTHING = _Captures()


def split_call(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], around: Around = nullcontext) -> SplitCall:
    given, given_names = len(args), set(kwargs)
    while True:
        if type(fn) is functools.partial and not any(type(a).__name__ == "_PlaceholderType" for a in fn.args):
            fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
        elif type(fn) is MethodType and type(fn.__func__) is FunctionType:
            fn, args = fn.__func__, (fn.__self__, *args)
        else:
            break
    if type(fn) is Keyed:
        row = [fn, *args, *kwargs.values()]
        wrapped: tuple[Any, ...] = type(fn.value), function_name(fn.value), len(args), tuple(kwargs), around
        return SplitCall(fn.value, wrapped, row, None, len(args), tuple(kwargs), around)
    if not callable(fn):
        raise TypeError(f"{type(fn).__name__!r} object is not callable")
    code, captures, values = _split_function(fn)
    key = code, captures, len(args), tuple(kwargs), around
    row, keywords_at = [*values, *args, *kwargs.values()], len(values) + len(args)
    bound = (
        *range(keywords_at - given),
        *(at for at, name in enumerate(kwargs, keywords_at) if name not in given_names),
    )
    return SplitCall(fn, key, row, captures, len(args), tuple(kwargs), around, bound=bound)


def _split_function(fn: Any) -> tuple[Hashable, _Captures | None, list[Any]]:
    if _is_code(fn):
        return id(fn), _NOTHING, []
    if type(fn) is not FunctionType:
        return (type(fn), function_name(fn), *(id(inner.__code__) for inner in functions_in(fn))), None, [fn]
    closure = closure_of(fn)
    data = {name: value for name, value in closure.items() if not _is_code(value)}
    defaults, keyword_defaults = fn.__defaults__ or (), fn.__kwdefaults__ or {}
    values = [*data.values(), *defaults, *keyword_defaults.values()]
    if vars(fn) or not origins.is_user_namespace(fn.__globals__) or _must_stay_inside(fn, values):
        return id(fn.__code__), None, [fn]
    code = id(fn.__code__), id(fn.__globals__), *(id(value) for name, value in closure.items() if name not in data)
    captures = _Captures(tuple(data), len(defaults), tuple(keyword_defaults))
    return code, captures, values


def _must_stay_inside(fn: FunctionType, captured: list[Any]) -> bool:
    """Functions made in one place may share variables. A sentinel, or a global's own value, must stay that object."""
    objects = {id(value): type(value) for value in captured if not is_plain(value) and not _is_code(value)}
    if not objects:
        return False
    if {FunctionType, object} & set(objects.values()):
        return True
    return any(id(namespace[name]) in objects for namespace, name in uses_of(fn).globals)


def _is_code(value: Any) -> bool:
    return isinstance(value, type | ModuleType) or (callable(value) and origins.is_named(value))


@dataclass(frozen=True, eq=False)
class MapCode:
    name: str
    columns: tuple[str, ...]
    frozen: FrozenCode
    has_crc_marks: bool  # as in the maps that version 2 made
    is_async: bool

    def mark(self, variant: bytes) -> int:
        """Goes into a call's repeat number, to tell it from calls whose arguments are equal but not the same."""
        if self.has_crc_marks:
            return zlib.crc32(variant) << 31
        return int.from_bytes(hashlib.sha256(variant).digest()[:8]) >> 1

    def stand_in(self) -> Callable[..., None]:
        """A function whose parameters are the columns, from which `map` takes their names."""

        def call(*_: Any) -> None: ...

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in self.columns]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return call


class _Freezing:
    """One shape of call, frozen, with what tells that it must be frozen again."""

    def __init__(
        self,
        call: SplitCall,
        moment: Moment,
        formulas: frozenset[str],
        objects: StoredOnce,
        store: Store,
        initializer: Initializer | None,
    ) -> None:
        self.formulas = formulas
        self._function = call.function  # keeps the ids in the key taken
        target = Initialized(_target(call), *initializer) if initializer else _target(call)
        frozen = freeze(target, {}, formulas, exactly=True)
        is_awaited = is_async(call.function)
        if is_awaited:
            frozen = frozen.as_async()
        self._modules = frozen.module_names
        self._variables = frozen.outside.variable_values()
        loaded = filter(None, map(sys.modules.get, self._modules))
        self._changes = LiveChanges(frozen.live.with_constants(loaded), moment)
        self._surroundings = self._read_surroundings()
        self._period: object = None  # the last in which those were found the same
        columns = _columns(call)
        # Two lambdas that are values in their rows differ by those, but each gets a map of its own too.
        inner = functions_in(call.function)[:1] if call.captures is None else []
        codes = [code_digest(function.__code__).hex() for function in inner]

        def digest_of(parts: dict[str, str]) -> str:
            described = [sorted(parts.items()), columns, codes, script_settings.arithmetic()]
            return hashlib.sha256(json.dumps(described).encode()).hexdigest()

        digest = digest_of(frozen.dependencies)
        stem = _identifier(function_name(call.function))
        # The name tells which marks a map has.
        name, crc_name = f"{stem}_{digest[12:24]}", f"{stem}_{digest[:12]}"
        state = store.log.read()
        if frozen.unconcealed_dependencies:
            # Version 2 named the map after a secret's value. Its code notes our name, to be found under a new value.
            frozen = frozen.noting(known_as=name)
            maps = state.maps.values()
            noted = (each.name for each in maps if each.versions[each.version].code.get("known_as") == name)
            crc_name = next(noted, f"{stem}_{digest_of(frozen.unconcealed_dependencies)[:12]}")
        frozen = frozen.detached(objects)
        has_crc_marks = state.find_map(name) is None and state.find_map(crc_name) is not None
        self.code = MapCode(crc_name if has_crc_marks else name, columns, frozen, has_crc_marks, is_awaited)

    def is_stale(self, moment: Moment, period: object) -> bool:
        if self._changes.are_any(moment):
            return True
        if self._variables and self._variables != self.code.frozen.outside.variable_values():
            return True
        if period is not self._period and self._read_surroundings() != self._surroundings:
            return True
        self._period = period
        return False

    def _read_surroundings(self) -> list[Any]:
        """What else is frozen with the code. It takes too long to read for each call."""
        return [script_settings.capture().pickled, list(sys.path), *map(find_source, self._modules)]


class Codes:
    """Freezes again only when something that the code leads to has changed."""

    def __init__(self, objects: StoredOnce, store: Store, initializer: Initializer | None) -> None:
        self._objects, self._store, self._initializer = objects, store, initializer
        self._known = BoundedCache[Hashable, _Freezing](_MOST_CODES)

    def code_for(self, call: SplitCall, moment: Moment, period: object, values: Iterable[Any]) -> MapCode:
        """Globals are read at each `moment`. Settings and source files are read once in a `period`."""
        key = call.key, os.getcwd(), *script_settings.arithmetic()
        known = self._known.get(key)
        formulas = known.formulas if known else frozenset()
        if fresh := [text for value in values for text in _texts_in(value) if is_formula_or_query(text)]:
            formulas = _with_formulas(formulas, fresh, getattr(call.function, "__globals__", {}))
        if not known or known.formulas != formulas or known.is_stale(moment, period):
            known = self._known[key] = _Freezing(call, moment, formulas, self._objects, self._store, self._initializer)
        return known.code


def _texts_in(value: Any) -> Iterable[str]:
    if type(value) in (list, tuple, dict) and len(value) <= _MOST_FORMULAS:
        return (item for item in contents([value]) if isinstance(item, str))
    return (value,) if type(value) is str and is_plain(value) else ()


def _with_formulas(formulas: frozenset[str], texts: list[str], namespace: dict[str, Any]) -> frozenset[str]:
    """Only those that name a further global are added, since each addition makes another map."""
    for text in texts:
        if (namespace.keys() & re.findall(r"\w+", text)) - set(re.findall(r"\w+", " ".join(formulas))):
            formulas |= {text}
    return formulas


def _target(call: SplitCall) -> Any:
    function, is_direct = call.function, call.positional and not call.keywords and not call.is_packed
    if call.captures == _NOTHING and is_direct and call.around is nullcontext:
        return function
    if call.captures is None:
        function = None
    elif call.captures != _NOTHING:
        function = with_cells(function, {name: CellType() for name in call.captures.cells})
    return Caller(function, *(call.captures or _NOTHING), call.positional, call.keywords, call.around, call.is_packed)


def _columns(call: SplitCall) -> tuple[str, ...]:
    if call.is_packed:
        return ("arguments",)
    names = ["function"] if call.captures is None else list(call.captures.cells)
    if call.captures:
        if call.captures.defaults:
            code = call.function.__code__
            names += code.co_varnames[code.co_argcount - call.captures.defaults : code.co_argcount]
        names += call.captures.keyword_defaults
    signature = Signature.of(call.function, [])
    given = [*signature.positional_names(call.positional), *call.keywords]
    # A default that the call overrides gives way to the argument.
    names = [f"default_{name}" if name in given else name for name in names] + given
    columns: dict[str, str] = {}
    for name in map(_identifier, names or ["call"]):
        column = f"arg_{name}" if name.lower() == "result" or name.lower().startswith("job_") else name
        while column.lower() in columns:
            column += "_"
        columns[column.lower()] = column
    return tuple(columns.values())


def _identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name.strip("<>"))
    return name if name.isidentifier() else f"_{re.sub(r'[^a-zA-Z0-9]', '_', name)}"

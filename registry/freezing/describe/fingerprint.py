"""The identity of an opaque value: the same in every process for the same data and the same code.

It identifies jobs and feeds their seeds, so the encoding is fixed for ever.
Functions and classes are described where they occur. The globals that they use are described apart, by name,
which lets a changed one be named.
"""

import copyreg
import enum
import functools
import hashlib
import marshal
import operator
import os
import sys
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, repeat
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from registry.base import secrets
from registry.freezing import lazy_imports, type_hints
from registry.freezing.describe import generators, origins
from registry.freezing.describe.content import (
    Hashed,
    assumptions_of,
    content_of,
    finer_points,
    lasting_state,
    module_name,
    subclass_state,
)
from registry.freezing.describe.origins import declared_fields, functions_in, is_generated, written_members
from registry.freezing.describe.sources import definitions
from registry.freezing.describe.syntax import code_digest, digest_under_magic
from registry.freezing.describe.uses import Import, Namespace, all_globals, closure_of, uses_of

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NAN = float("nan")
# Any other library keeps dicts of its own in its objects, in an order that says nothing and may differ between runs.
_SHOW_ORDER = ("builtins", "collections", "functools", "types", "argparse", "networkx")


def fingerprint(value: object, orders: list[bytes] | None = None) -> bytes:
    """16 bytes. Raises TypeError for a value that can't be pickled. `orders` gains those of the dicts in it."""
    walk = Walk(home=value, strict=True)
    try:
        own = walk.digest(value)
        if orders is not None:
            orders += (digest for _, digest in walk.orders)
        walk.strict = False  # a module's lock or connection is made again by importing it
        digest = _with_globals(own, walk)
        generators.note_in_argument(walk.generators)
        return digest
    except RecursionError:
        raise TypeError(f"This {type(value).__name__} is nested too deeply to be stored") from None


def class_fingerprint(cls: type) -> bytes:
    if (known := origins.class_digests.get(cls)) is None:
        walk = Walk()
        known = origins.class_digests[cls] = _with_globals(walk.digest(cls), walk)
        generators.note_in_argument(walk.generators * 2)  # all its instances share them
    return known


def _with_globals(own: bytes, walk: "Walk") -> bytes:
    return _hash([own, *sorted(marshal.dumps((part.name, part.digest), 2) for part in walk.parts())])


class UsedGlobal(NamedTuple):
    """A global that code uses."""

    kind: str
    name: str
    digest: bytes
    namespace: Namespace | None = None  # None if it was read from source
    key: str = ""


class Walk:
    """Describes values, and notes the user's code and globals that it meets on the way.

    With `closely` it sees more than format 1 did. That is for a map's code, never for a job's identity.
    With `exactly` it also tells apart values that are equal, as two orders of a dict are. That is for an executor.
    With `conceals` a secret counts by its variable's name, so that a new value is no change.
    """

    def __init__(
        self,
        home: object = None,
        strict: bool = False,
        closely: bool = False,
        exactly: bool = False,
        *,
        conceals: bool = False,
    ) -> None:
        self._secrets = secrets.current() if conceals and secrets.current() else None
        self.saw_secret = False
        self.strict, self._closely, self._exactly = strict, closely or exactly, exactly
        self.saw_more = False  # whether looking closely made a difference
        self.generators: list[generators.FoundGenerator] = []
        self.functions: list[FunctionType] = []
        self.classes: list[type] = []
        self.imports: set[Import] = set()
        self.modules: set[str] = set()  # that its values come from, if it looks closely
        self.orders: list[tuple[str, bytes]] = []  # of each dict: the label of what holds it, and a digest
        self.assumptions: list[tuple[str, bytes]] = []  # of SymPy's undefined functions, by name
        self.held: list[tuple[str, Any, int]] = []  # what code holds on to: its label, itself, about how many bytes
        self._home = home.__globals__ if isinstance(home, FunctionType) else None
        self._wanted: dict[tuple[int, str], Namespace] = {}
        self._done: dict[int, tuple[object, bytes, int]] = {}  # with the value, so that its id stays taken
        self._open: dict[int, int] = {}
        self._path: list[Any] = []  # the values that are being described, the outermost first
        self._holder = "", 0  # the label of the innermost `hold`, and where its value is in the path
        self._states: set[int] = set()  # the ids of objects' attributes
        self._size = 0

    def digest(self, value: Any) -> bytes:
        """Covers a value and any code in it, but not that code's globals."""
        kind = type(value)
        if kind in SCALARS:
            # Version 2 of marshal is fixed, and knows nothing of interning or of shared objects.
            data = marshal.dumps(_NAN if kind is float and value != value else value, 2)
            if self._secrets and self._holds_secret(data):
                data = marshal.dumps(secrets.conceal(value), 2)
            self._size += len(data)
            return data if len(data) < 64 else _hash([data])
        if kind is Hashed:
            self._size += value.size
            return bytes(value.digest)
        if known := self._done.get(id(value)):
            self._size += known[2]
            return known[1]
        if id(value) in self._open:
            return b"^%d" % (len(self._open) - self._open[id(value)])
        self._open[id(value)], before = len(self._open), self._size
        self._path.append(value)
        if self._closely:
            self._note_module(value)
        try:
            digest = _hash(self._describe(value))
        finally:
            self._path.pop()
            del self._open[id(value)]
        if issubclass(kind, type):
            self._size = before  # each instance mentions its class, but doesn't hold it
        self._done[id(value)] = value, digest, self._size - before
        return digest

    def _note_module(self, value: Any) -> None:
        if issubclass(type(value), ModuleType):
            self.modules.add(str(object.__getattribute__(value, "__dict__").get("__name__")))
        else:
            is_code = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
            self.modules.add(str(getattr(value if is_code else type(value), "__module__", "")))

    def _note_order(self, items: list[bytes]) -> None:
        """Of the dict that is being described, unless it is an object's attributes or a library's own."""
        label, start = self._holder
        if len(items) > 1 and id(self._path[-1]) not in self._states and all(map(_shows_order, self._path[start:-1])):
            self.orders.append((label, _hash(items)))

    def _holds_secret(self, data: bytes) -> bool:
        found = bool(self._secrets and self._secrets.name_in(data))
        self.saw_secret |= found
        return found

    def hold(self, label: str, value: Any) -> bytes:
        if isinstance(value, ModuleType):  # the code that holds it says which attributes matter
            self._note_module(value)
            return self.digest(("module", value.__name__))
        before, outer = self._size, self._holder
        self._holder = label, len(self._path)
        digest = self.digest(value)
        self._holder = outer
        self.held.append((label, value, self._size - before))
        return digest

    def want(self, places: Iterable[tuple[Namespace, str]]) -> None:
        for namespace, key in places:
            self._wanted.setdefault((id(namespace), key), namespace)

    def parts(self) -> list[UsedGlobal]:
        """The globals that the code met so far uses, and those that they use in turn."""
        parts: dict[tuple[int, str], UsedGlobal] = {}
        while fresh := [(self._name(ns, at[1]), at, ns) for at, ns in self._wanted.items() if at not in parts]:
            for name, place, namespace in sorted(fresh, key=operator.itemgetter(0)):
                value = namespace[place[1]]
                kind = "class" if isinstance(value, type) else "helper" if functions_in(value) else "global"
                parts[place] = UsedGlobal(kind, name, self.hold(f"{kind} {name}", value), namespace, place[1])
        unloaded = definitions(self.imports).items() if self.imports else ()
        return [*parts.values(), *(UsedGlobal(kind, ".".join(place), digest) for place, (kind, digest) in unloaded)]

    def _name(self, namespace: Namespace, key: str) -> str:
        module = namespace.get("__name__", "__main__")
        return key if namespace is self._home or module in origins.SCRIPTS else f"{module}.{key}"

    def _all(self, tag: str, *values: Any) -> list[bytes]:
        return [tag.encode(), *map(self.digest, values)]

    def _describe(self, value: Any) -> list[bytes]:
        kind = type(value)
        if kind is list or kind is tuple:
            if not SCALARS.issuperset(map(type, value)):
                return self._all(kind.__name__, *value)
            self._size += len(data := marshal.dumps(kind(_one_nan(value)), 2))
            if self._holds_secret(data):
                data = marshal.dumps(secrets.conceal(kind(_one_nan(value))), 2)
            return [b"scalars", data]
        if self._exactly and (kind is dict or kind is MappingProxyType):
            return self._all("dict in order", list(value), list(value.values()))
        # Sorted, as a dict that was filled from a set has another order in each process.
        if kind is dict or kind is MappingProxyType:
            if SCALARS.issuperset(map(type, chain(value, value.values()))):
                items = zip(_one_nan(value), _one_nan(value.values()), strict=True)
                pairs = list(map(marshal.dumps, items, repeat(2)))
                if self._secrets and self._holds_secret(b"".join(pairs)):
                    pairs = [marshal.dumps(secrets.conceal(marshal.loads(pair)), 2) for pair in pairs]
                self._size += sum(map(len, pairs))
                self._note_order(pairs)
                return [b"dict of scalars", *sorted(pairs)]
            self._note_order(pairs := [_hash([self.digest(key), self.digest(item)]) for key, item in value.items()])
            return [b"dict", *sorted(pairs)]
        if kind is set or kind is frozenset:
            return [kind.__name__.encode(), *sorted(map(self.digest, value))]
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        return self._content(value, content) if (content := content_of(value)) else self._object(value)

    def _content(self, value: Any, content: tuple[Any, ...]) -> list[bytes]:
        if self._closely and (state := subclass_state(value)):
            self.saw_more = True
            content += (state,)
        return self._all("content", *content, *([finer_points(value)] if self._exactly else ()))

    def _function(self, function: FunctionType) -> list[bytes]:
        code = function.__code__
        if origins.is_user_namespace(function.__globals__):
            if is_generated(function):
                return self._all("generated", function.__qualname__)
            uses = uses_of(function)
            self.functions.append(function)
            self.imports.update(uses.imports)
            self.modules.update(each.module for each in uses.imports)
            self.want(uses.globals)
            words = [b"function", self.digest(function.__name__), self._code_digest(code)]
        elif origins.is_named(function) and not origins.is_user_module(sys.modules[function.__module__]):
            return self._all("library", origins.public_name(function))
        elif code.co_qualname.startswith("singledispatch."):  # its closure holds a cache
            return self._all("singledispatch", vars(function)["registry"])
        else:  # a library's wrapper, which may have the user's function inside
            words = self._all("wrapper", function.__globals__["__name__"], code.co_qualname)
            if code.co_name == "<lambda>":
                words.append(code_digest(code))
        held = {f"default {index}": value for index, value in enumerate(function.__defaults__ or ())}
        held |= {f"default {name}": value for name, value in (function.__kwdefaults__ or {}).items()}
        held |= {f"variable {name}": value for name, value in closure_of(function).items()}
        held |= {f"attribute {name}": value for name, value in vars(function).items() if not name.startswith("__")}
        for name in sorted(held):
            words += [name.encode(), self.hold(f"{name} of {function.__name__}", held[name])]
        return words

    def _code_digest(self, code: CodeType) -> bytes:
        if self._closely and (digest := digest_under_magic(code)):
            self.saw_more = True
            return digest
        return code_digest(code)

    def _class(self, cls: type) -> list[bytes]:
        if not origins.is_user_class(cls):
            words = [b"library", origins.public_name(cls).encode()]
            if (assumptions := assumptions_of(cls)) is not None:
                self.assumptions.append((cls.__name__, self.digest(assumptions)))
                if assumptions and self.strict:
                    words.append(self.digest(assumptions))
            return words
        if self.strict:
            return [class_fingerprint(cls)]
        self.classes.append(cls)
        words = self._all("class", cls.__name__, type(cls), cls.__bases__, declared_fields(cls))
        for name, member in sorted(written_members(cls).items()):
            words += [name.encode(), self.hold(f"attribute {cls.__name__}.{name}", member)]
        return words

    def _object(self, value: Any) -> list[bytes]:
        kind = type(value)
        if place := origins.per_process_name(value):
            return self._all("library", ".".join(place))
        if generators.is_generator(kind):
            label, start = self._holder
            self.generators += filter(None, [generators.describe(label, self._path[start:])])
        if kind is lazy_imports.PLACEHOLDER:
            return self._all("lazy import", repr(value))
        if kind is type_hints.ALIAS and self._closely:
            self.saw_more = True
            return self._all("alias", value.__name__, type_hints.value_of(value, "__value__"))
        if issubclass(kind, ModuleType):
            if origins.is_user_module(value):
                self.want(all_globals(value))
            return self._all("module", value.__name__)
        if kind is CodeType:
            return [b"code", code_digest(value)]
        if kind is MethodType:
            label = f"object of the method {getattr(value, '__name__', '')}"
            return [*self._all("method", value.__func__), self.hold(label, value.__self__)]
        if kind is functools.partial:
            given = [*enumerate(value.args), *sorted(value.keywords.items())]
            held = [self.digest(key) + self.hold(f"argument {key} of a partial", item) for key, item in given]
            return [*self._all("partial", value.func), *held]
        if kind in (property, staticmethod, classmethod, functools.cached_property):
            inner = [getattr(value, name, None) for name in ("fget", "fset", "fdel", "__func__", "func")]
            return self._all(kind.__name__, *inner)
        if issubclass(kind, enum.Enum):
            return self._all("member", kind, value._name_ or value._value_)
        if issubclass(kind, set | frozenset):
            return self._all("set", kind, set(value), getattr(value, "__dict__", None))
        if module_name(value).startswith("pathlib") and isinstance(value, os.PathLike):
            return self._all("path", kind.__name__, os.fspath(value))
        if kind is memoryview:
            return self._all("memoryview", value.tobytes())
        if callable(value) and not origins.is_user_class(kind):
            wrapped = [f for f in functions_in(value)[:1] if origins.is_user_namespace(f.__globals__)]
            if wrapped:  # a cache or a compiler, whose state says how it was used and not what it does
                return self._all("wrapped", kind, *wrapped, *([_options_of(value)] if self._exactly else ()))
        return self._reduced(value)

    def _reduced(self, value: Any) -> list[bytes]:
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            form: Any = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(form, str):
                return self._all("library", origins.public_name(value, form))
            make, arguments, state, items, pairs = (*form, None, None, None)[:5]
            items = None if items is None else list(items)
            if pairs is not None:
                pairs = list(pairs) if isinstance(value, OrderedDict) else dict(pairs)
        except RecursionError:
            raise
        except Exception as error:
            if kind.__name__ in ("dict_keys", "dict_values", "dict_items"):
                return self._all(kind.__name__, list(value))
            if self.strict:
                raise TypeError(f"A {kind.__name__} can't be pickled: {error}") from error
            return self._all("unpicklable", kind)
        self._states.add(id(state := lasting_state(value, state)))
        return self._all("object", make, arguments, state, items, pairs)


def _shows_order(holder: Any) -> bool:
    return module_name(holder).partition(".")[0] in _SHOW_ORDER or origins.is_user_class(type(holder))


def _options_of(wrapper: object) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if not name.startswith("_") and is_plain(value)}


def is_plain(value: Any, depth: int = 4) -> bool:
    """Whether it is a few numbers, texts and paths, as settings are."""
    if type(value) in (list, tuple, set, frozenset, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and len(items) <= 1000 and all(is_plain(item, depth - 1) for item in items)
    return type(value) in SCALARS or isinstance(value, float) or module_name(value).startswith("pathlib")


def _one_nan(scalars: Iterable[Any]) -> Iterable[Any]:
    if any(map(operator.ne, scalars, scalars)):
        return [_NAN if type(item) is float and item != item else item for item in scalars]
    return scalars


def _hash(words: list[bytes]) -> bytes:
    return hashlib.sha256(marshal.dumps(words, 2)).digest()[:16]

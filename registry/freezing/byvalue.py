"""Pickles the user's functions and classes whole, for a process that can't import them.

Classes are taken apart by cloudpickle. Functions are done here, because theirs must share one set of globals with
their module, and cells with each other. Stored pickles call the functions at the end of this file by name.
"""

import functools
import importlib
import marshal
import operator
import pickle
import sys
import typing
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from registry.freezing import lazy_imports, type_hints
from registry.freezing.describe import origins
from registry.freezing.describe.origins import field_names, functions_in, is_generated

if TYPE_CHECKING:  # a worker that only loads pickles has no use for what reads code, so that is imported late
    from registry.freezing.describe.uses import Uses

CACHED = type(functools.cache(len))
_MODULE_FACTS = ("__name__", "__package__", "__file__")
_HUGE = 256 << 20  # bytes; a larger global doesn't travel on the word of a string


class ClassKey(NamedTuple):
    """How another process recognises a class."""

    module: str
    name: str
    named: bool  # the name is enough; if not, as for a class made in a function, the digest must match
    fields: tuple[str, ...]
    digest: bytes


given_keys: "weakref.WeakKeyDictionary[type, ClassKey]" = weakref.WeakKeyDictionary()  # of the classes built here
latest: "weakref.WeakValueDictionary[ClassKey, type]" = weakref.WeakValueDictionary()
_unfilled: "weakref.WeakSet[type]" = weakref.WeakSet()


def class_key(cls: type) -> ClassKey:
    from registry.freezing.describe.fingerprint import class_fingerprint

    if (key := given_keys.get(cls)) is None:
        named = origins.is_named(cls) and not _is_edited(cls)
        key = ClassKey(cls.__module__, cls.__qualname__, named, field_names(cls), class_fingerprint(cls))
    latest[key] = cls
    return key


def _is_edited(cls: type) -> bool:
    from registry.freezing.describe.syntax import is_edited

    module = sys.modules[cls.__module__]
    if is_frozen(module):  # what is on disk has no bearing on it
        return False
    methods = [function for value in vars(cls).values() for function in functions_in(value)]
    own = [method for method in methods if method.__globals__ is vars(module) and not is_generated(method)]
    return is_importable(module) and any(is_edited(method.__code__) for method in own)


def is_frozen(module: ModuleType) -> bool:
    return bool(getattr(vars(module).get("__loader__"), "is_frozen", False))


def is_importable(module: ModuleType | None) -> bool:
    """Whether running a module's file is the way to get it. It isn't for a script, nor for pytest's rewritten tests."""
    namespace = getattr(module, "__dict__", {})
    if namespace.get("__name__", "__main__") in origins.SCRIPTS or "@pytest_ar" in namespace:
        return False
    if getattr(namespace.get("__spec__"), "_initializing", False):  # it is the driver: importing it would map again
        return False
    return bool(namespace.get("__file__") or namespace.get("__path__")) and "__stand_in__" not in namespace


class Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.form = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.form


class ValuePickler(pickle.Pickler):
    """Subclasses say which of the user's modules the loading process has."""

    make_class: Callable[..., type]
    is_copy = False  # of an argument's or a result's code

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> None:
        import cloudpickle

        self.dispatch_table = cloudpickle.Pickler.dispatch_table
        super().__init__(file, 5, buffer_callback=buffer_callback)
        self.functions: list[FunctionType] = []
        self._homes: dict[int, Call] = {}
        self._hints = type_hints.HintReducer()

    def is_imported(self, module: ModuleType | None) -> bool:
        """Whether the loader gets this module of the user's, contents and all, by importing it."""
        raise NotImplementedError

    def is_shared(self, module: ModuleType | None) -> bool:
        """Whether the loader has a module of this name for us to fill."""
        return self.is_imported(module)

    def leaves_out(self, value: object) -> bool:
        return False

    def named_in_strings(self, function: FunctionType) -> "Uses | None":
        return None

    def by_value(self, thing: Any) -> bool:
        """Whether a function or a class has to travel whole."""
        if isinstance(thing, type) and not origins.is_user_class(thing):
            return False
        if not origins.is_named(thing):
            return True
        # A wrapper takes the name of what it wraps, so both its own module and the one it claims matter.
        homes = [vars(sys.modules[thing.__module__])]
        if isinstance(thing, FunctionType) and not is_generated(thing):
            homes.append(thing.__globals__)
        return any(origins.is_user_namespace(ns) and not self.is_imported(origins.module_of(ns)) for ns in homes)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value) if self.by_value(value) else reduce_named_function(value)
        if issubclass(kind, type):
            return self._class(value) if self.by_value(value) else reduce_library_class(value)
        if kind is CellType:
            try:
                return _cell, (), (self._held(value.cell_contents),), None, None, _fill_cell
            except ValueError:
                return _cell, ()
        if kind is CACHED and self.by_value(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # holds a lock before Python 3.12
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is weakref.WeakKeyDictionary:
            return kind, (dict(value),)
        if place := origins.per_process_name(value):
            return attribute, place
        if kind in type_hints.BY_NAME and not self._has_by_name(value):
            return self._hints.reduce(value)
        if kind is typing.ForwardRef:
            return type_hints.reduce_forward_reference(value)
        if kind is lazy_imports.PLACEHOLDER:
            return lazy_imports.make_placeholder, (lazy_imports.statement_of(value),)
        return NotImplemented

    def _has_by_name(self, value: Any) -> bool:
        if origins.look_up(value.__module__, value.__name__) is not value:
            return False
        module = sys.modules[value.__module__]
        return not origins.is_user_module(module) or self.is_imported(module)

    def _home(self, namespace: dict[str, Any]) -> Call:
        """The module that will hold these globals."""
        if id(namespace) not in self._homes:
            module = origins.module_of(namespace)
            if module and (not origins.is_user_namespace(namespace) or self.is_shared(module)):
                home = Call(importlib.import_module, module.__name__)
            else:
                home = Call(_stand_in, {name: namespace[name] for name in _MODULE_FACTS if name in namespace})
            self._homes[id(namespace)] = home
        return self._homes[id(namespace)]

    def _held(self, value: Any) -> Any:
        return self._home(vars(value)) if origins.is_user_module(value) else value

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        from registry.freezing.describe.uses import Uses, uses_of

        self.functions.append(function)
        uses = uses_of(function)
        named = self.named_in_strings(function) or Uses([], [], [])
        uses.submodules.extend(named.submodules)
        assignments = []
        for position, (namespace, name) in enumerate(uses.globals + named.globals):
            module = origins.module_of(namespace)
            there = self.is_imported(module) if origins.is_user_namespace(namespace) else module is not None
            if not there and not self.leaves_out(namespace[name]):
                value = self._held(namespace[name])
                if position >= len(uses.globals) and self.is_copy:
                    value = Call(_latest_value, namespace.get("__name__", ""), name, value)
                assignments.append((self._home(namespace), name, value))
        names = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
        attributes = {name: getattr(function, name) for name in names}
        attributes["__annotations__"] = type_hints.annotations_of(function)
        if parameters := getattr(function, "__type_params__", ()):
            attributes["__type_params__"] = parameters
        arguments = _marshalled(function.__code__), self._home(function.__globals__), function.__closure__
        return _function, arguments, (attributes, assignments, uses.submodules), None, None, _fill_function

    def _class(self, cls: type) -> tuple[Any, ...]:
        from cloudpickle.cloudpickle import _dynamic_class_reduce

        make, arguments, state, _, _, fill = _dynamic_class_reduce(cls)
        # Without its tracking id, cloudpickle can't find a live class and write over it.
        arguments = (*arguments[:-2], None, None)
        if vars(cls).get("__slots__") and isinstance(arguments[3], dict):
            arguments[3]["__slots__"] = cls.__slots__  # type: ignore[attr-defined]
        for name in ("__slotnames__", "__classdictcell__", "__annotations_cache__", "__annotate__"):
            state[0].pop(name, None)
        if sys.version_info >= (3, 14) and (annotations := type_hints.annotations_of(cls)):
            state[0]["__annotations__"] = annotations
        return self.make_class, (tuple(class_key(cls)), make, arguments), (fill, state), None, None, _fill_class


def _marshalled(code: CodeType) -> bytes:
    try:
        return marshal.dumps(code, 2)  # the same bytes whatever else refers to the code's constants
    except ValueError:  # it has a newer kind of constant, such as a slice
        return marshal.dumps(code)


class _Counter:
    """A file that keeps nothing, and refuses to grow huge."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _HUGE:
            raise OverflowError


class _Trial(ValuePickler):
    make_class = type

    def is_imported(self, module: ModuleType | None) -> bool:
        return is_importable(module)


def shippable(uses: "Uses") -> "Uses":
    """Without the globals that can't be pickled or are huge. A string may have named them by chance."""

    def can_ship(value: Any) -> bool:
        counter: Any = _Counter()
        try:
            _Trial(counter, counter.write).dump(None if isinstance(value, ModuleType) else value)
        except Exception:
            return False
        return True

    return uses._replace(globals=[(namespace, name) for namespace, name in uses.globals if can_ship(namespace[name])])


def reduce_library_class(cls: type) -> Any:
    """Some built-in types, such as that of functions, are not to be found under their own names."""
    if cls.__module__ == "builtins" and not origins.is_named(cls):
        types = vars(sys.modules["types"])
        return next(((attribute, ("types", name)) for name in types if types[name] is cls), NotImplemented)
    return NotImplemented


def reduce_named_function(function: Any) -> Any:
    """By its own means, pickle would find a bound method in place of a class method's function."""
    return (member, (function.__module__, function.__qualname__)) if "." in function.__qualname__ else NotImplemented


def attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def member(module: str, path: str) -> Any:
    found = operator.attrgetter(path)(importlib.import_module(module))
    return getattr(found, "__func__", found)


def new_class(key: tuple[Any, ...], make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    cls = make(*arguments)
    given_keys[cls] = known = ClassKey(*key)
    cls.__qualname__ = known.name
    latest[known] = cls
    _unfilled.add(cls)
    return cls


def _fill_class(cls: type, state: tuple[Any, Any]) -> None:
    if cls in _unfilled:  # else it is the loader's own
        _unfilled.remove(cls)
        fill, contents = state
        fill(cls, contents)


def _stand_in(facts: dict[str, Any]) -> ModuleType:
    module = ModuleType("__main__")
    vars(module).update(facts, __stand_in__=True)
    return module


def _function(code: bytes, home: ModuleType, closure: tuple[CellType, ...] | None) -> FunctionType:
    vars(home).setdefault("__builtins__", vars(sys.modules["builtins"]))
    return FunctionType(marshal.loads(code), vars(home), None, None, closure)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, assignments, submodules = state
    for name in submodules:
        importlib.import_module(name)
    for name, value in attributes.items():
        setattr(function, name, value)
    for home, name, value in assignments:
        vars(home)[name] = value


def _latest_value(module: str, name: str, copied: Any) -> Any:
    """A global that only a string names is no part of an argument's identity, so the stored argument may have an
    older value than the map's code has."""
    frozen = origins.look_up(module, name) if "__thawed__" in vars(sys.modules["__main__"]) else origins.MISSING
    return copied if frozen is origins.MISSING else frozen


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)

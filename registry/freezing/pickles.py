"""Pickles of opaque arguments and results, which load with or without the code that made them.

Each of the user's classes and functions goes in by name, with a whole copy beside it. The loader takes its own if it
has one, so that isinstance and == hold, and else the copy. Stored pickles call this file's loaders by name.
"""

import functools
import importlib
import io
import pickle
import sys
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from registry.base.errors import RegistryError
from registry.freezing import byvalue, exceptions, pickled_secrets, type_hints
from registry.freezing.byvalue import ClassKey, ValuePickler
from registry.freezing.describe import origins
from registry.freezing.describe.origins import field_names

_LARGE_COPY = 1 << 20

# The large values of frozen code. A result must not carry them just because a method of its class reads them.
stored_apart: dict[int, object] = {}
# In a worker, the classes that the frozen function uses, as "module:name". They are as the driver had them.
frozen_classes: set[str] = set()
# The user's named functions and classes that have been pickled since `forget`: module, name and digest.
named_code: set[tuple[str, str, bytes]] = set()

_forms: "weakref.WeakKeyDictionary[type, Any]" = weakref.WeakKeyDictionary()
_copies: dict[ClassKey, type] = {}  # kept alive, so that all values of one class get one class
_absent: set[str] = set()  # modules and classes that were searched for in vain


class Apart(NamedTuple):
    data: bytes  # a pickle without the bytes of its large arrays
    buffers: list[pickle.PickleBuffer]  # those bytes, which are not copied
    memo: Any  # the pickler's


def dumps(value: object) -> bytes:
    return _dump(value, None)[0]


def dumps_apart(value: object, large: int) -> Apart:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := memoryview(buffer).nbytes < large):
            buffers.append(buffer)
        return is_small

    data, pickler = _dump(value, stays_inside, start_again=buffers.clear)
    return Apart(data, buffers, pickler.memo)


def _dump(
    value: object, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None, start_again: Callable[[], Any] = list
) -> tuple[bytes, pickle.Pickler]:
    pickler = _Pickler(file := io.BytesIO(), 5, buffer_callback=buffer_callback)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        import cloudpickle

        start_again()
        # It also knows modules, views of dicts and so on, but is slow to import and to consult.
        _FullPickler.dispatch_table = cloudpickle.Pickler.dispatch_table
        pickler = _FullPickler(file := io.BytesIO(), 5, buffer_callback=buffer_callback)
        pickler.dump(value)
    return file.getvalue(), pickler


def loads(data: bytes | bytearray | memoryview, get_object: Callable[[str], Any] | None = None) -> Any:
    """`get_object` reads the registry's objects, which the pickle of an executor's large argument names."""
    if get_object is None or b"shared_values" not in bytes(data[:64]):
        return pickle.loads(data)
    from registry.freezing import shared_values

    token = shared_values.get_object.set(get_object)
    try:
        return pickle.loads(data)
    finally:
        shared_values.get_object.reset(token)


def code_in(data: bytes) -> set[tuple[str, str, bytes]]:
    """The module, name and digest of each of the user's named functions and classes in a pickle. It runs no code."""
    found = set()

    class Anything:
        """Takes whatever a pickle does to an object."""

        def __init__(self, *_: Any, **__: Any) -> None: ...

        __setstate__ = __setitem__ = append = extend = add = __call__ = __init__

    def function(module: str, name: str, importable: bool, digest: bytes, *_: Any) -> type:
        found.add((module, name, digest))
        return Anything

    def cls(key: tuple[Any, ...], *_: Any) -> type:
        known = ClassKey(*key)
        return function(known.module, known.name, False, known.digest) if known.named else Anything

    class Scanner(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            ours = {"_load_function": function, "_load_class": cls, "_load_copy": lambda *_: Anything}
            return ours.get(name, Anything) if module == __name__ else Anything

    with suppress(Exception):  # what came before an object that can't be faked still counts
        Scanner(io.BytesIO(data)).load()
    return found


def forget() -> None:
    """Look at classes afresh: their attributes, and the globals that their methods use, may have changed."""
    origins.class_digests.clear()
    _forms.clear()
    named_code.clear()
    _absent.clear()
    _is_same.cache_clear()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:  # never called for plain data
        kind = type(value)
        if kind is FunctionType or kind is byvalue.CACHED:
            return _reduce_function(value)
        if issubclass(kind, type):
            if (form := _forms.get(value)) is None:
                form = _forms[value] = _reduce_class(value)
            return form
        if issubclass(kind, BaseException):
            return exceptions.reduce(value)
        if kind.__name__ in origins.PER_PROCESS_TYPES and (place := origins.per_process_name(value)):
            return byvalue.attribute, place
        if kind is type_hints.SENTINEL:  # pickle refuses one that no name leads to: a copy would be another
            is_importable = byvalue.is_importable(sys.modules.get(value.__module__))
            is_there = is_importable and origins.look_up(value.__module__, value.__name__) is value
            return NotImplemented if is_there else type_hints.reduce_sentinel(value) or NotImplemented
        if kind in type_hints.BY_NAME and value.__module__ in origins.SCRIPTS:
            return _load_copy, (value.__name__, origins.PYTHON, _copy(value))
        return NotImplemented


class _FullPickler(_Pickler):
    pass


class _Copier(ValuePickler):
    is_copy = True

    def __init__(self, file: io.BytesIO, imports: bool, slim: bool) -> None:
        super().__init__(file)
        self.make_class = _own_or_new_class
        self._imports, self._slim = imports, slim

    def is_imported(self, module: ModuleType | None) -> bool:
        return self._imports and byvalue.is_importable(module)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), BaseException):
            return exceptions.reduce(value)
        return super().reducer_override(value)

    def leaves_out(self, value: object) -> bool:
        return self._slim and id(value) in stored_apart

    def named_in_strings(self, function: FunctionType) -> Any:
        from registry.freezing.describe.strings import given_to, named_in_strings

        if origins.is_user_namespace(function.__globals__):
            return byvalue.shippable(named_in_strings(function, given_to(function)))
        return None


def _copy(thing: Any) -> bytes:
    is_class = isinstance(thing, type)
    try:
        _Copier(file := io.BytesIO(), imports=False, slim=is_class).dump(thing)
        if not is_class or file.tell() < _LARGE_COPY:
            return zlib.compress(pickled_secrets.concealed(file.getvalue()), 1)
    except Exception:
        pass
    # Its modules hold a lock, say, or a lot of data. Then the loader needs those modules, as with any pickle.
    _Copier(file := io.BytesIO(), imports=True, slim=is_class).dump(thing)
    return zlib.compress(pickled_secrets.concealed(file.getvalue()), 1)


def _reduce_class(cls: type) -> Any:
    if not origins.is_user_class(cls):
        return byvalue.reduce_library_class(cls)
    importable = byvalue.is_importable(sys.modules.get(cls.__module__))
    try:
        copy = _copy(cls)
    except Exception:
        if cls not in byvalue.given_keys:
            raise
        copy = b""  # a job has put something unpicklable in its globals; the driver that sent the class still has it
    if (key := byvalue.class_key(cls)).named:
        named_code.add((key.module, key.name, key.digest))
    return _load_class, (tuple(key), importable, origins.PYTHON, copy)


def _reduce_function(function: Any) -> Any:
    module = sys.modules.get(function.__module__)
    if not origins.is_named(function):
        return _load_copy, (function.__qualname__, origins.PYTHON, _copy(function))
    if not origins.is_user_module(module):
        return byvalue.reduce_named_function(function)
    from registry.freezing.describe.fingerprint import fingerprint
    from registry.freezing.describe.generators import unwatched

    place = function.__module__, function.__qualname__, byvalue.is_importable(module)
    with unwatched():
        digest = fingerprint(function)
    named_code.add((*place[:2], digest))
    return _load_function, (*place, digest, origins.PYTHON, _copy(function))


def _load_copy(name: str, python: str, copy: bytes) -> Any:
    if not copy:
        raise RegistryError(f"This value needs {name}, which could not be stored. Read it where {name} is defined.")
    if python != origins.PYTHON:  # another version's bytecode can crash the interpreter
        raise RegistryError(
            f"This value needs {name}, which Python {python} stored, and this is Python {origins.PYTHON}. "
            f"Read it with Python {python}, or from a script that defines {name} itself."
        )
    return pickle.loads(zlib.decompress(copy))


def _load_function(module: str, name: str, importable: bool, digest: bytes, python: str, copy: bytes) -> Any:
    own = _own(module, name, importable)
    # A namesake won't do: the function is the value, and the driver may have changed a global that it reads.
    if isinstance(own, FunctionType | byvalue.CACHED) and _is_same(own, digest):
        return own
    return _load_copy(name, python, copy)


@functools.lru_cache(maxsize=1024)
def _is_same(function: Any, digest: bytes) -> bool:
    from registry.freezing.describe.fingerprint import fingerprint

    try:
        return fingerprint(function) == digest
    except TypeError:
        return False


def _load_class(key: tuple[Any, ...], importable: bool, python: str, copy: bytes) -> type:
    known = ClassKey(*key)
    if (cls := _own_class(known, importable)) is None:
        cls = _copies[known] = _load_copy(known.name, python, copy)
    return cls


def _own_or_new_class(key: tuple[Any, ...], make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    known = ClassKey(*key)
    if (cls := _own_class(known, False)) is None:
        cls = byvalue.new_class(key, make, arguments)
    return cls


def _own(module: str, name: str, importable: bool) -> Any:
    if importable and module not in sys.modules and module not in _absent:
        try:
            importlib.import_module(module)
        except Exception:  # gone or broken, which is what the copy is for
            _absent.add(module)
    return origins.look_up(module, name)


def _own_class(key: ClassKey, importable: bool) -> type | None:
    if key.named:
        own = _own(key.module, key.name, importable)
        if isinstance(own, type) and field_names(own) == key.fields and not _is_behind(own, key):
            return own
    if (cls := byvalue.latest.get(key)) is not None:
        return cls
    if (label := f"{key.module}:{key.name}") not in _absent and not key.named:
        # No name leads to a class that a function made. Taking their keys enters the candidates in `latest`.
        _absent.add(label)
        for candidate in _all_classes():
            if type.__getattribute__(candidate, "__qualname__") == key.name and candidate.__module__ == key.module:
                byvalue.class_key(candidate)
    return byvalue.latest.get(key)


def _is_behind(own: type, key: ClassKey) -> bool:
    """Whether a worker's fresh import lacks what the driver did to a class that only arguments use."""
    if not byvalue.is_frozen(sys.modules[key.module]) or f"{key.module}:{key.name}" in frozen_classes:
        return False
    return byvalue.class_key(own).digest != key.digest


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = set()
    for cls in found:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found

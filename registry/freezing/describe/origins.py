"""Tells the user's own code from libraries, and from what Python adds to a class. Finds things by their names."""

import copyreg
import enum
import functools
import importlib.util
import operator
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

MISSING: Any = object()
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OURS = ("registry", "registry_backends")
SCRIPTS = ("__main__", "__mp_main__")

# Arguments come by the thousand from one class, which is described once for each `map`.
class_digests: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()

# Each process has its own. A copy of a global random stream would not follow the job's seed.
_PER_PROCESS = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("os", "environ"),
    ("sys", "stdout"),
    ("sys", "stderr"),
    ("dataclasses", "MISSING"),
)
PER_PROCESS_TYPES = frozenset({"Random", "RandomState", "_Environ", "TextIOWrapper", "OutStream", "_MISSING_TYPE"})
_OF_NAMED_TUPLES = ("_make", "_replace", "_asdict", "_fields", "_field_defaults")
_FIELD_OPTIONS = ("name", "default", "default_factory", "init", "repr", "compare", "kw_only")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    stdlib = os.path.dirname(os.path.realpath(os.__file__))
    ours = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    return stdlib + os.sep, ours + os.sep, *_installed_beside_our_dependencies()


def _installed_beside_our_dependencies() -> set[str]:
    """What `pip install --target` has put into a plain folder, which may hold the user's modules too."""
    spec = importlib.util.find_spec("cloudpickle")
    if not spec or not spec.origin or "site-packages" in spec.origin or "dist-packages" in spec.origin:
        return set()
    folder, paths = os.path.dirname(os.path.dirname(os.path.realpath(spec.origin))), set()
    for name in os.listdir(folder):
        if name.endswith(".dist-info"):
            with suppress(OSError), open(os.path.join(folder, name, "RECORD"), encoding="utf-8") as record:
                paths |= {os.path.join(folder, *line.partition(",")[0].partition("/")[:1]) for line in record}
    return {path if path.endswith(".py") else path + os.sep for path in paths}


@functools.lru_cache(maxsize=16384)
def is_user_file(path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path or path.startswith(_library_folders()):
        return False
    return not os.path.realpath(path).startswith(_library_folders())


def is_user_namespace(namespace: Mapping[str, Any]) -> bool:
    """Whether these globals are those of a script, a notebook, `exec` or a local module."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name in SCRIPTS:
        return True
    if name.partition(".")[0] in OURS:
        return False
    if isinstance(file, str):
        return is_user_file(file) and not file.endswith((".so", ".pyd"))
    if (folders := namespace.get("__path__")) is not None:
        try:
            return any(is_user_file(folder) for folder in folders) or (not folders and _has_user_child(namespace))
        except (KeyError, TypeError):  # a namespace package whose parent is gone
            return False
    # With no file it is built in, or part of an extension, or made by hand.
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in sys.builtin_module_names:
        return False
    if top != name and isinstance(parent := sys.modules.get(top), ModuleType):
        return is_user_namespace(vars(parent))
    return namespace.get("__spec__") is None


def _has_user_child(namespace: Mapping[str, Any]) -> bool:
    files = (vars(child).get("__file__") for child in namespace.values() if type(child) is ModuleType)
    return any(isinstance(file, str) and is_user_file(file) for file in files)


def is_user_module(value: object) -> bool:
    # Not vars(): that would make a lazily loaded module load.
    return issubclass(type(value), ModuleType) and is_user_namespace(object.__getattribute__(value, "__dict__"))


def is_user_class(cls: type) -> bool:
    """Whether a class is known by what it holds, as no library has it under its name."""
    if not cls.__flags__ & (1 << 9) or cls.__flags__ & (1 << 8):  # static or immutable: written in C
        return False
    module = sys.modules.get(cls.__module__)
    if module is not None and is_user_module(module):
        return True
    try:
        # Not is_named(): a library may hand out its classes on demand.
        return operator.attrgetter(cls.__qualname__)(module) is not cls
    except AttributeError:  # made by a function, such as make_dataclass()
        return type(cls) not in copyreg.dispatch_table


def module_of(namespace: Mapping[str, Any]) -> ModuleType | None:
    """The loaded module whose globals these are."""
    module = sys.modules.get(namespace.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is namespace else None


def look_up(module: str, path: str) -> Any:
    """What a loaded module has under a dotted name, or MISSING. It runs none of the module's code."""
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        if name in ("__defaults__", "__kwdefaults__"):
            return getattr(found, name, MISSING)
        found = getattr(found, "__dict__", {}).get(name, MISSING)
        if isinstance(found, staticmethod | classmethod):
            found = found.__func__
    return found


def is_named(thing: Any) -> bool:
    """Whether a function or class is what its own module and qualified name lead to."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    return isinstance(module, str) and isinstance(name, str) and look_up(module, name) is thing


def public_name(thing: Any, name: str | None = None) -> str:
    """A library's name for something, without the private modules that come and go between its releases."""
    name = name or getattr(thing, "__qualname__", None) or thing.__name__
    steps = str(getattr(thing, "__module__", None) or type(thing).__module__).split(".")
    for length in range(1, len(steps)):
        if look_up(".".join(steps[:length]), name) is thing:
            return ".".join([*steps[:length], name])
    return ".".join([*steps, name])


def per_process_name(value: object) -> tuple[str, str] | None:
    if type(value).__name__ in PER_PROCESS_TYPES:
        return next((place for place in _PER_PROCESS if look_up(*place) is value), None)
    return None


def written_members(cls: type) -> dict[str, Any]:
    namespace = vars(cls)
    skipped = {"_abc_impl", "_is_protocol", "_is_runtime_protocol"}
    if issubclass(cls, tuple) and "_fields" in namespace:
        skipped.update(_OF_NAMED_TUPLES, namespace["_fields"])
    if issubclass(cls, enum.Enum):
        skipped.update(cls.__members__)
    members = {}
    for name, value in namespace.items():
        if name in skipped or isinstance(value, GetSetDescriptorType | MemberDescriptorType):
            continue
        reserved = name.startswith("__") and name.endswith("__")
        reserved |= issubclass(cls, enum.Enum) and name.startswith("_") and name.endswith("_")
        if not reserved or any(map(_is_written, functions_in(value))):
            members[name] = value
    return members


def functions_in(member: Any) -> list[FunctionType]:
    """The functions behind a method, a property or a decorated one."""
    if isinstance(member, property):
        return [function for part in (member.fget, member.fset, member.fdel) for function in functions_in(part)]
    if isinstance(member, staticmethod | classmethod):
        return functions_in(member.__func__)
    if isinstance(member, functools.cached_property):
        return functions_in(member.func)
    found = [member] if isinstance(member, FunctionType) else []
    wrapped = getattr(member, "__dict__", {}).get("__wrapped__") if callable(member) else None
    return found if wrapped is None or wrapped is member else found + functions_in(wrapped)


def is_generated(function: FunctionType) -> bool:
    code = function.__code__
    return (
        code.co_qualname.startswith("__create_fn__")
        or code.co_filename.startswith("<attrs ")
        or code.co_name == "__annotate__"
        or str(function.__globals__.get("__name__")).startswith("namedtuple_")
    )


def _is_written(function: FunctionType) -> bool:
    return is_user_namespace(function.__globals__) and not is_generated(function)


def declared_fields(cls: type) -> Any:
    """The fields of a record-like class, with their defaults and options."""
    namespace = vars(cls)
    if issubclass(cls, enum.Enum):
        return [(name, member.value) for name, member in cls.__members__.items()]
    if "__dataclass_fields__" in namespace:
        fields = namespace["__dataclass_fields__"].values()
        options = [getattr(namespace["__dataclass_params__"], name) for name in ("eq", "order", "frozen")]
        return options, [[getattr(field, name) for name in _FIELD_OPTIONS] for field in fields]
    if "__attrs_attrs__" in namespace:
        return [(field.name, field.default, field.converter) for field in namespace["__attrs_attrs__"]]
    if "__pydantic_fields__" in namespace:
        fields = namespace["__pydantic_fields__"].items()
        return [
            (name, field.annotation, field.default, field.default_factory, field.metadata) for name, field in fields
        ]
    return namespace.get("_fields"), namespace.get("_field_defaults")


def field_names(cls: type) -> tuple[str, ...]:
    """Two classes that differ in these can't hold each other's instances."""
    if issubclass(cls, enum.Enum):
        return tuple(cls.__members__)
    names = getattr(cls, "_fields", ()) if issubclass(cls, tuple) else getattr(cls, "__dataclass_fields__", ())
    return tuple(names)

"""Brings back the code that `freeze` froze, and serves its modules ahead of what is on disk."""

import functools
import importlib
import importlib.machinery
import io
import json
import linecache
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, ModuleType
from typing import Any, Protocol

from registry.base.errors import RegistryError
from registry.base.process import host
from registry.freezing import byvalue, pickles
from registry.freezing.describe import origins
from registry.freezing.settings import script_settings

Thawed = tuple[Callable[..., Any], dict[str, Any]]

_replaced: list[ModuleType] = []  # the worker's own __main__ is still running
_last_read: dict[str, dict[str, Any]] = {}  # one bundle, by its name


class ObjectStore(Protocol):
    """Content that is stored once, under its hash."""

    def put(self, data: bytes | memoryview) -> str: ...

    def get(self, name: str) -> memoryview: ...


class FrozenModules:
    """A finder for sys.meta_path."""

    def __init__(self, modules: Mapping[str, list[Any]]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.modules:
            return None
        file, text, folders, is_filled = self.modules[name]
        spec = importlib.machinery.ModuleSpec(name, _Loader(name, file or "", text or "", is_filled), origin=file)
        spec.has_location = bool(file)
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Its base class still finds the data files of a package."""

    is_frozen = True

    def __init__(self, name: str, file: str, text: str, is_filled: bool) -> None:
        super().__init__(name, file)
        self._text, self._is_filled = text, is_filled

    def get_source(self, fullname: str) -> str:
        return self._text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if not self._is_filled:
            super().exec_module(module)
            return
        # The frozen code brings what it uses. Only if other code asks for more is the source run, on the side.
        blank = dict(vars(module))

        @functools.cache
        def rest() -> dict[str, Any]:
            del vars(module)["__getattr__"]  # the source may import itself
            try:
                exec(self.get_code(self.name), blank)
            finally:
                vars(module)["__getattr__"] = missing
            blank.setdefault("__all__", [name for name in blank if not name.startswith("_")])
            return blank

        def missing(name: str) -> Any:
            if (name.startswith("__") and name != "__all__") or name not in rest():
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return rest()[name]

        vars(module).update(__getattr__=missing, __stand_in__=True)


def show_lines(file: str, text: str, until_edited: bool) -> None:
    """Make tracebacks and debuggers show this text for a file, for good or until the file next changes."""
    size, modified = len(text), None
    if until_edited and os.path.isfile(file):
        status = os.stat(file)
        size, modified = status.st_size, status.st_mtime
    # Not splitlines(), which also breaks at form feeds.
    linecache.cache[file] = size, modified, [line + "\n" for line in text.removesuffix("\n").split("\n")], file


def check_python(record: Mapping[str, Any]) -> None:
    """Another minor version's bytecode can crash the interpreter, so this comes before any unpickling."""
    here = origins.PYTHON
    if record["python"] != here:
        raise RegistryError(
            f"The jobs were mapped with Python {record['python']}, but {host()} runs Python {here} "
            f"({sys.executable}). Use Python {record['python']} there, or map them again with Python {here}."
        )


def thaw(record: Mapping[str, Any], objects: ObjectStore) -> Thawed:
    """The function and its const. This process becomes like the driver, for good."""
    _replaced.append(sys.modules["__main__"])
    frozen = _Frozen(record, objects)
    frozen.install(_MainName(record, objects), lines_until_edited=False)
    script_settings.apply(script_settings.for_loading(_script_settings(record, objects)))
    return frozen.load()


def apply_script_settings(record: Mapping[str, Any], objects: ObjectStore) -> None:
    """After `thaw`: give this process the script's warning filters, logging and settings of libraries."""
    script_settings.apply(_script_settings(record, objects))


def _script_settings(record: Mapping[str, Any], objects: ObjectStore) -> dict[str, bytes]:
    settings: dict[str, bytes] = _contents(record["bundle"], objects).get("script settings", {})
    return settings


def source_texts(record: Mapping[str, Any], objects: ObjectStore) -> dict[str, str]:
    """Of the script and the local modules, by file. It runs no code."""

    class DataOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            raise RegistryError("The frozen code is not as this package writes it. Run `batchreg verify`.")

    stored = DataOnly(io.BytesIO(objects.get(record["bundle"]))).load()["sources"]
    sources = json.loads(bytes(objects.get(stored) if isinstance(stored, str) else stored))
    return dict(sources["scripts"]) | {file: text for file, text, *_ in sources["modules"].values() if text}


def _contents(name: str, objects: ObjectStore) -> dict[str, Any]:
    if name not in _last_read:
        _last_read.clear()
        _last_read[name] = pickle.loads(objects.get(name))
    return _last_read[name]


@contextmanager
def thaw_here(record: Mapping[str, Any], objects: ObjectStore) -> Iterator[Thawed]:
    """`thaw` for the length of a block. The frozen lines stay, for a debugger."""
    check_python(record)
    frozen = _Frozen(record, objects)
    folder, path, modules = os.getcwd(), sys.path[:], dict(sys.modules)
    classes, apart = dict(byvalue.latest), dict(pickles.stored_apart)
    try:
        frozen.install(_MainName(record, objects), lines_until_edited=True)
        settings = _script_settings(record, objects)
        with script_settings.applied_here(script_settings.for_loading(settings)):
            thawed = frozen.load()
        with script_settings.applied_here(settings):
            yield thawed
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(frozen.finder)
        # Libraries that the job imported stay: few of them can be imported twice.
        for name, module in list(sys.modules.items()):
            if name in frozen.finder.modules or (name not in modules and _is_from_user_file(module)):
                del sys.modules[name]
        sys.modules.update(modules)
        sys.path[:] = path
        byvalue.latest.clear()
        byvalue.latest.update(classes)
        pickles.stored_apart.clear()
        pickles.stored_apart.update(apart)
        pickles.forget()
        os.chdir(folder)


def _is_from_user_file(module: ModuleType) -> bool:
    return origins.is_user_module(module) and "__file__" in vars(module)


class _MainName(str):
    """Thaws the code in a process that a job spawns, to which multiprocessing sends the name of __main__."""

    __slots__ = ("_source",)
    _source: tuple[Mapping[str, Any], ObjectStore]

    def __new__(cls, record: Mapping[str, Any], objects: ObjectStore) -> "_MainName":
        name = super().__new__(cls, "__main__")
        name._source = dict(record), objects
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return _thaw_spawned, self._source


def _thaw_spawned(record: Mapping[str, Any], objects: ObjectStore) -> str:
    thaw(record, objects)
    apply_script_settings(record, objects)
    return "__main__"


class _Frozen:
    def __init__(self, record: Mapping[str, Any], objects: ObjectStore) -> None:
        self._record, self._objects = record, objects
        self._contents = _contents(record["bundle"], objects)
        self._sources = json.loads(bytes(self._read(self._contents["sources"])))
        self.finder = FrozenModules(self._sources["modules"])
        self._loaded: dict[tuple[str, str], Any] = {}

    def install(self, main_name: str, lines_until_edited: bool) -> None:
        folder = self._record["folder"]
        try:
            os.chdir(folder)
        except OSError as error:
            raise RegistryError(
                f"The jobs were mapped in the folder {folder}, which {host()} can't enter: {error.strerror}. "
                "Create it there, or run the script from a folder that the workers can see."
            ) from None
        # This library is imported, so nothing on the path can shadow it. Our own entries stay, for a node
        # that has its libraries in another place, or whose setup lines add some.
        path = self._record["path"]
        sys.path[:] = path + [entry for entry in sys.path if entry not in path]
        for name, (file, text, _, _) in self.finder.modules.items():
            sys.modules.pop(name, None)
            if text:
                show_lines(file, text, lines_until_edited)
        for file, text in self._sources["scripts"].items():
            show_lines(file, text, lines_until_edited)
        sys.meta_path.insert(0, self.finder)
        importlib.invalidate_caches()
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__thawed__"] = True
        main.__package__ = self._sources["package"]
        main.__spec__ = importlib.machinery.ModuleSpec(main_name, None)
        pickles.forget()
        pickles.frozen_classes = set(self._sources["classes"])

    def load(self) -> Thawed:
        unpickler = self._unpickler(self._contents["main"])
        self._loaded |= {("code", key): value for key, value in unpickler.load().items()}
        fn, const, assignments = unpickler.load()
        for owner, name, value in assignments:
            _set(owner, name, value)
        return fn, const

    def _read(self, data: bytes | str) -> bytes | memoryview:
        return self._objects.get(data) if isinstance(data, str) else data

    def _unpickler(self, entry: tuple[Any, ...]) -> pickle.Unpickler:
        _, _, data, buffers = entry
        resolve = self._resolve

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                return resolve(reference)

        return Unpickler(io.BytesIO(self._read(data)), buffers=[self._objects.get(name) for name in buffers])

    def _resolve(self, reference: tuple[str, str]) -> Any:
        if reference not in self._loaded:
            entry = self._contents["pieces"][reference[1]]
            place, digest, data, buffers = entry
            value = _imported(place[0], place[1], None if data is None else digest) if place else origins.MISSING
            if value is origins.MISSING:
                value = self._unpickler(entry).load()
            if isinstance(data, str) or buffers:
                pickles.stored_apart[id(value)] = value
            self._loaded[reference] = value
        return self._loaded[reference]


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif hasattr(owner, "__dict__"):  # it may be None here, waiting to be made on first use
        own = vars(owner).get(name, origins.MISSING)
        # Some classes refuse to be assigned to, so nothing is set without need.
        is_equal_scalar = type(own) is type(value) and type(value) in (int, float, str, bytes) and own == value
        if own is not value and not is_equal_scalar:
            setattr(owner, name, value)


def _imported(module: str, path: str, digest: bytes | None) -> Any:
    """The module's own value if it is like the driver's: other things in the module may be holding on to it."""
    from registry.freezing.describe.fingerprint import Walk

    importlib.import_module(module)
    own = origins.look_up(module, path)
    if digest is not None:
        is_alike = own is not origins.MISSING and Walk().digest(own) == digest
        return own if is_alike else origins.MISSING
    if own is origins.MISSING:
        raise RegistryError(
            f"The driver's {module}.{path} can't be pickled, and importing {module} doesn't make it. "
            "Create it inside the function, or at the top of that module."
        )
    return own

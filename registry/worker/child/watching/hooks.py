"""Hearing of what a call touches: from Python's audit events, and from the libraries that open files in native code."""

import functools
import glob
import os
import re
import sys
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any, Protocol

from registry.base import internals
from registry.freezing import import_hooks
from registry.freezing.describe.origins import is_user_namespace


class Use(Enum):
    READ = auto()
    LOAD = auto()  # a read that serves all later calls
    WRITE = auto()
    APPEND = auto()
    NAMED = auto()  # by an argument, so a reader that we don't know may be given it
    EITHER = auto()  # only a look afterwards tells whether it was read or written


class Listener(Protocol):
    def use(self, path: Any, use: Use) -> None: ...

    def listed(self, pattern: bytes) -> None: ...

    def ran(self, words: Any, folder: Any) -> None: ...

    def read_variable(self, name: str) -> None: ...


_READ_SOURCE = ("tokenize", "linecache", "importlib._bootstrap_external", "_frozen_importlib_external")
_LISTERS = ("os", "glob", "pathlib")
_WRITING = os.O_WRONLY | os.O_RDWR


def install(listener: Listener) -> None:
    """For good: Python takes no audit hook back."""
    handlers = _Events(listener).handlers()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](*arguments)

    sys.addaudithook(hook)
    for module in _NATIVE:
        import_hooks.when_imported(module, functools.partial(_patch, module, listener))
    import_hooks.when_imported("duckdb", functools.partial(_patch_duckdb, listener))
    import_hooks.when_imported("netCDF4", functools.partial(_patch_netcdf, listener))
    _patch_environment(listener)


class _Events:
    """Each handler is two frames above the code that raised its event."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def handlers(self) -> dict[str, Callable[..., None]]:
        use, ran = self._listener.use, self._listener.ran
        return {
            "open": self._open,
            "os.rename": self._rename,
            "os.remove": lambda path, folder: folder in (None, -1) and use(path, Use.WRITE),  # type: ignore[dict-item]
            "sqlite3.connect": self._database,
            "import": lambda module, file, *_: use(file, Use.LOAD),  # only a compiled module's event has a file
            "ctypes.dlopen": lambda file, *_: use(file, Use.LOAD),
            "subprocess.Popen": lambda program, words, folder, *_: ran(words, folder),
            "os.posix_spawn": lambda program, words, *_: ran(words, None),
            "os.system": lambda line: ran(["sh", "-c", line], None),
            "os.listdir": self._list,
            "os.scandir": self._list,
            "glob.glob/2": self._glob,
            "pathlib.Path.glob": lambda path, pattern: self._path_glob(path, pattern, b""),
            "pathlib.Path.rglob": lambda path, pattern: self._path_glob(path, pattern, b"**"),
        }

    def _open(self, path: Any, mode: str | None, flags: int) -> None:
        if not flags & _WRITING:
            is_code = type(path) is str and path.endswith((".py", ".pyc"))
            if not (is_code and _caller(2).f_globals.get("__name__") in _READ_SOURCE):
                self._listener.use(path, Use.READ)
        elif flags & os.O_APPEND or str(_caller(2).f_globals.get("__name__")).startswith("logging"):
            self._listener.use(path, Use.APPEND)
        else:
            self._listener.use(path, Use.WRITE if flags & (os.O_TRUNC | os.O_EXCL) else Use.EITHER)

    def _rename(self, old: Any, new: Any, *folders: Any) -> None:
        self._listener.use(old, Use.WRITE)
        self._listener.use(new, Use.WRITE)

    def _database(self, name: Any) -> None:
        is_uri = isinstance(name, str) and name.startswith("file:")
        self._listener.use(name[5:].partition("?")[0] if is_uri else name, Use.EITHER)

    def _list(self, folder: Any) -> None:
        frame = _caller(2)
        is_part_of_glob = _package(frame) != "os" and _package(frame) in _LISTERS and frame.f_code.co_name != "iterdir"
        if not isinstance(folder, int) and not is_part_of_glob and _is_users(frame):
            self._listener.listed(os.path.join(glob.escape(os.fsencode(folder or ".")), b"*"))

    def _glob(self, pattern: Any, is_recursive: bool, root: Any, descriptor: int | None) -> None:
        if descriptor is None and _is_users(_caller(2)):
            pattern = os.fsencode(pattern) if is_recursive else os.fsencode(pattern).replace(b"**", b"*")
            self._listener.listed(os.path.join(glob.escape(os.fsencode(root or "")), pattern))

    def _path_glob(self, folder: Any, pattern: Any, depth: bytes) -> None:
        if _is_users(_caller(3)):
            self._listener.listed(os.path.join(glob.escape(os.fsencode(folder)), depth, os.fsencode(pattern)))


def _caller(depth: int) -> FrameType:
    frame = sys._getframe(depth)
    return frame.f_back or frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType, through: tuple[str, ...] = _LISTERS) -> bool:
    """Whether the user's own code asked for this, and no library."""
    while frame.f_back and _package(frame) in through:
        frame = frame.f_back
    return not internals.is_import_machinery(frame) and is_user_namespace(frame.f_globals)


def _patch_environment(listener: Listener) -> None:
    kind: Any = type(os.environ)
    get_real, iterate_real = kind.__getitem__, kind.__iter__
    known: set[str] = set()
    listed: set[str] = set()  # a copy of the environment asks for each name once, and means none

    def iterate(self: Any) -> Any:
        names = list(iterate_real(self))
        listed.update(names)
        return iter(names)

    def get_item(self: Any, name: Any) -> Any:
        if name in listed:
            listed.discard(name)
        elif name not in known and type(name) is str and _is_users(sys._getframe(1), ("os", "collections")):
            known.add(name)
            listener.read_variable(name)
        return get_real(self, name)

    kind.__getitem__, kind.__iter__ = get_item, iterate


# By module: how each function or method uses its first argument. A name may be a pattern.
_NATIVE: dict[str, dict[str, Use]] = {
    "pyarrow": {"memory_map": Use.EITHER, "input_stream": Use.READ, "output_stream": Use.WRITE},
    "pyarrow.parquet": {
        "read_table|ParquetFile.__init__|ParquetDataset.__init__": Use.READ,
        "ParquetWriter.__init__": Use.WRITE,
    },
    "pyarrow.csv": {"read_csv|open_csv": Use.READ, "write_csv": Use.WRITE},
    "pyarrow.json": {"read_json|open_json": Use.READ},
    "pyarrow.feather": {"read_table|read_feather": Use.READ, "write_feather": Use.WRITE},
    "pyarrow.orc": {"ORCFile.__init__": Use.READ, "ORCWriter.__init__": Use.WRITE},
    "pyarrow.ipc": {"open_file|open_stream": Use.READ, "new_file|new_stream": Use.WRITE},
    "pyarrow.dataset": {"dataset": Use.READ, "write_dataset": Use.WRITE},
    "polars": {
        r"(read|scan)_(?!database|clipboard)\w+": Use.READ,
        r"DataFrame.write_\w+|LazyFrame.sink_\w+": Use.WRITE,
    },
    "h5py": {"File.__init__": Use.EITHER},
    "tables": {"open_file": Use.EITHER},
    "xarray": {"open_(dataset|dataarray|mfdataset|zarr)": Use.READ, "(Dataset|DataArray).to_netcdf": Use.WRITE},
}
_PATH_KEYWORDS = re.compile(r"source|where|path\w*|file\w*|name|dest|sink|base_dir|database|\w+_file|store")


def _patch(module_name: str, listener: Listener) -> None:
    module = sys.modules[module_name]
    for pattern, use in _NATIVE[module_name].items():
        classes = {name: value for name, value in vars(module).items() if isinstance(value, type) and name in pattern}
        for prefix, owner in (("", module), *((f"{name}.", cls) for name, cls in classes.items())):
            for name in [name for name in vars(owner) if re.fullmatch(pattern, prefix + name)]:
                _wrap(owner, name, functools.partial(_hear_first_path, listener, use))


def _hear_first_path(listener: Listener, use: Use, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """The first may be `self`, or the table to write."""
    named = (value for key, value in keywords.items() if _PATH_KEYWORDS.fullmatch(key))
    for value in (*arguments[:2], *named):
        paths = value if isinstance(value, list | tuple) else [value]
        if paths and isinstance(paths[0], str | os.PathLike):
            if use is Use.EITHER and keywords.get("mode", next((a for a in arguments[1:3] if a == "r"), "")) == "r":
                use = Use.READ
            for path in paths:
                use_all(listener, path, use)
            return


def use_all(listener: Listener, path: Any, use: Use) -> None:
    """A reader may be given a pattern, or a folder of files."""
    if use is Use.READ and isinstance(path, str | os.PathLike) and "\0" not in (text := os.fsdecode(path)):
        text = os.path.expanduser(text)
        is_pattern = "://" not in text and glob.has_magic(text) and not os.path.exists(text)
        if is_pattern or os.path.isdir(text):
            pattern = text if is_pattern else os.path.join(glob.escape(text), "**", "*")
            listener.listed(os.fsencode(pattern))
            for each in glob.iglob(pattern, recursive=True):
                listener.use(each, use)
            return
        path = text
    listener.use(path, use)


def _wrap(owner: Any, name: str, hear: Callable[[Any, Any], None], *, keeps_scope: bool = False) -> None:
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        hear(arguments, keywords)
        if not keeps_scope:
            return real(*arguments, **keywords)
        # DuckDB looks for tables among the variables of the frame that calls it.
        frame = sys._getframe(1)
        return eval(
            _CALL, frame.f_globals, {**frame.f_locals, "__call": functools.partial(real, *arguments, **keywords)}
        )

    home = sys.modules.get(getattr(real, "__module__", None) or "")
    if home and vars(home).get(name) is real:  # which is where a pickle looks for it
        setattr(home, name, wrapper)
    setattr(owner, name, wrapper)


_CALL = compile("__call()", __file__, "eval")
_SQL_PATH = re.compile(r"""(\bTO\s+|\bATTACH\s+(?:\w+\s+)*)?(['"])((?:(?!\2).){1,1000})\2""", re.IGNORECASE)


def _patch_duckdb(listener: Listener) -> None:
    duckdb = sys.modules["duckdb"]

    def hear_sql(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        sql = next((each for each in given if isinstance(each, str)), "")
        for before, _, text in _SQL_PATH.findall(sql):
            if "." in text or "/" in text:
                use_all(listener, text, Use.EITHER if before else Use.READ)
        for parameters in (each for each in given if isinstance(each, list | tuple | dict)):
            for value in parameters.values() if isinstance(parameters, dict) else parameters[:100]:
                if isinstance(value, str) and re.search(r"\b(read_\w+|\w+_scan)\s*\(", sql, re.IGNORECASE):
                    use_all(listener, value, Use.READ)

    for owner in (duckdb, duckdb.DuckDBPyConnection):
        for name in ("sql", "query", "from_query", "execute"):
            _wrap(owner, name, hear_sql, keeps_scope=True)
        for name in ("read_csv", "read_json", "read_parquet", "from_csv_auto", "from_parquet"):
            _wrap(owner, name, functools.partial(_hear_first_path, listener, Use.READ))
    for name in ("to_csv", "to_parquet", "write_csv", "write_parquet"):
        _wrap(duckdb.DuckDBPyRelation, name, functools.partial(_hear_first_path, listener, Use.WRITE))
    _wrap(duckdb, "connect", functools.partial(_hear_first_path, listener, Use.EITHER))


def _patch_netcdf(listener: Listener) -> None:
    """Its class is compiled and can't be patched, so a subclass takes its name."""
    module: Any = sys.modules["netCDF4"]
    real = module.Dataset

    class AsReal(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real) if cls is module.Dataset else super().__instancecheck__(value)

    def start(self: Any, filename: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> None:
        listener.use(filename, Use.READ if mode == "r" else Use.EITHER)
        real.__init__(self, filename, mode, *arguments, **keywords)

    members = {"__init__": start, "__module__": real.__module__, "__slots__": ()}
    module.Dataset = vars(sys.modules[real.__module__])["Dataset"] = AsReal("Dataset", (real,), members)

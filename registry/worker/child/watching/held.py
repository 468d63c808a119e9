"""The files that values stand for: paths, which a reader that we don't know may be given, and lazy tables."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from registry.values.arrays import columns_of
from registry.values.data_pickles import HasObjects, load_data
from registry.values.decode import decode
from registry.values.names import ARGUMENT, by_name

_SAMPLE = 4
_MOST_ITEMS = 10_000
_LARGEST_PICKLE = 1 << 16
_MAY_NAME_FILES = re.compile(rb"pathlib|polars.lazyframe|pyarrow._dataset|xarray")
_TEXT_BEGINS = re.compile(rb"[\xa1-\xbf\xd9\xda]")  # in MessagePack


def lazy_paths(value: Any) -> Iterator[str]:
    """The files or patterns that a lazy table, an opened data set or a memory map reads from."""
    library, kind = str(type(value).__module__).partition(".")[0], type(value).__name__
    with suppress(Exception):
        if library == "polars" and kind == "LazyFrame":
            yield from _paths_in_plan(value.serialize())
        elif library == "pyarrow" and kind == "FileSystemDataset":
            yield from value.files
        elif library == "xarray" and kind in ("Dataset", "DataArray"):
            yield value.encoding["source"]
        elif library == "numpy" and kind == "memmap":
            yield os.fspath(value.filename)


def _paths_in_plan(plan: bytes) -> Iterator[str]:
    """Its form changes between versions, so any text in it that names a file is taken."""
    for found in _TEXT_BEGINS.finditer(plan, 0, 1 << 20):
        at, mark = found.end(), found[0][0]
        width = {0xD9: 1, 0xDA: 2}.get(mark, 0)
        size = int.from_bytes(plan[at : at + width]) if width else mark - 0xA0
        text = os.fsdecode(plan[at + width : at + width + min(size, 4096)])
        if re.search(r"\w[./*]|/\w", text) and text.isprintable() and (os.path.exists(text) or glob.glob(text)):
            yield text


def named_paths(value: Any, depth: int = 2) -> Iterator[Any]:
    """The value itself and those in it, where they could name a file."""
    if isinstance(value, os.PathLike) or (type(value) is str and 0 < len(value) < 1024):
        yield value
    elif depth and isinstance(value, list | tuple | set | frozenset | dict):
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS):
            yield from named_paths(item, depth - 1)
    else:
        for path in lazy_paths(value):
            yield from glob.glob(os.path.join(path, "**") if os.path.isdir(path) else path, recursive=True) or [path]


class PathArguments:
    """Those arguments of a task of which a sample names existing files."""

    def __init__(self, table: pa.Table, get: Callable[[str], Any]) -> None:
        self._get = get
        cells = by_name(columns_of(table), ARGUMENT).values()
        self._columns = [each for each in cells if self._names_files(each, min(_SAMPLE, len(table)))]

    def __bool__(self) -> bool:
        return bool(self._columns)

    def paths(self, start: int, count: int) -> Iterator[tuple[int, Any]]:
        """Each with the position of its job."""
        for cells in self._columns:
            if "str" in cells and not cells["str"].null_count:  # also where it is a Path
                yield from enumerate(cells["str"].slice(start, count).to_pylist(), start)
            else:
                for position, value in enumerate(self._values(cells, start, count), start):
                    yield from ((position, path) for path in named_paths(value))

    def _names_files(self, cells: Mapping[str, pa.Array], count: int) -> bool:
        values = [value for tag in cells if tag.endswith("str") for value in cells[tag][:count].to_pylist()]
        pickles = (each for each in cells["pickle"][:count] if each.is_valid) if "pickle" in cells else ()
        for data in (each.as_py() for each in pickles if each.as_buffer().size <= _LARGEST_PICKLE):
            try:
                values.append(load_data(data))
            except HasObjects:
                values += self._values(cells, 0, count) if _MAY_NAME_FILES.search(data) else ()
        return any(os.path.isfile(path) for value in values for path in itertools.islice(named_paths(value), 16))

    def _values(self, cells: Mapping[str, pa.Array], start: int, count: int) -> list[Any]:
        try:
            return list(decode({tag: column.slice(start, count) for tag, column in cells.items()}, count, self._get))
        except Exception:  # its call will fail, and say why
            return []

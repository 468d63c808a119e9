"""`track=`: which of a map's jobs have input files that have changed."""

import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.define.extending import C
from registry.define.stored_rows import JobRows
from registry.inputs.input_files import FileFacts, Found, find_changes, first_difference
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Tracked
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import read_parquet, write_parquet
from registry.values import arrays
from registry.values.names import ARGUMENT, by_name, is_hidden

_TEXTS = ("str", "list:str", "tuple:str")
_NOTHING = ("none", "list:none", "tuple:none")


class TrackedFiles:
    """The files that a call's tracked arguments and consts name."""

    def __init__(
        self, files: Files, arguments: Sequence[str], paths: Iterable[bytes], const: Iterable[bytes], folder: str = ""
    ) -> None:
        """Relative paths start at `folder`."""
        self._folder = os.fsencode(folder)
        self._files, self._arguments, self._const = files, tuple(arguments), set(const)
        self._paths = list(dict.fromkeys([*self._const, *paths]))

    def add_to(self, commit: C, map_: Map) -> C:
        """The commit, with the files as they are now."""
        old = map_.tracked
        before = read_index(self._files, old.index) if old else {}
        names = tuple(dict.fromkeys((*(old.arguments if old else ()), *self._arguments)))
        const = tuple(sorted(map(os.fsdecode, self._const))) if self._const or not old else old.const
        if now := find_changes(self._paths, before, self._folder):
            return replace(commit, tracked=Tracked(names, write_index(self._files, map_, before | now), const))
        if old and names != old.arguments:
            return replace(commit, tracked=Tracked(names, old.index, const))
        return commit


def changed_files(files: Files, map_: Map, old: FileRef, jobs: IdSet) -> dict[bytes, IdSet]:
    """Each tracked file that is not as the index `old` has it, with those of these jobs that have it."""
    assert map_.tracked
    before, now = read_index(files, old), read_index(files, map_.tracked.index)
    differences = ((path, first_difference(path, found, now[path])) for path, found in before.items() if path in now)
    edited = {path: file for path, file in differences if file}
    const = set(map(os.fsencode, map_.tracked.const))
    ids_by_file: dict[bytes, list[int]] = {}
    if edited.keys() - const:
        for table in JobRows(files, map_.parts, jobs).tables():
            for rows, values in _paths_in(table, map_.tracked.arguments):
                for job_id, path in zip(table["job_id"].take(rows).to_pylist(), values.to_pylist(), strict=True):
                    if path in edited:
                        ids_by_file.setdefault(edited[path], []).append(job_id)
    in_arguments = {file: IdSet.of(ids) for file, ids in ids_by_file.items()}
    in_const = {edited[path]: jobs for path in edited.keys() & const}
    return in_arguments | in_const


def paths_of_axes(files: Files, axes: Iterable[Axis], names: Sequence[str]) -> Iterator[bytes]:
    for axis in axes:
        if by_name(dict.fromkeys(axis.columns), ARGUMENT).keys() & names:
            yield from paths_of_rows(JobRows.of(files, [axis], axis.rows), names)


def paths_of_rows(rows: JobRows, names: Sequence[str]) -> Iterator[bytes]:
    for table in rows.tables():
        for _, values in _paths_in(table, names):
            yield from values.unique().to_pylist()


def paths_of_const(const: Mapping[str, Any]) -> list[bytes]:
    return [path for name, value in const.items() for path in _paths_of(name, value)]


def _paths_of(name: str, value: Any) -> list[bytes]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(item is None or isinstance(item, str | os.PathLike) for item in items):
        raise _no_path(name)
    return [os.fsencode(item) for item in items if item is not None]


def _paths_in(table: pa.Table, names: Sequence[str]) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Positions of rows, and a path that each has."""
    arguments = by_name(arrays.columns_of(table), ARGUMENT)
    for name in arguments.keys() & names:
        cells: Mapping[str, pa.Array] = {tag: arrays.whole(column) for tag, column in arguments[name].items()}
        for tag, column in cells.items():
            rows = pc.indices_nonzero(column.is_valid())
            if tag in _TEXTS:
                if tag == "str":
                    column = column.drop_null()
                else:
                    rows, column = pc.list_parent_indices(column), column.flatten()
                yield rows.filter(column.is_valid()), column.drop_null().cast(pa.binary())
            elif tag == "pickle":
                loaded = [_paths_of(name, _PathLoader(name, data).load()) for data in column.drop_null().to_pylist()]
                at = [row for row, paths in zip(rows.to_pylist(), loaded, strict=True) for _ in paths]
                yield arrays.integers(at), arrays.binaries([path for paths in loaded for path in paths])
            elif len(rows) and tag not in _NOTHING and not is_hidden(tag):
                raise _no_path(name)


class _PathLoader(pickle.Unpickler):
    """Loads paths and nothing else, since whoever takes a stage's rows runs none of the user's code."""

    def __init__(self, argument: str, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._argument = argument

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "pathlib" or not name.endswith("Path") or "." in name:
            raise _no_path(self._argument)
        return super().find_class(module, name)


def _no_path(name: str) -> TypeError:
    return TypeError(f"track names {name!r}, but not all its values are paths: text, a Path, or a list of those.")


def read_index(files: Files, ref: FileRef) -> dict[bytes, Found]:
    paths, *columns = (column.to_pylist() for column in read_parquet(files, ref).columns)
    rows: list[Any] = list(zip(*columns, strict=True))
    singly: dict[bytes, Found] = dict(zip(paths, zip(rows), strict=True))
    if len(singly) == len(paths):  # no path has several files, as a folder may
        return singly
    gathered: dict[bytes, list[FileFacts]] = {}
    for path, row in zip(paths, rows, strict=True):
        gathered.setdefault(path, []).append(row)
    return {path: tuple(each) for path, each in gathered.items()}


def write_index(files: Files, map_: Map, index: Mapping[bytes, Found]) -> FileRef:
    paths, names, sizes, times, digests = zip(
        *((path, *each) for path, found in index.items() for each in found), strict=True
    )
    table = arrays.table_of(
        {
            "path": arrays.binaries(paths),
            "name": arrays.binaries(names),
            "size": arrays.integers(sizes),
            "modified": arrays.integers(times),
            "digest": arrays.binaries(digests),
        }
    )
    return write_parquet(files, layout.new_jobs_file(map_.number), table.schema, [table])

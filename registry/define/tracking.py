"""`track=`: which of a map's jobs have input files that have changed."""

import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.errors import ChangedError
from registry.base.units import show_count
from registry.define.extending import C
from registry.define.stored_rows import JobRows
from registry.define.versions import WAYS_OUT
from registry.inputs.input_files import FileFacts, Found, find_changes, first_difference
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Map, Tracked
from registry.store.snapshot import Snapshot
from registry.store.storage.files import FileRef, Files
from registry.store.storage.parquet import read_parquet, write_parquet
from registry.values import arrays
from registry.values.names import ARGUMENT, by_name, is_hidden

_TEXTS = ("str", "list:str", "tuple:str")
_NOTHING = ("none", "list:none", "tuple:none")
_KEPT = ((b"", -1, -1, b"kept"),)  # stands for content that some results were made from, and is gone


class TrackedFiles:
    """The files that a call's tracked arguments and consts name."""

    def __init__(
        self, files: Files, arguments: Sequence[str], paths: Iterable[bytes], const: Iterable[bytes], folder: str = ""
    ) -> None:
        """Relative paths start at `folder`."""
        self._folder = os.fsencode(folder)
        self._files, self._arguments, self._const = files, tuple(arguments), set(const)
        self._paths = list(dict.fromkeys([*self._const, *paths]))

    def add_to(self, commit: C, snapshot: Snapshot, map_: Map, on_change: str) -> C:
        """The commit, with the files as they are now, and with the resets that their changes bring."""
        before = read_index(self._files, map_.tracked.index) if map_.tracked else {}
        names = tuple(dict.fromkeys((*(map_.tracked.arguments if map_.tracked else ()), *self._arguments)))
        now = find_changes(self._paths, before, self._folder)
        edited = {
            path: file
            for path, found in now.items()
            if path in before and (file := first_difference(path, before[path], found))
        }
        having = self._jobs_having(map_, names, set(edited))
        changed = IdSet.union(having.values())
        settled = (changed & (snapshot.done | snapshot.pending)) - commit.reset
        outdated = [path for path, jobs in having.items() if jobs & settled]
        if outdated and on_change == "error":
            more = f" and {show_count(len(outdated) - 1, 'other')}" if len(outdated) > 1 else ""
            raise ChangedError(
                f"The content of the tracked file {os.fsdecode(edited[outdated[0]])!r}{more} has changed. Map "
                f"{map_.name!r} has {show_count(len(settled), 'job')} done, queued or running with that. {WAYS_OUT}"
            )
        if on_change == "keep":
            now |= dict.fromkeys(outdated, _KEPT)
        else:  # a worker that has not yet heard of a cancel could still bring a result of the old content
            uncertain = snapshot.cancelled | snapshot.failed if on_change == "rerun" else snapshot.cancelled
            commit = replace(commit, reset=commit.reset | settled | (changed & (uncertain - snapshot.maybe_started)))
        if map_.tracked and all(before.get(path) == found for path, found in now.items()):
            return (
                commit
                if names == map_.tracked.arguments
                else replace(commit, tracked=Tracked(names, map_.tracked.index))
            )
        if not self._paths:
            return commit
        return replace(commit, tracked=Tracked(names, write_index(self._files, map_, before | now)))

    def _jobs_having(self, map_: Map, names: Sequence[str], paths: set[bytes]) -> dict[bytes, IdSet]:
        found: dict[bytes, list[int]] = {}
        if paths - self._const:
            for table in JobRows(self._files, map_.parts, map_.all_jobs).tables():
                for rows, values in _paths_in(table, names):
                    ids = table["job_id"].take(rows).to_pylist()
                    for job_id, path in zip(ids, values.to_pylist(), strict=True):
                        if path in paths:
                            found.setdefault(path, []).append(job_id)
        return {path: IdSet.of(ids) for path, ids in found.items()} | dict.fromkeys(paths & self._const, map_.all_jobs)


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
                rows, column = (
                    (rows, column.drop_null()) if tag == "str" else (pc.list_parent_indices(column), column.flatten())
                )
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
    if len(found := dict(zip(paths, zip(rows), strict=True))) == len(paths):  # no folders
        return dict(found)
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

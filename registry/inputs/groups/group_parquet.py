"""Parquet files as one table to split into groups: a file, a folder or a glob, with or without `g=1` folders."""

import glob
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from registry.base.clocks import await_file_tick
from registry.base.errors import RegistryError
from registry.inputs.groups.group_sources import GroupTable, rows_at_once, workable

_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class ParquetSource(GroupTable):
    def __init__(self, location: str, by: list[str]) -> None:
        self._by = by
        self._root, self._paths = _find(location)

    def digest(self) -> str:
        self._stamps = [_stamp(path) for path in self._paths]
        seen_at = time.monotonic()
        for path in self._paths:  # a second write within one tick of the file system's clock would leave no trace
            await_file_tick(os.stat(path).st_ctime_ns, seen_at)
        return sha256(repr((self._by, self._root, self._paths, self._stamps)).encode()).hexdigest()[:32]

    def open(self) -> None:
        schemas, self.size = [], 0
        for path in self._paths:
            with _reading(path) as file:
                schemas.append(file.schema_arrow)
                self.size += _size_of(file)
        schema = _common_schema(self._paths, schemas)
        self._from_folders = _folder_columns(self._root, self._paths, schema.names)
        for name, values in self._from_folders.items():
            schema = schema.append(pa.field(name, values.type))
        self._describe(schema, self._by)

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        names = columns or self.schema.names
        schema = pa.schema([self.schema.field(name) for name in names])
        stored = [name for name in names if name not in self._from_folders]
        for position, path in enumerate(self._paths):
            with _reading(path) as file:
                step = rows_at_once(file.metadata.num_rows, _size_of(file))
                for batch in file.iter_batches(step, columns=stored, use_threads=False):
                    self._check_unchanged(position)
                    arrays = [
                        batch[name] if name in stored else pa.repeat(self._from_folders[name][position], len(batch))
                        for name in names
                    ]
                    yield workable(pa.Table.from_arrays(arrays, schema=schema))

    def _check_unchanged(self, position: int) -> None:
        """The rows are read more than once, and must be the same each time."""
        path = self._paths[position]
        if _facts_of(os.stat(path)) != self._stamps[position][:-1]:
            raise RegistryError(f"{path} changed while it was being read. Map it again once it is complete.")


@contextmanager
def _reading(path: str) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        # A small buffer and no reading ahead, or a file that is one row group would be loaded whole.
        with pq.ParquetFile(path, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(
            f"{path} can't be read as Parquet: {error} Give only Parquet files (a glob such as 'data/*.parquet' "
            "chooses them), or read the data yourself and give the table."
        ) from error


def _size_of(file: Any) -> int:
    footer = file.metadata
    encoded = sum(footer.row_group(number).total_byte_size for number in range(footer.num_row_groups))
    return int(max(encoded, 8 * footer.num_rows * footer.num_columns))


def _stamp(path: str) -> tuple[object, ...]:
    """What any rewrite changes. A program can restore a file's mtime, but not its ctime."""
    try:
        with open(path, "rb") as file:  # opening makes NFS fetch the attributes afresh
            facts = os.fstat(file.fileno())
            file.seek(max(0, facts.st_size - (1 << 16)))
            return *_facts_of(facts), sha256(file.read()).digest()
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}.") from error


def _facts_of(facts: os.stat_result) -> tuple[int, ...]:
    return facts.st_size, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns


def _find(location: str) -> tuple[str, list[str]]:
    """The files, and the folder below which `g=1` in their paths is a column."""
    if "://" in location:
        raise ValueError("groups reads Parquet files from a local or mounted disk, not from a URL. Copy them first.")
    path = os.path.expanduser(location)
    if os.path.exists(path):  # so `a[1].parquet` is that file, never a pattern
        matches, root = [path], path if os.path.isdir(path) else os.path.dirname(path)
    else:
        matches, root = glob.glob(path, recursive=True), os.path.dirname(re.split(r"[*?[]", path)[0])
        matches = [match for match in matches if os.path.basename(match) != "_SUCCESS"]
    paths = {os.path.abspath(file) for match in matches for file in _files_in(match)}
    if not paths:
        raise ValueError(f"There are no Parquet files at {location!r} (looking from {os.getcwd()}).")
    return os.path.abspath(root), sorted(paths)


def _files_in(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    names = os.listdir(path)
    if "_delta_log" in names:
        raise ValueError(f"{path} is a Delta table, whose files include deleted rows. Read it and give the table.")
    for name in names:
        # Every other file counts, whatever its extension: one skipped by mistake would be rows silently lost.
        if not name.startswith((".", "_")) or ("=" in name and not name.startswith(".")):
            yield from _files_in(os.path.join(path, name))


def _common_schema(paths: list[str], schemas: list[pa.Schema]) -> pa.Schema:
    common = schemas[0]
    for path, schema in zip(paths, schemas, strict=True):
        if schema == common:
            continue
        problem = f"{path} does not have the same columns as {paths[0]}"
        if odd := set(schema.names) ^ set(common.names):
            raise ValueError(f"{problem}: only one of them has {min(odd)!r}. Write them with one schema.")
        try:
            common = pa.unify_schemas([common, schema])  # only fills in the type of a column that is all null
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise ValueError(f"{problem}: {error}. Write them with one schema.") from error
    return common


def _folder_columns(root: str, paths: list[str], stored: list[str]) -> dict[str, pa.Array]:
    """For each column that only the folder names hold, its value in each file."""
    found = []
    for path in paths:
        pairs = [name.split("=", 1) for name in os.path.relpath(path, root).split(os.sep)[:-1] if "=" in name]
        found.append({unquote(name): unquote(value) for name, value in pairs if unquote(name) not in stored})
        if odd := found[-1].keys() ^ found[0].keys():
            raise ValueError(f"Only one of {paths[0]} and {path} is in a folder '{min(odd)}=...'. Give them apart.")
    columns = {}
    for name in found[0]:
        cells = [None if each[name] == _NULL_FOLDER else each[name] for each in found]
        whole = all(cell is None or _WHOLE_NUMBER.fullmatch(cell) for cell in cells)
        columns[name] = pa.array(cells, pa.string()).cast(pa.int64() if whole else pa.string())
    return columns

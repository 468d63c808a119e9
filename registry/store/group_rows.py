"""The files that hold the rows of groups.

A file is a run of blocks, each a whole Arrow IPC stream. A large group has a block to itself; small ones share one.
A place names a block, its checksum and the group's rows in it, so a worker needs one read and no index.
"""

import json
import zlib
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa

from registry.base.errors import StorageError, damaged
from registry.store.storage.files import Bytes, FileRef, Files, Writer, random_name
from registry.store.storage.objects import Objects
from registry.values.carrying import as_table
from registry.values.cells import find_secret, refusal

FILE_BYTES = 1 << 30


class GroupWriter:
    def __init__(self, files: Files, folder: str, kind: str, schema: pa.Schema) -> None:
        self.refs: list[FileRef] = []
        self._files, self._folder, self._kind, self._schema = files, folder, kind, schema
        self._paths: list[str] = []
        self._stack = ExitStack()
        self._file: Writer | None = None

    def __enter__(self) -> "GroupWriter":
        return self

    def __exit__(self, *failure: Any) -> None:
        finished = False
        try:
            self._stack.__exit__(*failure)
            finished = failure[0] is None
        finally:
            if not finished:
                for path in self._paths:
                    with suppress(StorageError):
                        self._files.delete(path)

    def write_block(self, tables: Iterable[pa.Table], counts: Iterable[int]) -> list[str]:
        """Write consecutive groups, with so many rows each, and return their places."""
        file = self._file_with_room()
        offset = file.tell()
        block = Writer(file.ref["path"], file.write)
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(block, self._schema, options=options) as stream:
            for table in tables:
                if found := find_secret(table):
                    raise refusal("The table of the groups", found[1])
                stream.write_table(table)
        shared = json.dumps({**block.ref, "offset": offset, "kind": self._kind}, separators=(",", ":"))[:-1]
        places, start = [], 0
        for count in counts:
            places.append(f'{shared},"start":{start},"rows":{count}}}')
            start += count
        return places

    def _file_with_room(self) -> Writer:
        if self._file is None or self._file.tell() >= FILE_BYTES:
            self._stack.close()
            self._paths.append(f"{self._folder}/{random_name()}.groups")
            self._file = self._stack.enter_context(self._files.writer(self._paths[-1]))
            self.refs.append(self._file.ref)
        return self._file


class GroupReader:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._kept: tuple[tuple[str, int], Any] | None = None  # the last block that several groups share

    def load(self, place: str) -> Any:
        """A group's rows, in the kind of table that they were given in."""
        at = json.loads(place)
        rows = self._rows(at)
        return as_table(rows, Objects(self._files).get) if at["kind"] == "table" else rows

    def _rows(self, at: dict[str, Any]) -> Any:
        block = at["path"], at["offset"]
        if self._kept is None or self._kept[0] != block:
            self._kept = None
            table = _as_kind(self._read_block(at), at["kind"])
            if len(table) == at["rows"]:
                return table
            self._kept = block, table
        if at["kind"] == "pandas":
            return self._kept[1].iloc[at["start"] : at["start"] + at["rows"]].copy()
        return self._kept[1].slice(at["start"], at["rows"])

    def _read_block(self, at: dict[str, Any]) -> pa.Table:
        path = at["path"]

        def read() -> Bytes:
            with self._files.open(path) as file:
                file.seek(at["offset"])
                return file.read(at["size"])

        with self._files.needed(path):
            data = self._files.retrying("read", path, read)
        if len(data) != at["size"] or zlib.crc32(data) != at["crc32"]:
            raise damaged(self._files.where(path), f"is damaged in the {at['size']} bytes from byte {at['offset']}")
        return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _as_kind(table: pa.Table, kind: str) -> Any:
    if kind == "pandas":
        from registry.values.pandas_rows import unpack

        return unpack(table)
    if kind == "polars":
        import polars

        return polars.from_arrow(table)
    return table

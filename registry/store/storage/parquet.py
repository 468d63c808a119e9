"""Writing and reading our Parquet files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from registry.base.errors import damaged
from registry.base.threads import do_behind
from registry.store.storage.files import FileRef, Files
from registry.values import arrays
from registry.values.names import IN_RUNS, is_argument

GROUP_ROWS = 1 << 17
GROUP_BYTES = 16 << 20


def write_parquet(
    files: Files,
    path: str,
    schema: Any,
    tables: Iterable[Any],
    notes: Mapping[bytes, bytes] | None = None,
    *,
    overlaps: bool = False,
) -> FileRef:
    """Stream tables into one file, in row groups of bounded size. A table may lack some columns.

    `notes` go into the footer. It `overlaps` the writing with the making of the tables, for those that take long.
    """
    with files.writer(path) as file:
        sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 1 << 20)
        groups = row_groups(tables, schema)
        try:
            with parquet_writer(sink, schema) as writer:
                do_behind(writer.write_table, groups, is_slow=lambda group: overlaps and group.nbytes > 1 << 20)
                if notes:
                    writer.add_key_value_metadata(notes)
        finally:
            sink.close()
    return file.ref


def parquet_writer(sink: Any, schema: Any) -> Any:
    # Compressing runs takes a third of the time of coding them.
    integers = [field.name for field in schema if field.type == pa.int64() and field.name not in IN_RUNS]
    # Results mostly share their leading bytes, which then compress. Arguments seldom gain by it.
    floats = [field.name for field in schema if field.type == pa.float64() and not is_argument(field.name)]
    texts = [field.name for field in schema if field.type == pa.string()]
    return pq.ParquetWriter(
        sink,
        schema,
        use_dictionary=texts,
        dictionary_pagesize_limit=64 << 10,  # where texts all differ, the sooner it gives up the better
        column_encoding=dict.fromkeys([*integers, *floats], "BYTE_STREAM_SPLIT"),  # twice as quick as deltas
        compression="lz4",  # it gives up quickly on floats that don't compress, where Snappy doubles the time
        write_statistics=[name for name in ("job_id", "job_row") if name in schema.names],
        write_page_checksum=True,
        write_batch_size=1024 if any(field.type in (pa.binary(), pa.string()) for field in schema) else 16384,
    )


def row_groups(tables: Iterable[Any], schema: Any, rows: int = GROUP_ROWS) -> Iterator[Any]:
    rows = min(rows, max(1, 8 * rows * 8 // len(schema)))  # many sparse columns are large once padded with nulls
    held: list[Any] = []
    count = size = 0
    for table in tables:
        row_bytes = table.nbytes / max(1, len(table))
        step = max(1, min(rows, int(GROUP_BYTES / max(1, row_bytes))))
        for start in range(0, len(table), step):
            part = table.slice(start, step)
            if held and (count + len(part) > rows or size + len(part) * row_bytes > GROUP_BYTES):
                yield pa.concat_tables(held)
                held, count, size = [], 0, 0
            held.append(arrays.conform(part, schema))
            count, size = count + len(part), size + len(part) * row_bytes
    if held:
        yield pa.concat_tables(held)


class ParquetReader:
    """Reads row groups, checking their pages. No file stays open, so a stale handle is simply retried."""

    def __init__(self, files: Files, ref: FileRef) -> None:
        self._files, self._path = files, ref["path"]
        self._whole = None
        self.metadata: Any = None
        with self._checked():
            if ref["size"] <= 8 << 20:
                self._whole = pa.py_buffer(b"".join(files.checked_blocks(ref)))
            self.metadata, self.schema = self._use(lambda file: (file.metadata, file.schema_arrow))

    def __len__(self) -> int:
        return int(self.metadata.num_row_groups)

    def rows_in(self, group: int) -> int:
        return int(self.metadata.row_group(group).num_rows)

    def id_bounds(self, group: int) -> tuple[int, int]:
        """The range of `job_id`, which is the first column."""
        statistics = self.metadata.row_group(group).column(0).statistics
        return statistics.min, statistics.max + 1

    def read(self, group: int, columns: Sequence[str] | None = None) -> Any:
        wanted = None if columns is None else [name for name in columns if name in self.schema.names]
        with self._checked():
            return self._use(lambda file: file.read_row_group(group, wanted, use_threads=False))

    def _use(self, action: Any) -> Any:
        def attempt() -> Any:
            with pa.BufferReader(self._whole) if self._whole is not None else self._files.open(self._path) as source:
                return action(pq.ParquetFile(source, metadata=self.metadata, page_checksum_verification=True))

        return self._files.retrying("read", self._path, attempt)

    @contextmanager
    def _checked(self) -> Iterator[None]:
        from registry.base.errors import StorageError

        try:
            with self._files.needed(self._path):
                yield
        except (pa.ArrowException, StorageError) as error:
            if isinstance(error, StorageError) and error.errno:
                raise
            raise damaged(self._files.where(self._path), f"can't be read ({error.__cause__ or error})") from None


def read_parquet(files: Files, ref: FileRef) -> Any:
    reader = ParquetReader(files, ref)
    return pa.concat_tables([reader.read(group) for group in range(len(reader))])

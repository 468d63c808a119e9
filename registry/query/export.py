"""Streams the answer to a query into a Parquet, CSV or JSON Lines file."""

import os
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

from registry.base.errors import QueryError, suggest, warn
from registry.base.units import show_count, to_flag
from registry.query.as_text import BATCH_ROWS, CsvRows, joined, json_rows
from registry.query.output_file import OutputFile
from registry.query.reduce import ParsedQuery
from registry.query.session import Session
from registry.values.duck_types import HUGE, python_values
from registry.values.table import distinct_names

_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "json", ".ndjson": "json"}


class _TooLarge(Exception):
    """The column at this position has an integer that does not fit 64 bits."""


class Exporter:
    def __init__(self, path: str | os.PathLike[str], *, verbatim: bool = False) -> None:
        self._output, self._verbatim = OutputFile(path), to_flag(verbatim, "verbatim")
        ending = os.path.splitext(self._output.name)[1].lower()
        if ending not in _FORMATS:
            hint = suggest(ending, (".parquet", ".csv", ".jsonl"))
            raise ValueError(f"The file's ending chooses the format, and {self._output.name} has none we write. {hint}")
        self._format = _FORMATS[ending]
        self._wide: set[int] = set()

    def write(self, session: Session, prepared: ParsedQuery) -> int:
        """Returns the number of rows."""
        write = {"parquet": self._parquet, "csv": self._csv, "json": self._json}[self._format]
        while True:
            try:
                with (
                    self._output.writing() as file,
                    session.stream(prepared.sql, prepared.params, BATCH_ROWS) as reader,
                ):
                    return write(file, distinct_names(reader.schema.names), reader)
            except _TooLarge as too_large:  # a file's types are fixed before its rows are seen, so begin again
                self._wide.add(too_large.args[0])

    def _json(self, file: IO[bytes], names: list[str], reader: Any) -> int:
        return _write_lines(file, reader, lambda batch: json_rows(names, batch))

    def _csv(self, file: IO[bytes], names: list[str], reader: Any) -> int:
        csv = CsvRows(verbatim=self._verbatim)
        file.write(f"{csv.header(names)}\n".encode())
        count = _write_lines(file, reader, csv.rows)
        if csv.escaped:
            warn(
                f"In {self._output.name}, a ' was put before {show_count(csv.escaped, 'text')} that a spreadsheet "
                "would run as a formula. To write text as it is, pass verbatim=True."
            )
        return count

    def _parquet(self, file: IO[bytes], names: list[str], reader: Any) -> int:
        import pyarrow.parquet as pq

        from registry.store.storage.parquet import row_groups

        kinds = [_plain_type(names[n], kind, n in self._wide) for n, kind in enumerate(reader.schema.types)]
        schema, count = pa.schema(zip(names, kinds, strict=True)), 0

        def plain(batch: Any) -> Any:
            columns = [_converted(column, schema.field(n), n) for n, column in enumerate(batch.columns)]
            return pa.Table.from_arrays(columns, schema=schema)

        with pq.ParquetWriter(file, schema, compression="snappy") as writer:
            for group in row_groups(map(plain, reader), schema):
                writer.write_table(group)
                count += len(group)
        return count


def _write_lines(file: IO[bytes], reader: Any, lines: Callable[[Any], Any]) -> int:
    count = 0
    for batch in reader:
        file.write(joined(lines(batch), "\n"))
        count += len(batch)
    return count


def _plain_type(name: str, kind: Any, is_wide: bool) -> Any:
    """The nearest type that every reader of Parquet knows."""
    if kind == HUGE:
        return kind if is_wide else pa.int64()
    if kind == pa.month_day_nano_interval():
        return pa.duration("us")
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_map(kind):
        return pa.map_(_plain_type(name, kind.key_type, is_wide), _plain_type(name, kind.item_type, is_wide))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(name, kind.value_type, is_wide))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(name, field.type, is_wide)) for field in kind])
    if pa.types.is_union(kind) or isinstance(kind, pa.BaseExtensionType):
        raise QueryError(f"Column {name!r} has a type that Parquet lacks. Cast it in the query, as in x::VARCHAR.")
    return kind


def _converted(column: Any, field: Any, position: int) -> Any:
    has_spans = "month_day_nano" in str(column.type)
    try:
        return pa.array(python_values(column), field.type) if has_spans else column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        if str(HUGE) in str(column.type) and str(HUGE) not in str(field.type):
            raise _TooLarge(position) from None
        raise QueryError(
            f"Column {field.name!r} has a value that Parquet can't hold, such as an interval of months. "
            "Cast it in the query, as in x::VARCHAR."
        ) from None

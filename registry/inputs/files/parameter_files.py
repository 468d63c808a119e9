"""Read a file with a row for each job: CSV, TSV, JSON Lines or Parquet."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from registry.inputs.files.cell_types import TextColumn, exact_float, find_units_line, values_as_written
from registry.inputs.files.delimited import Delimited
from registry.inputs.files.header import ROW_NAME
from registry.inputs.files.text_files import at_line, find_encoding, open_text
from registry.values.names import MAX_COLUMNS

FileColumns = dict[str, pa.Array | list[Any]]

_ROWS_AT_ONCE = 1 << 16
_PANDAS_INDEX = "__index_level_0__"  # the column of a frame's row names in Parquet
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
    b"ARROW1": "an Arrow file",
}


def read_parameters(
    path: str | os.PathLike[str],
    parameters: Sequence[str],
    *,
    defaults: Mapping[str, Any] | None = None,
    as_written: bool = False,
    keep_row_names: bool = False,
) -> Iterator[FileColumns]:
    """The file's rows, a bounded number at a time. A column takes the spelling of the parameter that it stands for.

    `defaults` stand in for the keys that a line of JSON lacks. Row names are also kept if a parameter asks for them.
    """
    keep_row_names = keep_row_names or ROW_NAME in parameters
    path = os.path.expanduser(os.fsdecode(path))
    if not os.path.isfile(path):
        raise ValueError(
            f"There is no file {path!r} (looking from {os.getcwd()}). Text given to map is the path of a CSV, TSV, "
            "JSON Lines or Parquet file; to map over text, put it in a list."
        )
    try:
        with open(path, "rb") as file:
            start = file.read(8)
    except OSError as error:
        raise ValueError(f"{path} can't be read: {error.strerror}.") from error
    for mark, what in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise ValueError(f"{path} is {what}. Save it as plain CSV, or read it yourself and give the table.")
    if path.lower().endswith((".parquet", ".pq")) or start.startswith(b"PAR1\x15"):
        return _read_parquet(path, parameters, keep_row_names)
    if path.lower().endswith((".jsonl", ".ndjson", ".json")):
        return _read_json_lines(path, parameters, defaults or {})
    table = Delimited(path, parameters, keep_row_names=keep_row_names)
    names = _spelled(f"{path}, line {table.header_line}", table.names, parameters)
    return _read_as_written(table, names) if as_written else _read_delimited(table, names)


def _spelled(where: str, names: Sequence[str], parameters: Sequence[str]) -> list[str]:
    spelled = []
    for name in names:
        alike = [each for each in parameters if each.casefold() == name.casefold() and each not in names]
        spelled.append(alike[0] if len(alike) == 1 and name not in parameters else name)
    if repeated := [name for name, count in Counter(spelled).items() if count > 1]:
        raise ValueError(f"{where}: several columns are named {repeated[0]!r}. Rename or remove all but one.")
    return spelled


def _read_delimited(file: Delimited, names: Sequence[str]) -> Iterator[FileColumns]:
    """In two passes, since the last line can change what the first one means."""
    columns = [TextColumn(file.path, name, file.separator) for name in file.names]
    first_line = 0
    for block in file.blocks():
        if len(block.lines):
            first_line = first_line or block.lines[0].as_py()
        for column, cells in zip(columns, block.columns, strict=True):
            column.survey(block.lines, cells)
    if not first_line:
        yield {name: [] for name in names}
        return
    in_file: Counter[str] = sum((column.counts for column in columns if column.is_numeric()), Counter())
    units_line = find_units_line(columns, first_line)
    for column in columns:
        column.decide(in_file, units_line)
    file.warn_of_short_rows()
    for block in file.blocks():
        for start in range(0, len(block.lines), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield {
                name: column.values(block.lines[rows], cells[rows])
                for name, column, cells in zip(names, columns, block.columns, strict=True)
            }


def _read_as_written(file: Delimited, names: Sequence[str]) -> Iterator[FileColumns]:
    """For a program, which gets text in any case."""
    is_empty = True
    for block in file.blocks():
        if len(block.lines):
            is_empty = False
            yield {name: values_as_written(cells) for name, cells in zip(names, block.columns, strict=True)}
    if is_empty:
        yield {name: [] for name in names}
    file.warn_of_short_rows()


def _read_parquet(path: str, parameters: Sequence[str], keep_row_names: bool) -> Iterator[FileColumns]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            stored = file.schema_arrow.names
            if not keep_row_names or ROW_NAME in map(str.casefold, stored):
                stored = [name for name in stored if name != _PANDAS_INDEX]
            names = _spelled(path, [ROW_NAME if name == _PANDAS_INDEX else name for name in stored], parameters)
            if not file.metadata.num_rows:
                yield {name: [] for name in names}
            for rows in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                yield {name: rows[column] for name, column in zip(names, stored, strict=True)}
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"{path} can't be read as Parquet: {error} Write it again.") from error


def _read_json_lines(path: str, parameters: Sequence[str], defaults: Mapping[str, Any]) -> Iterator[FileColumns]:
    """In two passes, since the last line can bring a new key."""
    encoding = find_encoding(path)
    counts: Counter[str] = Counter()
    total = 0
    for line, row in _json_objects(path, encoding):
        counts.update(row.keys())
        total += 1
        if len(counts) > MAX_COLUMNS:
            raise at_line(path, line, f"there are over {MAX_COLUMNS:,} different keys. Put them under one key.")
    if not total:
        raise ValueError(f"{path} is empty. It needs a line for each job, with a JSON object of its arguments.")
    names = dict(zip(counts, _spelled(path, list(counts), parameters), strict=True))
    absent = {key: defaults.get(name) for key, name in names.items()}
    for key, default in absent.items():
        if counts[key] < total and not _is_copyable(default):
            line = next(line for line, row in _json_objects(path, encoding) if key not in row)
            problem = f"there is no key {key!r}, and its default, a {type(default).__name__}, can't stand in for it."
            raise at_line(path, line, f"{problem} Give every line that key, or make the default None.")
    objects = _json_objects(path, encoding)
    while rows := [row for _, row in islice(objects, _ROWS_AT_ONCE)]:
        yield {name: [row.get(key, absent[key]) for row in rows] for key, name in names.items()}


def _is_copyable(value: Any) -> bool:
    """Whether a stored copy is as good as the value itself, which it is not for a sentinel or a connection."""
    if type(value) is dict:
        return all(map(_is_copyable, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_copyable, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _json_objects(path: str, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=exact_float)
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, 1):
            if text.isspace():
                continue
            try:
                row = decoder.decode(text.lstrip("\ufeff"))  # files joined with `cat` keep their marks
            except (ValueError, RecursionError) as error:
                cause = str(error)
                if isinstance(error, json.JSONDecodeError):
                    cause = f"{error.msg} at character {error.pos + 1}"
                raise at_line(path, line, f"{cause}. Each line must be one whole JSON object.") from None
            if not isinstance(row, dict) or not row:
                raise at_line(path, line, 'each line must be one JSON object of arguments, like {"n": 10}.')
            yield line, row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return result

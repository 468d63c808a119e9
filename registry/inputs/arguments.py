"""Every kind of argument that `map` takes, as axes that stream their rows."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from registry.inputs.signature import Signature, defaults_of
from registry.inputs.specs import Grid, Groups, Rows
from registry.inputs.stage_query import Query
from registry.store.format.ids import MAX_JOBS
from registry.values.frames import frame_kind

Columns = dict[str, Any]  # by name: a list, or a column of NumPy, pandas, Polars or Arrow
Capture = Callable[[Any], Any]

_AT_HAND = 1000  # values of a column


@dataclass(frozen=True)
class ArgumentSource:
    """An axis. `take(count, capture)` gives its next rows, and none once it has ended."""

    names: list[str]
    take: Callable[[int, Capture], Columns]
    length: int | None = None
    numbers: range | None = None  # if it is no more than this, nothing needs storing
    query: Query | None = None  # if its names and rows come later, from this
    file: str = ""  # the parameter file that it reads


@dataclass(frozen=True)
class Cells:
    """A column whose values are stored ones, and are passed on as they are."""

    by_tag: Mapping[str, Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> "Cells":
        return Cells({tag: column[rows] for tag, column in self.by_tag.items()}, len(range(self.length)[rows]))


class BadValue(Exception):
    """The value at `offset` in the current block of `name` can't be stored."""

    def __init__(self, name: str, offset: int) -> None:
        self.name, self.offset = name, offset


def read_arguments(
    args: Sequence[Any], fn: Callable[..., Any], signature: Signature
) -> tuple[str, list[ArgumentSource]]:
    """How the function is called, and the axes."""
    if not args:
        raise TypeError("map needs arguments to call the function with, as in map(fn, range(100))")
    if len(args) == 1 and (isinstance(args[0], Grid) or _is_table(args[0])):
        return "keyword", _axes(args[0], fn, signature)
    if any(isinstance(arg, Grid | Groups | Rows | Mapping) or _is_table(arg) for arg in args):
        raise TypeError("A table, grid, rows or groups must be map's only argument. Shared values go in const=.")
    return "positional", [_columns(dict(zip(signature.positional_names(len(args)), args, strict=True)))]


def values_at_hand(args: Iterable[Any]) -> Iterator[Any]:
    """The collections of arguments that can be looked into without using them up."""
    for value in args:
        if isinstance(value, Grid):
            yield from values_at_hand((*value.tables, *value.axes.values()))
        elif isinstance(value, Rows):
            yield from values_at_hand([value.rows])
        elif isinstance(value, Mapping):
            yield from values_at_hand(value.values())
        elif isinstance(value, list | tuple | set | frozenset):
            yield value
        elif frame_kind(value):
            from registry.values.foreign import frame_columns

            yield from values_at_hand(column for _, column in frame_columns(value))
        elif _holds_text(value):
            head = value.iloc[:_AT_HAND] if hasattr(value, "iloc") else value[:_AT_HAND]
            yield head.to_pylist() if hasattr(head, "to_pylist") else list(head)


def _holds_text(column: Any) -> bool:
    if str(type(column).__module__).partition(".")[0] not in ("numpy", "pandas", "polars", "pyarrow"):
        return False
    from registry.values.foreign import is_column

    if not is_column(column):
        return False
    kind = str(column.dtype if hasattr(column, "dtype") else column.type).lower()
    return "str" in kind or kind.startswith(("object", "<u", "categor"))


def is_answer(value: Any) -> bool:
    module = sys.modules.get("registry.values.table")
    return module is not None and isinstance(value, module.Table)


def _is_table(value: Any) -> bool:
    return isinstance(value, Rows | Query | Mapping | str | os.PathLike) or bool(frame_kind(value)) or is_answer(value)


def _axes(value: Any, fn: Callable[..., Any], signature: Signature) -> list[ArgumentSource]:
    if isinstance(value, Grid):
        axes = [axis for table in value.tables for axis in _axes(table, fn, signature)]
        return axes + [_columns({name: values}) for name, values in value.axes.items()]
    if isinstance(value, Query):
        return [ArgumentSource([], lambda count, capture: {}, query=value)]
    if isinstance(value, Rows):
        return [_rows(value.rows)]
    if isinstance(value, Mapping):
        return [_columns(value)]
    if isinstance(value, str | os.PathLike):
        from registry.inputs.files.parameter_files import read_parameters

        as_written = hasattr(type(fn), "_takes_cells_as_written")
        blocks = read_parameters(value, signature.keywords, defaults=defaults_of(fn), as_written=as_written)
        return [replace(streamed(blocks), file=os.fspath(value))]
    if is_answer(value):
        return [_columns(answer_columns(value))]
    if frame_kind(value):
        from registry.values.foreign import frame_columns

        columns = frame_columns(value)
        if len(dict(columns)) < len(columns):
            raise ValueError(f"The table has two columns of one name: {[name for name, _ in columns]}. Rename one.")
        return [_columns(dict(columns))]
    raise TypeError(f"grid takes tables by position and lists by name, as in grid(table, n=[1, 2]), not {value!r:.60}")


def answer_columns(answer: Any) -> Columns:
    """Of a Table."""
    table = answer.to_arrow()
    names = [name for name in answer.columns if not name.lower().startswith("job_")]
    return {name: answer[name] if "decimal" in str(table[name].type) else table[name] for name in names}


def _columns(columns: Mapping[str, Any]) -> ArgumentSource:
    for name, values in columns.items():
        if isinstance(values, Mapping) or frame_kind(values):
            raise TypeError(
                f"The values of {name!r} are a {type(values).__name__}, which would give only its keys. Pass a list; "
                "a data frame goes in whole, as in map(fn, frame) or grid(frame, rep=range(10))."
            )
        if isinstance(values, str | bytes) or not (isinstance(values, Iterable) or hasattr(values, "__getitem__")):
            raise TypeError(
                f"The values of {name!r} must be a list or another iterable, not {values!r:.60}. "
                "A value that all jobs share goes in const=."
            )
    measured = {name: _length(values) for name, values in columns.items()}
    lengths = {name: length for name, length in measured.items() if length is not None}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arguments differ in length: {lengths}. For all combinations, use grid().")
    names, length = list(columns), next(iter(lengths.values()), None)
    if len(names) == 1:
        (only,) = columns.values()
        if type(only) is range and _fits(only):
            return ArgumentSource(names, lambda count, capture: {}, length, only)
    readers = {name: _reader(name, values) for name, values in columns.items()}
    given = 0

    def take(count: int, capture: Capture) -> Columns:
        nonlocal given
        block = {name: read(count, capture) for name, read in readers.items()}
        sizes = {name: len(values) for name, values in block.items()}
        if len(set(sizes.values())) > 1:
            short = min(sizes, key=sizes.__getitem__)
            raise ValueError(f"The arguments differ in length: {short!r} ends after {given + sizes[short]:,} values.")
        given += sizes[names[0]]
        return block

    return ArgumentSource(names, take, length)


def _fits(numbers: range) -> bool:
    return max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) < 2**61


def _length(values: Any) -> int | None:
    try:
        return len(values) if isinstance(values, Sized) else None
    except OverflowError:
        return MAX_JOBS + 1


def _reader(name: str, values: Any) -> Callable[[int, Capture], Any]:
    from registry.values.foreign import is_column, slice_column, with_one_type

    position = 0
    if is_column(values):
        values = with_one_type(values)  # decided for the whole column, and not block by block

    def read_slice(count: int, capture: Capture) -> Any:
        nonlocal position
        position += count
        part = slice_column(values, position - count, position)
        return list(part) if isinstance(part, range | tuple) else part

    if type(values) in (list, tuple, range, Cells) or is_column(values):
        return read_slice
    items = iter(values)
    return lambda count, capture: _captured(name, islice(items, count), capture)


def _captured(name: str, items: Iterable[Any], capture: Capture) -> list[Any]:
    """Each value is taken as it comes, because a generator may yield one list again and again, changed."""
    from registry.values.cells import ATOMS

    values: list[Any] = []
    for item in items:
        if type(item) not in ATOMS:
            try:
                item = capture(item)
            except Exception as error:
                raise BadValue(name, len(values)) from error
        values.append(item)
    return values


def _rows(dicts: Iterable[Any]) -> ArgumentSource:
    numbered = enumerate(dicts)
    head = list(islice(numbered, 1))
    first = head[0][1] if head else {}
    names = list(first) if isinstance(first, Mapping) else ["?"]
    keys, stream = set(names), chain(head, numbered)

    def cells(count: int) -> Iterator[Any]:
        for position, row in islice(stream, count):
            if not isinstance(row, Mapping):
                raise TypeError(f"rows takes dicts, but row {position} is {row!r:.60}")
            if row.keys() != keys:
                raise ValueError(f"Row {position} has the keys {list(row)}, but row 0 has {names}. All need the same.")
            yield from map(row.__getitem__, names)

    def take(count: int, capture: Capture) -> Columns:
        try:
            flat = _captured("", cells(count), capture)
        except BadValue as bad:
            raise BadValue(names[bad.offset % len(names)], bad.offset // len(names)) from bad.__cause__
        return {name: flat[slot :: len(names)] for slot, name in enumerate(names)}

    if not isinstance(first, Mapping):
        next(cells(1))
    return ArgumentSource(names, take, _length(dicts) if head else 0)


def streamed(blocks: Iterator[Columns]) -> ArgumentSource:
    from registry.values.foreign import with_one_type

    blocks = ({name: with_one_type(values) for name, values in block.items()} for block in blocks)
    current = next(blocks)
    names, position = list(current), 0

    def take(count: int, capture: Capture) -> Columns:
        nonlocal current, position
        while position >= len(current[names[0]]):
            following = next(blocks, None)
            if not following:
                break
            current, position = following, 0
        position += count
        return {name: values[position - count : position] for name, values in current.items()}

    return ArgumentSource(names, take)


def without_columns(source: ArgumentSource, names: Collection[str]) -> ArgumentSource:
    kept = [name for name in source.names if name not in names]
    if kept == source.names or not kept:
        return source

    def take(count: int, capture: Capture) -> Columns:
        block = source.take(count, capture)
        return {name: block[name] for name in kept}

    return replace(source, names=kept, take=take)


def keys_source(keys: Mapping[str, Any]) -> ArgumentSource:
    return _columns(keys)

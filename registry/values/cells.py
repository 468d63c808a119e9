"""Python values to typed Arrow columns. Each value lands under a tag that says exactly what it was.

A value that no tag holds exactly is pickled, and its fields are kept beside the pickle. If SQL can still show it (a
list of ints and floats, a datetime with a zone), it gets that column instead, and the pickle goes under `exact`.
"""

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from registry.base import secrets
from registry.values import arrays
from registry.values.data_pickles import dump_data
from registry.values.fields.outline import fields_of
from registry.values.identity import identity, order_digest, pickle_identity, python_scalar
from registry.values.labels import with_label
from registry.values.names import EXACT, EXACT_LARGE, IDENTITY, ORDER, is_text
from registry.values.tags import (
    ALWAYS_FIT,
    ATOM_TAGS,
    ATOMS,
    LARGE,
    PLAIN_TAGS,
    build,
    classify,
    from_numpy,
    lone_number,
    plain_scalar,
)

__all__ = ["ATOMS", "PLAIN_TAGS", "Cell", "CellWriter", "from_numpy", "plain_scalar"]

_WIDEST_ROW = 64  # for work by the slot to beat work by the row


class Cell(dict[str, Any]):
    """One value, ready to store: what goes into the column of each tag. It shares nothing with the original."""


class CellWriter:
    """`put` stores a very large value and returns its name.

    Arguments keep their exact type, and each that is not plain has an identity. A result has one only if it could not
    be worked out later without running code; see `carrying`.
    """

    def __init__(
        self, put: Callable[[bytes], str], *, arguments: bool = False, keeps_scalars: bool = False, orders: bool = False
    ) -> None:
        self._put = put
        self._arguments, self.tells_order = arguments, orders
        self._keeps_scalars = arguments or keeps_scalars  # or one of NumPy's becomes Python's

    def capture(self, value: Any) -> Any:
        """The value as it is now: itself if it can't change, else a Cell."""
        if type(value) in ATOMS:
            return value
        if not self._keeps_scalars and type(value) is not dict and (scalar := python_scalar(value)) is not value:
            return scalar
        return self.cell(value)

    def cell(self, value: Any) -> Cell:
        if type(value) is Cell:
            return value
        tag, shown, is_exact = (None, None, False) if type(value) is dict else classify(value)
        # Functions and enums get no such text: edited, they are other jobs, which one name would lump together.
        if self._arguments and isinstance(value, PurePath) and is_text(str(value)):
            tag, shown, is_exact = "str", str(value), False
        elif not tag and (number := lone_number(value)) is not None:
            # Under no plain tag, since those name a job, and an array's job is named by its identity alone.
            tag, shown, is_exact = "float64" if type(number) is float else "int64", number, False
        if tag and is_exact:
            cell = Cell({tag: shown})
            if self._arguments and tag not in PLAIN_TAGS:
                cell[IDENTITY] = identity(value)
            return cell
        data = dump_data(value)
        has_objects = data is None
        if data is None:
            data = _dumps(value)
        if tag:
            cell = Cell({tag: shown, **self.stored(data, EXACT, EXACT_LARGE)})
        else:
            cell = self.stored(with_label(data, value) if has_objects else data, "pickle", "large")
            cell.update(fields_of(value))
        if tag in PLAIN_TAGS and python_scalar(value) is not value:
            return cell  # a NumPy scalar is the same job as Python's
        orders: list[bytes] = []
        if self._arguments:
            cell[IDENTITY] = identity(value, orders=orders if self.tells_order else None)
        elif has_objects:
            cell[IDENTITY] = result_identity(value, data, orders)
        if orders:
            cell[ORDER] = order_digest(orders)
        return cell

    def pickled(self, value: Any, tag: str = EXACT, large_tag: str = EXACT_LARGE) -> Cell:
        """Only the pickle, for a value that SQL never shows whole."""
        return self.stored(_dumps(value), tag, large_tag)

    def stored(self, data: bytes, tag: str, large_tag: str) -> Cell:
        return Cell({large_tag: self._put(data)} if len(data) > LARGE else {tag: data})

    def columns(self, values: Sequence[Any], kind: type | None = None) -> dict[str, pa.Array]:
        """A column for each tag, null where a value has another. `kind` is the type of all values, if known."""
        kinds = {kind} if kind else set(map(type, values))
        if len(kinds) == 1 and (columns := self._uniform(values, *kinds)):
            return columns
        found: dict[str, tuple[list[int], list[Any]]] = {}
        for position, value in enumerate(values):
            tag = ATOM_TAGS.get(type(value))
            for name, payload in ((tag, value),) if tag in ALWAYS_FIT else self.cell(value).items():
                if name not in found:
                    found[name] = ([], [])
                found[name][0].append(position)
                found[name][1].append(payload)
        return {tag: arrays.spread(build(tag, payloads), at, len(values)) for tag, (at, payloads) in found.items()}

    def _uniform(self, values: Sequence[Any], kind: type) -> dict[str, pa.Array] | None:
        """Values of one type, without a Python step for each."""
        try:
            if tag := ATOM_TAGS.get(kind):
                fits = tag in ("int", "str", "bytes", *ALWAYS_FIT) or all(classify(v) == (tag, v, True) for v in values)
                if fits and (len(values) > 1 or classify(values[0])[0] == tag):
                    return {tag: build(tag, values)}
            elif kind is Cell:
                tags = values[0].keys()
                if all(map(tags.__eq__, map(dict.keys, values))):
                    return {tag: build(tag, list(map(itemgetter(tag), values))) for tag in tags}
            elif kind in (list, tuple) and not self._arguments and len(values) > 1:
                return self._uniform_sequences(values, kind)
        except (struct.error, UnicodeEncodeError):
            pass
        return None

    def _uniform_sequences(self, values: Sequence[Any], kind: type) -> dict[str, pa.Array] | None:
        items, widths = list(chain.from_iterable(values)), set(map(len, values))
        width = max(widths) if len(widths) == 1 and max(widths) <= _WIDEST_ROW else 0  # if all have one
        slots = [items[slot::width] for slot in range(width)] or [items]
        by_slot = [set(map(type, slot)) for slot in slots]
        kinds = set().union(*by_slot)
        if len(kinds) == 1 and kinds <= {int, float, bool, str} and 0 not in widths:
            tag = ATOM_TAGS[kinds.pop()]
            return {f"{kind.__name__}:{tag}": arrays.lists(values, build(tag, items), width)}
        # Rows of several numbers, the commonest way to return more than one value.
        if kinds != {int, float} or any(len(each) > 1 for each in by_slot):
            return None
        if any(type(slot[0]) is int and max(-min(slot), max(slot)) > 2**53 for slot in slots):
            return None
        shown = arrays.lists(values, arrays.floats(items), width)
        return {f"{kind.__name__}:float": shown, EXACT: arrays.binaries(list(map(pickle.dumps, values, repeat(5))))}


def result_identity(value: Any, data: bytes, orders: list[bytes]) -> bytes:
    """The identity that a result would have as an argument. If it can't have one, its pickle `data` gives it one."""
    with suppress(Exception):
        # A pickle holds a shared part once, and an encoding each time, which can be exponentially more.
        return identity(value, most_bytes=100 * len(data) + (1 << 20), orders=orders)
    return pickle_identity(data)


def _dumps(value: Any) -> bytes:
    from registry.freezing.pickles import dumps

    return dumps(value)


def find_secret(table: pa.Table) -> tuple[str, str] | None:
    """The name of a column that holds a secret, and that of its variable."""
    if not (known := secrets.current()):
        return None
    import pyarrow.compute as pc

    for column_name, column in zip(table.column_names, table.columns, strict=True):
        for texts in (texts for chunk in column.chunks for texts in _texts(chunk)):
            for value, variable in known.names.items():
                if pc.match_substring(texts, value.encode(errors="surrogateescape")).true_count:
                    return column_name, variable
    return None


def refusal(what: str, variable: str) -> ValueError:
    return ValueError(
        f"{what} holds the value of {variable}, a secret, and arguments are stored as they are. Let the function "
        f"get it from a global, from const= or from os.environ[{variable!r}]: then only its name is stored."
    )


def _texts(array: pa.Array) -> Iterator[pa.Array]:
    """Its text and bytes, at any depth."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        yield from _texts(array.dictionary)
    elif pa.types.is_struct(kind):
        yield from (texts for field in array.flatten() for texts in _texts(field))
    elif pa.types.is_map(kind):
        yield from _texts(array.values)
    elif pa.types.is_nested(kind) and not pa.types.is_union(kind):
        yield from _texts(array.flatten())
    elif str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary"):
        yield array.cast(pa.large_binary())

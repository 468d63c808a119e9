"""The names of physical columns: `<role>-<name>-<tag>`, a column for each name and type."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ARGUMENT, RESULT, KEY, FRAME = "a", "r", "k", "f"
MAX_COLUMNS = 1000  # of a map's arguments, and of its results in SQL

# Tags that SQL never shows: the value itself where another column only approximates it, and an identity.
EXACT, EXACT_LARGE, IDENTITY = "exact", "exact:large", "identity"
HIDDEN_TAGS = (EXACT, EXACT_LARGE, IDENTITY)
WIDE = "wide"  # a result whose keys would make too many columns, pickled whole


class Column(NamedTuple):
    role: str
    name: str
    tag: str


@functools.lru_cache(maxsize=8192)
def column_name(role: str, name: str, tag: str) -> str:
    # DuckDB ignores case in names, so capitals are escaped too.
    escaped = re.sub(rb"[^a-z0-9_]", lambda match: b"%%%02x" % match[0][0], name.encode())
    return f"{role}-{escaped.decode()}-{tag}"


@functools.lru_cache(maxsize=8192)
def parse_column(column: str) -> Column | None:
    """None for the `job_*` columns, which hold no user's value."""
    if column.startswith("job_"):
        return None
    role, escaped, tag = column.split("-")
    name = re.sub(rb"%(..)", lambda match: bytes([int(match[1], 16)]), escaped.encode())
    return Column(role, name.decode(), tag)


def named(role: str, name: str, cells: Mapping[str, T]) -> dict[str, T]:
    return {column_name(role, name, tag): value for tag, value in cells.items()}


def by_name(columns: Mapping[str, T], role: str) -> dict[str, dict[str, T]]:
    """The columns of one role, by name and then by tag."""
    found: dict[str, dict[str, T]] = {}
    for column, value in columns.items():
        if (parsed := parse_column(column)) and parsed.role == role:
            found.setdefault(parsed.name, {})[parsed.tag] = value
    return found


def is_text(value: object) -> bool:
    """Whether Arrow can hold this as text: lone surrogates are not Unicode."""
    return type(value) is str and (value.isascii() or not re.search("[\ud800-\udfff]", value))

"""The names of physical columns: `<role>-<name>-<tag>`, a column for each name and type."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")

ARGUMENT, RESULT, KEY, FRAME = "a", "r", "k", "f"
SPENT_PREFIX = "job_spent_"  # then an escaped name: what a job reported of it
IN_RUNS = ("job_started", "job_nanos", "job_chunk")  # columns that many records in turn have in common
MAX_COLUMNS = 1000  # of a map's arguments, and of its results in SQL

# Of the fields that are kept of one value: how deep, how many, and the characters and items of long texts and lists.
MOST_LEVELS, MOST_FIELDS, MOST_ITEMS = 16, 1000, 100_000
FieldPath = tuple[str, ...]

# Tags that SQL never shows: the value itself where another column only approximates it, and an identity.
EXACT, EXACT_LARGE, IDENTITY = "exact", "exact:large", "identity"
FIELDS = "fields"  # the outline of a pickled value; `fields:<tag>` lists those of its fields that have the tag
NOTES = "fields:notes"  # on those of its fields that the outline and the lists do not tell exactly
ORDER = "order"  # a digest of the order of the dicts in an argument, which its identity leaves out
HIDDEN_TAGS = (EXACT, EXACT_LARGE, IDENTITY, ORDER, FIELDS)
WIDE = "wide"  # a result whose keys would make too many columns, pickled whole

# What an outline says of a field that is not a leaf.
NODE = "node"  # it has fields of its own
VALUED = "valued"  # so has this: an enum's member that equals its value, as a StrEnum's does
OPAQUE = "opaque"  # a whole value that has no fields
CUT = "cut"  # it is past a limit, and was not kept

# What a note says of a field. It goes on with the field's identity, or for a scalar with the name of its type.
SCALAR = "scalar"  # NumPy's, kept as Python's
LABEL = "label"  # it has neither an SQL type nor fields, and is kept as a text that names it
OBJECT = "object"  # it is more than its fields
NEAR = "near"  # what is kept equals it in SQL, as [1.0, 2.5] does [1, 2.5]


class ColumnName(NamedTuple):
    """The parts of a physical column's name."""

    role: str
    name: str
    tag: str


@functools.lru_cache(maxsize=8192)
def column_name(role: str, name: str, tag: str) -> str:
    return f"{role}-{escape(name)}-{tag}"


@functools.lru_cache(maxsize=8192)
def escape(name: str) -> str:
    # DuckDB ignores case in names, so capitals are escaped too.
    return re.sub(rb"[^a-z0-9_]", lambda match: b"%%%02x" % match[0][0], name.encode()).decode()


def unescape(escaped: str) -> str:
    return re.sub(rb"%(..)", lambda match: bytes([int(match[1], 16)]), escaped.encode()).decode()


def path_word(path: FieldPath) -> str:
    """How outlines and notes name a field."""
    return "".join(f".{escape(key)}" for key in path)


@functools.lru_cache(maxsize=8192)
def word_path(word: str) -> FieldPath:
    return tuple(map(unescape, word.split(".")[1:]))


def parse_column(column: str) -> ColumnName | None:
    """None for the `job_*` columns, which hold no user's value."""
    return None if column.startswith("job_") else split_column(column)


@functools.lru_cache(maxsize=8192)
def split_column(column: str) -> ColumnName:
    role, escaped, tag = column.split("-")
    return ColumnName(role, unescape(escaped), tag)


def is_argument(column: str) -> bool:
    return column.startswith(f"{ARGUMENT}-")


def is_hidden(tag: str) -> bool:
    return tag in HIDDEN_TAGS or tag.startswith(FIELDS)


def is_fields(column: str) -> bool:
    """Whether a physical column holds fields, or their outline."""
    return (parsed := parse_column(column)) is not None and parsed.tag.startswith(FIELDS)


def is_order(column: str) -> bool:
    return column.endswith(f"-{ORDER}")


def has_order(columns: Iterable[str]) -> bool:
    return any(map(is_order, columns))


def renamed_column(column: str, names: Mapping[str, str]) -> str:
    """With an argument's new name, if it is one of these."""
    parsed = parse_column(column)
    if parsed is None or parsed.role != ARGUMENT or parsed.name not in names:
        return column
    return column_name(ARGUMENT, names[parsed.name], parsed.tag)


def lacks_fields(columns: Iterable[str]) -> bool:
    """Whether these physical columns have pickled values with no fields, as format 1 stored them."""
    names = set(columns)
    return any(name.endswith("-pickle") and name.removesuffix("pickle") + FIELDS not in names for name in names)


def lacks_notes(columns: Iterable[str]) -> bool:
    """Whether these physical columns have fields with no notes, as version 2 stored them."""
    names = set(columns)
    return any(name.endswith(f"-{FIELDS}") and name.removesuffix(FIELDS) + NOTES not in names for name in names)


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

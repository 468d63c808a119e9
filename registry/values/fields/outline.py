"""The fields of a pickled value, stored beside the pickle so that SQL can read into it.

The leaves go into a list for each tag, and an outline says which is where. That takes a few columns for any keys.
`{"n": 3, "val": {"acc": 0.5}}` has `fields:int` [3], `fields:float` [0.5], and the outline
` =node .n=int#1 .val=node .val.acc=float#1 `. Where that is not the whole truth about a field, a note says so.
"""

import enum
import functools
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from registry.values.fields.members import CLASS, DIGEST, members_of
from registry.values.identity import identity, python_scalar
from registry.values.labels import field_label
from registry.values.names import (
    CUT,
    FIELDS,
    LABEL,
    MOST_FIELDS,
    MOST_ITEMS,
    MOST_LEVELS,
    NEAR,
    NODE,
    NOTES,
    OBJECT,
    OPAQUE,
    SCALAR,
    VALUED,
    FieldPath,
    is_text,
    path_word,
)
from registry.values.tags import classify, lone_number

_SHORT = 100
_TEXT = frozenset({str})
_TAGS = {float: "float", bool: "bool", type(None): "none"}


def fields_of(value: Any) -> dict[str, Any]:
    """What goes into the column of each tag."""
    collector = _Collector()
    collector.add((), value)
    collector.leaves[FIELDS] = outline_of(tuple(collector.entries))
    collector.leaves[NOTES] = collector.notes
    return collector.leaves


def leaves_of(value: Any) -> dict[FieldPath, Any] | None:
    """What SQL sees at each path. None if the value has no fields, or more than are kept."""
    collector = _Collector()
    collector.add((), value)
    if collector.entries[0][1] not in (NODE, VALUED) or any(kind == CUT for _, kind in collector.entries):
        return None
    lists = {tag.removeprefix(f"{FIELDS}:"): iter(leaves) for tag, leaves in collector.leaves.items()}
    return {path: next(lists[kind]) for path, kind in collector.entries if kind in lists}


def identities_of(value: Any) -> dict[FieldPath, str]:
    """For the value and each part of it that has fields: its identity in hex, or nothing if they tell all."""
    collector = _Collector()
    collector.add(("",), value)
    notes = dict(word.split(f"={OBJECT}#") for word in collector.notes.split() if f"={OBJECT}#" in word)
    return {path[1:]: notes.get(path_word(path), "") for path, kind in collector.entries if kind in (NODE, VALUED)}


class _Collector:
    __slots__ = ("_above", "_fields", "_items", "entries", "leaves", "notes")

    def __init__(self) -> None:
        self.entries: list[tuple[FieldPath, str]] = []
        self.leaves: dict[str, Any] = {}
        self.notes = " "
        self._above: list[int] = []
        self._fields, self._items = MOST_FIELDS, MOST_ITEMS

    def add(self, path: FieldPath, value: Any) -> None:
        if type(value) is dict:
            return self._node(path, value, value)
        tag, shown, is_exact = classify(value) if path else (None, None, False)
        if not tag and isinstance(value, PurePath) and is_text(str(value)):
            tag, shown, is_exact = "str", str(value), False
        elif not tag and path and (number := lone_number(value)) is not None:
            tag, shown, is_exact = classify(number)[0], number, False
        if tag:
            if path and not is_exact:
                self._note(path, NEAR if python_scalar(value) is value else SCALAR, value)
            return self._leaf(path, tag, shown)
        try:
            members = members_of(value)
            if members is not None and not isinstance(value, dict) and len(members) <= MOST_FIELDS:
                members = {**members, CLASS: type(value).__name__}
        except Exception:  # its own code has failed, which must not fail its job
            return self.entries.append((path, CUT))
        return self._opaque(path, value) if members is None else self._node(path, value, members)

    def _node(self, path: FieldPath, value: Any, members: Mapping[Any, Any]) -> None:
        entries, leaves = self.entries, self.leaves
        if len(members) > self._fields or len(path) == MOST_LEVELS or id(value) in self._above:
            return entries.append((path, CUT))
        try:
            has_text_keys = is_text("".join(members) + " ")
        except TypeError:
            has_text_keys = False
        if not has_text_keys:
            members = {key: item for key, item in members.items() if isinstance(key, str) and is_text(str.__str__(key))}
            if members.keys() <= {CLASS}:
                return self._opaque(path, value)
        notes_before = len(self.notes)
        is_valued = members is not value and isinstance(value, enum.Enum) and isinstance(value, str | int | float)
        entries.append((path, VALUED if is_valued else NODE))
        self._fields -= len(members)
        self._above.append(id(value))
        for key, item in members.items():
            kind = type(item)
            if kind is int and -(2**63) <= item < 2**63:
                tag = "int"
            elif kind is str and len(item) <= _SHORT and item.isascii():
                tag = "str"
            elif not (tag := _TAGS.get(kind, "")):
                self.add((*path, key), item)
                continue
            entries.append(((*path, key), tag))
            if item is not None:
                leaves.setdefault(f"{FIELDS}:{tag}", []).append(item)
        self._above.pop()
        # A whole value needs no note to be passed on, since it has its pickle.
        if not has_text_keys or (path and type(value) is not dict):
            key = self._note(path, OBJECT, value)
            if key and path and not has_text_keys:  # or a reader that knows no notes would group unequal dicts
                self._leaf((*path, DIGEST), "str", key)
        elif path and (len(self.notes) > notes_before or not _TEXT.issuperset(map(type, members))):
            self._note(path, NEAR, value)

    def _note(self, path: FieldPath, how: str, value: Any) -> str:
        """Returns what tells the value from others."""
        try:
            key = type(value).__name__ if how == SCALAR else identity(value, 64 << 20).hex()
        except Exception:
            self.entries.append((path, CUT))
            return ""
        self.notes += f"{path_word(path)}={how}#{key} "
        return key

    def _leaf(self, path: FieldPath, tag: str, shown: Any) -> None:
        size = len(shown) if ":" in tag or tag in ("str", "bytes") else 0
        if tag.endswith((":str", ":bytes")):
            size += sum(map(len, filter(None, shown)))
        if size > _SHORT:
            if size > self._items:
                return self.entries.append((path, CUT))
            self._items -= size
        self.entries.append((path, tag))
        if tag != "none":
            self.leaves.setdefault(f"{FIELDS}:{tag}", []).append(shown)

    def _opaque(self, path: FieldPath, value: Any) -> None:
        """What has neither an SQL type nor members reads as text, which differs where the values do."""
        if not path:
            return self.entries.append((path, OPAQUE))
        text, is_whole = field_label(value)
        if key := self._note(path, LABEL, value):
            self._leaf(path, "str", text if is_whole else f"{text} #{key[:16]}")


@functools.lru_cache(maxsize=256)
def outline_of(entries: tuple[tuple[FieldPath, str], ...]) -> str:
    counts: dict[str, int] = {}
    words = []
    for path, kind in entries:
        word = f"{path_word(path)}={kind}"
        if kind not in (NODE, VALUED, OPAQUE, CUT, "none"):
            counts[kind] = counts.get(kind, 0) + 1
            word += f"#{counts[kind]}"
        words.append(word)
    return f" {' '.join(words)} "

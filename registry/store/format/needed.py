"""The one walk over the files that a record names. A new field that holds a file is found by its type alone."""

import dataclasses
import functools
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

from registry.store.storage.files import FileRef
from registry.store.storage.objects import object_path


class Needed(NamedTuple):
    path: str
    ref: FileRef | None = None  # an object has none: its name is its checksum


def files_of(record: Any) -> Iterator[Needed]:
    """Of a dataclass of the format, at any depth: each FileRef, and each name in an attribute `objects`."""
    for name in getattr(record, "objects", ()):
        yield Needed(object_path(name))
    for field, is_ref in _fields_with_files(record.__class__):
        value = getattr(record, field)
        if isinstance(value, tuple):
            items = value
        elif isinstance(value, dict) and not is_ref:
            items = tuple(value.values())
        else:
            items = () if value is None else (value,)
        for item in items:
            if is_ref:
                yield Needed(item["path"], item)
            else:
                yield from files_of(item)


def paths_of(record: Any) -> Iterator[str]:
    return (each.path for each in files_of(record))


@functools.cache
def _fields_with_files(kind: Any) -> list[tuple[str, bool]]:
    """Each with whether it holds FileRefs, and not records."""
    found = []
    for field in dataclasses.fields(kind):
        types = (field.type, *typing.get_args(field.type), *_inner_arguments(field.type))
        if FileRef in types:
            found.append((field.name, True))
        elif any(map(dataclasses.is_dataclass, types)):
            found.append((field.name, False))
    return found


def _inner_arguments(kind: Any) -> list[Any]:
    """For `tuple[FileRef, ...] | None`."""
    return [inner for argument in typing.get_args(kind) for inner in typing.get_args(argument)]

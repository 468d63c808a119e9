"""JSON files that carry their own checksum, and the dataclasses that they hold."""

import dataclasses
import functools
import json
import typing
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from registry.base.errors import damaged
from registry.store.files import Files
from registry.store.ids import IdSet

T = TypeVar("T")

_HEAD = b'{"crc32":"%08x","body":'
_HEAD_SIZE = len(_HEAD % 0)


def to_json(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, IdSet):
        return value.to_json()
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def document(body: Any) -> bytes:
    text = to_json(body)
    return _HEAD % zlib.crc32(text) + text + b"}\n"


def read_document(files: Files, path: str) -> Any:
    data = files.read(path)
    text = data[_HEAD_SIZE:-2]
    if data[:_HEAD_SIZE] != _HEAD % zlib.crc32(text) or data[-2:] != b"}\n":
        raise damaged(files.where(path), "does not match its checksum")
    return json.loads(text)


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """A dataclass from its JSON. Fields that this version does not know are ignored."""
    return kind(**{name: read(fields[name]) for name, read in _readers(kind).items() if name in fields})  # type: ignore[arg-type]


@functools.cache
def _readers(kind: Any) -> dict[str, Callable[[Any], Any]]:
    return {field.name: _reader(field.type) for field in dataclasses.fields(kind)}


def _reader(kind: Any) -> Callable[[Any], Any]:
    if kind is IdSet:
        return IdSet.from_json
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(build, kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda items: tuple(map(read_item, items))
    if origin is dict and (arguments[0] is int or dataclasses.is_dataclass(arguments[1])):
        read_value = _reader(arguments[1])
        return lambda items: {arguments[0](key): read_value(value) for key, value in items.items()}
    return lambda value: value

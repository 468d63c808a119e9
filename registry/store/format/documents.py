"""JSON files that carry their own checksum, and the dataclasses that they hold."""

import dataclasses
import functools
import json
import typing
import zlib
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar

from registry.base.errors import damaged
from registry.store.format.ids import IdSet
from registry.store.storage.files import Files

T = TypeVar("T")

_HEAD = b'{"crc32":"%08x","body":'
_HEAD_SIZE = len(_HEAD % 0)


def to_json(body: Any) -> bytes:
    return json.dumps(body, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, IdSet):
        return value.to_json()
    return {key: getattr(value, name) for name, key in _keys(value.__class__).items()}


def given_fields(record: Any) -> dict[str, Any]:
    """By JSON key, without those that are as their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {_keys(record.__class__)[field.name]: value for field, value in values if value != field.default}


def document(body: Any) -> bytes:
    text = to_json(body)
    return _HEAD % zlib.crc32(text) + text + b"}\n"


def read_document(files: Files, path: str) -> Any:
    return parse_document(files.read(path), files.where(path))


def parse_document(data: bytes, where: str) -> Any:
    text = data[_HEAD_SIZE:-2]
    if data[:_HEAD_SIZE] != _HEAD % zlib.crc32(text) or data[-2:] != b"}\n":
        raise damaged(where, "does not match its checksum")
    return json.loads(text)


def build(kind: type[T], fields: Mapping[str, Any]) -> T:
    """A dataclass from its JSON. Fields that this version does not know are ignored."""
    return kind(**{name: read(fields[key]) for name, key, read in _readers(kind) if key in fields})  # type: ignore[arg-type]


@functools.cache
def _keys(kind: Any) -> dict[str, str]:
    """The JSON key of each field. Keys are the format, so a field that is renamed keeps its own in `metadata`."""
    return {field.name: field.metadata.get("key", field.name) for field in dataclasses.fields(kind)}


@functools.cache
def _readers(kind: Any) -> list[tuple[str, str, Callable[[Any], Any]]]:
    return [(field.name, _keys(kind)[field.name], _reader(field.type)) for field in dataclasses.fields(kind)]


def _reader(kind: Any) -> Callable[[Any], Any]:
    if kind is IdSet:
        return IdSet.from_json
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return functools.partial(build, kind)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union) and arguments[1:] == (NoneType,):
        read_given = _reader(arguments[0])
        return lambda value: None if value is None else read_given(value)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda items: tuple(map(read_item, items))
    if origin is dict and (arguments[0] is int or arguments[1] is IdSet or dataclasses.is_dataclass(arguments[1])):
        read_value = _reader(arguments[1])
        return lambda items: {arguments[0](key): read_value(value) for key, value in items.items()}
    return lambda value: value

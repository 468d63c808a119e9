"""What makes two jobs the same job, and the seed that follows from it. docs/format.md specifies the encoding."""

import datetime as dt
import struct
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from hashlib import blake2b
from itertools import chain
from operator import add
from typing import Any

_NAN = b"f\x7f\xf8" + bytes(6)
_DOUBLE = struct.Struct(">d").pack


def _sized(tag: bytes, data: bytes) -> bytes:
    return b"%s%d:%s" % (tag, len(data), data)


def _moment(tag: bytes, value: dt.time | dt.datetime) -> bytes:
    zone = getattr(value.tzinfo, "key", "")
    return _sized(tag, f"{value.isoformat()}{zone}{'+' * value.fold}".encode())


_ENCODERS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda value: b"N",
    bool: lambda value: b"T" if value else b"F",
    int: lambda value: b"i%x;" % value,
    float: lambda value: b"f" + _DOUBLE(value) if value == value else _NAN,
    str: lambda value: _sized(b"s", value.encode("utf-8", "surrogatepass")),
    bytes: lambda value: _sized(b"b", value),
    dt.date: lambda value: _sized(b"d", value.isoformat().encode()),
    dt.time: lambda value: _moment(b"t", value),
    dt.datetime: lambda value: _moment(b"D", value),
    dt.timedelta: lambda value: b"r%x;" % (value // dt.timedelta(microseconds=1)),
    Decimal: lambda value: _sized(b"c", str(value).encode()),
}
_CONTAINERS: dict[type, bytes] = {list: b"l", tuple: b"u", set: b"e", frozenset: b"z", dict: b"m"}


def python_scalar(value: Any) -> Any:
    """The Python number, text or bytes that equals a NumPy scalar. Anything else comes back as it is."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        kind = value.dtype.kind
        if kind in "biuSU" or (kind == "f" and value.itemsize <= 8):
            return value.item()
    return value


def encoding(value: Any, orders: list[bytes] | None = None) -> bytes:
    """`orders` gains something for each dict in the value, which tells its order."""
    if encode := _ENCODERS.get(type(value)):
        return encode(value)
    if type(value) in _CONTAINERS:
        return _container_encoding(value, sys.maxsize, orders)
    if (scalar := python_scalar(value)) is not value:
        return encoding(scalar)
    from registry.freezing.describe.fingerprint import fingerprint

    return b"o" + fingerprint(value, orders)


def identity(value: Any, most_bytes: int = sys.maxsize, orders: list[bytes] | None = None) -> bytes:
    """Stands for an argument that no plain column holds. Raises OverflowError if its encoding passes `most_bytes`."""
    encoded = _container_encoding(value, most_bytes, orders) if type(value) in _CONTAINERS else encoding(value, orders)
    return blake2b(encoded, digest_size=16).digest()


def pickle_identity(data: bytes) -> bytes:
    """For a result that has no identity of its own. Equal values may differ in it."""
    return blake2b(_sized(b"p", data), digest_size=16).digest()


def _container_encoding(value: Any, most_bytes: int, orders: list[bytes] | None) -> bytes:
    """Without recursion, so that a value may be of any depth, and may contain itself."""
    pending: list[tuple[Any, Iterator[Any], list[bytes]]] = [(value, _members(value), [])]
    depths = {id(value): 0}
    while True:
        container, members, encoded = pending[-1]
        for member in members:
            if encode := _ENCODERS.get(type(member)):
                encoded.append(encode(member))
            elif type(member) not in _CONTAINERS:
                encoded.append(encoding(member, orders))
            elif id(member) in depths:
                encoded.append(b"^%x;" % (len(pending) - depths[id(member)]))
            else:
                depths[id(member)] = len(pending)
                pending.append((member, _members(member), []))
                break
        else:
            kind = type(container)
            if kind is dict:
                encoded = list(map(add, encoded[::2], encoded[1::2]))
                if orders is not None and len(encoded) > 1:
                    orders.append(blake2b(b"".join(encoded), digest_size=8).digest())
            whole = _sized(_CONTAINERS[kind], b"".join(encoded if kind in (list, tuple) else sorted(encoded)))
            pending.pop()
            if not pending:
                return whole
            if (most_bytes := most_bytes - len(whole)) < 0:
                raise OverflowError("its parts are shared too often")
            del depths[id(container)]
            pending[-1][2].append(whole)


def _members(container: Any) -> Iterator[Any]:
    return chain.from_iterable(container.items()) if type(container) is dict else iter(container)


def order_digest(orders: list[bytes]) -> bytes:
    return blake2b(b"".join(sorted(orders)), digest_size=8).digest()


def seed_mark(encoded: bytes) -> str:
    """Stands for a value of an added argument that seeds leave out."""
    return blake2b(encoded, digest_size=8).hexdigest()


def argument_prefix(name: str) -> bytes:
    return _sized(b"s", name.encode())


def job_seed(seed: int, arguments: bytes, repeat: int) -> bytes:
    return blake2b(b"i%x;%si%x;" % (seed, arguments, repeat), digest_size=16).digest()

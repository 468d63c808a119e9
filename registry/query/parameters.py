"""The values given for a query's `?` and `$name`."""

import datetime as dt
import enum
import json
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

from registry.base import secrets
from registry.base.revealing import reveal
from registry.values.identity import identity, python_scalar

Params = list[Any] | dict[str, Any] | None

_ISO = {kind.__name__: kind for kind in (dt.date, dt.time, dt.datetime)}


class StoredObject(NamedTuple):
    """Stands for an object among a stage's params, which are read with no code run."""

    identity: bytes
    value: Any  # what SQL can take it for: the value of an enum's member, or an array's items; else None


def checked_params(params: Any) -> Params:
    if params is not None and not isinstance(params, list | tuple | Mapping):
        raise TypeError(f"params must be a list with a value for each ?, or a dict for each $name, not {params!r}")
    if isinstance(params, Mapping):
        return {name: python_scalar(value) for name, value in params.items()}
    return None if params is None else [python_scalar(value) for value in params]


def by_identifier(params: Params) -> dict[str, Any]:
    """As the parse tree names them."""
    if isinstance(params, list):
        return {str(number): value for number, value in enumerate(params, 1)}
    return {str(name).lower(): value for name, value in (params or {}).items()}


def identity_of(value: Any) -> bytes:
    return value.identity if isinstance(value, StoredObject) else identity(value)


def bindable(value: Any) -> Any:
    """What DuckDB is given for a value that is not compared with an object."""
    if isinstance(value, StoredObject) and value.value is not None:
        return value.value
    if type(value) in (list, tuple):
        return list(map(bindable, value))
    if isinstance(value, enum.Enum) and isinstance(value, str | int | float):
        return value.value
    return str(value) if isinstance(value, PurePath) else python_scalar(value)


def stored_params(params: Any) -> str:
    """As text that is the same for equal params."""
    checked = secrets.conceal(checked_params(params))
    if isinstance(checked, dict):
        return json.dumps({name: _to_json(value) for name, value in checked.items()}, sort_keys=True)
    return json.dumps(checked and list(map(_to_json, checked)))


def restored_params(stored: str) -> Params:
    params = json.loads(stored)
    if isinstance(params, dict):
        return {name: reveal(_from_json(value)) for name, value in params.items()}
    return None if params is None else [reveal(_from_json(value)) for value in params]


def _to_json(value: Any) -> Any:
    kind = type(value := python_scalar(value))
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return [kind.__name__, list(map(_to_json, value))]
    if kind is dict and all(type(key) is str for key in value):
        items = {key: _to_json(item) for key, item in value.items()}
        if '["object", ' not in json.dumps(items):
            return ["dict", items]
    for name, moment in reversed(_ISO.items()):
        if isinstance(value, moment):
            return [name, value.isoformat()]
    if isinstance(value, dt.timedelta):
        return ["timedelta", value // dt.timedelta(microseconds=1)]
    if kind in (bytes, Decimal):
        return [kind.__name__, value.hex() if kind is bytes else str(value)]
    if isinstance(value, PurePath):
        return secrets.conceal(str(value))
    return ["object", [identity(value).hex(), secrets.conceal(_plain_value(value))]]


def _plain_value(value: Any) -> Any:
    if type(value).__name__ == "ndarray" and value.ndim == 1 and value.dtype.kind in "biufUTO":
        items = list(map(bindable, value.tolist()))
        return items if all(item is None or type(item) in (bool, int, float, str) for item in items) else None
    return bindable(value) if isinstance(value, str | int | float) else None


def _from_json(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    kind, content = stored
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_from_json, content))
    if kind == "dict":
        return {key: _from_json(item) for key, item in content.items()}
    if kind == "object":
        return StoredObject(bytes.fromhex(content[0]), reveal(content[1]))
    if kind == "timedelta":
        return dt.timedelta(microseconds=content)
    if kind in _ISO:
        return _ISO[kind].fromisoformat(content)
    return bytes.fromhex(content) if kind == "bytes" else Decimal(content)

"""The values that a query gives, as text for people."""

from typing import Any

from registry.values.labels import label_of
from registry.values.members import CLASS, DIGEST
from registry.values.pickle_text import blob_text, is_pickle

_MOST_ITEMS = 60


def readable(value: Any) -> str:
    """A pickle shows as the value that it holds, and the fields of an object as that object."""
    if isinstance(value, bytes):
        return blob_text(value)
    if type(value) is list:
        return f"[{', '.join(map(_inner, value[:_MOST_ITEMS]))}{', …' * (len(value) > _MOST_ITEMS)}]"
    if type(value) is dict:
        return _fields(value)
    return str(value) if type(value).__module__ in ("builtins", "datetime", "decimal", "uuid") else label_of(value)


def has_objects(value: Any) -> bool:
    """Whether it holds a pickle, or is the fields of an object."""
    if type(value) is dict:
        return CLASS in value or any(map(has_objects, value.values()))
    return any(map(has_objects, value[:_MOST_ITEMS])) if type(value) is list else is_pickle(value)


def _inner(value: Any) -> str:
    return readable(value) if isinstance(value, bytes | list | dict) else repr(value)


def _fields(fields: dict[Any, Any]) -> str:
    if digest := fields.get(DIGEST):
        return f"{_fields({key: item for key, item in fields.items() if key != DIGEST})} #{digest[:6]}"
    if not (name := fields.get(CLASS)):
        return "{" + ", ".join(f"{key!r}: {_inner(item)}" for key, item in fields.items()) + "}"
    own = {key: item for key, item in fields.items() if key != CLASS and item is not None}
    if own.keys() == {"name", "value"}:
        return f"{name}.{own['name']}"
    if own.keys() == {"name"} and name.endswith(("function", "method", "ufunc", "type")):
        return str(own["name"])
    return f"{name}({', '.join(f'{key}={_inner(item)}' for key, item in own.items())})"

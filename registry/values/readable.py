"""The values that a query gives, as text for people."""

from typing import Any

from registry.base.terminal import cut_short
from registry.base.units import show_bytes
from registry.values.data_pickles import HasObjects, load_data
from registry.values.labels import LONGEST, label_of, stored_label
from registry.values.members import CLASS, DIGEST

_MOST_ITEMS = 60
_LARGEST_LOADED = 1 << 20  # bytes of a pickle that is loaded only to be shown


def is_pickle(value: object) -> bool:
    """Whether it begins as ours do."""
    return type(value) is bytes and value.startswith(b"\x80\x05")


def blob_text(data: bytes) -> str:
    """For any BLOB that a query gives. It runs no code."""
    if is_pickle(data):
        label = stored_label(data)
        if label:
            return label
        size = f"a value of {show_bytes(len(data))}"
        try:
            return label_of(load_data(data)) if len(data) <= _LARGEST_LOADED else size
        except HasObjects:
            return size
        except Exception:  # bytes that only begin as a pickle does
            pass
    return cut_short(repr(data[:LONGEST]), LONGEST)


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

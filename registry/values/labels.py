"""Short texts that tell people which object a pickle holds.

A label is made while the object is at hand, and follows its pickle's last opcode, where loaders don't look. So it goes
wherever the bytes go, through any query.
"""

import enum
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from registry.base.terminal import cut_short
from registry.base.units import show_bytes
from registry.values.data_pickles import HasObjects, load_data
from registry.values.fields.members import CLASS, DIGEST, has_parameters, members_of, name_of
from registry.values.identity import python_scalar

LONGEST = 120

_MARK = b"\0label"
_MOST_ITEMS = 40
_BRACKETS: dict[type, tuple[str, str]] = {list: ("[", "]"), tuple: ("(", ")"), set: ("{", "}"), frozenset: ("{", "}")}
_MOST_SHOWN = 60
_LARGEST_LOADED = 1 << 20  # bytes of a pickle that is loaded only to be shown


def with_label(data: bytes, value: Any) -> bytes:
    label = _Labeller(sort_keys=False).text(value).encode(errors="backslashreplace")
    return b"".join([data, label, len(label).to_bytes(2, "little"), _MARK])


def stored_label(data: bytes) -> str | None:
    if not data.endswith(_MARK):
        return None
    end = len(data) - len(_MARK) - 2
    return data[end - int.from_bytes(data[end : end + 2], "little") : end].decode(errors="replace")


def label_of(value: Any) -> str:
    return _Labeller(sort_keys=False).text(value)


def field_label(value: Any) -> tuple[str, bool]:
    """A label that is the same for equal values, and whether it tells all of the value."""
    labeller = _Labeller(sort_keys=True)
    text = labeller.text(value)
    return text.encode(errors="backslashreplace").decode(), labeller.is_whole


class _Labeller:
    """Words are made only as they are needed, so a huge value, or one that contains itself, costs little."""

    def __init__(self, *, sort_keys: bool) -> None:
        self._sort_keys = sort_keys
        self.is_whole = True

    def text(self, value: Any) -> str:
        text = ""
        with suppress(Exception):  # from the object's own code
            for word in self._words(value):
                if len(text := text + word) > LONGEST:
                    break
            else:
                return text
        self.is_whole = False
        return cut_short(text + "…", LONGEST) if text else type(value).__name__

    def _words(self, value: Any) -> Iterator[str]:
        kind = type(value := python_scalar(value))
        if value is None or kind in (bool, int, float, complex):
            yield repr(value)
        elif kind is str or kind is bytes:
            yield repr(value[: LONGEST + 1])
        elif kind is dict:
            items = value.items()
            if self._sort_keys and len(value) <= _MOST_ITEMS:
                items = sorted(items, key=lambda item: label_of(item[0]))
            yield from self._listed("{", (self._pair(key, item) for key, item in items), "}")
        elif kind in (set, frozenset) and not 0 < len(value) <= _MOST_ITEMS:
            self.is_whole &= not value
            yield f"{kind.__name__}({f'{len(value):,} items' if value else ''})"
        elif kind in _BRACKETS:
            opening, closing = _BRACKETS[kind]
            items = value if kind in (list, tuple) else sorted(value, key=label_of)
            closing = ",)" if kind is tuple and len(value) == 1 else closing
            yield from self._listed(opening, map(self._words, items), closing)
        else:
            self.is_whole = False
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[str]:
        name = type(value).__name__
        if isinstance(value, enum.Enum):
            yield f"{name}.{value.name}"
        elif isinstance(value, functools.partial):
            yield from self._call("partial", [value.func, *value.args], value.keywords)
        elif own_name := name_of(value):
            yield own_name
        elif has_parameters(value):
            yield from self._call(name, [], _chosen_parameters(value))
        elif isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
            yield from self._call(name, [dict(value)], {})
        elif not isinstance(value, Mapping) and (members := members_of(value)) is not None:
            yield from self._call(name, [], members)
        elif isinstance(shape := getattr(value, "shape", None), tuple) and shape:
            yield f"{name}({' x '.join(map(str, shape))})"
        elif hasattr(type(value), "__len__") and len(value) > _MOST_ITEMS and not isinstance(value, range):
            yield f"{name}({len(value):,} items)"
        elif value.__class__.__repr__ is object.__repr__:
            state = getattr(value, "__dict__", {})
            yield from self._call(name, [], {key: item for key, item in state.items() if not key.startswith("_")})
        else:
            yield " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)[: 4 * LONGEST]).split())

    def _call(self, name: str, values: list[Any], keywords: Mapping[str, Any]) -> Iterator[str]:
        named = (self._keyword(key, item) for key, item in keywords.items())
        return self._listed(f"{name}(", [*map(self._words, values), *named], ")")

    def _keyword(self, key: str, item: Any) -> Iterator[str]:
        yield f"{key}="
        yield from self._words(item)

    def _pair(self, key: Any, item: Any) -> Iterator[str]:
        yield from self._words(key)
        yield ": "
        yield from self._words(item)

    def _listed(self, opening: str, items: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
        yield opening
        for position, words in enumerate(items):
            if position:
                yield ", "
            yield from words
        yield closing


def _chosen_parameters(estimator: Any) -> dict[str, Any]:
    """Those that differ from their defaults, as scikit-learn prints them."""
    parameters, defaults = members_of(estimator) or {}, _defaults(estimator.__class__)
    return {
        key: item
        for key, item in parameters.items()
        if not defaults or (key in defaults and label_of(item) != defaults[key])
    }


@functools.lru_cache(maxsize=256)
def _defaults(kind: type) -> dict[str, str]:
    """The label of each parameter's default. Empty if the class takes parameters that it does not name."""
    import inspect

    parameters = inspect.signature(kind).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return {}
    return {parameter.name: label_of(parameter.default) for parameter in parameters}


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
        return f"[{', '.join(map(_inner, value[:_MOST_SHOWN]))}{', …' * (len(value) > _MOST_SHOWN)}]"
    if type(value) is dict:
        return _fields(value)
    return str(value) if type(value).__module__ in ("builtins", "datetime", "decimal", "uuid") else label_of(value)


def has_objects(value: Any) -> bool:
    """Whether it holds a pickle, or is the fields of an object."""
    if type(value) is dict:
        return CLASS in value or any(map(has_objects, value.values()))
    return any(map(has_objects, value[:_MOST_SHOWN])) if type(value) is list else is_pickle(value)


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

"""The named members of the kinds of object that SQL can read into."""

import enum
import functools
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from registry.values.names import MOST_FIELDS

CLASS = "__class__"
DIGEST = "__digest__"  # tells apart values that differ, though their fields do not


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """None for an object that has none. This may run the object's own code, and so may raise anything."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return {"name": value.name, "value": value.value}
    if isinstance(value, type):
        return {"name": value.__name__}
    if isinstance(value, functools.partial):
        keywords = {"name_2" if key == "name" else key: item for key, item in value.keywords.items()}
        return {"name": name_of(value.func) or type(value.func).__name__, **keywords}
    if has_parameters(value):
        parameters = value.get_params()
        # scikit-learn lists the parameters of an inner estimator again, as inner__name.
        return {
            key: item
            for key, item in parameters.items()
            if "__" not in key or not has_parameters(parameters.get(key.partition("__")[0]))
        }
    if isinstance(value, Mapping):
        return value
    if kind.__name__ == "Series" and kind.__module__.startswith("pandas"):
        is_labelled = len(value) <= MOST_FIELDS and value.index.is_unique and set(map(type, value.index)) == {str}
        return dict(zip(value.index, value.tolist(), strict=True)) if is_labelled else None
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        return _attributes(value, dataclasses.fields(value))
    if hasattr(kind, "__attrs_attrs__"):
        return _attributes(value, kind.__attrs_attrs__)
    if any(base.__name__ == "BaseModel" and base.__module__.startswith("pydantic") for base in kind.__mro__):
        return {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}
    if isinstance(value, (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace))):
        return vars(value)
    return {"name": name} if (name := name_of(value)) else None


def has_parameters(value: Any) -> bool:
    return callable(getattr(type(value), "get_params", None))


def name_of(value: Any) -> str | None:
    """Of a class or a function of any make."""
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else None


def _attributes(value: Any, fields: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields if hasattr(value, field.name)}

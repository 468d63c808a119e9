"""A script's warning filters, as plain values."""

import builtins
import functools
import warnings
from typing import Any, NamedTuple, cast

from registry.freezing import import_hooks


class _Filter(NamedTuple):
    action: str
    message: Any  # a pattern, text that must match whole, or None
    category: tuple[str, str]  # its module and name
    module: Any
    line: int


class _MatchesByName(type):
    """Of a stand-in for a category, with which a filter needs neither the category's library nor the script."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_name(base) == _name(cls) for base in other.__mro__)


def read(_: object) -> dict[str, Any]:
    return as_values(_filters())


def as_values(live: list[Any]) -> dict[str, Any]:
    filters = [
        (action, message, _name(category), module, line)
        for action, message, categories, module, line in live
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    return {"filters": filters}


def write(_: object, values: dict[str, Any]) -> None:
    filters = [_Filter(*item) for item in values["filters"]]
    warnings.resetwarnings()
    _filters().extend(item._replace(category=_category(*item.category)) for item in filters)
    for module in {item.category[0] for item in filters}:
        if not import_hooks.is_loaded(module):
            import_hooks.when_imported(module, functools.partial(_drop_own_filters, module))


def scripts_own(values: dict[str, Any]) -> list[Any]:
    """Those that libraries seldom add: any that raises, and any that ignores a whole built-in category."""
    return [
        (item.action, item.category, *(getattr(text, "pattern", text) for text in (item.message, item.module)))
        for item in map(_Filter._make, values["filters"])
        if item.action == "error"
        or (item.action == "ignore" and item.category[0] == "builtins" and not item.message and not item.module)
    ]


def _filters() -> list[Any]:
    """From Python 3.14, a `catch_warnings` block may keep its filters in a context."""
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    return cast(list[Any], filters)


def _name(category: type) -> tuple[str, str]:
    return category.__module__, category.__qualname__


def _category(module: str, name: str) -> Any:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)
    return _MatchesByName(name, (Warning,), {"__module__": module, "__qualname__": name})


def _drop_own_filters(module: str) -> None:
    """A library has just put filters for its categories in front. The script's list has them in their right place."""
    _filters()[:] = [
        item
        for item in _filters()
        if isinstance(item[2], _MatchesByName) or getattr(item[2], "__module__", "") != module
    ]

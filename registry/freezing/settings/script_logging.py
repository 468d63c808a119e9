"""A script's logging, as plain values. Its levels and formats hold in a job, but all records go to the job's log."""

import functools
import sys
from typing import Any

from registry.freezing import import_hooks
from registry.freezing.describe import origins

LoggingValues = dict[tuple[str, str], Any]  # by the name of a logger, and of what is set in it

_OWN_CLASS = "has its library's class"  # as astropy's has: made before the import, it would be a plain one
_STYLES = {"PercentStyle": "%", "StrFormatStyle": "{", "StringTemplateStyle": "$"}


class _JobLog:
    """Whatever `sys.stderr` is when a record is written."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def read(logging: Any) -> LoggingValues:
    values: LoggingValues = {("", "disable"): logging.root.manager.disable}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.copy().items()]:
        if not isinstance(logger, logging.Logger):
            continue
        if logger.level or not name:
            values[name, "level"] = logger.level
        if name and type(logger).__module__.partition(".")[0] == name.partition(".")[0]:
            values[name, _OWN_CLASS] = True
        if logger.disabled:
            values[name, "disabled"] = True
        if not logger.propagate:
            values[name, "propagate"] = False
        if handlers := [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]:
            lowest = min(handlers, key=lambda handler: handler.level)
            values[name, "handler"] = lowest.level, _format_of(lowest.formatter, logging)
    return values


def defaults(logging: Any) -> LoggingValues:
    return {("", "disable"): 0, ("", "level"): logging.WARNING}


def write(logging: Any, values: LoggingValues) -> None:
    unmade = {name for name, what in values if what == _OWN_CLASS} - logging.root.manager.loggerDict.keys()
    _set(logging, {key: value for key, value in values.items() if key[0] not in unmade})
    # A library sets up its own logger as it is imported, which in the script came first.
    for library in {name.partition(".")[0] for name, _ in values if name}:
        if not import_hooks.is_loaded(library):
            own = {key: value for key, value in values.items() if key[0].partition(".")[0] == library}
            import_hooks.when_imported(library, functools.partial(_set, logging, own))


def scripts_own(values: LoggingValues) -> LoggingValues:
    def is_of_library(name: str) -> bool:
        module = sys.modules.get(name.partition(".")[0])
        return module is not None and not origins.is_user_module(module)

    return {key: value for key, value in values.items() if not is_of_library(key[0])}


def _format_of(formatter: Any, logging: Any) -> tuple[Any, ...]:
    """The arguments of a plain Formatter. Another kind may use fields that only it knows."""
    if formatter is None:
        return ()
    if type(formatter) is not logging.Formatter or getattr(formatter._style, "_defaults", None):
        return (logging.BASIC_FORMAT,)
    return formatter._fmt, formatter.datefmt, _STYLES[type(formatter._style).__name__], False


def _set(logging: Any, values: LoggingValues) -> None:
    for (name, what), value in values.items():
        logger = logging.getLogger(name)
        if what == "disable":
            logging.disable(value)
        elif what == "level":
            logger.setLevel(value)
        elif what == "handler":
            _log_to_job(logging, logger, *value)
        elif what != _OWN_CLASS:
            setattr(logger, what, value)


def _log_to_job(logging: Any, logger: Any, level: int, format_: tuple[Any, ...]) -> None:
    logger.handlers = [old for old in logger.handlers if not isinstance(getattr(old, "stream", None), _JobLog)]
    if any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in logger.handlers):
        return  # importing a module has made one
    handler = logging.StreamHandler(_JobLog())
    handler.setLevel(level)
    handler.setFormatter(_formatter(logging, format_))
    logger.addHandler(handler)


def _formatter(logging: Any, format_: tuple[Any, ...]) -> Any:
    formatter = logging.Formatter(*format_)
    try:
        formatter.format(logging.makeLogRecord({"levelno": logging.INFO}))
    except ValueError:  # it has a field that a filter of the script's supplied
        return logging.Formatter(logging.BASIC_FORMAT)
    return formatter

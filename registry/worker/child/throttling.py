"""Telling from an exception that a service has asked us to slow down."""

import time
from contextlib import suppress
from typing import Any

_STATUSES = (429, 503, 529)
_LONGEST_PAUSE = 600.0


def throttle_of(error: BaseException | None, depth: int = 4) -> float | None:
    """None if it is no such thing. Otherwise the seconds of its `Retry-After`, or 0 if it has none."""
    if error is None or not depth:
        return None
    with suppress(Exception):  # an attribute may be a property that raises
        holders = [each for each in (error, getattr(error, "response", None)) if each is not None]
        if any(getattr(each, name, None) in _STATUSES for each in holders for name in _status_names(each)):
            return max(_retry_after(getattr(each, "headers", None)) for each in holders)
    inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return throttle_of(inner, depth - 1)


def _status_names(holder: Any) -> tuple[str, ...]:
    names = ("status_code", "status", "http_status")
    has_any = any(isinstance(getattr(holder, name, None), int) for name in names)
    return names if has_any or isinstance(holder, SystemExit) else ("code",)


def _retry_after(headers: Any) -> float:
    if not (text := headers and (headers.get("Retry-After") or headers.get("retry-after"))):
        return 0.0
    try:
        seconds = float(text)
    except ValueError:
        from email.utils import parsedate_to_datetime

        try:  # from the server's own date, where it gives one, since our clock may be wrong
            now = parsedate_to_datetime(headers["Date"]).timestamp() if headers.get("Date") else time.time()
            seconds = parsedate_to_datetime(text).timestamp() - now
        except ValueError:
            return 0.0
    return min(seconds, _LONGEST_PAUSE) if seconds > 0 else 0.0

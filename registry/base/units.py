"""Counts, durations and sizes, as users write them and as we print them."""

import math
import numbers
import operator
import re
from datetime import timedelta
from typing import Any

Duration = float | timedelta | str

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_TERM = re.compile(rf"{_NUMBER}\s*(ms|sec|min|[smhdw])\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(?:i?b)?|b)")


def to_count(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return operator.index(value)


def to_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}")
    return value


def to_seconds(value: Any, name: str, *, allow_zero: bool = False) -> float:
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _parse_duration(value.strip().lower())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        raise TypeError(f"{name} must be seconds, a timedelta or text such as '90s', not {value!r}")
    if not math.isfinite(seconds):
        raise ValueError(f"{name}={value!r} is no duration: write seconds, or text such as '90s', '2h' or '1-12:00:00'")
    if seconds < 0 or (seconds == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'zero or more' if allow_zero else 'more than zero'}, not {value!r}")
    return seconds


def _parse_duration(text: str) -> float:
    # "1:30" is refused: it is minutes to Slurm and hours to LSF.
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(field or 0) for field in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if text and not _TERM.sub("", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text))
    return math.nan


def to_bytes(value: Any, name: str) -> int:
    """Units are powers of 1024, as they are to every scheduler."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text with a unit, such as '4GB', not {value!r}")
    match = _SIZE.fullmatch(value.strip().lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size <= 0:
        raise ValueError(f"{name}={value!r} is no size: write a number and a unit, such as '500MB' or '4GB'")
    return size


def show_seconds(seconds: float) -> str:
    for unit, length, from_ in (
        ("d", 86400, 172800),
        ("h", 3600, 5400),
        ("min", 60, 90),
        ("s", 1, 1),
        ("ms", 1e-3, 1e-3),
    ):
        if seconds >= from_:
            return f"{_rounded(seconds / length)} {unit}"
    return f"{seconds * 1e6:.3g} µs" if seconds > 0 else "0 s"


def show_bytes(size: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "KB")):
        if size >= 1024**power:
            return f"{_rounded(size / 1024**power)} {unit}"
    return f"{size:.0f} B"


def show_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"

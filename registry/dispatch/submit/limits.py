"""`limits=` and `concurrency=`: checking them, and the defaults that calls which wait bring with them."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from registry.store.format.maps import Map
from registry.store.format.submissions import Limits, Options
from registry.store.storage.files import random_name

_RATE = re.compile(r"\s*([\d_]*\.?\d+(?:e\d+)?)\s*/\s*([a-z]+)\s*")
_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400, "day": 86400}


def to_limits(given: Any, option: str) -> Limits | None:
    """Each call of this starts a new count, unless it is given limits that have one."""
    if isinstance(given, Limits):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f'{option} must be a dict, such as {{"calls": "500/min", "dollars": 50}}, not {given!r}')
    rates, totals = {}, {}
    for name, limit in given.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f'A limit must be named "calls", or as spend() names it, and not {name!r}')
        found = _RATE.fullmatch(limit) if isinstance(limit, str) else None
        if found and found[2] in _SECONDS and float(found[1]) > 0:
            rates[name] = float(found[1]) / _SECONDS[found[2]]
        elif isinstance(limit, numbers.Real) and not isinstance(limit, bool) and 0 < float(limit) < math.inf:
            totals[name] = float(limit)
        else:
            raise ValueError(
                f'The limit on {name} must be a rate, such as "20/s", "500/min" or "1000/h", or a total, which is a '
                f"number above 0. It can't be {limit!r}."
            )
    return Limits(random_name(), rates, totals) if given else None


def check_waiting(map_: Map, options: Options) -> None:
    version = map_.versions[map_.version]
    if version.seed is not None and options.concurrency_for(version) > 1:
        raise ValueError(
            f"seed= can't go with a concurrency above 1 (map {map_.name!r}): calls in flight would draw from each "
            "other's streams. Leave concurrency out and use more workers, or pass a seed as an argument."
        )
    if version.batch and (options.limits or options.concurrency_for(version) > 1):
        raise ValueError(
            f"batch= can't go with concurrency or limits (map {map_.name!r}), which go by single calls. Map it without "
            "batch; to send many rows in one request, make a list of them each job's argument."
        )

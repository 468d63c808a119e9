"""The options of `submit`: how each is checked, and how the command line shows it."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

from registry.base.immutable import immutable
from registry.base.units import to_bytes, to_count, to_flag, to_seconds
from registry.dispatch.submit.limits import to_limits


@immutable
class Option:
    """One that is a field of `store.format.submissions.Options` too reaches the workers, and has its default there."""

    name: str
    check: Callable[[Any, str], Any] = lambda value, name: value
    metavar: str = ""  # a flag has none
    help: str = ""


def _to_factor(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 1 < float(value) < math.inf:
        raise ValueError(f"{name} says how many times slower, so it must be more than 1, not {value!r}")
    return float(value)


def _to_expression(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be an SQL expression over the arguments, such as 'n * n', not {value!r}")
    return value


OPTIONS = (
    Option("chunks", to_count, "N", "Cut the jobs into this many chunks."),
    Option("chunk_size", to_count, "N", "Or into chunks of this many jobs."),
    Option("cost", _to_expression, "SQL", "An expression over the arguments. Chunks get equal total cost."),
    Option("backend"),  # this and `resources` are checked together with the site's settings
    Option(
        "workers",
        partial(to_count, minimum=0),
        "N",
        "How many workers run at once. Running jobs are brought up to that many. 0 leaves them to `batchreg work`.",
    ),
    Option("resources"),
    Option("call_timeout", to_seconds, "DURATION", "The limit for one call."),
    Option("retries", partial(to_count, minimum=0), "N", "Further tries of a call that raised."),
    Option("crash_limit", to_count, "N", "Fail a call that has killed its process this often."),
    Option("max_failures", to_count, "N", "Stop when a worker has seen this many failures."),
    Option("run_once", to_flag, "", "Never start a call again that may have started."),
    Option("recycle_calls", to_count, "N", "Replace the calling process after this many calls."),
    Option("recycle_memory", to_bytes, "SIZE", "Replace it above this much memory."),
    Option("recycle_slowdown", _to_factor, "X", "Replace it when calls get this many times slower."),
    Option(
        "flush_interval",
        partial(to_seconds, allow_zero=True),
        "DURATION",
        "The longest that a result waits to be written.",
    ),
    Option("concurrency", to_count, "N", "Calls in flight in each calling process, for calls that wait."),
    Option("limits", to_limits, "NAME=LIMIT", "A rate, as calls=500/min, or a total, as dollars=50. Repeatable."),
    Option("unattended", to_flag, "", "Leave a steward, which replaces lost workers while nobody waits."),
)

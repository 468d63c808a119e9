"""What each worker asks of its node."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from registry.base.errors import suggest
from registry.base.units import to_bytes, to_count, to_seconds

LADDERS = ("memory", "walltime")
KEYS = ("walltime", "memory", "cpus", "gpus", "processes", "nodes", "queue", "account", "setup", "extra")


def parse_resources(given: Any) -> dict[str, Any]:
    """Check a user's resources. Memory and wall time become ladders, of bytes and of seconds."""
    if not isinstance(given, Mapping):
        raise TypeError(f"resources must be a dict such as {{'memory': '4GB'}}, not {given!r}")
    for key in given:
        if key not in KEYS:
            raise ValueError(f"There is no resource {key!r}. {suggest(str(key), KEYS)}")
    resources = {key: _parse(key, value) for key, value in given.items() if value is not None}
    if resources.get("processes", 1) > 1:
        resources.setdefault("cpus", resources["processes"])
    return resources


def at_levels(resources: Mapping[str, Any], resource_levels: Mapping[str, int]) -> dict[str, Any]:
    """What a backend is asked for: one step of each ladder, and no setup lines."""
    return {
        key: value[resource_levels.get(key, 0)] if key in LADDERS else value
        for key, value in resources.items()
        if key != "setup"
    }


def _parse(key: str, value: Any) -> Any:
    if key in LADDERS:
        steps = value if isinstance(value, list | tuple) else [value]
        ladder = [to_bytes(step, key) if key == "memory" else math.ceil(to_seconds(step, key)) for step in steps]
        if not ladder or ladder != sorted(ladder):
            raise ValueError(f"The ladder for {key} must have steps, from small to large, not {value!r}")
        return ladder
    if key in ("cpus", "gpus", "processes", "nodes"):
        return to_count(value, key, minimum=0 if key == "gpus" else 1)
    texts = value if isinstance(value, list | tuple) and key in ("setup", "extra") else [value]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{key} must be text, not {value!r}")
    if key == "setup":
        return list(texts)
    if not all(text.isprintable() and text.strip() for text in texts):
        raise ValueError(f"{key} must be one line of text, not {value!r}")
    if key == "extra":
        for text in texts:
            try:
                shlex.split(text)
            except ValueError as error:
                raise ValueError(f"extra has a flag that can't be read, {text!r}: {error}") from None
        return list(texts)
    return value

"""Which files a state, or a commit, refers to."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from registry.store.objects import object_path


def paths_in(value: Any) -> Iterator[str]:
    """Every file reference has a `path` and a `crc32`, and every list of objects is named `objects`."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        if "crc32" in value and "path" in value:
            yield value["path"]
            return
        for key, item in value.items():
            if key == "objects" and isinstance(item, list | tuple):
                yield from map(object_path, item)
            elif key not in ("backend", "columns"):  # these hold the user's words
                yield from paths_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from paths_in(item)

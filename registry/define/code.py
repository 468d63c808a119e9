"""Freezes a function, with all that it needs, for workers that start later."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from registry.store.objects import Objects
from registry.values.fingerprint import fingerprint
from registry.values.pickles import dumps


@dataclass(frozen=True)
class FrozenCode:
    parts: dict[str, str]
    stamp: str
    _bundle: bytes
    _setting: dict[str, Any]

    def store(self, objects: Objects) -> dict[str, Any]:
        name = objects.put(self._bundle)
        return {"objects": [name], "bundle": name, **self._setting}


def freeze(fn: Callable[..., Any], const: Mapping[str, Any]) -> FrozenCode:
    parts = {"function": fingerprint(fn).hex()} | {f"const {k}": fingerprint(v).hex() for k, v in const.items()}
    setting = {
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "folder": os.getcwd(),
        "path": [os.path.abspath(entry) for entry in sys.path],
    }
    return FrozenCode(parts, fingerprint(repr(setting)).hex(), dumps((fn, dict(const))), setting)

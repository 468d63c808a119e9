"""The kind of storage that a path or URL stands for."""

import os
from collections.abc import Mapping
from typing import Any

from registry.store.storage.files import Files
from registry.store.storage.posix import PosixFiles


def open_files(location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> Files:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"A registry is at a path or a URL, not at {location!r}")
    text = os.fsdecode(location).removeprefix("file://")
    if not text:
        raise ValueError("The path of a registry can't be empty; for this folder write '.'")
    if "://" not in text:
        return PosixFiles(text)
    from registry.store.storage.remote import RemoteFiles

    return RemoteFiles(text, storage_options or {})

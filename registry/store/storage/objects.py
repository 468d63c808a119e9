"""Content that is stored once, under its hash: frozen code, const and very large values."""

import hashlib
import mmap
from contextlib import suppress

from registry.base.errors import damaged
from registry.store.storage.files import Bytes, Files


def object_path(name: str) -> str:
    return f"objects/{name}"


class Objects:
    def __init__(self, files: Files) -> None:
        self.files = files

    def put(self, data: Bytes) -> str:
        name = hashlib.sha256(data).hexdigest()
        # Written again even if it is there: that mends a damaged one, and tells `clean` that it is in use.
        self.files.replace(object_path(name), data)
        return name

    def get(self, name: str) -> memoryview:
        """The caller's own. On a file system it is mapped, so a node's processes share each page until one writes."""
        path = object_path(name)

        def load() -> memoryview:
            with self.files.open(path) as file:
                if self.files.folder and file.seek(0, 2) >= 1 << 20:
                    for access in (mmap.ACCESS_COPY, mmap.ACCESS_READ):  # the first is refused past the size of memory
                        with suppress(OSError):
                            return memoryview(mmap.mmap(file.fileno(), 0, access=access))
                file.seek(0)
                return memoryview(bytearray(file.read()))

        with self.files.needed(path):
            data = self.files.retrying("read", path, load)
        if hashlib.sha256(data).hexdigest() != name:
            raise damaged(self.files.where(path), "does not match its checksum")
        return data

"""Content that is stored once, under its hash: frozen code, const and very large values."""

import hashlib
import mmap
import os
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
        path = object_path(name)
        if not self.files.folder:
            self.files.replace(path, data)  # also if it is there, which tells `clean` that it is in use
        elif not self._is_kept(name) and not self.files.create(path, data) and not self._is_kept(name):
            self.files.replace(path, data)  # only a damaged one: on NFS, replacing a mapped file kills its readers
        return name

    def _is_kept(self, name: str) -> bool:
        """Whether it is there and sound. Its new time tells `clean` that it is in use."""
        path, digest = object_path(name), hashlib.sha256()
        try:
            with suppress(PermissionError):  # another user's
                os.utime(self.files.where(path))
            for block in self.files.blocks(path):
                digest.update(block)
        except OSError:
            return False
        return digest.hexdigest() == name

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

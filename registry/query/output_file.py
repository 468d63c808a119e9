"""A file of the user's that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from registry.base.errors import StorageError
from registry.store.storage.files import random_name


class OutputFile:
    """Checked when it is made, so that a mistyped path is not found after hours of waiting."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"Give the path of a file to write, not {path!r}")
        self.name = os.fsdecode(path)
        if "://" in self.name:
            raise ValueError(f"{self.name} is a URL. Write to a local file, and upload that.")
        self._path = os.path.realpath(os.path.expanduser(self.name))  # a link stays a link
        self._folder = os.path.dirname(self._path)
        if self.name.endswith("/") or (os.path.exists(self._path) and not os.path.isfile(self._path)):
            raise ValueError(f"{self.name!r} is a folder or a device. Give the path of a file.")
        if not os.path.isdir(self._folder):
            raise ValueError(f"Can't write {self.name}: there is no folder {self._folder}. Create it first.")
        if not os.access(self._folder, os.W_OK):
            raise StorageError(f"Can't write {self.name}: you may not write in {self._folder}. Choose another folder.")

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        draft = os.path.join(self._folder, f".batchreg-{random_name()}.tmp")
        try:
            with open(draft, "xb") as file:
                with suppress(OSError):  # what was private stays so
                    os.fchmod(file.fileno(), os.stat(self._path).st_mode & 0o777)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, self._path)
        except OSError as error:
            message = (
                f"Could not write {self.name}: {error.strerror or error}. Free some space, or choose another place."
            )
            raise StorageError(message, error.errno) from error
        finally:
            with suppress(OSError):
                os.unlink(draft)

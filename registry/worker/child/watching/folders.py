"""The files that a program finds by itself, in a folder or under a prefix that it is given."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

_MANY_FILES = 200  # more are recorded once for the process, and not with each job
_CROWDED = 10_000  # names

_Looks = dict[bytes, tuple[int, int]]  # the size and time of each file


class ReadFolder(NamedTuple):
    pattern: bytes
    files: list[bytes]
    is_shared: bool


class NamedFolders:
    """If a call changes nothing in one, all its files count as read."""

    def __init__(self, most_files: int) -> None:
        self._most_files = most_files
        self._before: dict[int, dict[bytes, _Looks]] = {}  # by the position of the job
        self._settled: set[bytes] = set()  # those that take output, and the shared ones

    def before(self, position: int, folder: bytes) -> None:
        if folder not in self._settled and folder not in self._before.get(position, ()):
            self._before.setdefault(position, {})[folder] = self._looks(folder)

    def positions(self) -> list[int]:
        return list(self._before)

    def only_read(self, position: int) -> list[ReadFolder]:
        """Once that job's call has ended."""
        read = []
        for folder, before in self._before.pop(position, {}).items():
            is_written, is_shared = self._looks(folder) != before, len(before) > _MANY_FILES
            if is_written or is_shared:
                self._settled.add(folder)
            if before and not is_written:
                read.append(ReadFolder(_pattern(folder), list(before), is_shared))
        return read

    def _looks(self, folder: bytes) -> _Looks:
        # One more than are watched, so that the call gets its warning.
        return dict(islice(_files_in(folder), self._most_files + 1))


class Prefixes:
    """`out/s2` stands for `out/s2.bam` and `out/s2_1.txt`."""

    def __init__(self) -> None:
        self._given: dict[int, dict[bytes, set[bytes]]] = {}  # by the job's position: what each stood for at first
        self._crowded: set[bytes] = set()  # folders that are too large to list for each call

    def before(self, position: int, prefix: bytes) -> set[bytes]:
        """The files that are there already."""
        given = self._given.setdefault(position, {})
        return set() if prefix in given else given.setdefault(prefix, self._files(prefix))

    def positions(self) -> list[int]:
        return list(self._given)

    def made(self, position: int) -> list[bytes]:
        """Once that job's call has ended: the files that are new."""
        given = self._given.pop(position, {})
        return [path for prefix, before in given.items() for path in self._files(prefix) - before]

    def _files(self, prefix: bytes) -> set[bytes]:
        folder, start = os.path.split(prefix)
        try:
            names = [] if folder in self._crowded else os.listdir(folder)
        except OSError:
            return set()
        if len(names) > _CROWDED:
            self._crowded.add(folder)
        starts = start + b".", start + b"_"
        return {os.path.join(folder, name) for name in names if name.startswith(starts)}


def _pattern(folder: bytes) -> bytes:
    return os.path.join(glob.escape(folder), b"**", b"*")


def _files_in(folder: bytes) -> Iterator[tuple[bytes, tuple[int, int]]]:
    for path in glob.iglob(_pattern(folder), recursive=True):
        with suppress(OSError):
            if b"__pycache__" not in path and os.path.isfile(path):
                facts = os.stat(path)
                yield path, (facts.st_size, facts.st_mtime_ns)

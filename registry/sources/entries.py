"""An entry says how a call used one file, folder or variable, and what that held. docs/format.md specifies it."""

import glob
import hashlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

READ, WRITTEN, APPENDED, DELETED, LISTED, VARIABLE = b"r", b"w", b"a", b"x", b"g", b"v"

# The columns of outcome records. The first lists a job's own entries. Each of the others holds a `share` of a list
# that its process keeps: of what was loaded for all later calls, and of what earlier calls read and may have cached.
OWN, LOADED, CACHED = "job_sources", "job_loaded", "job_cached"
SHARES = (LOADED, CACHED)

LARGEST_DIGESTED = 256 << 20


class Entry(NamedTuple):
    kind: bytes
    path: bytes  # relative if it is in the project; a pattern for a listing; a variable's name
    size: int = 0
    modified: int = 0  # its `trusted_time`
    digest: bytes = b""  # in hex; a large file has none
    names: tuple[bytes, ...] = ()  # that a listing found

    def encode(self) -> bytes:
        return b"\0".join([file_entry(self.kind, self.size, self.modified, self.digest, self.path), *self.names])

    @classmethod
    def decode(cls, data: bytes) -> "Entry":
        kind, size, modified, digest, rest = data.split(b" ", 4)
        path, *names = rest.split(b"\0")
        return cls(kind, path, int(size), int(modified), digest, tuple(names))


def file_entry(kind: bytes, size: int, modified: int, digest: bytes, path: bytes) -> bytes:
    return b"%s %d %d %s %s" % (kind, size, modified, digest, path)


def file_digest(path: bytes, size: int) -> bytes:
    if size > LARGEST_DIGESTED:
        return b""
    descriptor = os.open(path, os.O_RDONLY)  # a file object would double the time that a small file takes
    try:
        block = os.read(descriptor, min(size + 1, 1 << 20))
        digest = hashlib.sha256(block)
        if len(block) != size:
            while block := os.read(descriptor, 1 << 20):
                digest.update(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest()[:32].encode()


def both_times(facts: os.stat_result) -> int:
    """Differs after any edit. `cp -p` and `mv` can keep the time of a file's content, but not that of its status."""
    return facts.st_mtime_ns + facts.st_ctime_ns


def latest_time(facts: os.stat_result) -> int:
    return max(facts.st_mtime_ns, facts.st_ctime_ns)


def trusted_time(facts: os.stat_result) -> int:
    """While this and its size stay the same, a file is not read again. 0 if it might not show the next edit."""
    if facts.st_size > LARGEST_DIGESTED:  # with no digest to go by, a `chmod` would count as an edit
        return facts.st_mtime_ns
    latest = latest_time(facts)
    is_coarse = not latest % 10**9  # whole seconds
    return 0 if is_coarse and abs(time.time() - latest / 1e9) < 2 else both_times(facts)


def matching(pattern: bytes, folder: bytes) -> list[bytes]:
    """As paths like the pattern. Hidden files and Python's caches come and go, and are left out."""
    found = map(os.path.normpath, glob.iglob(pattern, root_dir=folder, recursive=True))
    return sorted(name for name in found if b"__pycache__" not in name)


def share(list_id: int, length: int) -> int:
    """Stands for the first entries of a process's list."""
    return list_id << 32 | length


class Stretch(NamedTuple):
    """Consecutive entries of a process's list. It is stored as an object."""

    list_id: int
    start: int
    entries: Sequence[bytes]

    def encode(self) -> bytes:
        return json.dumps([self.list_id, self.start, [entry.decode("latin-1") for entry in self.entries]]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Stretch":
        list_id, start, texts = json.loads(data)
        return cls(list_id, start, [text.encode("latin-1") for text in texts])


def with_folders(paths: Iterable[bytes]) -> Iterable[bytes]:
    """Each path, and the folders that lead to it."""
    for path in paths:
        while path not in (b"", b"/", b"//"):
            yield path
            path = os.path.dirname(path)

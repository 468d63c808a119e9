"""What the files are like that tracked arguments name: their sizes, times and contents."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from registry.base.clocks import await_file_tick
from registry.sources.entries import both_times, latest_time
from registry.store.storage.files import side_by_side

_AT_ONCE = 16  # paths for each turn of a thread


# A file's name within the tracked folder (empty if the path is the file), size, `both_times`, and digest.
# A plain tuple, since making 100,000 named ones takes as long as their stats.
FileFacts = tuple[bytes, int, int, bytes]
Found = tuple[FileFacts, ...]  # what one tracked path holds
_EMPTY_FOLDER = ((b".", 0, 0, b""),)


def find_changes(paths: Sequence[bytes], before: Mapping[bytes, Found], folder: bytes) -> dict[bytes, Found]:
    """What each path holds now, for those where that is not as `before` has it. Only those files are read."""

    def place(path: bytes) -> bytes:
        return os.path.join(folder, path) if folder else path

    def look_at(some: Sequence[bytes]) -> list[tuple[bytes, os.stat_result]]:
        touched = []
        for path in some:
            facts, known = os.stat(place(path)), before.get(path, ())
            if len(known) != 1 or known[0][:3] != (b"", facts.st_size, both_times(facts)):
                touched.append((path, facts))
        return touched

    def examine(entry: tuple[bytes, os.stat_result]) -> tuple[bytes, Found]:
        path, facts = entry
        return path, _examine(place(path), facts, seen_at, before.get(path, ()))

    try:
        turns = (paths[start : start + _AT_ONCE] for start in range(0, len(paths), _AT_ONCE))
        touched = list(chain.from_iterable(side_by_side(look_at, turns)))
        seen_at = time.monotonic()
        return {path: found for path, found in side_by_side(examine, touched) if found != before.get(path, ())}
    except OSError as error:
        raise type(error)(
            f"The tracked file {os.fsdecode(error.filename or '')!r} can't be read from {os.getcwd()}: "
            f"{error.strerror}. Put it there, or leave its rows out."
        ) from None


def first_difference(path: bytes, old: Found, new: Found) -> bytes | None:
    """A file under this path that was added, removed or given other content."""
    differing = {(name, digest) for name, _, _, digest in old} ^ {(name, digest) for name, _, _, digest in new}
    if not differing:
        return None
    name = min((name for name, _ in differing if name not in (b"", b".")), default=b"")
    return os.path.join(path, name) if name else path


def _examine(path: bytes, facts: os.stat_result, seen_at: float, known: Found) -> Found:
    entries = list(_files_in(path, b"", facts, ()))
    if stat.S_ISDIR(facts.st_mode):
        seen_at = time.monotonic()
    digests = {each[:3]: each[3] for each in known}

    def examine(entry: tuple[bytes, os.stat_result]) -> FileFacts:
        name, facts = entry
        key = (name, facts.st_size, both_times(facts))
        return (*key, digests.get(key) or _digest(os.path.join(path, name) if name else path, facts, seen_at))

    return tuple(side_by_side(examine, entries)) or _EMPTY_FOLDER


def _files_in(
    root: bytes, name: bytes, facts: os.stat_result, parents: tuple[tuple[int, int], ...]
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Links are followed, as a call would follow them, but not round a circle."""
    if not stat.S_ISDIR(facts.st_mode):
        yield name, facts
    elif (here := (facts.st_dev, facts.st_ino)) not in parents:
        names = [os.path.join(name, each) for each in sorted(os.listdir(os.path.join(root, name)))]
        for each, found in zip(names, side_by_side(lambda each: _stat_inside(root, each), names), strict=True):
            yield from _files_in(root, each, found, (*parents, here))


def _stat_inside(root: bytes, name: bytes) -> os.stat_result:
    try:
        return os.stat(os.path.join(root, name))
    except FileNotFoundError:  # a link to nothing, such as an editor's lock
        return os.lstat(os.path.join(root, name))


def _digest(path: bytes, facts: os.stat_result, seen_at: float) -> bytes:
    if not stat.S_ISREG(facts.st_mode):  # reading a pipe would block, and take its data from the call
        return b"special"
    await_file_tick(latest_time(facts), seen_at)  # or an edit within that tick would leave the time as it is
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]

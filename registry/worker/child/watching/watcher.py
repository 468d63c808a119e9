"""Turns what calls touch into the entries of their jobs.

A file belongs to the jobs that opened it. It also belongs to a later job of this process that may have used it without
opening it: if calls are seen to keep anything, or if that job opened no file at all. What an import read is for all.
"""

import os
import random
import stat
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from registry.base import internals
from registry.base.caches import BoundedCache
from registry.sources import entries, variables
from registry.sources.entries import APPENDED, DELETED, LISTED, READ, VARIABLE, WRITTEN, Entry, Stretch, file_entry
from registry.sources.places import Ignored, Places
from registry.store.format.maps import Version
from registry.worker.child.outcomes import UnsentOutcomes
from registry.worker.child.watching import hooks
from registry.worker.child.watching.folders import NamedFolders, Prefixes
from registry.worker.child.watching.held import PathArguments, lazy_paths, named_paths
from registry.worker.child.watching.hooks import Use
from registry.worker.child.watching.keeping import Keeping
from registry.worker.child.watching.offspring import Offspring

MOST_FILES = 10_000  # of one call
WHOLE_BURST = -1  # in place of a job's position

_LONG_LISTING = 200  # names; a longer one is stored once for the process, and not with each job
_UNSURE = (Use.EITHER, Use.NAMED)
_LATELY = 1000  # of the files read, those that a library may still hold


class _Touch(NamedTuple):
    use: Use
    before: os.stat_result | None = None
    entry: bytes = b""  # if it is settled already


class _SharedList:
    """Entries that jobs have in common. A job's record says only how long the list was."""

    def __init__(self) -> None:
        self._id = random.SystemRandom().getrandbits(31)
        self.entries: list[bytes] = []
        self._known: set[bytes] = set()
        self._needed = self._sent = 0

    def add(self, entry: bytes) -> None:
        if entry not in self._known:
            self._known.add(entry)
            self.entries.append(entry)

    def share(self) -> int:
        self._needed = len(self.entries)
        return entries.share(self._id, self._needed)

    def unsent(self) -> Iterator[Stretch]:
        if self._sent < self._needed:
            start, self._sent = self._sent, self._needed
            yield Stretch(self._id, start, self.entries[start : self._sent])


class Watcher:
    """`position` tells whose call is running, or None between calls."""

    def __init__(self, version: Version, registry: str | None) -> None:
        self._version, self._ignored = version, Ignored(version.ignored)
        self._places = Places(version.code["folder"], registry, self._ignored)
        self.position: Callable[[], int | None] = lambda: None
        self._is_loading = True
        self.has_flights = False
        self._unremembered: deque[bytes] = deque()
        self._touched: dict[int, dict[bytes, _Touch]] = {}  # by position, and then by name
        self._ran_at: dict[int, float] = {}  # when each of those calls first started a program
        self._loaded, self._read = _SharedList(), _SharedList()
        self._inputs = BoundedCache[bytes, tuple[tuple[int, int], bytes]](1 << 16)  # how each looked, and its entry
        self._listed_once: set[bytes] = set()
        self._only_named: set[bytes] = set()  # entries of the last calls, for files that none was seen to open
        self._written: set[bytes] = set()
        self._busy: set[int] = set()  # threads in which we are opening files ourselves
        self._path_arguments: PathArguments | None = None
        self._offspring, self._folders = Offspring(), NamedFolders(MOST_FILES)
        self._prefixes = Prefixes()
        hooks.install(self)

    def loaded(self, fn: Any, const: Mapping[str, Any]) -> None:
        """The code has been thawed."""
        self._keeping = Keeping(fn, const)
        for path in named_paths(list(const.values()), 3):
            self.use(path, Use.LOAD)
        for value in self._keeping.values():
            for path in lazy_paths(value):
                hooks.use_all(self, path, Use.READ)
        self._is_loading = False

    def load(self, table: pa.Table, get: Callable[[str], Any]) -> None:
        has_objects = any(name.endswith("-pickle") for name in table.column_names)
        is_all_seen = self._version.code.get("plain") and not has_objects
        self._path_arguments = None if is_all_seen else PathArguments(table, get) or None

    def before_calls(self, start: int, count: int) -> None:
        if self._path_arguments:
            for position, path in self._path_arguments.paths(start, count):
                self._use(position, path, Use.NAMED)

    # What the hooks tell.

    def use(self, path: Any, use: Use) -> None:
        if self._offspring.relay:
            self._offspring.relay.use(path, use)
        elif (position := WHOLE_BURST if self._is_loading else self.position()) is not None:
            self._use(position, path, use)

    def _use(self, position: int, path: Any, use: Use) -> None:
        if (thread := threading.get_ident()) in self._busy or not isinstance(path, str | bytes | os.PathLike):
            return
        self._busy.add(thread)
        try:
            if name := self._places.name_of(os.path.abspath(os.fsencode(path))):
                self._touch(position, name, use)
        except (OSError, ValueError):  # the call will meet that too, if it matters
            pass
        finally:
            self._busy.discard(thread)

    def _touch(self, position: int, name: bytes, use: Use) -> None:
        if use is Use.LOAD or self._is_loading or internals.is_in_an_import():
            is_input = use in (Use.READ, Use.LOAD, Use.EITHER)
            if entry := self._input(name) if is_input else file_entry(APPENDED, 0, 0, b"", name):
                self._loaded.add(entry)
            return
        touched = self._touched.setdefault(position, {})
        earlier = touched.get(name)
        if earlier is None and len(touched) >= MOST_FILES:
            warnings.warn(
                f"This call uses more than {MOST_FILES:,} files, and the rest are not watched for changes. "
                "Name their folder in track=.",
                stacklevel=1,
            )
        elif use is Use.READ:
            if earlier is None or (earlier.use in _UNSURE and _looks(earlier.before) == _looks(self._stat(name))):
                touched[name] = _Touch(use, None, entry := self._input(name))
                if self.has_flights:
                    self._unremembered.append(entry)
        elif earlier is None or earlier.use is Use.READ:
            touched[name] = _Touch(use, self._stat(name))
        elif earlier.use in _UNSURE and use is not Use.NAMED:
            touched[name] = earlier._replace(use=use)

    def listed(self, pattern: bytes) -> None:
        if self._offspring.relay:
            self._offspring.relay.listed(pattern)
        elif (position := WHOLE_BURST if self._is_loading else self.position()) is not None:
            self._list(position, pattern)

    def _list(self, position: int, pattern: bytes) -> None:
        if threading.get_ident() in self._busy:
            return
        with self._unheard(), suppress(OSError, ValueError):
            name = self._places.name_of(os.path.abspath(pattern))
            if not name or name in self._listed_once or b"\0" + name in self._touched.get(position, ()):
                return
            found = entries.matching(name, self._places.project)
            entry = Entry(LISTED, name, names=tuple(filter(self._is_source, found))).encode()
            if self._is_loading or len(found) > _LONG_LISTING or internals.is_in_an_import():
                self._listed_once.add(name)
                self._loaded.add(entry)
            else:
                self._touched.setdefault(position, {})[b"\0" + name] = _Touch(Use.READ, None, entry)

    def ran(self, words: Any, folder: Any) -> None:
        from registry.worker.child.watching.words import hear_program

        if (position := self.position()) is not None:
            self._ran_at.setdefault(position, time.time() - 0.01)  # files get their times from a coarser clock
        with suppress(OSError, TypeError, ValueError):
            hints = hear_program(self, words, folder)
            if position is not None:
                self._follow(position, hints.folders, hints.prefixes)

    def _follow(self, position: int, folders: list[str], prefixes: list[str]) -> None:
        with self._unheard():
            for path in (os.path.abspath(os.fsencode(each)) + b"/" for each in folders):
                if self._places.name_of(path):
                    self._folders.before(position, path)
            paths = filter(self._places.name_of, (os.path.abspath(os.fsencode(each)) for each in prefixes))
            found = [each for path in paths for each in self._prefixes.before(position, path)]
        for path in found:
            self._use(position, path, Use.EITHER)

    def read_variable(self, name: str) -> None:
        is_known = variables.LABEL + name in (self._version.sources or ())
        if not is_known and variables.is_source(name) and not self._ignored.has_variable(name):
            self._loaded.add(Entry(VARIABLE, os.fsencode(name), digest=variables.digest_now(name).encode()).encode())

    # What becomes of it.

    def note(self, unsent: UnsentOutcomes, first: int, start: int, jobs: int) -> None:
        """The calls for `jobs` jobs from position `start` have ended. Their outcomes are those from `first` on."""
        self._hear_offspring()
        for position in (*self._folders.positions(), *self._prefixes.positions()):
            self._hear_folders(position)
        if self._touched:
            with self._unheard():
                common = self._settled(WHOLE_BURST)
                own = {at: self._settled(at) for at in list(self._touched) if at < start + max(1, jobs)}
            self._touched.clear()
            self._note_own(unsent, first, start, jobs, common, own)
        elif self._read.entries and jobs:
            unsent.note(entries.CACHED, first, jobs, self._read.share())
        if self._loaded.entries and jobs:
            unsent.note(entries.LOADED, first, jobs, self._loaded.share())
        unsent.stretches += (*self._loaded.unsent(), *self._read.unsent())

    def note_one(self, unsent: UnsentOutcomes, first: int, position: int) -> None:
        """As `note`, for a call that has ended while others go on."""
        self._hear_offspring()
        self._hear_folders(position)
        if self._touched:
            with self._unheard():
                own, unowned = self._settled(position), self._settled(WHOLE_BURST)
                # What a call in flight has read, it may have cached already.
                while self._unremembered:
                    self._remember([self._unremembered.popleft()])
                self._note_own(unsent, first, position, 1, unowned, {position: own})
        elif self._read.entries:
            unsent.note(entries.CACHED, first, 1, self._read.share())
        if self._loaded.entries:
            unsent.note(entries.LOADED, first, 1, self._loaded.share())
        unsent.stretches += (*self._loaded.unsent(), *self._read.unsent())

    def _note_own(
        self,
        unsent: UnsentOutcomes,
        first: int,
        start: int,
        jobs: int,
        common: list[bytes],
        own: dict[int, list[bytes]],
    ) -> None:
        keeps = (
            bool(self._read.entries or jobs > 1 or self._only_named)
            and any([common, *own.values()])
            and self._keeping.look()
        )
        bounds = sorted({start, start + jobs, *(edge for at in own for edge in (at, at + 1) if edge < start + jobs)})
        for at, end in pairwise(bounds):
            used = (*common, *own.get(at, ()))
            if self._read.entries and (keeps or not any(entry[:1] == READ for entry in used)):
                unsent.note(entries.CACHED, first + at - start, end - at, self._read.share())
            if used:
                unsent.note(entries.OWN, first + at - start, end - at, used, sum(map(len, used)))
                self._remember(used if keeps else (entry for entry in used if entry not in self._only_named))
        self._only_named.clear()
        if not jobs:  # the calls count for nothing, but may have filled a cache
            self._remember([*common, *(entry for each in own.values() for entry in each)])

    def _remember(self, used: Iterable[bytes]) -> None:
        for entry in used:
            if entry[:1] in (READ, LISTED):
                self._read.add(entry)

    def _settled(self, position: int) -> list[bytes]:
        ran_at, settled = self._ran_at.pop(position, None), []
        for name, touch in list(self._touched.pop(position, {}).items()):
            with suppress(OSError):
                if entry := touch.entry if touch.use is Use.READ else self._afterwards(name, touch):
                    settled.append(self._as_made(name, entry, ran_at) if ran_at else entry)
        return settled

    def _as_made(self, name: bytes, entry: bytes, ran_at: float) -> bytes:
        """What a call reads of a file that is younger than its program is that program's output."""
        facts = self._stat(name) if entry[:1] == READ else None
        is_young = facts and ran_at <= facts.st_mtime <= time.time()
        return WRITTEN + entry[1:] if is_young and entry == self._input(name) else entry

    def _afterwards(self, name: bytes, touch: _Touch) -> bytes:
        facts = self._stat(name)
        if facts is None:
            return file_entry(DELETED, 0, 0, b"", name) if touch.before else b""
        if touch.use in _UNSURE and _looks(facts) == _looks(touch.before):
            entry = self._input(name)
            if touch.use is Use.NAMED:
                self._only_named.add(entry)
            return entry
        self._written.add(name)
        path = self._path(name)
        if touch.use is Use.APPEND or _is_still_open(path):
            return file_entry(APPENDED, 0, 0, b"", name)
        digest = entries.file_digest(path, facts.st_size)
        return file_entry(WRITTEN, facts.st_size, entries.trusted_time(facts), digest, name)

    def _input(self, name: bytes) -> bytes:
        if (facts := self._stat(name)) is None:
            return b""
        looks, known = (facts.st_size, entries.trusted_time(facts)), self._inputs.get(name)
        if known is None or known[0] != looks or not looks[1]:
            digest = entries.file_digest(self._path(name), facts.st_size)
            known = self._inputs[name] = looks, file_entry(READ, *looks, digest, name)
        return known[1]

    def is_stale(self) -> bool:
        """Whether this process may hold something of a file or folder that has changed since."""
        read = self._read.entries if self._read.entries and self._keeping.look() else self._read.entries[-_LATELY:]
        with self._unheard():
            return not all(map(self._still_holds, map(Entry.decode, (*self._loaded.entries, *read))))

    def _still_holds(self, entry: Entry) -> bool:
        if entry.kind == LISTED:
            names = filter(self._is_source, entries.matching(entry.path, self._places.project))
            return set(names).symmetric_difference(entry.names) <= set(entries.with_folders(self._written))
        if entry.kind != READ or entry.path in self._written:
            return True
        with suppress(OSError):
            now = Entry.decode(self._input(entry.path) or entry.encode())
            return now.digest == entry.digest if entry.digest else now == entry
        return False

    def _is_source(self, name: bytes) -> bool:
        return self._places.name_of(self._path(name) + b"/") is not None

    def _path(self, name: bytes) -> bytes:
        return name if name[:1] == b"/" else b"%s/%s" % (self._places.project, name)

    def _stat(self, name: bytes) -> os.stat_result | None:
        """Of a regular file."""
        try:
            facts = os.stat(self._path(name))
        except OSError:
            return None
        return facts if stat.S_ISREG(facts.st_mode) else None

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        self._busy.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._busy.discard(thread)

    def _hear_offspring(self) -> None:
        """A pool of processes may serve later calls too."""
        for use, path in self._offspring.heard():
            if use:
                self._use(WHOLE_BURST, path, use)
            else:
                self._list(WHOLE_BURST, path)

    def _hear_folders(self, position: int) -> None:
        with self._unheard():
            read, made = self._folders.only_read(position), self._prefixes.made(position)
        for path in made:
            self._use(position, path, Use.WRITE)
        for folder in read:
            self._list(position, folder.pattern)
            for path in folder.files:
                self._use(position, path, Use.LOAD if folder.is_shared else Use.READ)


def _looks(facts: os.stat_result | None) -> tuple[int, ...]:
    return (facts.st_ino, facts.st_size, facts.st_mtime_ns) if facts else ()


def _is_still_open(path: bytes) -> bool:
    """For writing, so that later calls add to it."""
    with suppress(OSError):
        for link in os.scandir(b"/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(link.path) == path and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    return True
    return False

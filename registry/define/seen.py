"""Compares what calls recorded of files, folders and variables with what is there now.

An unchanged file costs one `stat`. Only for the others are contents read, and the writes of all jobs looked at.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.caches import BoundedCache
from registry.base.units import show_count
from registry.define.change import Change
from registry.define.tracking import read_index, write_index
from registry.inputs.input_files import Found
from registry.sources import entries, variables
from registry.sources.entries import APPENDED, DELETED, LISTED, READ, VARIABLE, WRITTEN, Entry, Stretch
from registry.sources.places import Ignored, Places
from registry.store.format.ids import IdSet
from registry.store.format.maps import Map
from registry.store.format.records import read_records
from registry.store.format.result_files import ResultFile
from registry.store.snapshot import Snapshot
from registry.store.stage_states import with_above
from registry.store.storage.files import FileRef, side_by_side
from registry.store.store import Store
from registry.values import arrays

_AT_ONCE = 32  # entries for each turn of a thread
_FEW = 64
_GONE = b"gone"

# A map that grows in rounds has many small files, and is checked in each round.
_few_entries = BoundedCache[tuple[str, str, IdSet], list[bytes]](1 << 14)
_stretches = BoundedCache[str, Stretch](1 << 12)


@dataclass
class _Writes:
    """What the jobs of some maps did to one path."""

    jobs: set[int] = field(default_factory=set)  # two of those that wrote it, among the rows that count
    left: set[bytes] = field(default_factory=set)  # the contents that they left, or that they deleted it
    is_appended: bool = False


class _Verdict(NamedTuple):
    kind: bytes
    is_forced: bool
    is_known: bool


class SeenFiles:
    def __init__(self, store: Store, snapshot: Snapshot, map_: Map, mapped: IdSet, folder: str = "") -> None:
        self._store, self._snapshot, self._map, self._mapped = store, snapshot, map_, mapped
        self._ignored = Ignored(map_.versions[map_.version].ignored)
        self._folder = os.fsencode(folder or os.getcwd())
        self._prefix = b"" if self._folder == os.getcwdb() else os.path.join(self._folder, b"")
        self._found: dict[bytes, Found] = {}

    def changes(
        self, result_files: Sequence[ResultFile], *, are_set_aside: bool = False, outputs: bool = True
    ) -> list[Change]:
        stretches = [self._stretch(name) for name in dict.fromkeys(n for each in result_files for n in each.stretches)]
        shared = set(self._suspects(list({entry for stretch in stretches for entry in stretch.entries})))
        own: set[bytes] = set()
        few: set[bytes] = set()
        for distinct in (each for result_file in result_files for each in self._own_entries(result_file)):
            if len(distinct) <= _FEW:  # many files may have the same
                few.update(distinct)
            else:
                own.update(self._suspects(distinct))
        own.update(self._suspects(list(few)))
        if not own and not shared:
            return []
        judge = _Judge(self, list(map(Entry.decode, own | shared)), result_files if are_set_aside else None)
        groups: dict[_Verdict, tuple[list[bytes], list[bytes]]] = {}
        for is_shared, suspects in enumerate((own, shared)):
            for data in sorted(suspects):
                if verdict := judge.verdict(Entry.decode(data), is_shared=bool(is_shared)):
                    groups.setdefault(verdict, ([], []))[is_shared].append(data)
        changes = []
        for verdict, (of_jobs, of_lists) in groups.items():
            jobs = self._having(result_files, of_jobs) | self._sharing(result_files, stretches, set(of_lists))
            if verdict.kind == WRITTEN and not are_set_aside:
                jobs &= self._mapped if outputs else IdSet()
            if jobs:
                changes.append(Change(self._in_words([*of_jobs, *of_lists]), jobs, *verdict[1:]))
        return changes

    def is_made_above(self, path: bytes) -> bool:
        """Whether a file is as a job above this stage left it."""
        name = self.places.name_of(os.path.normpath(os.path.join(self._folder, path))) or path
        return name in self.written_above and self.content(name) in self.written_above[name].left

    def new_index(self) -> FileRef | None:
        """Of the contents that had to be read, so that the next `map` need not, and knows what was kept through."""
        if all(self.index.get(path) == found for path, found in self._found.items()):
            return None
        return write_index(self._store.files, self._map, self.index | self._found)

    def present_state(self, result_files: Sequence[ResultFile]) -> dict[tuple[str, str], bool]:
        """For `info`: whether each file, folder and variable that these results used is still the same."""
        stretches = (self._stretch(name) for name in {n for each in result_files for n in each.stretches})
        own = (entry for each in result_files for distinct in self._own_entries(each) for entry in distinct)
        used = list({*own, *(entry for stretch in stretches for entry in stretch.entries)})
        suspects = list(map(Entry.decode, self._suspects(used)))
        judge = _Judge(self, suspects, None)
        differing = {(each.kind, each.path) for each in suspects if judge.verdict(each, is_shared=False)}
        return {
            (_NOUNS[each.kind], os.fsdecode(each.path)): (each.kind, each.path) not in differing
            for each in map(Entry.decode, sorted(used))
            if each.kind in (READ, WRITTEN, LISTED, VARIABLE)
        }

    @cached_property
    def index(self) -> dict[bytes, Found]:
        return read_index(self._store.files, self._map.seen) if self._map.seen else {}

    @cached_property
    def places(self) -> Places:
        return Places(os.fsdecode(self._folder), self._store.files.folder, self._ignored)

    @cached_property
    def tracked(self) -> set[bytes]:
        index = read_index(self._store.files, self._map.tracked.index) if self._map.tracked else {}
        paths = (os.path.join(self._folder, path, name) for path, found in index.items() for name, *_ in found)
        return {self.places.name_of(os.path.normpath(path)) or path for path in paths}

    def content(self, path: bytes) -> bytes:
        """A digest; of a large file, its size and time."""
        if path not in self._found:
            self._found[path] = ((b"", -1, -1, _GONE),)
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                facts = os.stat(where := self._where(path))
                looks = b"", facts.st_size, entries.trusted_time(facts)
                known = self.index.get(path, self._found[path])[0]
                digest = known[3] if looks[2] and known[:3] == looks else entries.file_digest(where, facts.st_size)
                self._found[path] = ((*looks, digest or b"%d %d" % looks[1:]),)
        return self._found[path][0][3]

    def note(self, key: bytes, digest: bytes) -> None:
        """As `content` does, of a listing or a variable."""
        self._found[key] = ((b"", 0, 0, digest),)

    def listing(self, pattern: bytes) -> set[bytes] | None:
        """None if its folder is gone."""
        fixed = os.path.dirname(pattern[: min(at for at in map((pattern + b"*").find, b"*?[") if at >= 0)])
        if not os.path.isdir(os.path.join(self._folder, fixed)):
            return None
        names = entries.matching(pattern, self._folder)
        return {name for name in names if self.places.name_of(os.path.join(self._folder, name, b""))}

    def own_writes(self, paths: set[bytes], examined: Sequence[ResultFile] | None) -> dict[bytes, _Writes]:
        live = [each for each in self._snapshot.result_files if each.map == self._map.number]
        return self._writes([*live, *(examined or ())], paths)

    def other_writes(self, paths: set[bytes]) -> dict[bytes, _Writes]:
        return self._writes([each for each in self._snapshot.result_files if each.map in self._later_maps], paths)

    @cached_property
    def may_be_writing(self) -> bool:
        """Whether jobs are under way that could explain a changed output, once they have their records."""
        state, pending = self._snapshot.state, self._snapshot.pending
        return any(state.maps[number].jobs & pending for number in (self._map.number, *self._later_maps))

    @cached_property
    def _later_maps(self) -> set[int]:
        """Those whose jobs come after this map's: the stages below it, and maps that were made later."""
        state, name = self._snapshot.state, self._map.name
        above = with_above(state, [name])
        later = {number for number, each in state.maps.items() if number > self._map.number and each.name not in above}
        later |= {state.map_named(each).number for each in state.stages if name in with_above(state, [each])[:-1]}
        return later

    def old_writes(self, paths: set[bytes]) -> dict[bytes, _Writes]:
        shelves = (shelf for shelf in self._snapshot.state.shelves if shelf.map >= self._map.number)
        return self._writes([each for shelf in shelves for each in shelf.result_files], paths)

    @cached_property
    def written_above(self) -> dict[bytes, _Writes]:
        state = self._snapshot.state
        above = {map_.number for name in with_above(state, [self._map.name])[:-1] if (map_ := state.find_map(name))}
        return self._writes([each for each in self._snapshot.result_files if each.map in above], None)

    def _writes(self, result_files: Sequence[ResultFile], paths: set[bytes] | None) -> dict[bytes, _Writes]:
        """Of these paths, or of all. A folder counts as written if a file in it was."""
        found: dict[bytes, _Writes] = {}
        for job_id, data in self._all_writes(result_files):
            entry = Entry.decode(data)
            for path in entries.with_folders([entry.path]):
                if paths is None or path in paths:
                    writes = found.setdefault(path, _Writes())
                    writes.is_appended |= entry.kind == APPENDED
                    writes.left.add(_GONE if entry.kind == DELETED else _content_of(entry))
                    if len(writes.jobs) < 2 and job_id in self._mapped:
                        writes.jobs.add(job_id)
        return found

    def _all_writes(self, result_files: Sequence[ResultFile]) -> Iterator[tuple[int, bytes]]:
        for name in {name for each in result_files for name in each.stretches}:
            yield from ((-1, entry) for entry in self._stretch(name).entries if entry[:1] == APPENDED)
        for ids, own in self._records(result_files):
            is_write = pc.is_in(pc.binary_slice(own, 0, 1), arrays.binaries([WRITTEN, APPENDED, DELETED]))
            yield from zip(ids.filter(is_write).to_pylist(), own.filter(is_write).to_pylist(), strict=True)

    def _records(self, result_files: Iterable[ResultFile]) -> Iterator[tuple[pa.Array, pa.Array]]:
        """The done jobs' own entries, each beside its job."""
        for result_file in (each for each in result_files if entries.OWN in each.columns):
            for table in read_records(self._store.files, result_file, result_file.done, ["job_id", entries.OWN]):
                if entries.OWN in table.column_names:
                    lists = arrays.whole(table[entries.OWN])
                    yield arrays.whole(table["job_id"]).take(pc.list_parent_indices(lists)), lists.flatten()

    def _own_entries(self, result_file: ResultFile) -> Iterator[list[bytes]]:
        key = self._store.files.url, result_file.file["path"], result_file.done
        if key in _few_entries:
            yield _few_entries[key]
            return
        few: list[bytes] = []
        for _, own in self._records([result_file]):
            yield (distinct := own.unique().to_pylist())
            few += distinct[: _FEW + 1]
        if len(few) <= _FEW:
            _few_entries[key] = few

    def _stretch(self, name: str) -> Stretch:
        stretch = _stretches.get(name) or Stretch.decode(bytes(self._store.objects.get(name)))
        if len(stretch.entries) <= _FEW:
            _stretches[name] = stretch
        return stretch

    def _suspects(self, distinct: list[bytes]) -> Iterator[bytes]:
        """Those that a `stat` does not clear."""
        prefix, stat, both_times = self._prefix, os.stat, entries.both_times

        def look_at(some: list[bytes]) -> list[bytes]:
            suspects = []
            for data in some:
                kind, size, modified, digest, path = data.split(b" ", 4)
                try:
                    facts = stat(os.path.join(prefix, path) if prefix else path)
                    now = both_times(facts) if digest else facts.st_mtime_ns
                    if now == int(modified) and facts.st_size == int(size):
                        continue
                except (OSError, ValueError):
                    pass
                if kind != APPENDED:
                    suspects.append(data)
            return suspects

        turns = (distinct[start : start + _AT_ONCE] for start in range(0, len(distinct), _AT_ONCE))
        found = chain.from_iterable(side_by_side(look_at, turns))
        return (data for data in found if not self._is_ignored(Entry.decode(data)))

    def _is_ignored(self, entry: Entry) -> bool:
        if entry.kind == VARIABLE:
            return self._ignored.has_variable(os.fsdecode(entry.path))
        return self._ignored.has_path(entry.path, self._folder)

    def _where(self, path: bytes) -> bytes:
        """A script that names its files from its own folder may be started from anywhere."""
        earlier = (each.code.get("folder") for each in self._snapshot.state.maps[self._map.number].versions.values())
        is_same_place = any(each.code.get("root") == self._store.files.url for each in self._map.versions.values())
        folders = [self._folder, *(os.fsencode(each) for each in earlier if each and is_same_place)]
        return next(
            filter(os.path.exists, (os.path.join(each, path) for each in folders)), os.path.join(self._folder, path)
        )

    def _having(self, result_files: Sequence[ResultFile], wanted: list[bytes]) -> IdSet:
        chosen = arrays.binaries(wanted)
        records = self._records(result_files if wanted else ())
        return IdSet.union(IdSet.from_arrow(ids.filter(pc.is_in(own, chosen)).unique()) for ids, own in records)

    def _sharing(self, result_files: Sequence[ResultFile], stretches: list[Stretch], wanted: set[bytes]) -> IdSet:
        firsts: dict[int, int] = {}  # in each list, the first place of a wanted entry
        for list_id, start, listed in stretches if wanted else ():
            for place in (place for place, entry in enumerate(listed, start) if entry in wanted):
                firsts[list_id] = min(place, firsts.get(list_id, place))
        found = []
        for result_file in (each for each in result_files if each.stretches and firsts):
            for table in read_records(self._store.files, result_file, result_file.done, ["job_id", *entries.SHARES]):
                for column in (table[name] for name in entries.SHARES if name in table.column_names):
                    shares = column.drop_null().unique().to_pylist()
                    hit = [each for each in shares if each & 0xFFFFFFFF > firsts.get(each >> 32, 1 << 32)]
                    found.append(IdSet.from_arrow(table["job_id"].filter(pc.is_in(column, arrays.integers(hit)))))
        return IdSet.union(found)

    def _in_words(self, found: list[bytes]) -> str:
        paths = list(dict.fromkeys(Entry.decode(data).path for data in found))
        kind, name = found[0][:1], os.fsdecode(paths[0])
        words = f"the variable {name}" if kind == VARIABLE else f"the {_NOUNS[kind]} {name!r}"
        if kind == WRITTEN and self.content(paths[0]) == _GONE:
            words += ", which is gone"
        return words + (f", and {show_count(len(paths) - 1, 'other')}" if len(paths) > 1 else "")


_NOUNS = {READ: "file", WRITTEN: "output", DELETED: "file", LISTED: "listing of", VARIABLE: "variable"}


def _content_of(entry: Entry) -> bytes:
    return entry.digest or b"%d %d" % (entry.size, entry.modified)


class _Judge:
    """Which of the entries that no longer hold are changes. `set_aside` are their result files, if they are shelved."""

    def __init__(self, seen: SeenFiles, suspects: list[Entry], set_aside: Sequence[ResultFile] | None) -> None:
        self._seen, self._are_set_aside = seen, set_aside is not None
        patterns = {entry.path for entry in suspects if entry.kind == LISTED}
        self._listings = {pattern: seen.listing(pattern) for pattern in patterns}
        self._paths = {entry.path for entry in suspects if entry.kind not in (LISTED, VARIABLE)}
        for entry in suspects:
            if entry.kind == LISTED and (now := self._listings[entry.path]) is not None and now != set(entry.names):
                self._paths.update(now, entry.names)
        self._set_aside = set_aside

    @cached_property
    def _own(self) -> dict[bytes, _Writes]:
        return self._seen.own_writes(self._paths, self._set_aside)

    @cached_property
    def _later(self) -> dict[bytes, _Writes]:
        return self._seen.other_writes(self._paths)

    @cached_property
    def _made(self) -> set[bytes]:
        """What a fresh registry would not find before this map has run."""
        return {*self._own, *self._later, *self._seen.old_writes(self._paths)}

    def verdict(self, entry: Entry, *, is_shared: bool) -> _Verdict | None:
        if entry.kind == VARIABLE:
            now = variables.digest_now(os.fsdecode(entry.path)).encode()
            return self._of_other(entry.kind, b"$" + entry.path, now) if now and now != entry.digest else None
        if entry.kind == LISTED:
            return self._of_listing(entry)
        seen, own = self._seen, self._own.get(entry.path, _Writes())
        is_by_many = own.is_appended or len(own.jobs) > 1
        if is_by_many or (is_shared and own.left) or (not entry.digest and entry.path in seen.tracked):
            return None
        if (now := seen.content(entry.path)) == _content_of(entry):
            return None
        is_forced = seen.is_made_above(entry.path) and now != _GONE
        if entry.kind == DELETED and not is_forced:
            return None
        if entry.kind == READ and now == _GONE:
            return None
        if entry.kind == WRITTEN and not self._are_set_aside:
            later = self._later.get(entry.path, _Writes())
            if seen.may_be_writing and not is_forced:
                return None
            if later.is_appended or now in later.left or (now == _GONE and now in own.left):
                return None
        return _Verdict(entry.kind, is_forced, self._is_known(entry.path, now))

    def _of_listing(self, entry: Entry) -> _Verdict | None:
        now = self._listings[entry.path]
        if (
            now is None
            or now == set(entry.names)
            or not (differing := now.symmetric_difference(entry.names) - self._made)
        ):
            return None
        digest = hashlib.sha256(b"\0".join(sorted(now - self._made))).digest()[:16]
        is_forced = any(name in self._seen.written_above for name in differing)
        return self._of_other(LISTED, b"\0" + entry.path, digest)._replace(is_forced=is_forced)

    def _of_other(self, kind: bytes, key: bytes, now: bytes) -> _Verdict:
        self._seen.note(key, now)
        return _Verdict(kind, False, self._is_known(key, now))

    def _is_known(self, key: bytes, now: bytes) -> bool:
        return any(digest == now for *_, digest in self._seen.index.get(key, ()))

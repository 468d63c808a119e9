"""Every file that a snapshot needs, with what it is for and how to check it."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from registry.base.errors import damaged
from registry.store.buffer import counted_frames
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import Map
from registry.store.format.needed import files_of
from registry.store.format.result_files import ResultFile
from registry.store.snapshot import Snapshot
from registry.store.storage.files import FileRef, Files
from registry.store.storage.objects import object_path


class Holds(StrEnum):
    RESULTS = "results"
    OLD_RESULTS = "set-aside results"
    ARGUMENTS = "arguments"
    CODE = "code"
    TRACKING = "record of the input files"
    STAGE = "stage's rows"
    EXTRA = "what can be done without"


@dataclass(frozen=True)
class Item:
    path: str
    holds: Holds  # of `jobs`
    jobs: IdSet
    ref: FileRef | None = None  # an object has none: its name is its checksum
    buffer: ResultFile | None = None
    version: str = ""

    @property
    def size(self) -> int:
        return self.ref["size"] if self.ref else 0

    def blocks(self, files: Files) -> Iterator[bytes]:
        """The content that counts. It raises, at the latest after the last block, if that is damaged."""
        if self.buffer:
            yield from (frame.data for frame in counted_frames(files, self.buffer))
        elif self.ref:
            yield from files.checked_blocks(self.ref)
        else:
            digest = hashlib.sha256()
            with files.needed(self.path):
                for block in files.blocks(self.path):
                    digest.update(block)
                    yield block
            if object_path(digest.hexdigest()) != self.path:
                raise damaged(files.where(self.path), "does not match its checksum")


def inventory(snapshot: Snapshot) -> Iterator[Item]:
    """A file that serves several ends comes once for each."""
    explained = set()
    for item in _explained(snapshot):
        explained.add(item.path)
        yield item
    yield from (item for item in _items(snapshot.state, Holds.EXTRA, NO_IDS) if item.path not in explained)


def distinct(items: Iterable[Item]) -> dict[str, Item]:
    """By path. Of a buffer, what was set aside may be fewer frames than count now, or more."""
    return {item.path: item for item in sorted(items, key=lambda item: item.size)}


def _explained(snapshot: Snapshot) -> Iterator[Item]:
    """The files whose loss would cost something."""
    state = snapshot.state
    for result_file in snapshot.result_files:
        for path, ref in files_of(result_file):
            if ref:
                yield Item(path, Holds.RESULTS, result_file.jobs, ref, result_file if result_file.frames else None)
            else:
                yield Item(path, Holds.RESULTS, result_file.done)
    for result_file in (each for shelf in state.shelves for each in shelf.result_files):
        for path, ref in files_of(result_file):
            buffer = result_file if ref and result_file.frames else None
            yield Item(path, Holds.OLD_RESULTS, result_file.done, ref, buffer)
    for map_ in state.maps.values():
        yield from _of_map(map_, snapshot.done)
    for name, stage in state.stages.items():
        jobs = state.map_named(name).jobs
        for axis in stage.recipe.axes:
            yield from _items(axis, Holds.ARGUMENTS, jobs)
        if stage.taken:
            yield from _items(stage.taken, Holds.STAGE, jobs)
    for run in snapshot.runs.values():
        for map_plan in run.submission.map_plans:
            yield from _items(map_plan, Holds.RESULTS, map_plan.jobs & run.unrecorded)


def _of_map(map_: Map, done: IdSet) -> Iterator[Item]:
    for part in map_.parts:
        yield from _items(part, Holds.ARGUMENTS, part.jobs & map_.all_jobs)
    for index in map_.groups:
        yield from _items(index, Holds.ARGUMENTS, index.jobs)
    for version in map_.versions.values():
        jobs = map_.jobs - done if version.id == map_.version else NO_IDS
        yield from (replace(item, version=version.id) for item in _items(version, Holds.CODE, jobs))
    if map_.tracked:
        yield from _items(map_.tracked, Holds.TRACKING, map_.jobs)


def _items(record: object, holds: Holds, jobs: IdSet) -> Iterator[Item]:
    return (Item(path, holds, jobs, ref) for path, ref in files_of(record))

"""`merge`: another registry's jobs and results, matched by identity."""

import os
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from registry.base.config import Config
from registry.base.errors import ChangedError, RegistryError
from registry.base.units import show_count
from registry.define.extending import with_placement
from registry.define.placing import Placement, materialise
from registry.define.stored_rows import JobRows
from registry.define.tracking import read_index, write_index
from registry.define.versions import differences, is_same_code
from registry.dispatch.stopping import stop_workers
from registry.inputs.groups.grouping import Split
from registry.inputs.input_files import Found, first_difference
from registry.maintain.summary import Progress, Summary
from registry.maintain.sync import by_target, rewrite
from registry.store.arguments import GROUP, GROUP_DIGEST, ArgumentReader
from registry.store.format import layout
from registry.store.format.commits import Commit, MapCommit, MergeCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Description, Map, Part, Shape, Tracked, Value, Version
from registry.store.format.needed import paths_of
from registry.store.format.result_files import jobs_of, result_files_within
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files, random_name
from registry.store.storage.locations import open_files
from registry.store.store import Store
from registry.values import arrays


def check_mergeable(files: Files, state: State, their_files: Files, theirs: Snapshot) -> None:
    """Of all maps, so that a refusal comes before anything is added."""
    for map_ in theirs.state.maps.values():
        if map_.name in theirs.state.stages:
            raise _stage_error(map_.name, f"in {their_files.url}")
        ours = own_map(state, map_)
        if ours.jobs:
            for key in (key for key, jobs in theirs.by_version(map_.number).items() if jobs & map_.jobs):
                if own_version(ours, map_.versions[key]) is None:
                    raise ChangedError(
                        f"In {their_files.url}, map {map_.name!r} has kept jobs of code that this registry never ran. "
                        f"What differs: {differences(ours.versions[ours.version], map_.versions[key])}. "
                        'Map it there with on_change="rerun" first.'
                    )
        joined_files(files, ours, their_files, map_)


def own_map(state: State, theirs: Map) -> Map:
    """Ours of that name, or a new one."""
    if theirs.name in state.stages:
        raise _stage_error(theirs.name, "here")
    ours = state.find_map(theirs.name)
    if ours is None or not ours.all_jobs:
        return ours or Map(
            max(state.maps, default=-1) + 1, theirs.name, theirs.arguments, tells_order=theirs.tells_order
        )
    if theirs.versions[theirs.version].seed is not None and _seeding(ours) != _seeding(theirs):
        raise _differs(ours, "the seeds, since an argument was added or renamed in only one of them")
    if set(ours.arguments) != set(theirs.arguments):
        raise _differs(ours, f"the arguments, {list(ours.arguments)} here and {list(theirs.arguments)} there")
    if own_version(ours, theirs.versions[theirs.version]) != ours.version:
        raise _differs(ours, differences(ours.versions[ours.version], theirs.versions[theirs.version]))
    return ours


def _seeding(map_: Map) -> tuple[object, ...]:
    return map_.shape.first_names, {each.name: {value.mark for value in each.values} for each in map_.shape.added}


def own_version(ours: Map, version: Version) -> str | None:
    """The id here of that code. A version keeps its id as it comes to track more, so the ids alone don't tell."""
    for stored in sorted(
        ours.versions.values(), key=lambda stored: (stored.id != ours.version, stored.id != version.id)
    ):
        in_both = stored.dependencies.keys() & version.dependencies.keys()
        agrees = all(stored.dependencies[label] == version.dependencies[label] for label in in_both)
        if is_same_code(stored, replace(version, ignored=stored.ignored)) or (stored.id == version.id and agrees):
            return stored.id
    return None


def joined_files(files: Files, ours: Map, their_files: Files, theirs: Map) -> dict[bytes, Found] | None:
    """What the tracked files of both maps held. None if ours knows all of that."""
    if not theirs.tracked:
        return None
    own = read_index(files, ours.tracked.index) if ours.tracked else {}
    other = read_index(their_files, theirs.tracked.index)
    for path in sorted(own.keys() & other.keys()):
        if file := first_difference(path, own[path], other[path]):
            raise _differs(ours, f"the content of the tracked file {os.fsdecode(file)!r}")
    is_known = ours.tracked and other.keys() <= own.keys() and {*theirs.tracked.arguments} <= {*ours.tracked.arguments}
    return None if is_known else other | own


def _differs(map_: Map, what: str) -> ChangedError:
    return ChangedError(
        f"Map {map_.name!r} is not the same in the two registries, so their results can't be mixed. "
        f"What differs: {what}. Remove the map from one of them, or run it again there with the same code and input."
    )


def _stage_error(name: str, where: str) -> RegistryError:
    return RegistryError(
        f"Map {name!r} is a stage {where}, and stages can't be merged: their rows follow from one registry's results. "
        f"Merge a copy from which that map is removed (reg[{name!r}].remove()), then run the script here."
    )


class Renumbering:
    """From their ids to ours, for the jobs of one part."""

    def __init__(self, theirs: IdSet, placement: Placement) -> None:
        self.theirs = theirs
        is_shift = placement.order is None and theirs.is_span() and placement.jobs.is_span()
        self._shift = placement.jobs.start - theirs.start if is_shift else None
        if not is_shift:
            self._from, self._to = theirs.to_arrow(), placement.ids()

    def of_array(self, ids: pa.Array) -> pa.Array:
        if self._shift is not None:
            return pc.add(ids, arrays.number(self._shift))
        low, high = (bound.as_py() for bound in pc.min_max(ids).values())
        known = arrays.view(self._from, "q")
        start, stop = bisect_left(known, low), bisect_right(known, high)
        return self._to[start:stop].take(pc.index_in(ids, self._from[start:stop]))

    def of_table(self, table: pa.Table) -> pa.Table:
        return table.set_column(table.column_names.index("job_id"), "job_id", self.of_array(table["job_id"]))

    def of_set(self, jobs: IdSet) -> IdSet:
        windows = (jobs & self.theirs).windows(1 << 20)
        return IdSet.union(IdSet.from_arrow(self.of_array(window.to_arrow())) for window in windows)

    def whose_are(self, ours: IdSet, among: IdSet) -> IdSet:
        """Their ids, out of `among`, that become one of `ours`."""
        found = []
        for window in (among & self.theirs).windows(1 << 20):
            ids = window.to_arrow()
            pairs = arrays.table_of({"job_id": self.of_array(ids), "theirs": ids})
            found.append(IdSet.from_arrow(ours.keep_rows(pairs)["theirs"]))
        return IdSet.union(found)


def merge(store: Store, other: Store, config: Config, progress: Progress, *, dry_run: bool = False) -> Summary:
    if not dry_run:
        store.check_writable("merge")
    theirs = other.snapshot()
    check_mergeable(store.files, store.log.read(), other.files, theirs)
    added = results = 0
    with progress("merge", sum(result_file.file["size"] for result_file in theirs.result_files)) as advance:
        for map_ in theirs.state.maps.values():
            for part in (part for part in map_.parts if part.jobs & map_.jobs):
                merger = _Merger(store, other, theirs, map_, dry_run)
                placed = merger.add_jobs(part, config)
                added += len(placed.placement.missing)
                results += merger.add_results(placed, advance)
    what = f"{show_count(added, 'job')} and {show_count(results, 'result')} from {other.files.url}"
    return Summary(f"{'Would add' if dry_run else 'Added'} {what}.", jobs=results)


class _Placed(NamedTuple):
    """Where the jobs of one of their parts are here."""

    map: int
    placement: Placement
    ids: Renumbering


class _Merger:
    """Of one part. Its jobs and its results are a commit each, and doing either twice adds nothing."""

    def __init__(self, store: Store, other: Store, theirs: Snapshot, map_: Map, dry_run: bool) -> None:
        self._store, self._other, self._theirs, self._map, self._dry_run = store, other, theirs, map_, dry_run
        self._brought: set[str] = set()
        self._since = store.log.read().number

    def add_jobs(self, part: Part, config: Config) -> _Placed:
        jobs = part.jobs & self._map.jobs
        with tempfile.TemporaryDirectory(prefix="batchreg-") as scratch:
            rows = JobRows.of(self._other.files, part.axes, part.count)
            if jobs != part.jobs:
                staged = open_files(scratch)
                axis = materialise(JobRows(self._other.files, [part], jobs), staged, random_name)
                rows = JobRows.of(staged, [axis], len(jobs))
            return self._store.transact(partial(self._decide_jobs, rows, jobs, config), since=self._since)[1]

    def _decide_jobs(
        self, rows: JobRows, jobs: IdSet, config: Config, snapshot: Snapshot
    ) -> tuple[MapCommit | None, _Placed]:
        files, theirs = self._store.files, self._map
        ours = own_map(snapshot.state, theirs)
        rows = rows if ours.tells_order == theirs.tells_order else rows.without_orders()
        with_aside = replace(ours, jobs=ours.all_jobs)  # those stay aside
        placement = Placement(rows, files, with_aside, snapshot.state.next_id, config)
        placed = _Placed(ours.number, placement, Renumbering(jobs, placement))
        split = self._groups(ours, jobs, placement) if theirs.groups else None
        if self._dry_run:
            return None, placed
        unknown = (each for each in theirs.versions.values() if not own_version(ours, each))
        commit = MapCommit(
            ours.number,
            ours.name,
            ours.arguments if ours.all_jobs else theirs.arguments,
            own_version(ours, theirs.versions[theirs.version]) or theirs.version,
            versions=tuple(version for version in unknown if version.id not in ours.versions),
            tracked=self._tracked(ours),
            tells_order=ours.tells_order,
            shape=self._shape(ours),
        )
        if placement.missing:
            commit = with_placement(commit, files, snapshot, ours, placement, split)
            commit = replace(commit, description=self._description(placed, snapshot.state.next_id))
            for ref in (ref for index in commit.groups for ref in index.files):
                files.receive(ref["path"], self._other.files.checked_blocks(ref), atomic=True)
        self._bring_objects(commit)
        return commit if commit.changes(ours) else None, placed

    def _shape(self, ours: Map) -> Shape | None:
        """Their records may repeat arguments under the names that those had."""
        shape = ours.shape
        if not ours.all_jobs:
            added = (
                replace(each, values=tuple(self._brought_value(value, ours) for value in each.values))
                for each in self._map.shape.added
            )
            shape = replace(self._map.shape, added=tuple(added))
        shape = replace(shape, former_names=tuple(dict.fromkeys(shape.former_names + self._map.shape.former_names)))
        return None if shape == ours.shape else shape

    def _brought_value(self, value: Value, ours: Map) -> Value:
        return replace(value, axis=self._brought_axis(value.axis, ours.number))

    def _groups(self, ours: Map, jobs: IdSet, placement: Placement) -> Split:
        table = ArgumentReader(self._other.files).groups(self._map, jobs)
        digests = table[GROUP_DIGEST].to_pylist()
        if both := placement.jobs & ours.jobs:
            theirs = dict(zip(placement.ids().to_pylist(), digests, strict=True))
            own = ArgumentReader(self._store.files).groups(ours, both)
            for job_id, digest in zip(own["job_id"].to_pylist(), own[GROUP_DIGEST].to_pylist(), strict=True):
                if theirs[job_id] != digest:
                    raise ChangedError(
                        f"In map {ours.name!r}, the group of job {job_id} has other rows in {self._other.files.url}, "
                        "so their results can't be mixed. Map the same table in both."
                    )
        refs = {ref["path"]: ref for index in self._map.groups for ref in index.files}
        objects = tuple(dict.fromkeys(name for index in self._map.groups for name in index.objects))
        return Split("", {}, digests, table[GROUP].to_pylist(), list(refs.values()), objects)

    def _tracked(self, ours: Map) -> Tracked | None:
        index = joined_files(self._store.files, ours, self._other.files, self._map)
        if index is None:
            return None
        names = (name for map_ in (ours, self._map) if map_.tracked for name in map_.tracked.arguments)
        const = self._map.tracked.const if self._map.tracked else ()
        return Tracked(tuple(dict.fromkeys(names)), write_index(self._store.files, ours, index), const)

    def _description(self, placed: _Placed, first_added: int) -> Description | None:
        """The fields that a later `map` supplied there, for arguments that are added here without any."""
        theirs = [each for each in self._map.descriptions if each.jobs & placed.ids.theirs]
        jobs = placed.ids.of_set(IdSet.union(each.jobs for each in theirs)) - IdSet.span(0, first_added)
        if not jobs:
            return None
        return Description(jobs, tuple(self._brought_axis(axis, placed.map) for each in theirs for axis in each.axes))

    def _brought_axis(self, axis: Axis, map_number: int) -> Axis:
        contents = map(self._other.files.checked_blocks, axis.files)
        refs = (self._store.files.receive(layout.new_jobs_file(map_number), blocks) for blocks in contents)
        return replace(axis, files=tuple(refs))

    def _bring_objects(self, commit: Commit) -> None:
        for path in paths_of(commit):
            if path.startswith("objects/") and path not in self._brought:
                self._store.objects.put(self._other.objects.get(path.removeprefix("objects/")))
                self._brought.add(path)

    def add_results(self, placed: _Placed, advance: Callable[[int], object]) -> int:
        """Their results for jobs that aren't done here, and their failures for jobs that are new here."""
        theirs, ids, ours = self._theirs, placed.ids, self._store.snapshot()
        mapped = placed.placement.jobs - (ours.state.all_jobs - ours.jobs)
        done = ids.whose_are(mapped - ours.done, theirs.done)
        failed = ids.whose_are(mapped - (ours.jobs - ours.new), theirs.failed)
        maybe_started = ids.of_set(theirs.maybe_started) - ours.maybe_started - ours.done
        if self._dry_run or not (done or failed or maybe_started):
            return len(done)
        merged = [
            rewrite(self._other.files, sources, self._store.files, placed.map, advance, ids.of_table)
            for sources in by_target(result_files_within(theirs.result_files, done | failed))
        ]
        self._bring_objects(MergeCommit(tuple(merged)))

        def decide(now: Snapshot) -> tuple[MergeCommit, IdSet]:
            map_ = own_map(now.state, self._map)
            kept = [
                replace(
                    each,
                    version=own_version(map_, self._map.versions[each.version]) or each.version,
                    done=each.done & now.jobs - now.done,
                    failed=each.failed & now.new,
                )
                for each in merged
            ]
            kept = [result_file for result_file in kept if result_file.jobs]
            outdated = ids.of_set(theirs.state.kept_jobs) & jobs_of(kept)
            return MergeCommit(tuple(kept), maybe_started & now.jobs, kept=outdated), jobs_of(kept) & now.pending

        stop_workers(self._store, *self._store.transact(decide, since=self._since))
        return len(done)

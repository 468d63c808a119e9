"""`map`: read the arguments, freeze the code, and commit the jobs that the map lacks."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from registry.base.config import Config
from registry.base.errors import ChangedError, suggest
from registry.base.units import to_count
from registry.define.call_rows import CallRows, check_size
from registry.define.extending import C, with_rows
from registry.define.versions import (
    ON_CHANGE,
    differences,
    is_same_code,
    make_version,
    recognise,
    to_rerun,
    version_to_store,
    without_secrets,
)
from registry.freezing.describe.generators import watch_arguments
from registry.freezing.describe.reach import recall_names
from registry.freezing.freeze import FrozenCode, freeze
from registry.inputs.arguments import ArgumentSource, read_arguments, values_at_hand
from registry.inputs.signature import Signature, check_names, function_name
from registry.inputs.specs import Groups
from registry.inputs.stage_query import Query
from registry.store.format.commits import MapCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Description, Input, Map, Version
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.values.names import is_fields, is_text, lacks_fields, lacks_notes

_A_TABLE = "the table of a Query"  # stands in the frozen const until the rows are known


class MapCall:
    """One call of `map`. All that can be checked without reading the rows is checked when it is made.

    The executor, which makes many calls for one function, brings its `frozen` code and counts the `repeats` itself.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        const: Mapping[str, Any] | None,
        name: str | None,
        seeding: tuple[Any, Any],
        on_change: str,
        *,
        batch: bool | int = False,
        track: str | Sequence[str] | None = None,
        frozen: FrozenCode | None = None,
        repeats: Sequence[int] | None = None,
    ) -> None:
        const = {} if const is None else const
        if not isinstance(const, Mapping) or not all(isinstance(key, str) for key in const):
            raise TypeError(f"const must be a dict of keyword arguments, not {const!r:.60}")
        if on_change not in ON_CHANGE:
            raise ValueError(f"on_change can't be {on_change!r}. {suggest(str(on_change), ON_CHANGE)}")
        self.signature = Signature.of(fn, list(const))
        self.name, self.on_change, self._repeats = _checked_name(fn, name), on_change, repeats
        self.groups = args[0] if len(args) == 1 and isinstance(args[0], Groups) else None
        call, self.sources = ("group", []) if self.groups else read_arguments(args, fn, self.signature)
        self.const_queries = {key: value for key, value in const.items() if isinstance(value, Query)}
        names = self.groups.by if self.groups else [name for source in self.sources for name in source.names]
        is_open = any(source.query for source in self.sources)  # the query's columns will be arguments too
        # An empty `rows` has no keys to go by.
        self._is_nameless = any(not source.names and source.length == 0 for source in self.sources)
        if not self._is_nameless and (names or not is_open):
            check_names(names)
            self.signature.check(call, names, is_open=is_open)
        check_size(math.prod(1 if source.length is None else source.length for source in self.sources))
        tracked = _checked_track(track, None if is_open or self._is_nameless else [*names, *const])
        self.tracked_arguments = [name for name in tracked if name not in const]
        self.tracked_const = {name: const[name] for name in tracked if name in const}
        self._fn, self._const = fn, {**const, **dict.fromkeys(self.const_queries, _A_TABLE)}
        self._args = args
        self._frozen = frozen or self._freeze()
        seed, seed_by = (None, None) if self._is_nameless else seeding
        # What `seed_by` names can only be checked once all the names are known.
        unchecked = [*([seed_by] if isinstance(seed_by, str) else seed_by or ()), ""] if is_open else []
        version = make_version(self._frozen, call, [*names, *unchecked], seed, seed_by)
        self.version = replace(
            version, arguments=tuple(names), batch=_checked_batch(batch, version), for_executor=repeats is not None
        )

    def _freeze(self) -> FrozenCode:
        return freeze(self._fn, self._const, values_at_hand(self._args))

    @property
    def queries(self) -> list[Query]:
        """If it has any, the map is a stage, and `stages.defining` commits it."""
        tables = [self.groups.source] if self.groups else [source.query for source in self.sources]
        return [table for table in (*tables, *self.const_queries.values()) if isinstance(table, Query)]

    def check_against(self, earlier: Version | None) -> None:
        """`earlier` is what the same Registry object last mapped under this name."""
        if earlier and self.on_change == "error" and not self._is_nameless and not is_same_code(earlier, self.version):
            raise ChangedError(
                f"This script has already mapped {self.name!r} with another {differences(earlier, self.version)}. "
                'To keep both, give each its own name=. To replace the first, pass on_change="rerun".'
            )

    def commit(self, store: Store, config: Config) -> Input:
        if self._is_nameless:
            return Input(IdSet())
        before = store.snapshot()
        self._check_plain(before)
        self.begin(before, self.version)  # it may refuse, and reading the rows may take long
        with CallRows(store, config) as rows:
            for source in self.sources:
                self.add_source(rows, source)
            return store.transact(partial(self._decide, rows), since=before.state.number)[1]

    def add_source(self, rows: CallRows, source: ArgumentSource) -> tuple[Axis, bytes]:
        is_repeated = any(other.length != 1 for other in self.sources if other is not source)
        with watch_arguments(source.names, repeated=is_repeated):
            return rows.add(source, self._repeats)

    def _check_plain(self, snapshot: Snapshot) -> None:
        if self.name in snapshot.state.stages:
            raise ChangedError(f"Map {self.name!r} is a stage, whose rows a query gives. For others, {self._way_out}")
        if map_ := snapshot.state.find_map(self.name):
            self.check_arguments(map_)

    def check_arguments(self, map_: Map) -> None:
        if map_.all_jobs and set(map_.arguments) != set(names := self.version.arguments):
            raise ChangedError(
                f"Map {self.name!r} has the arguments {list(map_.arguments)}, not {list(names)}. Other arguments make "
                f"other jobs: {self._way_out}"
            )

    @property
    def _way_out(self) -> str:
        return f"pass name= to start a new map, or remove the old one with reg[{self.name!r}].remove()."

    def _decide(self, rows: CallRows, snapshot: Snapshot) -> tuple[MapCommit | None, Input]:
        self._check_plain(snapshot)
        map_, version, commit = self.begin(snapshot, self.version)
        if self.groups:
            rows.split_groups(self.groups.source, self.groups.by, map_)
        commit, named = with_rows(commit, snapshot, map_, rows, self.on_change)
        commit = replace(commit, description=describe_old_arguments(rows, map_, named.jobs))
        if self.tracked_arguments or self.tracked_const:
            from registry.define.stored_rows import JobRows
            from registry.define.tracking import TrackedFiles, paths_of_axes, paths_of_const, paths_of_rows

            files, names = rows.store.files, self.tracked_arguments
            # Groups that the map knows are not split again, so their keys are read from the map.
            known = paths_of_rows(JobRows(files, map_.parts, named.jobs), names)
            paths = paths_of_axes(rows.files, rows.axes, names) if rows.axes else known
            tracked = TrackedFiles(files, names, paths, paths_of_const(self.tracked_const))
            commit = tracked.add_to(commit, snapshot, map_, self.on_change)
        if commit.part and map_.jobs and self._repeats is None:
            from registry.define.look_alikes import warn_of_look_alikes

            warn_of_look_alikes(rows.store, map_, commit.part)
        adds_work = bool(commit.part or commit.reset)
        commit = self.with_code(commit, rows.store, snapshot, map_, version, adds_work=adds_work)
        return (commit if commit.changes(map_) else None), named

    def begin(self, snapshot: Snapshot, version: Version) -> tuple[Map, Version, MapCommit]:
        """The map as it is, this call's version of its code, and a commit that resets what a change of code does."""
        state = snapshot.state
        map_ = state.find_map(self.name) or Map(max(state.maps, default=-1) + 1, self.name, version.arguments)
        if not version.for_executor and (stored := map_.versions.get(map_.version)):
            # This code replaces the stored one, so it must also serve the formulas of jobs that are waiting.
            if recall_names(self._fn, stored.dependencies.keys() - self._frozen.dependencies.keys()):
                self._frozen = self._freeze()
            version = replace(
                version, dependencies=self._frozen.dependencies | version.dependencies, stamp=self._frozen.stamp
            )
        version = recognise(version, self._frozen, map_)
        reset = to_rerun(snapshot, map_, version, self.on_change)
        return map_, version, MapCommit(map_.number, self.name, version.arguments, version.id, reset=reset)

    def with_code(
        self, commit: C, store: Store, snapshot: Snapshot, map_: Map, version: Version, *, adds_work: bool
    ) -> C:
        """With the frozen code, unless what the map has will do."""
        stored = version_to_store(store, snapshot, map_, version, self._frozen, adds_work=adds_work)
        if not stored:
            return commit
        return replace(commit, versions=(stored, *without_secrets(store, map_, version, self._frozen)))


def _checked_name(fn: Callable[..., Any], name: str | None) -> str:
    name = function_name(fn) if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    if not name or not is_text(name) or "\0" in name:
        raise ValueError(f"{name!r} can't be the name of a map")
    return name


def _checked_track(track: Any, names: Sequence[str] | None) -> list[str]:
    tracked = [track] if isinstance(track, str) else [] if track is None else track
    if not isinstance(tracked, list | tuple) or not all(isinstance(name, str) for name in tracked):
        raise TypeError(f"track must name the arguments or consts that hold paths, as in track='path', not {track!r}")
    for name in tracked:
        if names is not None and name not in names:
            raise ValueError(f"track names {name!r}, which is no argument or const. {suggest(name, names)}")
    return list(dict.fromkeys(tracked))


def _checked_batch(batch: Any, version: Version) -> int:
    if batch is False or batch is None:
        return 0
    if version.call == "group":
        raise ValueError("batch= can't go with groups, where each call gets a whole table already. Leave batch out.")
    if version.seed is not None:
        raise ValueError(
            "batch= can't go with seed=: a row's draws would depend on which batch it fell in. Leave batch out, "
            "or make each row's random numbers from its own arguments."
        )
    return -1 if batch is True else to_count(batch, "batch")


def describe_old_arguments(rows: CallRows, map_: Map, jobs: IdSet) -> Description | None:
    """`jobs` are those of these rows. Queries find a value's fields by its identity, so the axes serve as they are."""
    old = IdSet.union(part.jobs for part in map_.parts_around(jobs) if _is_old(part.columns)) & jobs
    for description in map_.descriptions:
        if not any(_is_old(axis.columns) for axis in description.axes):
            old -= description.jobs
    axes = [axis for axis in rows.axes if any(map(is_fields, axis.columns))]
    if not old or not axes:
        return None
    return Description(old, tuple(rows.published(axis, map_) for axis in axes))


def _is_old(columns: Collection[str]) -> bool:
    return lacks_fields(columns) or lacks_notes(columns)

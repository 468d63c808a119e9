"""`map`: read the arguments, freeze the code, and commit the jobs that the map lacks."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from registry.base.config import Config, load_config
from registry.base.errors import ChangedError, suggest
from registry.base.units import show_count, to_count
from registry.define import settling
from registry.define.call_rows import CallRows, check_size
from registry.define.change import Change
from registry.define.extending import C, with_rows
from registry.define.settling import Policy, Settled
from registry.define.versions import (
    differences,
    is_same_code,
    make_version,
    recognise,
    version_to_store,
    without_secrets,
)
from registry.freezing.describe.generators import watch_arguments
from registry.freezing.describe.reach import recall_names
from registry.freezing.freeze import FrozenCode, freeze
from registry.inputs.arguments import ArgumentSource, read_arguments, values_at_hand, without_columns
from registry.inputs.signature import Signature, check_names, defaults_of, function_name, is_async
from registry.inputs.specs import Groups
from registry.inputs.stage_query import Query
from registry.store.format.commits import MapCommit
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import Axis, Description, Input, Map, Version
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.values.names import has_order, is_fields, is_text, lacks_fields, lacks_notes

if TYPE_CHECKING:
    from registry.define.reshaping import OldValues

_A_TABLE = "the table of a Query"  # stands in the frozen const until the rows are known


class Mapped(NamedTuple):
    rows: Input
    map: Map | None = None  # as the call left it
    commit: int = 0  # the last one at that time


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
        ignore: str | Sequence[str] | None = None,
        frozen: FrozenCode | None = None,
        repeats: Sequence[int] | None = None,
    ) -> None:
        const = {} if const is None else const
        if not isinstance(const, Mapping) or not all(isinstance(key, str) for key in const):
            raise TypeError(f"const must be a dict of keyword arguments, not {const!r:.60}")
        self.signature = Signature.of(fn, list(const))
        self.name, self.on_change, self._repeats = checked_name(fn, name), settling.chosen(on_change), repeats
        self.groups = args[0] if len(args) == 1 and isinstance(args[0], Groups) else None
        self.is_summary = not args and any(isinstance(value, Query) for value in const.values())  # and so one job
        if self.groups or self.is_summary:
            call, self.sources = "group" if self.groups else "keyword", list[ArgumentSource]()
        else:
            call, self.sources = read_arguments(args, fn, self.signature)
        ignored = _checked_ignore(ignore, self.sources, self.signature) if repeats is None else list(ignore or ())
        if call == "keyword":
            self.sources = [without_columns(each, set(ignored) - set(self.signature.keywords)) for each in self.sources]
        self.const_queries = {key: value for key, value in const.items() if isinstance(value, Query)}
        names = self.groups.by if self.groups else [name for source in self.sources for name in source.names]
        is_open = any(source.query for source in self.sources)  # the query's columns will be arguments too
        # An empty `rows` has no keys to go by.
        self._is_nameless = any(not source.names and source.length == 0 for source in self.sources)
        if not self._is_nameless and (names or not is_open):
            if not self.is_summary:
                check_names(names)
            self.signature.check(call, names, is_open=is_open)
        check_size(math.prod(1 if source.length is None else source.length for source in self.sources))
        tracked = _checked_track(track, None if is_open or self._is_nameless else [*names, *const])
        self.tracked_arguments = [name for name in tracked if name not in const]
        self.tracked_const = {name: const[name] for name in tracked if name in const}
        self._fn, self._const = fn, {**const, **dict.fromkeys(self.const_queries, _A_TABLE)}
        self._args = args
        self._old_values: OldValues | None = None
        self._sheets: dict[str, Axis] = {}  # the rows of each parameter file, by its path
        self.is_once = False  # an executor knows how it will submit
        self._frozen = frozen or self._freeze()
        if batch and is_async(fn):
            raise ValueError("batch= can't go with an async function. Make a list of rows each job's argument instead.")
        seed, seed_by = (None, None) if self._is_nameless else seeding
        # What `seed_by` names can only be checked once all the names are known.
        unchecked = [*([seed_by] if isinstance(seed_by, str) else seed_by or ()), ""] if is_open else []
        version = make_version(self._frozen, call, [*names, *unchecked], seed, seed_by, ignored)
        self.version = replace(
            version, arguments=tuple(names), batch=_checked_batch(batch, version), for_executor=repeats is not None
        )

    def _freeze(self) -> FrozenCode:
        frozen = freeze(self._fn, self._const, values_at_hand(self._args))
        return frozen.as_async() if is_async(self._fn) else frozen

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

    def commit(self, store: Store, config: Config, earlier: IdSet = NO_IDS) -> Mapped:
        """`earlier` are the jobs that this process has mapped before."""
        if self._is_nameless:
            return Mapped(Input(IdSet()))
        before = store.snapshot()
        self._check_plain(before)
        with self.begin_rows(store, config, before) as rows:
            for source in self.sources:
                self.add_source(rows, source)
            state, (named, lines) = store.transact(partial(self._decide, rows, earlier), since=before.state.number)
        settling.tell(lines)
        return Mapped(named, state.find_map(self.name), state.number)

    def begin_rows(self, store: Store, config: Config, snapshot: Snapshot) -> CallRows:
        """What can be refused already is refused now, since reading the rows may take long."""
        map_, version, commit = self.begin(snapshot, self.version)
        if self.name not in snapshot.state.stages and not self.queries:
            self.reshaped(commit, store, snapshot, map_, is_trial=True)
        settling.check_code(snapshot, map_, version, self._frozen.outside.functions, self.on_change)
        return CallRows(store, config, tells_order=map_.tells_order)

    def add_source(self, rows: CallRows, source: ArgumentSource) -> tuple[Axis, bytes]:
        is_repeated = any(other.length != 1 for other in self.sources if other is not source)
        with watch_arguments(source.names, repeated=is_repeated):
            axis, digest = rows.add(source, self._repeats)
        if source.file:
            self._sheets[source.file] = axis
        return axis, digest

    def _check_plain(self, snapshot: Snapshot) -> None:
        if self.name in snapshot.state.stages:
            raise ChangedError(f"Map {self.name!r} is a stage, whose rows a query gives. For others, {self._way_out}")

    @property
    def _way_out(self) -> str:
        return f"pass name= to start a new map, or remove the old one with reg[{self.name!r}].remove()."

    def old_values(self, store: Store, map_: Map, version_id: str) -> "OldValues":
        from registry.define.reshaping import OldValues

        given = defaults_of(self._fn) | {key: each for key, each in self._const.items() if each is not _A_TABLE}
        self._old_values = self._old_values or OldValues(store, map_, version_id, given)
        return self._old_values

    def reshaped(
        self, commit: C, store: Store, snapshot: Snapshot, map_: Map, *, is_trial: bool = False
    ) -> tuple[C, Map]:
        """With the arguments that this call adds to the map."""
        names = self.version.arguments
        if not map_.all_jobs or set(map_.arguments) == set(names):
            return commit, map_
        from registry.define.reshaping import no_value, with_arguments

        if self.groups or set(map_.arguments) - {*names, *(added.name for added in map_.shape.added)}:
            raise ChangedError(
                f"Map {self.name!r} has the arguments {list(map_.arguments)}, not {list(names)}. If one was only "
                f"renamed, call reg.rename({self.name!r}, arguments={{old: new}}) first. Otherwise {self._way_out}"
            )
        added = []
        for name in (name for name in names if name not in map_.arguments):
            if not (argument := self.old_values(store, map_, commit.version).added(name, snapshot)):
                raise no_value(map_, name)
            added.append(argument)
        return (commit, map_) if is_trial else with_arguments(commit, store.files, snapshot, map_, added)

    def fill(self, rows: CallRows, map_: Map, version_id: str) -> None:
        """Where an added argument has been taken out again, the rows have the value that the code then takes."""
        for added in map_.shape.added:
            if added.name in map_.arguments and added.name not in (*self.version.arguments, *rows.filled):
                rows.fill(self.old_values(rows.store, map_, version_id).own(added.name) or added)

    def _decide(
        self, rows: CallRows, earlier: IdSet, snapshot: Snapshot
    ) -> tuple[MapCommit | None, tuple[Input, list[str]]]:
        self._check_plain(snapshot)
        map_, version, commit = self.begin(snapshot, self.version)
        commit, map_ = self.reshaped(commit, rows.store, snapshot, map_)
        self.fill(rows, map_, version.id)
        if self.groups:
            rows.split_groups(self.groups.source, self.groups.by, map_)
        commit, named = with_rows(commit, snapshot, map_, rows)
        commit = replace(commit, description=describe_old_arguments(rows, map_, named.jobs))
        is_executor, lines = self._repeats is not None, list[str]()
        if not is_executor:
            commit, lines = self._with_rows_replaced(commit, rows, snapshot, map_, named.jobs, earlier)
        commit = self._with_tracked(commit, rows, map_, named.jobs)
        if commit.part and map_.jobs and not is_executor:
            from registry.define.look_alikes import warn_of_look_alikes

            warn_of_look_alikes(rows.store, replace(map_, jobs=map_.jobs - commit.aside), commit.part)
        policy = Policy(self.on_change, earlier | named.jobs)
        if is_executor:
            policy = Policy("error" if self.is_once else "rerun", map_.jobs, only=named.jobs)
        settled = self.settled(commit, rows.store, snapshot, map_, version, policy, adds_work=bool(commit.part))
        lines = [] if is_executor else lines + settled.lines
        return (settled.commit if settled.commit.changes(map_) else None), (named, lines)

    def _with_rows_replaced(
        self, commit: MapCommit, rows: CallRows, snapshot: Snapshot, map_: Map, named: IdSet, earlier: IdSet
    ) -> tuple[MapCommit, list[str]]:
        others, entering, reasons = map_.jobs - named, named - map_.jobs, dict[str, IdSet]()
        if self._sheets or (
            others and (rows.filled or rows.named_code or any(has_order(a.columns) for a in rows.axes))
        ):
            from registry.define import replaced

            if others and rows.named_code:
                edited = replaced.with_edited_code(rows, map_, others)
                reasons |= {f"{name} has been edited": jobs for name, jobs in edited.items()}
            if others and entering and (twins := replaced.in_another_order(rows, map_, others)):
                self._check_order(snapshot, map_, twins, entering)
                reasons["a dict in them has another order"] = twins
            if others and rows.filled:
                reasons[f"{' and '.join(sorted(rows.filled))} is no longer given"] = replaced.with_other_values(
                    rows, map_, others
                )
            if self._sheets:
                commit, lacking = replaced.with_sheets(commit, rows, map_, self._sheets, named, others - earlier)
                reasons |= {f"{name} no longer has them": jobs for name, jobs in lacking.items()}
        if not self._sheets and map_.origins and named - map_.origins.get("", NO_IDS):
            commit = replace(commit, origins={"": map_.origins.get("", NO_IDS) | named})
        aside = IdSet.union(reasons.values())
        commit = replace(commit, aside=aside, restored=named & map_.aside, stopped=aside & snapshot.pending)
        return commit, [
            f"Map {self.name!r}: set aside {show_count(len(jobs), 'row')}, since {why}. Mapping them brings them back."
            for why, jobs in reasons.items()
            if jobs
        ]

    def _check_order(self, snapshot: Snapshot, map_: Map, twins: IdSet, entering: IdSet) -> None:
        live = twins & (snapshot.done | snapshot.pending)
        if live and self.on_change == "error" and len(entering & snapshot.done) < len(twins):
            what = "the order of a dict in an argument (sort it, if its order can vary)"
            raise settling.refusal(snapshot, map_, [Change(what, live)], live)

    def _with_tracked(self, commit: MapCommit, rows: CallRows, map_: Map, named: IdSet) -> MapCommit:
        if not (self.tracked_arguments or self.tracked_const):
            return commit
        from registry.define.stored_rows import JobRows
        from registry.define.tracking import TrackedFiles, paths_of_axes, paths_of_const, paths_of_rows

        files, names = rows.store.files, self.tracked_arguments
        # Groups that the map knows are not split again, so their keys are read from the map.
        known = paths_of_rows(JobRows(files, map_.parts, named), names)
        paths = paths_of_axes(rows.files, rows.axes, names) if rows.axes else known
        return TrackedFiles(files, names, paths, paths_of_const(self.tracked_const)).add_to(commit, map_)

    def begin(self, snapshot: Snapshot, version: Version) -> tuple[Map, Version, MapCommit]:
        """The map as it is, this call's version of its code, and a commit that makes it the map's."""
        state, number = snapshot.state, max(snapshot.state.maps, default=-1) + 1
        map_ = state.find_map(self.name) or Map(
            number, self.name, version.arguments, tells_order=not version.for_executor
        )
        if not version.for_executor and (stored := map_.versions.get(map_.version)):
            # This code replaces the stored one, so it must also serve the formulas of jobs that are waiting.
            if recall_names(self._fn, stored.dependencies.keys() - self._frozen.dependencies.keys()):
                self._frozen = self._freeze()
            version = replace(
                version, dependencies=self._frozen.dependencies | version.dependencies, stamp=self._frozen.stamp
            )
        version = recognise(version, self._frozen, map_)
        commit = MapCommit(map_.number, self.name, version.arguments, version.id, tells_order=map_.tells_order)
        return map_, version, commit

    def settled(
        self,
        commit: C,
        store: Store,
        snapshot: Snapshot,
        map_: Map,
        version: Version,
        policy: Policy,
        *,
        adds_work: bool,
    ) -> Settled[C]:
        """With what becomes of the old results, and with the frozen code, unless what the map has will do."""
        described = replace(version, code={"functions": self._frozen.outside.functions})
        settled = settling.settle(replace(commit, versions=(described,)), store, snapshot, policy)
        commit = replace(settled.commit, versions=())
        back = IdSet.union(each.jobs for each in commit.revived)
        adds_work = adds_work or bool(commit.reset - back) or bool(commit.restored - snapshot.done)
        if stored := version_to_store(store, snapshot, map_, version, self._frozen, adds_work=adds_work):
            commit = replace(commit, versions=(stored, *without_secrets(store, map_, version, self._frozen)))
        return Settled(commit, settled.lines)


def checked_name(fn: Any, name: str | None) -> str:
    name = function_name(fn) if name is None else name
    if not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}")
    if not name or not is_text(name) or "\0" in name:
        raise ValueError(f"{name!r} can't be the name of a map")
    return name


def _checked_ignore(ignore: Any, sources: Sequence[ArgumentSource], signature: Signature) -> list[str]:
    own = [ignore] if isinstance(ignore, str | os.PathLike) else [] if ignore is None else ignore
    if not isinstance(own, list | tuple) or not all(isinstance(each, str | os.PathLike) and each for each in own):
        raise TypeError(f'ignore must be a list of names, as in ignore=["numpy", "$USER", "logs/*"], not {ignore!r}')
    for name in (name for source in sources for name in source.names if name in own and name in signature.keywords):
        raise ValueError(f"ignore names {name!r}, which is an argument of {signature.function}, and so makes the job.")
    return sorted({*map(os.fspath, own), *load_config().ignore})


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

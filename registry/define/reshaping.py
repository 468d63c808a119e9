"""A map that gains an argument, or whose names change. No job's id or seed moves, and no data is rewritten."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from registry.base.errors import ChangedError, RegistryError, suggest
from registry.inputs.arguments import keys_source
from registry.inputs.signature import check_names, defaults_of
from registry.store.format import layout
from registry.store.format.commits import MapCommit, RenameCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import AddedArgument, Axis, Map, Part, Shape, Value, Version
from registry.store.format.stages import Stage, StoredQuery
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files
from registry.store.storage.locations import open_files
from registry.store.store import Store
from registry.values import arrays
from registry.values.decode import argument_encodings
from registry.values.identity import seed_mark
from registry.values.names import ARGUMENT, by_name, renamed_column

C = TypeVar("C", bound=MapCommit)

_UNKNOWN: Any = object()


class OldValues:
    """Finds what a map's versions were called with. `given` has the const and defaults of the new code."""

    def __init__(self, store: Store, map_: Map, version_id: str, given: Mapping[str, Any]) -> None:
        self._store, self._map, self._given = store, map_, given
        self._known: dict[str, Mapping[str, Any] | None] = {version_id: given}
        self._stored: dict[tuple[str, bytes], Value] = {}

    def added(self, name: str, snapshot: Snapshot) -> AddedArgument | None:
        """None if some of the map's jobs would have no value for it."""
        map_, values, by_version = self._map, list[Value](), {}
        live = dict.fromkeys([map_.version, *snapshot.by_version(map_.number)])
        shelves = (shelf for shelf in snapshot.state.shelves if shelf.map == map_.number)
        for key in {**live, **dict.fromkeys(each.version for shelf in shelves for each in shelf.result_files)}:
            own = self._of_version(map_.versions[key], name)
            value = None if own is _UNKNOWN else self.stored(name, own)
            if key in live and value is None:
                return None
            if value and key in live and value not in values:
                values.append(value)
            if value in values:
                by_version[key] = values.index(value)
        return AddedArgument(name, tuple(values), by_version)

    def own(self, name: str) -> AddedArgument | None:
        """What the new code takes where it is not given this argument."""
        return AddedArgument(name, (self.stored(name, self._given[name]),)) if name in self._given else None

    def _of_version(self, version: Version, name: str) -> Any:
        if version.id not in self._known:
            self._known[version.id] = self._thawed(version)
        known = self._known[version.id]
        if known is None:
            return _UNKNOWN
        return known.get(name, self._given.get(name, _UNKNOWN))

    def _thawed(self, version: Version) -> Mapping[str, Any] | None:
        from registry.freezing.thaw import thaw_here
        from registry.worker.job import runnable

        try:
            code = runnable(self._store.files, replace(self._map, version=version.id)).code
            with thaw_here(code, self._store.objects) as (fn, const):
                return {**defaults_of(fn), **const}
        except (RegistryError, ImportError, AttributeError):
            return None

    def stored(self, name: str, value: Any) -> Value:
        from registry.define.stored_rows import JobRows, refuse_secrets, spool

        files, map_ = self._store.files, self._map
        with tempfile.TemporaryDirectory(prefix="batchreg-") as folder:
            scratch = open_files(folder)
            axis, digest = spool(keys_source({name: [value]}), scratch, self._store.objects.put, map_.tells_order)
            if (name, digest) not in self._stored:
                (table,) = JobRows.of(scratch, [axis], 1).tables()
                refuse_secrets([table])
                (encoded,) = argument_encodings(by_name(arrays.columns_of(table), ARGUMENT)[name], 1)
                refs = [files.receive(layout.new_jobs_file(map_.number), scratch.checked_blocks(r)) for r in axis.files]
                self._stored[name, digest] = Value(replace(axis, files=tuple(refs)), digest.hex(), seed_mark(encoded))
        return self._stored[name, digest]


def with_arguments(
    commit: C, files: Files, snapshot: Snapshot, map_: Map, added: Sequence[AddedArgument]
) -> tuple[C, Map]:
    """The commit that gives a map's old jobs these arguments, and the map as it then is."""
    if not added:
        return commit, map_
    parts, ran_by = list(map_.parts), snapshot.by_version(map_.number)
    for slot, part in enumerate(parts):
        if by_name(dict.fromkeys(part.columns), ARGUMENT).keys() == set(map_.arguments):  # a stage may have had others
            for argument in added:
                parts[slot] = _with_argument(files, map_, parts[slot], argument, ran_by)
    # A result that was called with another value than its job now has must not come back.
    unusable = (
        shelf.id
        for shelf in snapshot.state.shelves
        for argument in added
        if shelf.map == map_.number
        and (len(argument.values) > 1 or any(each.version not in argument.by_version for each in shelf.result_files))
    )
    first_names = dict(map_.shape.first_names)
    for name in (argument.name for argument in added if argument.name in first_names.values()):
        first_names[name] = f"{name}#{len(map_.arguments)}"
    others = (each for each in map_.shape.added if each.name in map_.arguments)
    shape = replace(
        map_.shape, added=(*others, *(replace(each, by_version={}) for each in added)), first_names=first_names
    )
    arguments = (*map_.arguments, *(argument.name for argument in added))
    commit = replace(commit, arguments=arguments, shape=shape, parts=tuple(parts), unusable=tuple(set(unusable)))
    return commit, replace(map_, arguments=arguments, shape=shape, parts=tuple(parts))


def _with_argument(files: Files, map_: Map, part: Part, argument: AddedArgument, ran_by: Mapping[str, IdSet]) -> Part:
    jobs_by_value: dict[int, IdSet] = {}
    for key, jobs in ran_by.items():
        if (slot := argument.by_version.get(key, 0)) and jobs & part.jobs:
            jobs_by_value[slot] = jobs_by_value.get(slot, IdSet()) | (jobs & part.jobs)
    if not jobs_by_value:
        return replace(part, axes=(*part.axes, argument.values[0].axis))
    # Its jobs were kept through a change of this very value, so only a row for each can say which had which.
    from registry.define.stored_rows import JobRows, write_axis

    values = arrays.stack([next(JobRows.of(files, [each.axis], 1).tables()) for each in argument.values])

    def tables() -> Iterator[pa.Table]:
        for table in JobRows(files, [part], part.jobs).tables():
            ids = table["job_id"].to_pylist()
            slots = [next((slot for slot, jobs in jobs_by_value.items() if job_id in jobs), 0) for job_id in ids]
            columns = arrays.columns_of(table) | arrays.columns_of(values.take(arrays.integers(slots)))
            yield arrays.table_of(columns).drop_columns("job_id")

    axes = (*part.axes, *(each.axis for each in argument.values))
    axis = write_axis(tables(), files, partial(layout.new_jobs_file, map_.number))
    return replace(part, axes=(replace(axis, objects=tuple(name for each in axes for name in each.objects)),))


def no_value(map_: Map, name: str) -> ChangedError:
    return ChangedError(
        f"Map {map_.name!r} has no argument {name!r}, and its old jobs need a value for it. Give the function a "
        f"default, as in {name}=1: the value that those jobs stand for. If the argument was only renamed, call "
        f"reg.rename({map_.name!r}, arguments={{old: {name!r}}}) first. If the calls don't use it, pass "
        f"ignore=[{name!r}]. Or pass name= to start a new map."
    )


def rename(state: State, name: str, to: str | None, arguments: Mapping[str, str]) -> RenameCommit | None:
    """None if there is nothing left to do."""
    to = name if to is None else to
    if both := sorted(arguments.keys() & set(arguments.values())):
        raise ValueError(f"{both[0]!r} is both an old name and a new one. Rename in two steps, through another name.")
    map_, other = state.find_map(name), state.find_map(to)
    if map_ is None:
        return None
    if other and other is not map_:
        if name in other.former_names and map_.number > other.number:
            return None  # it was renamed, and a new map has taken its old name
        raise ValueError(f"There is a map {to!r} already. Choose another name, or remove it: reg[{to!r}].remove()")
    arguments = {old: new for old, new in arguments.items() if _is_left_to_do(map_, old, new)}
    if to == name and not arguments:
        return None
    if map_.versions[map_.version].for_executor:
        raise ValueError(f"Map {name!r} is an executor's, which finds it by its names. It can't be renamed.")
    if arguments:
        check_names([arguments.get(each, each) for each in map_.arguments])
        map_ = _with_names(map_, arguments)
    if to != name:
        map_ = replace(map_, name=to, former_names=(*map_.former_names, name))
    what = f"map {name!r} was renamed" if to != name else f"an argument of map {name!r} was renamed"
    stages = {}
    for key, stage in state.stages.items():
        is_stale = name in stage.recipe.above or (key == name and bool(arguments))
        stages[to if key == name else key] = _reading(stage, name, to, what) if is_stale else stage
    return RenameCommit(map_, stages)


def _is_left_to_do(map_: Map, old: str, new: str) -> bool:
    if new in map_.arguments:
        if old in map_.arguments and old not in map_.shape.former_names:
            raise ValueError(f"Map {map_.name!r} has an argument {new!r} already. Choose another name for {old!r}.")
        return False
    if old not in map_.arguments and old not in map_.shape.former_names:
        raise ValueError(f"Map {map_.name!r} has no argument {old!r}. {suggest(old, map_.arguments)}")
    return old in map_.arguments


def _with_names(map_: Map, names: Mapping[str, str]) -> Map:
    def renamed(some: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(each, each) for each in some)

    def of_axis(axis: Axis) -> Axis:
        columns, heavy, grouping = (
            tuple(renamed_column(each, names) for each in own) for own in (axis.columns, axis.heavy, axis.grouping)
        )
        stored_as = (axis.stored_as or axis.columns) if axis.files else ()
        return replace(axis, columns=columns, heavy=heavy, grouping=grouping, stored_as=stored_as)

    def of_added(added: AddedArgument) -> AddedArgument:
        values = (replace(each, axis=of_axis(each.axis)) for each in added.values)
        return AddedArgument(names.get(added.name, added.name), tuple(values))

    def of_version(version: Version) -> Version:
        seed_by = version.seed_by and sorted(renamed(version.seed_by))
        keywords = (version.keywords or version.arguments) if version.call == "keyword" else ()
        return replace(version, arguments=renamed(version.arguments), seed_by=seed_by, keywords=keywords)

    firsts = {names.get(each, each): map_.shape.first_name(each) for each in map_.arguments}
    shape = Shape(
        tuple(map(of_added, map_.shape.added)),
        {name: first for name, first in firsts.items() if name != first},
        tuple(dict.fromkeys((*map_.shape.former_names, *names))),
    )
    return replace(
        map_,
        arguments=renamed(map_.arguments),
        shape=shape,
        versions={key: of_version(version) for key, version in map_.versions.items()},
        parts=tuple(replace(part, axes=tuple(map(of_axis, part.axes))) for part in map_.parts),
        descriptions=tuple(replace(each, axes=tuple(map(of_axis, each.axes))) for each in map_.descriptions),
        tracked=map_.tracked and replace(map_.tracked, arguments=renamed(map_.tracked.arguments)),
        inputs={},  # their digests cover the names
    )


def _reading(stage: Stage, old: str, new: str, why: str) -> Stage:
    """Its SQL has the old names, so it can't be evaluated. It must still tell which maps are above it."""

    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(new if each == old else each for each in names)

    def of_query(query: StoredQuery) -> StoredQuery:
        return replace(query, maps=renamed(query.maps), stages=renamed(query.stages), tables=renamed(query.tables))

    axes = tuple(replace(axis, query=axis.query and of_query(axis.query)) for axis in stage.recipe.axes)
    const = {name: of_query(query) for name, query in stage.recipe.const.items()}
    return replace(stage, recipe=replace(stage.recipe, digest="", axes=axes, const=const, rename=why))

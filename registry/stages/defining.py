"""`map` with a Query: record the stage, so that its rows can be taken when the function is no longer at hand."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from registry.base.config import Config
from registry.base.errors import QueryError
from registry.define.call_rows import CallRows
from registry.define.extending import with_rows
from registry.define.mapping import MapCall
from registry.define.settling import Policy, tell
from registry.inputs.stage_query import Query
from registry.store.arguments import REPEAT
from registry.store.format.commits import StageCommit
from registry.store.format.documents import build, to_json
from registry.store.format.maps import Axis, Map
from registry.store.format.stages import Recipe, StageAxis, StoredQuery
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.stage_states import stage_states, with_above
from registry.store.store import Store


def define_stage(call: MapCall, store: Store, config: Config) -> tuple[Recipe, State]:
    for query in call.queries:
        if query._registry != (store.files.url, store.id):
            raise ValueError(f"{query!r} belongs to the registry at {query._registry[0]}. A stage reads only its own.")
    before = store.snapshot()
    with call.begin_rows(store, config, before) as rows:
        axes = []
        if call.is_summary:
            rows.add_axis(Axis(1, (REPEAT,)), b"no arguments")
        if call.groups and isinstance(call.groups.source, Query):
            axes.append(StageAxis(_resolved(call.groups.source, before.state)))
        for source in call.sources:
            if source.query:
                axes.append(StageAxis(_resolved(source.query, before.state)))
            else:
                axis, digest = call.add_source(rows, source)
                axes.append(StageAxis(None, tuple(source.names), axis, digest.hex()))
        state, (recipe, lines) = store.transact(partial(_decide, call, rows, axes), since=before.state.number)
    tell(lines)
    return recipe, state


def _decide(
    call: MapCall, rows: CallRows, axes: list[StageAxis], snapshot: Snapshot
) -> tuple[StageCommit | None, tuple[Recipe, list[str]]]:
    state, stage = snapshot.state, snapshot.state.stages.get(call.name)
    has_open_rows = any(axis.query for axis in axes)
    version = call.version
    if (known := state.find_map(call.name)) and (has_open_rows or stage):
        version = replace(version, arguments=known.versions[known.version].arguments)  # until its rows are next taken
    map_, version, begun = call.begin(snapshot, version)
    commit = StageCommit(**vars(begun), recipe=Recipe("", ()))
    if not has_open_rows and (not stage or set(call.version.arguments) > set(map_.arguments) or map_.shape.added):
        commit, map_ = call.reshaped(commit, rows.store, snapshot, map_)
        call.fill(rows, map_, version.id)
    const = {name: _resolved(query, state) for name, query in call.const_queries.items()}
    recipe = Recipe("", tuple(axes), tuple(call.groups.by) if call.groups else (), const)
    if not has_open_rows:  # only its const comes later
        if call.groups:
            rows.split_groups(call.groups.source, call.groups.by, map_)
        commit, named = with_rows(commit, snapshot, map_, rows)
        recipe = replace(recipe, axes=(StageAxis(None, call.version.arguments, None, rows.digest),), rows=named)
    digest = _digest(recipe, with_named_rows=True)
    if stage and stage.recipe.digest == _digest(recipe, with_named_rows=False) and _names_all_rows(recipe, state):
        digest = stage.recipe.digest  # it was stored when a map's name meant all its rows
    settings = {"signature": call.signature, "on_change": call.on_change, "track": call.tracked_arguments}
    if stage and stage.recipe.digest == digest:
        recipe = stage.recipe
    else:
        recipe = replace(recipe, digest=digest)
        _check(call, recipe, state, rows)
        recipe = replace(
            recipe,
            axes=tuple(replace(axis, rows=axis.rows and rows.published(axis.rows, map_)) for axis in recipe.axes),
        )
    is_known = bool(stage and stage.recipe.digest == digest and stage_states(snapshot)[call.name].is_known)
    if has_open_rows and not call.groups and map_.all_jobs and (not is_known or version.id != map_.version):
        is_same = stage and recipe is stage.recipe and version.id == map_.version
        recipe = recipe if is_same else _with_values(recipe, call, rows.store, snapshot, map_, version.id)
    recipe = build(Recipe, json.loads(to_json(vars(recipe) | settings)))
    commit = _with_tracked(replace(commit, recipe=recipe), call, map_, rows.store, is_known)
    policy = Policy(call.on_change, map_.jobs, looks_at_files=is_known)
    settled = call.settled(commit, rows.store, snapshot, map_, version, policy, adds_work=not is_known)
    is_new = settled.commit.changes(map_) or not stage or stage.recipe != recipe
    return (settled.commit if is_new else None), (recipe, settled.lines)


def _digest(recipe: Recipe, *, with_named_rows: bool) -> str:
    def described(query: StoredQuery | None) -> Any:
        if query is None or (query.named_rows and with_named_rows):
            return query
        return {key: value for key, value in vars(query).items() if key != "named_rows"}

    axes = [(described(axis.query), axis.names, axis.digest) for axis in recipe.axes]
    const = [(name, described(query)) for name, query in sorted(recipe.const.items())]
    return hashlib.sha256(to_json([[axes, recipe.group_by, const], recipe.rows and recipe.rows.jobs])).hexdigest()[:32]


def _names_all_rows(recipe: Recipe, state: State) -> bool:
    return not any(state.map_named(each.map).jobs - each.jobs for query in recipe.queries for each in query.named_rows)


def _with_values(recipe: Recipe, call: MapCall, store: Store, snapshot: Snapshot, map_: Map, version_id: str) -> Recipe:
    """Which columns its queries give shows only later, when no code may run to tell what old jobs had for them."""
    values, new, defaults = call.old_values(store, map_, version_id), [], []
    for name in call.signature.keywords:
        with suppress(TypeError, ValueError):  # a value that can be no argument
            if name not in (*map_.arguments, *call.signature.const) and _may_be_given(name, recipe):
                new.append(values.added(name, snapshot))
            elif any(added.name == name for added in map_.shape.added):
                defaults.append(values.own(name))
    return replace(recipe, new_arguments=tuple(filter(None, new)), defaults=tuple(filter(None, defaults)))


def _may_be_given(name: str, recipe: Recipe) -> bool:
    texts = [" ".join([axis.query.sql or "*", *axis.query.by] if axis.query else axis.names) for axis in recipe.axes]
    return any(re.search(rf"\*|^\s*from\b|columns|{re.escape(name)}", text, re.IGNORECASE) for text in texts)


def _check(call: MapCall, recipe: Recipe, state: State, rows: CallRows) -> None:
    from registry.stages.checking import check_queries

    for name in recipe.above:
        if call.name in with_above(state, [name]):
            through = "" if name == call.name else f", through {name!r}"
            raise QueryError(
                f"Stage {call.name!r} would read its own results{through}. Give the new map another name=."
            )
    check_queries(call, recipe, rows.store, rows.config)


def _resolved(query: Query, state: State) -> StoredQuery:
    """With the maps that it reads by name spelled as the registry has them: SQL ignores case."""
    names = {map_.name.lower(): map_.name for map_ in state.maps.values()}
    for name in query._stored.tables:
        if not state.find_map(name) and name.lower() not in names:
            from registry.stages.checking import no_such_map

            raise no_such_map(name, names.values())
    tables = (name if state.find_map(name) else names[name.lower()] for name in query._stored.tables)
    return replace(query._stored, tables=tuple(sorted(set(tables))))


def _with_tracked(commit: StageCommit, call: MapCall, map_: Map, store: Store, is_known: bool) -> StageCommit:
    """The files of the rows that it has so far. Those of later rows are looked at when they are taken."""
    if not (call.tracked_arguments or call.tracked_const):
        return commit
    from registry.define.stored_rows import JobRows
    from registry.define.tracking import TrackedFiles, paths_of_const, paths_of_rows

    paths = paths_of_rows(JobRows(store.files, map_.parts, map_.jobs), call.tracked_arguments)
    if not is_known:
        paths = filter(os.path.exists, paths)  # the rows of a missing file may be about to go
    tracked = TrackedFiles(store.files, call.tracked_arguments, paths, paths_of_const(call.tracked_const))
    return tracked.add_to(commit, map_)

"""Taking a stage's rows: `map` with the answers to its queries. It runs no user code, and unpickles nothing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from registry.base.config import Config
from registry.base.errors import ChangedError, suggest
from registry.base.units import show_count
from registry.define.call_rows import CallRows
from registry.define.extending import with_rows
from registry.dispatch.stopping import stop_workers
from registry.inputs.signature import Signature, check_names
from registry.stages.answering import Answerer
from registry.store.documents import build
from registry.store.ids import IdSet
from registry.store.maps import Input, Map, Version
from registry.store.snapshot import Snapshot
from registry.store.stage_commits import RowsCommit
from registry.store.stage_states import Phase, StageState, stage_states
from registry.store.stages import Recipe, StageAxis, Taken
from registry.store.store import Store
from registry.worker.job import runnable

_MEMORY = 400 << 20  # for DuckDB, which spills past it: whoever takes the rows may be a small job, or on a login node


def take_rows(store: Store, config: Config, snapshot: Snapshot, ready: StageState) -> None:
    """It commits nothing if another process has taken them meanwhile, or if what the queries read has changed."""
    recipe, map_ = snapshot.state.stages[ready.name].recipe, snapshot.state.map_named(ready.name)
    config = replace(config, duckdb={"memory": _MEMORY} | config.duckdb)
    with CallRows(store, config) as rows:
        answerer = Answerer(rows, snapshot)
        const = {name: answerer.const_table(query) for name, query in recipe.const.items()}
        names: list[str] | None = []
        for axis in recipe.axes:
            own = _add_axis(rows, answerer, axis, recipe, map_)
            names = None if names is None or own is None else [*names, *own]
        if names is not None:
            _check_names(names, recipe, map_.versions[map_.version])
        taken = Taken(ready.read, recipe.rows or Input(IdSet()), const)
        decide = partial(_decide, rows, ready.name, map_.arguments if names is None else tuple(names), taken)
        state, stopped = store.transact(decide, since=snapshot.state.number)
    if stopped:
        stop_workers(store, state, stopped)


def _add_axis(rows: CallRows, answerer: Answerer, axis: StageAxis, recipe: Recipe, map_: Map) -> Sequence[str] | None:
    """Returns its names; None if there was nothing to read, so that its columns are not known."""
    if axis.query and recipe.group_by:
        return recipe.group_by if answerer.add_groups(axis.query, list(recipe.group_by), map_) else None
    if axis.query:
        return answerer.add_rows(axis.query)
    if axis.rows:
        files = rows.store.files
        copies = (
            rows.files.receive(os.path.basename(ref["path"]), files.checked_blocks(ref)) for ref in axis.rows.files
        )
        rows.add_axis(replace(axis.rows, files=tuple(copies)), bytes.fromhex(axis.digest))
    return axis.names


def _check_names(names: Sequence[str], recipe: Recipe, version: Version) -> None:
    check_names(names)
    build(Signature, recipe.signature).check(version.call, names)
    for option, wanted in (("track", recipe.track), ("seed_by", version.seed_by or ())):
        for name in set(wanted) - set(names):
            raise ValueError(f"{option} names {name!r}, which is no argument. {suggest(name, names)}")


def _decide(
    rows: CallRows, name: str, arguments: tuple[str, ...], taken: Taken, snapshot: Snapshot
) -> tuple[RowsCommit | None, IdSet]:
    now = stage_states(snapshot).get(name)
    if not now or now.phase is not Phase.READY or now.read != taken.read:
        return None, IdSet()
    stage, map_ = snapshot.state.stages[name], snapshot.state.map_named(name)
    commit = RowsCommit(map_.number, name, arguments, map_.version, taken=taken)
    if (version := map_.versions[map_.version]).arguments != arguments:
        commit = replace(commit, versions=(replace(version, arguments=arguments),))
    if _digests(taken) != _digests(stage.taken):
        commit = replace(commit, reset=map_.all_jobs - snapshot.new)
    if not stage.recipe.rows:
        if stage.recipe.group_by and not rows.split and rows.digest not in map_.inputs and not rows.axes:
            return None, IdSet()  # the map has forgotten these groups since; the next round splits them
        commit, named = with_rows(commit, snapshot, map_, rows, "rerun")
        commit = replace(commit, taken=replace(taken, rows=named))
    # A reset would free a job that may have started under run_once, and such a job has no result to go stale.
    commit = replace(commit, reset=commit.reset - (snapshot.maybe_started - snapshot.done))
    if stage.deferred and stage.deferred.request["options"].get("run_once"):
        _check_none_runs_again(name, commit.reset & (snapshot.done | snapshot.pending))
    if stage.recipe.track:
        commit = _with_tracked(commit, snapshot, map_, stage.recipe, rows.store)
    stopped = (map_.jobs & snapshot.pending) - commit.taken.rows.jobs - commit.reset
    return replace(commit, stopped=stopped), stopped | (commit.reset & snapshot.pending)


def _digests(taken: Taken | None) -> dict[str, str]:
    return {name: table.digest for name, table in taken.const.items()} if taken else {}


def _check_none_runs_again(name: str, again: IdSet) -> None:
    if again:
        some = ", ".join(map(str, again.slice(0, min(20, len(again)))))
        raise ChangedError(
            f"the group or const table of {show_count(len(again), 'job')} has changed, and under run_once nothing "
            f'runs twice unasked. Reset them and submit again: reg.where("job_id IN ({some})").reset()'
            f"{' for the first 20' if len(again) > 20 else ''}, or reg[{name!r}].reset() for the whole stage."
        )


def _with_tracked(commit: RowsCommit, snapshot: Snapshot, map_: Map, recipe: Recipe, store: Store) -> RowsCommit:
    from registry.define.job_rows import JobRows
    from registry.define.tracking import TrackedFiles, paths_of_rows

    parts = list(chain(map_.parts, filter(None, [commit.part])))
    paths = paths_of_rows(JobRows(store.files, parts, commit.taken.rows.jobs), recipe.track)
    folder = runnable(store.files, map_).code["folder"]
    return TrackedFiles(store.files, recipe.track, paths, (), folder).add_to(commit, snapshot, map_, recipe.on_change)

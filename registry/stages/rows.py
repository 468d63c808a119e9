"""Evaluating a stage's queries, and committing the answers as its rows."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import pyarrow as pa

from registry.base.config import Config
from registry.base.errors import QueryError, suggest
from registry.base.revealing import reveal
from registry.define.call_rows import CallRows
from registry.define.extending import with_rows
from registry.define.settling import Policy, settle, tell
from registry.dispatch.stopping import stop_workers
from registry.inputs.arguments import Cells, Columns, answer_columns, streamed, without_columns
from registry.inputs.signature import Signature, check_names
from registry.query.exact import exact_rows
from registry.query.parameters import restored_params
from registry.query.reduce import ParsedQuery
from registry.query.session import Session
from registry.query.tables.views import Views
from registry.store.format.commits import RowsCommit
from registry.store.format.documents import build
from registry.store.format.ids import IdSet
from registry.store.format.maps import Axis, Input, Map, Version
from registry.store.format.stages import ConstTable, Recipe, StageAxis, StoredQuery, Taken
from registry.store.snapshot import Snapshot
from registry.store.stage_states import Phase, StageState, jobs_read, results_of, stage_states
from registry.store.storage.files import random_name
from registry.store.store import Store
from registry.values import arrays
from registry.values.carrying import CellsByName, join_cells
from registry.values.table import Table
from registry.worker.job import runnable

AnswerBlock = tuple[pa.Table, CellsByName]
_MEMORY = 400 << 20  # for DuckDB, which spills past it: whoever takes the rows may be a small job, or on a login node


def parsed(session: Session, query: StoredQuery) -> ParsedQuery:
    params = restored_params(query.params) if query.params else None
    return ParsedQuery(session, reveal(query.sql), reveal(list(query.by)), params)


class Answerer:
    def __init__(self, rows: CallRows, snapshot: Snapshot) -> None:
        self._rows, self._snapshot = rows, snapshot

    def add_rows(self, query: StoredQuery, ignored: Collection[str]) -> list[str] | None:
        """As one more axis. Returns its names, or None if it has no rows."""
        with self._blocks(query) as blocks:
            if first := next(blocks, None):
                source = without_columns(streamed(map(_columns, chain([first], blocks))), ignored)
                self._rows.add(source)
                return source.names
        self._add_no_rows()
        return None

    def add_groups(self, query: StoredQuery, by: list[str], map_: Map) -> bool:
        """Returns whether there are any."""
        from registry.inputs.groups.group_answers import AnswerSource

        if table := self._table(query):
            self._rows.split_groups(AnswerSource(table, by, tells_order=self._rows.tells_order), by, map_)
        else:
            self._add_no_rows()
        return bool(table)

    def const_table(self, query: StoredQuery) -> ConstTable:
        from registry.inputs.groups.group_answers import AnswerSource

        table = self._table(query)
        source = AnswerSource(table, [], tells_order=self._rows.tells_order)
        name = self._rows.store.objects.put(memoryview(arrays.to_ipc(table, compressed=True)))
        return ConstTable(source.digest(), (name, *source.objects))

    def _add_no_rows(self) -> None:
        self._rows.add_axis(Axis(0, ()), hashlib.sha256(b"no rows").digest())

    def _table(self, query: StoredQuery) -> pa.Table:
        """Mapped from a temporary file, so that it need not fit in memory."""
        path, ends = os.path.join(self._rows.files.url, f"{random_name()}.arrow"), [0]
        with self._blocks(query, keeps_empty=True) as blocks, open(path, "wb") as file:
            for block in blocks:
                ends.append(ends[-1] + file.write(arrays.to_ipc(join_cells(*block))))
        if len(ends) == 1:
            return arrays.table_of({})
        data = pa.memory_map(path).read_buffer()
        return arrays.stack([arrays.from_ipc(data[start:stop]) for start, stop in pairwise(ends)])

    @contextmanager
    def _blocks(self, query: StoredQuery, *, keeps_empty: bool = False) -> Iterator[Iterator[AnswerBlock]]:
        snapshot, config = self._snapshot, self._rows.config
        # With one thread and its tables in job order, a sum of floats is the same to the last bit.
        with Session(self._rows.store.files, replace(config, duckdb=config.duckdb | {"threads": 1})) as session:
            views = Views(session, snapshot, results_of(snapshot.state, query), (*query.maps, *query.stages))
            views.named_rows = {each.map: each.jobs for each in query.named_rows}
            try:
                with exact_rows(session, parsed(session, query), views) as (_, blocks):
                    yield (block for block in blocks if keeps_empty or len(block[0]))
            except QueryError:
                # With no result at all to read, the results' columns are not known, and there is nothing to pass on.
                if jobs_read(snapshot.state, query) & snapshot.done or not query.above:
                    raise
                yield iter(())


def _columns(block: AnswerBlock) -> Columns:
    shown, cells = block
    computed = answer_columns(Table(shown.drop_columns(list(cells))))
    return {name: Cells(cells[name], len(shown)) if name in cells else computed[name] for name in shown.column_names}


def take_rows(store: Store, config: Config, snapshot: Snapshot, ready: StageState) -> None:
    """It commits nothing if another process has taken them meanwhile, or if what the queries read has changed."""
    recipe, map_ = snapshot.state.stages[ready.name].recipe, snapshot.state.map_named(ready.name)
    config = replace(config, duckdb={"memory": _MEMORY} | config.duckdb)
    with CallRows(store, config, tells_order=map_.tells_order) as rows:
        answerer = Answerer(rows, snapshot)
        const = {name: answerer.const_table(query) for name, query in recipe.const.items()}
        names: list[str] | None = []
        for axis in recipe.axes:
            own = _add_axis(rows, answerer, axis, recipe, map_)
            names = None if names is None or own is None else [*names, *own]
        if names is not None and (names or not recipe.rows):
            _check_names(names, recipe, map_.versions[map_.version])
        taken = Taken(ready.read, recipe.rows or Input(IdSet()), const)
        given = map_.versions[map_.version].arguments if names is None else tuple(names)
        decide = partial(_decide, rows, ready.name, given, taken)
        state, (stopped, lines) = store.transact(decide, since=snapshot.state.number)
    tell(lines)
    if stopped:
        stop_workers(store, state, stopped)


def _add_axis(rows: CallRows, answerer: Answerer, axis: StageAxis, recipe: Recipe, map_: Map) -> Sequence[str] | None:
    """Returns its names; None if there was nothing to read, so that its columns are not known."""
    if axis.query and recipe.group_by:
        return recipe.group_by if answerer.add_groups(axis.query, list(recipe.group_by), map_) else None
    if axis.query:
        return answerer.add_rows(
            axis.query, set(map_.versions[map_.version].ignored) - set(build(Signature, recipe.signature).keywords)
        )
    if axis.rows:
        rows.add_stored(axis.rows, axis.digest)
    return axis.names


def _check_names(names: Sequence[str], recipe: Recipe, version: Version) -> None:
    check_names(names)
    build(Signature, recipe.signature).check(version.call, names)
    for option, wanted in (("track", recipe.track), ("seed_by", version.seed_by or ())):
        for name in set(wanted) - set(names):
            raise ValueError(f"{option} names {name!r}, which is no argument. {suggest(name, names)}")


def _decide(
    rows: CallRows, name: str, given: tuple[str, ...], taken: Taken, snapshot: Snapshot
) -> tuple[RowsCommit | None, tuple[IdSet, list[str]]]:
    """Also returns the jobs that it takes from their workers, and what to say."""
    now = stage_states(snapshot).get(name)
    if not now or now.phase is not Phase.READY or now.read != taken.read:
        return None, (IdSet(), [])
    stage, map_ = snapshot.state.stages[name], snapshot.state.map_named(name)
    commit = RowsCommit(map_.number, name, given, map_.version, taken=taken)
    if (version := map_.versions[map_.version]).arguments != given:
        commit = replace(commit, versions=(replace(version, arguments=given, keywords=()),))
    commit, map_ = _reshaped(commit, rows, snapshot, map_, stage.recipe)
    if not stage.recipe.rows:
        if stage.recipe.group_by and not rows.split and rows.digest not in map_.inputs and not rows.axes:
            return None, (IdSet(), [])  # the map has forgotten these groups since; the next round splits them
        commit, named = with_rows(commit, snapshot, map_, rows)
        commit = replace(commit, taken=replace(taken, rows=named))
    jobs, folder = commit.taken.rows.jobs, runnable(rows.store.files, map_).code["folder"] if version.code else ""
    if stage.recipe.track:
        commit = _with_tracked(commit, map_, stage.recipe, rows.store, folder)
    is_once = bool(stage.deferred and stage.deferred.request["options"].get("run_once"))
    policy = Policy(stage.recipe.on_change, jobs, folder, forces_rows=True, is_once=is_once)
    settled = settle(replace(commit, stopped=(map_.jobs & snapshot.pending) - jobs), rows.store, snapshot, policy)
    commit = settled.commit
    return commit, (commit.stopped | (commit.reset & snapshot.pending), settled.lines)


def _reshaped(
    commit: RowsCommit, rows: CallRows, snapshot: Snapshot, map_: Map, recipe: Recipe
) -> tuple[RowsCommit, Map]:
    """If its old jobs can take the new columns, and the new rows the missing ones. If not, all are other rows."""
    given, known = commit.arguments, {each.name: each for each in (*map_.shape.added, *recipe.defaults)}
    offered = {each.name: each for each in recipe.new_arguments}
    new, lacking = [name for name in given if name not in map_.arguments], set(map_.arguments) - set(given)
    if not map_.all_jobs or not (new or lacking) or not (set(new) <= offered.keys() and lacking <= known.keys()):
        return commit, map_
    from registry.define.reshaping import with_arguments

    for name in sorted(lacking) if not recipe.rows else ():
        rows.fill(known[name])
    commit = replace(commit, arguments=map_.arguments)
    return with_arguments(commit, rows.store.files, snapshot, map_, [offered[name] for name in new])


def _with_tracked(commit: RowsCommit, map_: Map, recipe: Recipe, store: Store, folder: str) -> RowsCommit:
    from registry.define.stored_rows import JobRows
    from registry.define.tracking import TrackedFiles, paths_of_rows

    parts = list(chain(map_.parts, filter(None, [commit.part])))
    paths = paths_of_rows(JobRows(store.files, parts, commit.taken.rows.jobs), recipe.track)
    return TrackedFiles(store.files, recipe.track, paths, (), folder).add_to(commit, map_)

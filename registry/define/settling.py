"""What an edit reaches, and what becomes of the results: the one place where `on_change` is applied.

Code, groups, tracked files, const tables and the files that calls used are each compared by their own means. Each
comparison gives `Change`s, and `settle` turns those into a commit.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Generic, TypeVar

from registry.base.errors import ChangedError, fit_to_show, suggest
from registry.base.immutable import immutable
from registry.base.terminal import harmless
from registry.base.units import show_count, show_seconds
from registry.define.change import Change
from registry.define.versions import differences, is_edited
from registry.store.format import layout
from registry.store.format.commits import MapCommit
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import GroupIndex, Map, Version
from registry.store.format.needed import paths_of
from registry.store.format.result_files import ResultFile, jobs_of, result_files_within
from registry.store.format.shelves import Basis, Kept, Revived, Shelf
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.storage.files import random_name
from registry.store.store import Store

if TYPE_CHECKING:
    from registry.define.seen import SeenFiles

C = TypeVar("C", bound=MapCommit)

ON_CHANGE = ("error", "keep", "rerun")
_MOST_NAMED = 4


@immutable
class Policy:
    on_change: str
    mapped: IdSet  # the rows that this process has given the map: only their outputs count
    folder: str = ""  # where relative paths start; by default, here
    only: IdSet | None = None  # an executor leaves all other jobs alone
    forces_rows: bool = False  # other groups or const tables come from the stages above
    looks_at_files: bool = True  # not while jobs above may yet rewrite them
    is_once: bool = False  # it is submitted with run_once


@immutable
class Settled(Generic[C]):
    commit: C
    lines: list[str]  # for stderr, once it is committed


def chosen(on_change: str) -> str:
    """With BATCHREG_ON_CHANGE in place of the default."""
    if on_change not in ON_CHANGE:
        raise ValueError(f"on_change can't be {on_change!r}. {suggest(str(on_change), ON_CHANGE)}")
    answer = os.environ.get("BATCHREG_ON_CHANGE") or "error"
    if answer not in ON_CHANGE:
        raise ValueError(f"BATCHREG_ON_CHANGE can't be {answer!r}. {suggest(answer, ON_CHANGE)}")
    return answer if on_change == "error" else on_change


def tell(lines: Iterable[str]) -> None:
    for line in lines:
        if sys.stderr:
            print(harmless(fit_to_show(line)), file=sys.stderr, flush=True)


def settle(commit: C, store: Store, snapshot: Snapshot, policy: Policy) -> Settled[C]:
    """`commit` has the map's new code and rows. It gains what becomes of the old results, or this raises."""
    if commit.map not in snapshot.state.maps:
        return Settled(commit, [])
    try:
        return _Settling(commit, store, snapshot, policy).settled()
    except ChangedError:  # a refusal leaves nothing behind
        for path in set(commit.new_paths()).difference(paths_of(snapshot.state)):
            if path.startswith(layout.jobs(commit.map)):
                store.files.delete(path)
        raise


def check_code(snapshot: Snapshot, map_: Map, version: Version, functions: dict[str, str], on_change: str) -> None:
    """Raises what `settle` would, if that shows before the rows are read, which may take long."""
    if on_change == "error" and map_.version != version.id:
        shelved = (each for shelf in snapshot.state.shelves if shelf.map == map_.number for each in shelf.result_files)
        could_return = jobs_of(each for each in shelved if each.version == version.id)
        changes = _of_code(snapshot, map_, replace(version, code={"functions": functions}))
        if jobs := (_reach(changes) & map_.jobs & (snapshot.done | snapshot.pending)) - could_return:
            raise refusal(snapshot, map_, changes, jobs)


def refusal(snapshot: Snapshot, map_: Map, changes: Sequence[Change], jobs: IdSet) -> ChangedError:
    reached = result_files_within(snapshot.result_files, jobs)
    seconds = sum(each.seconds * len(each.done) / each.rows for each in reached)
    took = f" Their calls took {show_seconds(seconds)}." if seconds else ""
    return ChangedError(
        f"Map {map_.name!r} has {show_count(len(jobs), 'job')} done, queued or running with other sources. "
        f"What changed: {_in_words(changes, jobs)}.{took} "
        'Pass on_change="rerun" to set them aside and run them again, on_change="keep" to keep them as they are, '
        "or name= to start a new map beside this one. BATCHREG_ON_CHANGE=rerun or keep answers for one run, and "
        "ignore= takes out what does not matter."
    )


class _Settling(Generic[C]):
    def __init__(self, commit: C, store: Store, snapshot: Snapshot, policy: Policy) -> None:
        self._commit, self._store, self._snapshot, self._policy = commit, store, snapshot, policy
        self._state, after = snapshot.state, commit.after(snapshot.state)
        self._old, self._map = self._state.maps[commit.map], after.maps[commit.map]
        self._version = self._map.versions[self._map.version]
        self._before, self._now = _basis_of(self._state, self._old), _basis_of(after, self._map)
        self._scope = self._old.all_jobs if policy.only is None else policy.only & self._old.all_jobs
        self._rows = self._map.jobs & self._scope
        self._seen: SeenFiles | None = None

    def settled(self) -> Settled[C]:
        snapshot, policy, kept = self._snapshot, self._policy, self._state.kept_jobs & self._scope
        of_code = _of_code(snapshot, self._old, self._version) if self._has_other_code else []
        of_code = [change._replace(jobs=change.jobs & self._scope) for change in of_code]
        of_files = self._of_files(self._rows & snapshot.done)
        as_they_were = self._kept_with_this_basis(kept)
        of_data = [each._replace(jobs=each.jobs - as_they_were) for each in self._of_basis(self._before, self._scope)]
        of_data += [each._replace(jobs=each.jobs - kept) if each.is_known else each for each in of_files]
        if changed := [each for each in of_files if each.jobs - kept or not each.is_known]:
            # A call that is running may have read it too.
            of_data.append(changed[0]._replace(jobs=self._rows & snapshot.pending - snapshot.maybe_started))
        unkept = as_they_were - _reach(of_files)
        changes = [change for change in (*of_code, *of_data) if change.jobs]
        revived = self._revivals(_reach(changes), snapshot.outdated - unkept if self._shelves else NO_IDS)
        commit = replace(self._commit, unkept=unkept)
        lines: list[str] = []
        if changes or revived:
            commit, lines = self._with_changes(commit, changes, _reach(of_data), revived)
        if self._seen and (index := self._seen.new_index()):
            commit = replace(commit, seen=index)
        if policy.only is None and (count := len(self._outdated(commit))):
            lines.append(
                f"Map {self._map.name!r} has {show_count(count, 'outdated job')}, kept through a change. To run them "
                f'again: reg[{self._map.name!r}].where("job_outdated").reset()'
            )
        return Settled(commit, lines)

    @property
    def _has_other_code(self) -> bool:
        """What was kept through a change of code is of an earlier version than the map's, and is no change now."""
        return self._old.version != self._map.version or (self._policy.only is not None and len(self._map.versions) > 1)

    def _with_changes(
        self, commit: C, changes: list[Change], of_data: IdSet, revived: list[Revived]
    ) -> tuple[C, list[str]]:
        snapshot, on_change = self._snapshot, self._policy.on_change
        live, back = snapshot.done | snapshot.pending, IdSet.union(each.jobs for each in revived)
        reached = _reach(changes) - back
        forced = _reach(change for change in changes if change.is_forced) - back
        if on_change == "error" and (asked := (reached - forced) & live & self._rows):
            raise refusal(snapshot, self._old, changes, asked)
        unasked = reached - _reach(change for change in changes if change.is_edit) if on_change == "rerun" else NO_IDS
        self._check_none_runs_twice(changes, (forced | unasked) & live & self._rows)
        if on_change == "keep":
            reset = forced - snapshot.new
        elif on_change == "rerun":
            reset = reached - snapshot.new
        else:  # failures stay on show, until the next submit
            reset = ((reached - snapshot.failed) | forced) - snapshot.new
        # A reset would free a job that may have started under run_once, and such a job has no result to go stale.
        reset = (reset - (snapshot.maybe_started - snapshot.done)) | back
        staying = (of_data & live) - reset - self._state.kept_jobs
        commit = replace(
            commit,
            reset=reset,
            shelved=tuple(self._shelved(reset)),
            revived=tuple(revived),
            replaced=of_data & reset,
            kept=tuple(each for each in self._kept(staying) if each.jobs),
            stopped=commit.stopped - reset,
        )
        name, lines = self._map.name, []
        if aside := (reset & snapshot.done & self._rows) - back:
            lines.append(
                f"Map {name!r}: set aside {show_count(len(aside), 'result')}. What changed: "
                f"{_in_words(changes, aside)}. Undoing that brings them back."
            )
        if back:
            lines.append(f"Map {name!r}: brought back {show_count(len(back), 'result')}, whose sources are as before.")
        return commit, lines

    def _check_none_runs_twice(self, changes: list[Change], jobs: IdSet) -> None:
        if not self._policy.is_once:
            jobs &= jobs_of(each for each in self._snapshot.result_files if each.ran_once) if jobs else NO_IDS
        if jobs:
            some = ", ".join(map(str, jobs.slice(0, min(20, len(jobs)))))
            raise ChangedError(
                f"The sources of {show_count(len(jobs), 'job')} have changed ({_in_words(changes, jobs)}), and under "
                f'run_once nothing runs twice unasked. Reset them and submit again: reg.where("job_id IN ({some})")'
                f".reset(){' for the first 20' * (len(jobs) > 20)}, or reg[{self._map.name!r}].reset() for all."
            )

    def _kept(self, jobs: IdSet) -> list[Kept]:
        """A call that has not ended may see either the old data or the new."""
        done = jobs & self._snapshot.done
        return [Kept(done, _for_jobs(self._before, done)), Kept(jobs - done, None)]

    def _kept_with_this_basis(self, kept: IdSet) -> IdSet:
        known = [(each.basis, jobs) for each in self._state.kept if each.basis and (jobs := each.jobs & kept)]
        return IdSet.union(jobs - _reach(self._of_basis(basis, jobs)) for basis, jobs in known)

    def _outdated(self, commit: C) -> IdSet:
        if len(self._map.versions) == 1 and not self._state.kept and not commit.kept:
            return NO_IDS
        kept = IdSet.union([self._state.kept_jobs - commit.unkept, *(each.jobs for each in commit.kept)])
        by_version = self._snapshot.by_version(self._map.number)
        others = IdSet.union(jobs for key, jobs in by_version.items() if key != self._map.version)
        return ((kept | others) & self._snapshot.done & self._rows) - commit.reset

    def _of_basis(self, old: Basis, jobs: IdSet) -> list[Change]:
        """How the present data differs from that, for these jobs."""
        changes, is_forced = [], self._policy.forces_rows
        if old.const != self._now.const:
            changes.append(Change("a table in const", jobs, is_forced, is_edit=True))
        if old.groups != self._now.groups:
            from registry.define.placing import changed_groups

            if found := changed_groups(self._store.files, self._map, old.groups, jobs):
                changes.append(Change(self._show_groups(found), found, is_forced, is_edit=True))
        if old.tracked and self._now.tracked and old.tracked.index != self._now.tracked.index:
            from registry.define.tracking import changed_files

            for path, having in changed_files(self._store.files, self._map, old.tracked.index, jobs).items():
                is_from_above = self._seen_files().is_made_above(path)
                changes.append(Change(f"the tracked file {os.fsdecode(path)!r}", having, is_from_above, is_edit=True))
        return changes

    def _show_groups(self, jobs: IdSet) -> str:
        from registry.reading.failures import show_arguments

        example = (jobs & self._snapshot.done & self._old.jobs) or (jobs & self._old.jobs)
        such_as = f", such as {show_arguments(self._store.files, self._snapshot, example.start)}" if example else ""
        return f"the rows of {show_count(len(jobs), 'group')}{such_as}"

    def _of_files(self, jobs: IdSet) -> list[Change]:
        if not self._policy.looks_at_files or not (jobs := jobs & self._snapshot.with_sources):
            return []
        return self._seen_files().changes(result_files_within(self._snapshot.files_with_results_of(jobs), jobs))

    def _seen_files(self) -> "SeenFiles":
        from registry.define.seen import SeenFiles

        policy = self._policy
        self._seen = self._seen or SeenFiles(self._store, self._snapshot, self._map, policy.mapped, policy.folder)
        return self._seen

    @cached_property
    def _shelves(self) -> list[Shelf]:
        return [shelf for shelf in self._state.shelves if shelf.map == self._map.number]

    def _revivals(self, reached: IdSet, outdated: IdSet) -> list[Revived]:
        """For the jobs that have no result of the present sources, and none on its way."""
        snapshot, revived = self._snapshot, []
        wanted = self._rows - (snapshot.done - outdated - reached) - (snapshot.pending - reached)
        wanted -= snapshot.maybe_started - snapshot.done
        for shelf in reversed(self._shelves if wanted else []):
            of_this_code = (each for each in shelf.result_files if each.version == self._version.id)
            if not shelf.basis or shelf.id in self._commit.unusable:
                continue
            if jobs := jobs_of(result_files := result_files_within(of_this_code, wanted)):
                jobs -= _reach(self._of_basis(shelf.basis, jobs))
                if watched := [each for each in result_files_within(result_files, jobs) if each.with_sources]:
                    jobs -= _reach(self._seen_files().changes(watched, are_set_aside=True))
            if jobs:
                revived.append(Revived(shelf.id, jobs))
                wanted -= jobs
        return revived

    def _shelved(self, jobs: IdSet) -> Iterable[Shelf]:
        """One for each basis that these results were made from."""
        jobs, state = jobs & self._snapshot.done, self._state
        bases = [(jobs - state.kept_jobs, self._before), *((each.jobs & jobs, each.basis) for each in state.kept)]
        for own, basis in bases:
            if own:
                key = random_name()
                found = result_files_within(self._snapshot.files_with_results_of(own), own)
                epochs = tuple(replace(note, jobs=part) for note in state.resets if (part := note.jobs & own))
                result_files = tuple(_on_shelf(each, key) for each in found)
                yield Shelf(key, self._map.number, result_files, epochs, basis and _for_jobs(basis, own))


def _on_shelf(result_file: ResultFile, shelf: str) -> ResultFile:
    """With an origin of its own, since it may come back beside the rest of its file."""
    return replace(result_file, origin=hashlib.sha256(f"{shelf} {result_file.origin}".encode()).hexdigest()[:16])


def _of_code(snapshot: Snapshot, map_: Map, version: Version) -> list[Change]:
    """The jobs that another version ran or may still run, the map's present one first."""
    found: dict[str, list[IdSet]] = {map_.version: []}
    for result_file in snapshot.result_files:
        if result_file.map == map_.number:
            found.setdefault(result_file.version, []).append(result_file.jobs)
    for run in snapshot.runs.values():  # a worker that has not yet heard of a cancel could still bring a result
        for map_plan in run.submission.map_plans:
            if map_plan.map == map_.number:
                found.setdefault(map_plan.version.id, []).append(map_plan.jobs & run.unrecorded)
    others = {key: IdSet.union(sets) for key, sets in found.items() if key != version.id and sets}
    return [
        Change(differences(map_.versions[key], version), jobs, is_edit=is_edited(map_.versions[key], version))
        for key, jobs in others.items()
    ]


def _basis_of(state: State, map_: Map) -> Basis:
    stage = state.stages.get(map_.name)
    tables = sorted(stage.taken.const.items()) if stage and stage.taken else []
    return Basis(map_.groups, map_.tracked, " ".join(f"{name}={table.digest}" for name, table in tables))


def _for_jobs(basis: Basis, jobs: IdSet) -> Basis:
    groups = (GroupIndex(own, each.index, ()) for each in basis.groups if (own := each.jobs & jobs))
    return replace(basis, groups=tuple(groups))


def _reach(changes: Iterable[Change]) -> IdSet:
    return IdSet.union(change.jobs for change in changes)


def _in_words(changes: Sequence[Change], jobs: IdSet) -> str:
    named = list(dict.fromkeys(change.what for change in changes if change.jobs & jobs))
    named = [what for what in named if what.replace("the file", "the tracked file", 1) not in set(named) - {what}]
    named = [what for what in named if not any(f", {other}," in f", {what}," for other in named if other != what)]
    more = f"; and {len(named) - _MOST_NAMED:,} more" if len(named) > _MOST_NAMED else ""
    return "; ".join(named[:_MOST_NAMED]) + more

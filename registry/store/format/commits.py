"""The kinds of commit. Each applies itself to the state.

A new kind is an `immutable` class that derives from `Commit`. Its fields are the format: see docs/format.md.
"""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar

from registry.base.errors import RegistryError
from registry.base.immutable import immutable
from registry.store.format.documents import build, given_fields
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import Description, GroupIndex, Input, Map, Part, Shape, Tracked, Version
from registry.store.format.needed import paths_of
from registry.store.format.notes import Note, notes_without
from registry.store.format.result_files import ResultFile, jobs_of
from registry.store.format.shelves import Kept, Revived, Shelf, shelves_without
from registry.store.format.stages import DeferredSubmit, Recipe, Stage, Taken
from registry.store.format.state import State, check_readable
from registry.store.format.submissions import Launch, Steward, Submission
from registry.store.storage.files import FileRef
from registry.values.names import has_order

_INPUTS_KEPT = 64  # for each map; an input that is forgotten is only matched again
_KINDS: dict[str, type["Commit"]] = {}


@immutable
class Commit:
    kind: ClassVar[str]

    _: KW_ONLY
    features: tuple[str, ...] = ()  # that readers must know from now on
    # The log fills these in.
    format: int = 1  # is given in the first commit of a format
    time: float = 0.0
    token: str = ""

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    def apply(self, state: State) -> State:
        """`state` has this commit's number already."""
        raise NotImplementedError

    def needs(self) -> Iterator[str]:
        """The features without which a reader would misread it."""
        return iter(())

    def new_paths(self) -> Iterator[str]:
        """Its files whose names may not be on disk yet. The log sees to that before it publishes the commit."""
        return paths_of(self)

    def after(self, state: State) -> State:
        format_, features = max(state.format, self.format), tuple(dict.fromkeys(state.features + self.features))
        return self.apply(replace(state, number=state.number + 1, token=self.token, format=format_, features=features))

    def to_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in given_fields(self).items() if key not in ("time", "token")}
        return {"kind": self.kind, **fields, "time": self.time, "token": self.token}  # readers find the token last


def commit_from_json(number: int, fields: Mapping[str, Any]) -> Commit:
    check_readable(fields.get("format", 1), fields.get("features", ()))
    if fields["kind"] not in _KINDS:
        raise RegistryError(
            f"Commit {number} is of the kind {fields['kind']!r}, which this version of batch-registry "
            "does not know. A newer version wrote it: upgrade to open this registry."
        )
    return build(_KINDS[fields["kind"]], fields)


@immutable
class UpgradeCommit(Commit):
    """Ends format 1. Its readers don't know this kind, so they stop here, also if they have the registry open."""

    kind = "upgrade"

    def apply(self, state: State) -> State:
        return replace(state, format_1_submissions=tuple(state.submissions))


@immutable
class MapCommit(Commit):
    """Creates or extends a map, and makes `version` its current code."""

    kind = "map"
    map: int
    name: str
    arguments: tuple[str, ...]
    version: str
    reset: IdSet = NO_IDS
    versions: tuple[Version, ...] = ()
    part: Part | None = None
    groups: tuple[GroupIndex, ...] = ()
    digest: str = ""  # of the input
    input: Input | None = None
    description: Description | None = None
    tracked: Tracked | None = None
    tells_order: bool = False  # for a new map
    origins: dict[str, IdSet] | None = None  # those that change
    seen: FileRef | None = None
    # With an argument added: the map's shape, and all its earlier parts as they are now.
    shape: Shape | None = None
    parts: tuple[Part, ...] = ()
    aside: IdSet = NO_IDS  # rows that leave the map's jobs
    restored: IdSet = NO_IDS  # and that come back
    stopped: IdSet = NO_IDS  # those that leave while they are queued or running
    # What becomes of results. The jobs of the first three are all among `reset`.
    shelved: tuple[Shelf, ...] = ()
    revived: tuple[Revived, ...] = ()
    replaced: IdSet = NO_IDS  # whose data has changed
    kept: tuple[Kept, ...] = ()
    unkept: IdSet = NO_IDS  # whose data is again what their results were made from
    unusable: tuple[str, ...] = ()  # shelves whose results can never come back

    def apply(self, state: State) -> State:
        state = self._with_results_settled(state)
        map_ = state.maps.get(self.map) or Map(self.map, self.name, self.arguments, tells_order=self.tells_order)
        map_ = replace(
            map_,
            arguments=map_.arguments if map_.all_jobs and not self.shape else self.arguments,
            tracked=self.tracked or map_.tracked,
            version=self.version,
            versions=map_.versions | {version.id: version for version in self.versions},
            origins=map_.origins | (self.origins or {}),
            seen=self.seen or map_.seen,
            shape=self.shape or map_.shape,
            parts=self.parts or map_.parts,
        )
        if self.aside or self.restored:
            jobs = (map_.jobs | self.restored) - self.aside
            map_ = replace(map_, jobs=jobs, aside=map_.all_jobs - jobs)
        if self.replaced:
            note = Note(self.replaced, commit=state.number)
            map_ = replace(map_, replacements=(*notes_without(map_.replacements, self.replaced), note))
        if self.part:
            map_ = replace(map_, parts=(*map_.parts, self.part), jobs=map_.jobs | self.part.jobs)
            state = replace(state, next_id=self.part.first + self.part.count)
        for index in self.groups:
            inputs = _inputs_without(map_, index.jobs)
            map_ = replace(map_, groups=(*_groups_without(map_, index.jobs), index), inputs=inputs)
        if self.description:
            map_ = replace(map_, descriptions=(*map_.descriptions, self.description))
        if self.input:
            inputs = map_.inputs | {self.digest: self.input}
            map_ = replace(map_, inputs=dict(list(inputs.items())[-_INPUTS_KEPT:]))
        return state.with_map(map_)

    def _with_results_settled(self, state: State) -> State:
        state = state.reset(self.reset).unkept(self.unkept)
        for revived in self.revived:
            state = state.reviving(revived)
        if self.shelved or self.kept or self.unusable:
            shelves = (*state.shelves, *self.shelved)
            shelves = tuple(replace(each, basis=None) if each.id in self.unusable else each for each in shelves)
            state = replace(state, shelves=shelves, kept=state.kept + self.kept)
        return CancelCommit(self.stopped, "its map no longer had its row").apply(state) if self.stopped else state

    @property
    def _edits(self) -> bool:
        of_rows = (self.shape, self.aside, self.restored, self.seen, self.origins)
        return any((*of_rows, self.shelved, self.revived, self.replaced, self.kept, self.unkept))

    def changes(self, map_: Map) -> bool:
        added = (self.reset, self.versions, self.part, self.groups, self.input, self.description, self.tracked)
        return any(added) or self._edits or self.version != map_.version

    def needs(self) -> Iterator[str]:
        has_sources = any(version.sources or version.ignored for version in self.versions)
        if self._edits or has_sources or (self.part and has_order(self.part.columns)):
            yield "edits"
        if any(version.is_async for version in self.versions):
            yield "waiting"

    def new_paths(self) -> Iterator[str]:
        return paths_of(replace(self, shelved=(), kept=()))


@immutable
class RenameCommit(Commit):
    """Replaces a map with the same under other names, and all the stages, since some may name it."""

    kind = "rename"
    map: Map
    stages: dict[str, Stage]

    def apply(self, state: State) -> State:
        return replace(state.with_map(self.map), stages=self.stages)

    def needs(self) -> Iterator[str]:
        yield "edits"

    def new_paths(self) -> Iterator[str]:
        return iter(())


@immutable
class SubmitCommit(Commit):
    kind = "submit"
    submission: Submission
    stages: tuple[str, ...] = ()  # whose deferred submit this carries out

    def apply(self, state: State) -> State:
        owned = self.submission.owned
        return state.deferring(self.stages, None).revoked(owned).unkept(owned).with_submission(self.submission)

    def needs(self) -> Iterator[str]:
        yield "lean"
        if self.submission.label or self.submission.awaits_work_command or self.submission.options.nodes > 1:
            yield "launching"
        if self.submission.has_flights:
            yield "waiting"

    def new_paths(self) -> Iterator[str]:
        return (plan.file["path"] for plan in self.submission.map_plans if plan.file)


@immutable
class LaunchCommit(Commit):
    """Adds a launch to a submission, or replaces the one with that number."""

    kind = "launch"
    submission: str
    number: int
    launch: Launch

    def needs(self) -> Iterator[str]:
        yield "lean"

    def apply(self, state: State) -> State:
        submission = state.submissions[self.submission]
        launches = (*submission.launches[: self.number], self.launch, *submission.launches[self.number + 1 :])
        return state.with_submission(replace(submission, launches=launches))


@immutable
class CancelCommit(Commit):
    kind = "cancel"
    jobs: IdSet
    reason: str = ""

    def apply(self, state: State) -> State:
        note = Note(self.jobs, self.reason, state.number)
        return replace(state, cancelled=notes_without(state.cancelled, self.jobs) + (note,))  # noqa: RUF005


@immutable
class CloseCommit(Commit):
    """Ends a submission. What counts of it is listed here, so its run's folder is not read again."""

    kind = "close"
    submission: str
    result_files: tuple[ResultFile, ...] = field(metadata={"key": "pieces"})
    lost: tuple[Note, ...]
    maybe_started: IdSet = field(default=NO_IDS, metadata={"key": "spent"})
    history: FileRef | None = None
    copied: bool = False  # the run was a copy's

    def apply(self, state: State) -> State:
        return replace(
            state,
            submissions={key: each for key, each in state.submissions.items() if key != self.submission},
            result_files=state.result_files + self.result_files,
            cancelled=notes_without(state.cancelled, jobs_of(self.result_files)),
            lost=state.lost + self.lost,
            maybe_started=state.maybe_started | self.maybe_started,
            histories=state.histories + ((self.history,) if self.history else ()),
        )

    def new_paths(self) -> Iterator[str]:
        return iter([self.history["path"]] if self.history else [])


@immutable
class ResetCommit(Commit):
    kind = "reset"
    jobs: IdSet

    def apply(self, state: State) -> State:
        return replace(state.reset(self.jobs), shelves=shelves_without(state.shelves, self.jobs))


@immutable
class RemoveCommit(Commit):
    """Takes jobs from their maps. A map that loses its last job goes, unless it is a stage."""

    kind = "remove"
    jobs: IdSet
    stages: tuple[str, ...] = ()  # that go as a whole; their jobs are all among `jobs`
    empties_shelves: bool = False  # of all jobs

    def apply(self, state: State) -> State:
        jobs, maps = self.jobs, {}
        stages = {name: stage for name, stage in state.stages.items() if name not in self.stages}
        for number, map_ in state.maps.items():
            if not map_.all_jobs & jobs and map_.name not in self.stages:
                maps[number] = map_
            elif (left := map_.all_jobs - jobs) or map_.name in stages:
                if (stage := stages.get(map_.name)) and stage.taken and map_.jobs & jobs:
                    stages[map_.name] = replace(stage, taken=replace(stage.taken, read=""))
                maps[number] = replace(
                    map_,
                    jobs=map_.jobs - jobs,
                    aside=map_.aside - jobs,
                    descriptions=tuple(each for each in map_.descriptions if each.jobs & left),
                    parts=tuple(part for part in map_.parts if part.jobs & left),
                    inputs=_inputs_without(map_, jobs),
                    groups=_groups_without(map_, jobs),
                    origins={name: given - jobs for name, given in map_.origins.items()},
                    replacements=notes_without(map_.replacements, jobs),
                )
        return replace(
            state.revoked(jobs).unkept(jobs),
            shelves=() if self.empties_shelves else shelves_without(state.shelves, jobs),
            maps=maps,
            stages=stages,
            maybe_started=state.maybe_started - jobs,
        )


@immutable
class SyncCommit(Commit):
    """These files hold their jobs' outcomes from now on."""

    kind = "sync"
    result_files: tuple[ResultFile, ...] = field(metadata={"key": "pieces"})
    maybe_started: IdSet = field(default=NO_IDS, metadata={"key": "spent"})
    histories: tuple[FileRef, ...] | None = None  # all of them, if they change

    def apply(self, state: State) -> State:
        state = state.revoked(jobs_of(self.result_files))
        return replace(
            state,
            result_files=state.result_files + self.result_files,
            maybe_started=state.maybe_started | self.maybe_started,
            histories=state.histories if self.histories is None else self.histories,
        )


@immutable
class MergeCommit(SyncCommit):
    """As a sync, but the outcomes are another registry's."""

    kind = "merge"
    kept: IdSet = NO_IDS  # those that were kept there through a change of their data

    def apply(self, state: State) -> State:
        state = super().apply(state).unkept(jobs_of(self.result_files))
        return replace(state, kept=(*state.kept, Kept(self.kept, None))) if self.kept else state

    def needs(self) -> Iterator[str]:
        return iter(["edits"] if self.kept else [])


@immutable
class RepairCommit(Commit):
    """Resets the jobs, and forgets the damaged files that can be done without and the code of these versions."""

    kind = "repair"
    jobs: IdSet
    files: tuple[str, ...]
    versions: tuple[str, ...]

    def apply(self, state: State) -> State:
        gone = set(self.files)
        maps = {
            number: replace(
                map_,
                inputs={digest: known for digest, known in map_.inputs.items() if gone.isdisjoint(paths_of(known))},
                descriptions=tuple(each for each in map_.descriptions if gone.isdisjoint(paths_of(each))),
                tracked=map_.tracked if map_.tracked and gone.isdisjoint(paths_of(map_.tracked)) else None,
                seen=map_.seen if map_.seen and map_.seen["path"] not in gone else None,
                versions={
                    key: replace(version, stamp="", code={}) if key in self.versions else version
                    for key, version in map_.versions.items()
                },
            )
            for number, map_ in state.maps.items()
        }
        histories = tuple(ref for ref in state.histories if ref["path"] not in gone)
        stages = {name: _stage_without(stage, gone) for name, stage in state.stages.items()}
        shelves = tuple(sound for shelf in state.shelves if (sound := _shelf_without(shelf, gone)).result_files)
        kept = tuple(each if gone.isdisjoint(paths_of(each)) else Kept(each.jobs, None) for each in state.kept)
        state = replace(state, maps=maps, histories=histories, stages=stages, shelves=shelves, kept=kept)
        return state.reset(self.jobs)


@immutable
class CleanCommit(Commit):
    """Says which files are about to be deleted, so that a writer who made one of them does not commit it."""

    kind = "clean"
    files: tuple[str, ...]

    def apply(self, state: State) -> State:
        return state


def _shelf_without(shelf: Shelf, gone: set[str]) -> Shelf:
    result_files = tuple(each for each in shelf.result_files if gone.isdisjoint(paths_of(each)))
    basis = shelf.basis if shelf.basis and gone.isdisjoint(paths_of(shelf.basis)) else None
    return replace(shelf, result_files=result_files, basis=basis)


def _stage_without(stage: Stage, gone: set[str]) -> Stage:
    """Its rows will be taken again; and without its digest, the next `map` call stores the recipe again."""
    if stage.taken and not gone.isdisjoint(paths_of(stage.taken)):
        # The digests stay, or its const tables would look changed, and its jobs would be reset.
        const = {name: replace(table, objects=()) for name, table in stage.taken.const.items()}
        stage = replace(stage, taken=Taken("", Input(stage.taken.rows.jobs), const) if const else None)
    return stage if gone.isdisjoint(paths_of(stage.recipe)) else replace(stage, recipe=replace(stage.recipe, digest=""))


def _inputs_without(map_: Map, jobs: IdSet) -> dict[str, Input]:
    return {digest: known for digest, known in map_.inputs.items() if not known.jobs & jobs}


def _groups_without(map_: Map, jobs: IdSet) -> tuple[GroupIndex, ...]:
    return tuple(replace(index, jobs=left) for index in map_.groups if (left := index.jobs - jobs))


@immutable
class StageCommit(MapCommit):
    """Makes a map a stage, or gives a stage new code or a new recipe."""

    kind = "stage"
    recipe: Recipe = field(kw_only=True)

    def apply(self, state: State) -> State:
        stage = state.stages.get(self.name)
        stage = replace(stage, recipe=self.recipe) if stage else Stage(self.recipe)
        return replace(super().apply(state), stages=state.stages | {self.name: stage})

    def needs(self) -> Iterator[str]:
        yield from super().needs()
        if self.recipe.new_arguments or any(query.named_rows for query in self.recipe.queries):
            yield "edits"


@immutable
class RowsCommit(MapCommit):
    """These are a stage's rows from now on. Its other jobs are set aside."""

    kind = "rows"
    taken: Taken = field(kw_only=True)

    def apply(self, state: State) -> State:
        state = super().apply(state)
        map_, jobs = state.maps[self.map], self.taken.rows.jobs
        state = state.with_map(replace(map_, arguments=self.arguments, jobs=jobs, aside=map_.all_jobs - jobs))
        return replace(state, stages=state.stages | {self.name: replace(state.stages[self.name], taken=self.taken)})


@immutable
class DeferCommit(Commit):
    """Keeps a submit for these stages until their rows are known; or, with none, drops theirs."""

    kind = "hold"
    stages: tuple[str, ...]
    deferred: DeferredSubmit | None = field(default=None, metadata={"key": "held"})

    def apply(self, state: State) -> State:
        return state.deferring(self.stages, self.deferred)

    def needs(self) -> Iterator[str]:
        options = self.deferred.request["options"] if self.deferred else {}
        return iter(["waiting"] if options.get("concurrency") or options.get("limits") else [])


@immutable
class StewardCommit(Commit):
    """Sets the steward of a submission. With none, it says that there is no longer one."""

    kind = "steward"
    key: str
    steward: Steward | None = None

    def apply(self, state: State) -> State:
        others = {key: steward for key, steward in state.stewards.items() if key != self.key}
        return replace(state, stewards=others | ({self.key: self.steward} if self.steward else {}))

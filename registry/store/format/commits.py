"""The kinds of commit. Each applies itself to the state.

A new kind is a frozen dataclass that derives from `Commit`. Its fields are the format: see docs/format.md.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from registry.base.errors import RegistryError
from registry.store.format.documents import build, given_fields
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import Description, GroupIndex, Input, Map, Part, Tracked, Version
from registry.store.format.needed import paths_of
from registry.store.format.notes import Note, notes_without
from registry.store.format.result_files import ResultFile, jobs_of
from registry.store.format.stages import DeferredSubmit, Recipe, Stage, Taken
from registry.store.format.state import State, check_readable
from registry.store.format.submissions import Launch, Steward, Submission
from registry.store.storage.files import FileRef

_INPUTS_KEPT = 64  # for each map; an input that is forgotten is only matched again
_KINDS: dict[str, type["Commit"]] = {}


@dataclass(frozen=True, kw_only=True)
class Commit:
    kind: ClassVar[str]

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


@dataclass(frozen=True)
class UpgradeCommit(Commit):
    """Ends format 1. Its readers don't know this kind, so they stop here, also if they have the registry open."""

    kind = "upgrade"

    def apply(self, state: State) -> State:
        return replace(state, format_1_submissions=tuple(state.submissions))


@dataclass(frozen=True)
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

    def apply(self, state: State) -> State:
        state = state.reset(self.reset)
        map_ = state.maps.get(self.map) or Map(self.map, self.name, self.arguments)
        map_ = replace(
            map_,
            arguments=map_.arguments if map_.all_jobs else self.arguments,
            tracked=self.tracked or map_.tracked,
            version=self.version,
            versions=map_.versions | {version.id: version for version in self.versions},
        )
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

    def changes(self, map_: Map) -> bool:
        added = (self.reset, self.versions, self.part, self.groups, self.input, self.description, self.tracked)
        return any(added) or self.version != map_.version


@dataclass(frozen=True)
class SubmitCommit(Commit):
    kind = "submit"
    submission: Submission
    stages: tuple[str, ...] = ()  # whose deferred submit this carries out

    def apply(self, state: State) -> State:
        return state.deferring(self.stages, None).revoked(self.submission.owned).with_submission(self.submission)

    def needs(self) -> Iterator[str]:
        if self.submission.label or self.submission.awaits_work_command or self.submission.options.nodes > 1:
            yield "launching"

    def new_paths(self) -> Iterator[str]:
        return (plan.file["path"] for plan in self.submission.map_plans if plan.file)


@dataclass(frozen=True)
class LaunchCommit(Commit):
    """Adds a launch to a submission, or replaces the one with that number."""

    kind = "launch"
    submission: str
    number: int
    launch: Launch

    def apply(self, state: State) -> State:
        submission = state.submissions[self.submission]
        launches = (*submission.launches[: self.number], self.launch, *submission.launches[self.number + 1 :])
        return state.with_submission(replace(submission, launches=launches))


@dataclass(frozen=True)
class CancelCommit(Commit):
    kind = "cancel"
    jobs: IdSet
    reason: str = ""

    def apply(self, state: State) -> State:
        note = Note(self.jobs, self.reason, state.number)
        return replace(state, cancelled=notes_without(state.cancelled, self.jobs) + (note,))  # noqa: RUF005


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class ResetCommit(Commit):
    kind = "reset"
    jobs: IdSet

    def apply(self, state: State) -> State:
        return state.reset(self.jobs)


@dataclass(frozen=True)
class RemoveCommit(Commit):
    """Takes jobs from their maps. A map that loses its last job goes, unless it is a stage."""

    kind = "remove"
    jobs: IdSet
    stages: tuple[str, ...] = ()  # that go as a whole; their jobs are all among `jobs`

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
                )
        return replace(
            state.revoked(jobs),
            maps=maps,
            stages=stages,
            maybe_started=state.maybe_started - jobs,
        )


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class MergeCommit(SyncCommit):
    """As a sync, but the outcomes are another registry's."""

    kind = "merge"


@dataclass(frozen=True)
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
                versions={
                    key: replace(version, stamp="", code={}) if key in self.versions else version
                    for key, version in map_.versions.items()
                },
            )
            for number, map_ in state.maps.items()
        }
        histories = tuple(ref for ref in state.histories if ref["path"] not in gone)
        stages = {name: _stage_without(stage, gone) for name, stage in state.stages.items()}
        return replace(state, maps=maps, histories=histories, stages=stages).reset(self.jobs)


@dataclass(frozen=True)
class CleanCommit(Commit):
    """Says which files are about to be deleted, so that a writer who made one of them does not commit it."""

    kind = "clean"
    files: tuple[str, ...]

    def apply(self, state: State) -> State:
        return state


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


@dataclass(frozen=True)
class StageCommit(MapCommit):
    """Makes a map a stage, or gives a stage new code or a new recipe."""

    kind = "stage"
    recipe: Recipe = field(kw_only=True)

    def apply(self, state: State) -> State:
        stage = state.stages.get(self.name)
        stage = replace(stage, recipe=self.recipe) if stage else Stage(self.recipe)
        return replace(super().apply(state), stages=state.stages | {self.name: stage})


@dataclass(frozen=True)
class RowsCommit(MapCommit):
    """These are a stage's rows from now on. Its other jobs are set aside, and those of `stopped` are cancelled."""

    kind = "rows"
    taken: Taken = field(kw_only=True)
    stopped: IdSet = NO_IDS

    def apply(self, state: State) -> State:
        state = super().apply(state)
        if self.stopped:
            state = CancelCommit(self.stopped, "its stage no longer had its row").apply(state)
        map_, jobs = state.maps[self.map], self.taken.rows.jobs
        state = state.with_map(replace(map_, arguments=self.arguments, jobs=jobs, aside=map_.all_jobs - jobs))
        return replace(state, stages=state.stages | {self.name: replace(state.stages[self.name], taken=self.taken)})


@dataclass(frozen=True)
class DeferCommit(Commit):
    """Keeps a submit for these stages until their rows are known; or, with none, drops theirs."""

    kind = "hold"
    stages: tuple[str, ...]
    deferred: DeferredSubmit | None = field(default=None, metadata={"key": "held"})

    def apply(self, state: State) -> State:
        return state.deferring(self.stages, self.deferred)


@dataclass(frozen=True)
class StewardCommit(Commit):
    """Sets the steward of a submission. With none, it says that there is no longer one."""

    kind = "steward"
    key: str
    steward: Steward | None = None

    def apply(self, state: State) -> State:
        others = {key: steward for key, steward in state.stewards.items() if key != self.key}
        return replace(state, stewards=others | ({self.key: self.steward} if self.steward else {}))

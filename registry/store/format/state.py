"""What the commits add up to."""

from collections.abc import Iterable
from dataclasses import field, replace
from functools import cached_property

from registry.base.errors import RegistryError, suggest
from registry.base.immutable import immutable
from registry.store.format import layout
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.layout import check_format
from registry.store.format.maps import Map
from registry.store.format.notes import Note, Summed, noted, notes_without, union_of
from registry.store.format.result_files import ResultFile, result_files_within
from registry.store.format.shelves import Kept, Revived, Shelf, kept_without, shelf_without
from registry.store.format.stages import DeferredSubmit, Stage
from registry.store.format.submissions import Steward, Submission
from registry.store.storage.files import FileRef

# The additions to format 2 that this version knows. The first commit that needs one names it, and a reader that does
# not know it then refuses the registry, even from a checkpoint. So an addition needs no new format.
FEATURES: frozenset[str] = frozenset({"secrets", "launching", "edits", "waiting", "lean"})


@immutable
class State:
    number: int = 0  # of the last commit
    token: str = ""  # and its random token, which tells this history from a copy that went its own way
    next_id: int = 0
    maps: dict[int, Map] = field(default_factory=dict)
    submissions: dict[str, Submission] = field(default_factory=dict)  # the open ones
    # outcomes that no open submission holds
    result_files: tuple[ResultFile, ...] = field(default=(), metadata={"key": "pieces"})
    cancelled: tuple[Note, ...] = ()
    lost: tuple[Note, ...] = ()
    # may have started under run_once
    maybe_started: IdSet = field(default=NO_IDS, metadata={"key": "spent"})
    # the newest first, and they may overlap: taking jobs out of all earlier ones at each reset would be slow
    reset_log: tuple[Note, ...] = field(default=(), metadata={"key": "resets"})
    histories: tuple[FileRef, ...] = ()
    stages: dict[str, Stage] = field(default_factory=dict)  # by the name of its map
    stewards: dict[str, Steward] = field(default_factory=dict)  # by their keys
    format: int = 1
    features: tuple[str, ...] = ()  # that a reader must know
    format_1_submissions: tuple[str, ...] = ()  # those that were open at the upgrade
    shelves: tuple[Shelf, ...] = ()  # the oldest first
    kept: tuple[Kept, ...] = ()

    def __post_init__(self) -> None:
        for name in ("result_files", "cancelled", "lost"):
            if not isinstance(records := getattr(self, name), Summed):
                object.__setattr__(self, name, Summed(records))

    @cached_property
    def resets(self) -> tuple[Note, ...]:
        """The last reset of each job that has had one."""
        by_commit, seen = dict[int, IdSet](), IdSet()
        for note in self.reset_log:  # a result that comes back brings its epoch, so one may be there twice
            by_commit[note.commit] = by_commit.get(note.commit, NO_IDS) | (note.jobs - seen)
            seen |= note.jobs
        return tuple(Note(jobs, commit=commit) for commit, jobs in by_commit.items() if commit and jobs)

    @cached_property
    def jobs(self) -> IdSet:
        return IdSet.union(map_.jobs for map_ in self.maps.values())

    @cached_property
    def all_jobs(self) -> IdSet:
        """With those whose rows are set aside."""
        return IdSet.union(map_.all_jobs for map_ in self.maps.values())

    def find_map(self, name: str) -> Map | None:
        return next((map_ for map_ in self.maps.values() if map_.name == name), None)

    def map_named(self, name: str) -> Map:
        if map_ := self.find_map(name):
            return map_
        raise UnknownMapError(f"There is no map {name!r}. {suggest(name, [m.name for m in self.maps.values()])}")

    def map_of(self, job_id: int) -> Map:
        for map_ in self.maps.values():
            if job_id in map_.jobs:
                return map_
        raise ValueError(f"There is no job {job_id} in this registry. The `jobs` table lists the ids.")

    def is_format_1(self, submission_id: str) -> bool:
        """Whether this submission was made in format 1. Its chunks are never split or claimed in blocks."""
        return self.format == 1 or submission_id in self.format_1_submissions

    def crew_of(self, submission: Submission) -> Submission:
        """The open submission whose launches and lease serve this one: its pool, or else itself."""
        return self.submissions[submission.crew]

    def to_run(self, submission: Submission) -> IdSet:
        """The jobs that a submission's workers may still start."""
        return submission.owned - noted(self.cancelled)

    def epoch(self, job_id: int) -> int:
        """The commit that last reset a job, or 0."""
        return next((note.commit for note in self.reset_log if job_id in note.jobs), 0)

    def has_job_dir(self, path: str) -> bool:
        """Whether a file is in the folder of a job, or of a result that is set aside."""
        if (place := layout.parse_job_dir(path)) is None or (job_id := place[0]) not in self.all_jobs:
            return False
        shelves = (shelf for shelf, jobs in self._shelved if job_id in jobs)
        return self.epoch(job_id) == place[1] or any(shelf.epoch(job_id) == place[1] for shelf in shelves)

    @cached_property
    def _shelved(self) -> list[tuple[Shelf, IdSet]]:
        return [(shelf, shelf.jobs) for shelf in self.shelves]

    @cached_property
    def kept_jobs(self) -> IdSet:
        return IdSet.union(each.jobs for each in self.kept)

    def with_map(self, map_: Map) -> "State":
        return replace(self, maps=self.maps | {map_.number: map_})

    def with_submission(self, submission: Submission) -> "State":
        return replace(self, submissions=self.submissions | {submission.id: submission})

    def deferring(self, stages: tuple[str, ...], deferred: DeferredSubmit | None) -> "State":
        return replace(
            self, stages=self.stages | {name: replace(self.stages[name], deferred=deferred) for name in stages}
        )

    def revoked(self, jobs: IdSet) -> "State":
        """Nobody holds these jobs any more, and no record of them counts."""
        if not jobs:
            return self
        result_files = self.result_files
        if jobs & union_of(result_files, "done") or jobs & union_of(result_files, "failed"):
            left = (
                replace(each, done=each.done - jobs, failed=each.failed - jobs) if each.jobs & jobs else each
                for each in result_files
            )
            result_files = tuple(each for each in left if each.done or each.failed)
        return replace(
            self,
            result_files=result_files,
            submissions={key: replace(each, owned=each.owned - jobs) for key, each in self.submissions.items()},
            cancelled=notes_without(self.cancelled, jobs),
            lost=notes_without(self.lost, jobs),
        )

    def reset(self, jobs: IdSet) -> "State":
        """These jobs are new again, free of run_once, and in a new epoch."""
        if not jobs:
            return self
        reset_log = (Note(jobs, commit=self.number), *self.reset_log)
        state = self.revoked(jobs).unkept(jobs)
        return replace(state, maybe_started=self.maybe_started - jobs, reset_log=reset_log)

    def unkept(self, jobs: IdSet) -> "State":
        return replace(self, kept=kept_without(self.kept, jobs)) if self.kept else self

    def reviving(self, revived: Revived) -> "State":
        """These jobs, which have just been reset, have their results from a shelf, and the epochs of those."""
        jobs, shelf = revived.jobs, next(each for each in self.shelves if each.id == revived.shelf)
        epochs = (replace(note, jobs=own) for note in shelf.epochs if (own := note.jobs & jobs))
        shelves = (shelf_without(each, jobs) if each is shelf else each for each in self.shelves)
        return replace(
            self,
            result_files=self.result_files + result_files_within(shelf.result_files, jobs),
            reset_log=(*epochs, Note(jobs), *self.reset_log),
            shelves=tuple(each for each in shelves if each.result_files),
        )

    def compacted(self) -> "State":
        """As a checkpoint holds it."""
        return replace(self, reset_log=self.resets)


def check_readable(format_: int, features: Iterable[str]) -> None:
    check_format(format_, "This registry")
    if unknown := sorted(set(features) - FEATURES):
        raise RegistryError(
            f"This registry needs the feature {unknown[0]!r}, which this version of batch-registry does not have. "
            "A newer version wrote it: upgrade to open this registry."
        )


class UnknownMapError(ValueError, KeyError):
    __str__ = ValueError.__str__

"""A file of outcomes, as the log and the steps hold it. The fields are the format: see docs/format.md."""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace

from registry.base.immutable import immutable
from registry.sources.entries import OWN
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.storage.files import FileRef


@immutable
class ResultFile:
    """A file of outcomes. Of its `rows` records, those of `done` and `failed` count."""

    map: int
    version: str
    origin: str  # no job has two records in the result files of one origin
    file: FileRef
    frames: int = 0  # of a buffer, the frames that count; 0 for Parquet
    rows: int = 0
    done: IdSet = NO_IDS
    failed: IdSet = NO_IDS
    columns: dict[str, bool] = field(default_factory=dict)  # true where every done job has a value
    objects: tuple[str, ...] = ()
    host: str | None = None  # a column instead, in a file that mixes workers
    chunk: int | None = None  # a column instead, in a file that mixes chunks
    seconds: float = 0.0
    started: float = 0.0
    ended: float = 0.0
    memory: int = 0
    changed_consts: tuple[str, ...] = ()  # those that its calls changed
    has_warnings_recorded: bool = False  # so that no `job_warnings` means that no call warned
    stretches: tuple[str, ...] = ()  # those of `objects` that hold the sources which its jobs share
    ran_once: bool = False  # under run_once
    spent: dict[str, float] = field(default_factory=dict)  # what its calls reported, by name
    has_runs: bool = False  # its times and chunks are runs in its footer, and no columns

    @property
    def jobs(self) -> IdSet:
        return self.done | self.failed

    @property
    def with_sources(self) -> IdSet:
        """The done jobs, if any of them has recorded what it used."""
        return self.done if self.stretches or OWN in self.columns else NO_IDS

    @property
    def is_whole(self) -> bool:
        return len(self.done) + len(self.failed) == self.rows

    def within(self, jobs: IdSet) -> "ResultFile":
        done, failed = self.done & jobs, self.failed & jobs
        return self if done == self.done and failed == self.failed else replace(self, done=done, failed=failed)

    def followed_by(self, later: "ResultFile") -> "ResultFile":
        """The sum of two result files, with the file of the first."""
        columns = {
            name: all(result_file.columns.get(name, False) for result_file in (self, later) if result_file.done)
            for name in self.columns | later.columns
        }
        return replace(
            self,
            rows=self.rows + later.rows,
            done=self.done | later.done,
            failed=self.failed | later.failed,
            columns=columns,
            objects=tuple(dict.fromkeys(self.objects + later.objects)),
            seconds=self.seconds + later.seconds,
            started=min(self.started or later.started, later.started or self.started),
            ended=max(self.ended, later.ended),
            memory=max(self.memory, later.memory),
            changed_consts=tuple(dict.fromkeys(self.changed_consts + later.changed_consts)),
            has_warnings_recorded=self.has_warnings_recorded and later.has_warnings_recorded,
            stretches=tuple(dict.fromkeys(self.stretches + later.stretches)),
            spent=added_up(self.spent, later.spent),
        )


def added_up(one: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    return {name: one.get(name, 0) + other.get(name, 0) for name in {**one, **other}}


def result_files_within(result_files: Iterable[ResultFile], jobs: IdSet) -> tuple[ResultFile, ...]:
    return tuple(kept for result_file in result_files if (kept := result_file.within(jobs)).done or kept.failed)


def jobs_of(result_files: Iterable[ResultFile]) -> IdSet:
    return IdSet.union(ids for result_file in result_files for ids in (result_file.done, result_file.failed))

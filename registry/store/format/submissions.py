"""Submissions with their workers and stewards, as they are stored.

The fields are the format: see docs/format.md.
"""

import time
from dataclasses import field
from enum import StrEnum
from typing import Any

from registry.base import process
from registry.base.errors import DamageError
from registry.base.immutable import immutable
from registry.store.format import layout
from registry.store.format.documents import build, document, read_document
from registry.store.format.ids import IdSet
from registry.store.format.maps import Version
from registry.store.storage.files import FileRef, Files

START_FAILED = "batchreg: the worker failed to start"
ASYNC_CONCURRENCY = 16
FINISHING_SECONDS = 10.0  # for calls in flight, once they are cancelled or their worker must stop


class Cause(StrEnum):
    FINISHED = "finished"  # it found nothing more to do
    PREEMPTED = "preempted"  # it was told to stop
    WALLTIME = "walltime"
    MEMORY = "memory"
    ERROR = "error"  # it could not go on, and said why
    DIED = "died"  # it went without a word
    RESTARTED = "restarted"  # the scheduler ran its script again


@immutable
class MapPlan:
    """One map's jobs in a submission: slices of `size`, or else equal ones, or the ids in `file` cut at `bounds`."""

    map: int
    version: Version
    jobs: IdSet
    chunks: int
    size: int = 0
    bounds: tuple[int, ...] = ()
    file: FileRef | None = None


@immutable
class Launch:
    """One call to a backend. `ids` is None until the driver has recorded its answer."""

    count: int
    time: float
    driver: dict[str, Any]
    left: int  # unfinished jobs at that time
    # launches in a row, before this one, that brought no progress
    empty_launches: int = field(default=0, metadata={"key": "barren"})
    advances: int = 0  # progress that finishes no job: a checkpoint, or a guilty call found
    resource_levels: dict[str, int] = field(default_factory=dict, metadata={"key": "rungs"})
    ids: list[str] | None = None
    refusal: str = ""
    workers: int = 0  # how many the submission is to have from now on; 0 is as before
    cancelled: tuple[str, ...] = ()  # workers that the scheduler said were cancelled, and that this launch allows for
    manual_processes: int = 0  # if not 0, `batchreg work` runs this one worker, and no backend knows of it
    serves: str = ""  # for a pool: the round that `left` and `advances` were counted in


@immutable
class Limits:
    # of the run's folder that holds their ledger. The submissions of one `submit` or executor share it.
    id: str = field(compare=False)
    rates: dict[str, float] = field(default_factory=dict)  # for each second
    totals: dict[str, float] = field(default_factory=dict)


@immutable
class Options:
    resources: dict[str, Any] = field(default_factory=dict)
    call_timeout: float | None = None
    retries: int = 0
    crash_limit: int = 3
    max_failures: int | None = None
    run_once: bool = False
    recycle_calls: int | None = None
    recycle_memory: int | None = None
    recycle_slowdown: float | None = None
    flush_interval: float = 60.0
    lost_after: float = 90.0
    launch_limit: int = 3
    logs: bool = True
    concurrency: int | None = None
    limits: Limits | None = None

    def concurrency_for(self, version: Version) -> int:
        return self.concurrency or (ASYNC_CONCURRENCY if version.is_async and version.seed is None else 1)

    def has_flights(self, version: Version) -> bool:
        """Whether its calls are made as ones that wait."""
        return not version.batch and bool(self.concurrency or self.limits or version.is_async)

    @property
    def processes(self) -> int:
        """How many calls a worker makes side by side."""
        return int(self.resources.get("processes", 1))

    @property
    def nodes(self) -> int:
        """How many workers share one job at the scheduler, and so one id."""
        return int(self.resources.get("nodes", 1))

    def in_whole_jobs(self, workers: int) -> int:
        return -(-workers // self.nodes) * self.nodes


@immutable
class Submission:
    id: str
    root: str  # where the registry was; anywhere else is a copy, whose workers are not ours
    backend: dict[str, Any]
    options: Options
    map_plans: tuple[MapPlan, ...] = field(metadata={"key": "shares"})
    launches: tuple[Launch, ...]
    owned: IdSet
    # Warm workers belong to a *pool*: a submission that has no jobs, and names itself here. Each of its *rounds*
    # has jobs and no workers, and names the pool.
    pool: str = ""
    label: str = ""  # what its jobs' name at a scheduler begins with

    @property
    def has_flights(self) -> bool:
        return any(self.options.has_flights(map_plan.version) for map_plan in self.map_plans)

    @property
    def is_pool(self) -> bool:
        return self.pool == self.id

    @property
    def is_round(self) -> bool:
        return bool(self.pool) and not self.is_pool

    @property
    def crew(self) -> str:
        """The id of the submission whose workers run these jobs. Their heartbeats and logs are in its folder."""
        return self.pool or self.id

    @property
    def workers(self) -> int:
        """How many it is to have at a time. What the scheduler refused at first, it is not asked for again."""
        first = self.launches[0]
        changed = (launch.workers for launch in reversed(self.launches) if launch.workers)
        return next(changed, len(first.ids or range(first.count)))

    @property
    def name(self) -> str:
        """What the scheduler knows its workers by."""
        return f"{self.label or 'batchreg'}-{self.id}"

    @property
    def awaits_work_command(self) -> bool:
        """Whether it was submitted with `workers=0`, and has been given none since."""
        return not self.pool and not self.workers

    @property
    def chunks(self) -> int:
        return sum(map_plan.chunks for map_plan in self.map_plans)


@immutable
class Lease:
    """A pool's driver says, again and again, that it still wants its workers."""

    time: float
    driver: dict[str, Any]
    is_ended: bool = False


def write_lease(files: Files, pool: str, *, is_ended: bool = False) -> None:
    files.replace(_lease_path(pool), document(Lease(time.time(), process.identify(), is_ended)))


def is_released(files: Files, pool: Submission) -> bool:
    """Whether a pool's driver has left the `with`, died or fallen silent."""
    try:
        lease = build(Lease, read_document(files, _lease_path(pool.id)))
    except (FileNotFoundError, DamageError):
        lease = Lease(pool.launches[0].time, pool.launches[0].driver)
    if lease.is_ended or process.is_gone(lease.driver):
        return True
    if process.is_here(lease.driver):
        return False
    patience = pool.options.lost_after
    return files.silences.seconds(_lease_path(pool.id), lease.time, is_trusted=False, patience=patience) > patience


def _lease_path(pool: str) -> str:
    return f"{layout.run(pool)}/lease"


@immutable
class Steward:
    """What looks after a submission, and the stages that wait for it, while no driver does."""

    key: str  # the id of that submission; one that no submission has, if it only starts stages
    token: str  # tells it from an earlier steward of the same submission
    root: str  # where the registry was; a copy has no steward
    backend: dict[str, Any]
    resources: dict[str, Any]  # of its own job at the scheduler
    driver: dict[str, Any]  # the process that left it
    is_detached: bool = False  # it is a process on that driver's machine, and no job at a scheduler
    problem: str = ""  # why it has given up

    @property
    def name(self) -> str:
        """What the scheduler knows it by."""
        return f"batchreg-{self.token}-s"


@immutable
class Beat:
    time: float
    started: float
    host: str
    process: dict[str, Any]
    commit: int  # the last one that it has acted on
    end: str = ""  # the Cause of its exit
    error: str = ""
    ready: float = 0.0  # when its first call began
    busy: float = 0.0  # seconds in the user's function
    storing: float = 0.0  # seconds in file operations
    idle: float = 0.0  # seconds of waiting for work
    recycles: int = 0
    memory: int = 0
    job: int | None = None  # whose call is running
    job_since: float = 0.0
    output: str = ""  # what that call has printed so far; bytes that aren't UTF-8 are escaped as surrogates
    finishing: bool = False  # calls that have been cancelled are still in flight


def read_beat(files: Files, submission: str, worker: str) -> Beat | None:
    try:
        return build(Beat, read_document(files, layout.beat(submission, worker)))
    except (FileNotFoundError, DamageError):
        return None

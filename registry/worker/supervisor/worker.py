"""What a supervisor keeps from chunk to chunk: about itself, and about each submission that it works for."""

import math
import random
import time
from dataclasses import replace

from registry.base.resources import at_levels
from registry.store.arguments import ArgumentReader
from registry.store.format.ids import IdSet
from registry.store.format.state import State
from registry.store.format.submissions import Limits, MapPlan, Options, Submission
from registry.store.steps import Steps
from registry.store.storage.files import random_name
from registry.store.store import Store
from registry.worker.limits.ledger import Ledger
from registry.worker.limits.limiter import Limiter
from registry.worker.messages import Setup
from registry.worker.stop import Stop
from registry.worker.supervisor.claims import Claimant, Claims
from registry.worker.supervisor.handle import ChildHandle
from registry.worker.supervisor.heartbeat import Heartbeat, Place
from registry.worker.supervisor.sharing import Sharing
from registry.worker.supervisor.source_lists import SourceLists

MOST_FAILED_ROWS = 1000  # in succession, of a map that is called in batches


class Worker:
    """`crew` is the submission that launched it. For a warm worker that is a pool, whose rounds have the jobs."""

    def __init__(self, store: Store, state: State, crew: Submission, place: Place, child: ChildHandle, stop: Stop):
        self.store, self.crew, self.child, self.stop = store, crew, child, stop
        self.heartbeat = Heartbeat(store, state, crew, place, stop.age)
        self.arguments = ArgumentReader(store.files)
        self.lists = SourceLists(store.objects)
        launch = crew.launches[place.launch]
        self.resources = at_levels(crew.options.resources, launch.resource_levels)
        self._processes: int = launch.manual_processes or self.resources.get("processes", 1)
        self.claimant = Claimant(
            str(place),
            rank=place.worker * self._processes + place.slot,
            count=launch.count * self._processes,
            resource_levels=launch.resource_levels,
            is_first_launch=place.launch == 0,
            is_restart=self.heartbeat.is_restart,
        )
        self._limiters: dict[str, Limiter] = {}
        self.keys: dict[int, set[str]] = {}  # of each map's dict results
        self.loaded_map: int | None = None  # whose code the child has
        self.unexplained_deaths = 0
        self.calls = 0
        self.longest_call = 0.0  # lately
        self.flush_jitter = random.uniform(0.7, 0.95)
        stop.limit(self.resources.get("walltime"))

    def limiter_for(self, submission: Submission, concurrency: int) -> Limiter:
        """With no limits, the workers of a submission still pause together."""
        limits = submission.options.limits or Limits(submission.crew)
        if limits.id not in self._limiters:
            update = Ledger(self.store.files, limits.id).update
            self._limiters[limits.id] = Limiter(limits, random_name(), update, concurrency, time.monotonic())
        return self._limiters[limits.id]

    def leave_limits(self, but: Limiter | None = None) -> None:
        for limiter in self._limiters.values():
            if limiter is not but:
                limiter.leave(time.monotonic())

    def level(self, ladder: str) -> int:
        return self.claimant.resource_levels.get(ladder, 0)

    def can_climb(self, ladder: str) -> bool:
        """Whether a later worker could have more of this resource."""
        return self.level(ladder) + 1 < len(self.crew.options.resources.get(ladder, ()))

    def setup(self, map_plan: MapPlan, options: Options) -> Setup:
        """Equal for two submissions if one child can serve both."""
        memory = self.resources.get("memory")
        limit = memory and memory // self.resources.get("processes", 1)
        not_the_childs = ("resources", "crash_limit", "max_failures", "flush_interval", "lost_after", "launch_limit")
        options = replace(options, **{name: getattr(Options(), name) for name in not_the_childs})
        can_climb = self.can_climb("memory") and not options.run_once
        return Setup(self.store.files.url, self.store.id, map_plan.version, options, limit, can_climb)


class Assignment:
    """A worker's part in one submission."""

    def __init__(self, worker: Worker, submission: Submission) -> None:
        files, self._heartbeat = worker.store.files, worker.heartbeat
        self.submission = submission
        steps, jobs = Steps(files, submission), sum(len(map_plan.jobs) for map_plan in submission.map_plans)
        # Format 1 claimed chunks singly, so a free first chunk says nothing about the rest of its block.
        is_format_1 = worker.heartbeat.state.is_format_1(submission.id)
        can_share = not is_format_1 and bool(jobs > submission.chunks or steps.has_blocks)
        self.sharing = Sharing(files, submission, worker.claimant.worker, worker.level("memory")) if can_share else None
        self.claims = Claims(steps, worker.claimant, self.sharing)
        self.failures = 0
        self.failed_rows = 0  # in succession
        self._known: tuple[State, IdSet] | None = None

    @property
    def to_run(self) -> IdSet:
        """The jobs that may still be started, as of the last look at the log."""
        state = self._heartbeat.state
        if not self._known or self._known[0] is not state:
            submission = state.submissions.get(self.submission.id)
            self._known = state, state.to_run(submission) if submission else IdSet()
        return self._known[1]

    def failures_left(self, map_plan: MapPlan) -> float:
        left = (self.submission.options.max_failures or math.inf) - self.failures
        return min(left, MOST_FAILED_ROWS - self.failed_rows) if map_plan.version.batch else left

    def count_failures(self, failed: list[int], count: int) -> None:
        """`failed` are positions among `count` outcomes."""
        self.failures += len(failed)
        at_end = 0
        while at_end < len(failed) and failed[-1 - at_end] == count - 1 - at_end:
            at_end += 1
        self.failed_rows = at_end + (self.failed_rows if at_end == count else 0)

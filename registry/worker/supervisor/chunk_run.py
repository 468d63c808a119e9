"""Taking the child through one chunk, a window of jobs at a time, and meanwhile doing all that goes by the clock."""

import math
import os
import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from registry.base.errors import RegistryError, StorageError
from registry.base.immutable import immutable
from registry.store.arguments import GROUP, REPEAT
from registry.store.format import layout
from registry.store.format.commits import CancelCommit
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import LONG_AXIS, Map, Shape, Version
from registry.store.format.state import State
from registry.store.format.submissions import Cause
from registry.store.steps import OVERRUN_LIMIT, Step
from registry.values import arrays
from registry.values.names import FRAME, KEY, is_hidden, parse_column, renamed_column
from registry.worker import failures
from registry.worker.job import job_folder
from registry.worker.messages import GaveUp, MayICall, Outcomes, Pause, Task
from registry.worker.shared_memory import BURST
from registry.worker.stop import STOP_SIGNALS
from registry.worker.supervisor import blame
from registry.worker.supervisor.attempt import Attempt, Fenced
from registry.worker.supervisor.blame import Death
from registry.worker.supervisor.handle import Event
from registry.worker.supervisor.sharing import Sharing, count_parts, cut
from registry.worker.supervisor.worker import MOST_FAILED_ROWS, Assignment, Worker

_GRACE = 0.3  # seconds that a call gets to finish when its worker must stop
_SLOW_CALL = 0.05  # from which on a running call says more about the next ones than the last ones do
_WATCHED_CALL = 1.0  # from which on a heartbeat is worth sending for a call's sake
_SLOW_LOAD = 1.0  # from which on idle workers had better load the code too, than wait to hear how long calls take
_SHORT_CHUNK = 0.25


class Leave(Exception):
    """This worker gives its chunk back and ends."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


@dataclass
class _Window:
    """The jobs of the child's task."""

    ids: IdSet = NO_IDS
    in_order: Sequence[int] = ()
    taken: int = 0  # how many have outcomes


@immutable
class _Call:
    """A call that the child was seen in."""

    job_id: int
    burst: int
    since: float

    @property
    def seconds(self) -> float:
        return time.time() - self.since


class ChunkRun:
    def __init__(self, worker: Worker, assignment: Assignment, step: Step) -> None:
        self._worker, self._assignment, self._child, self._stop = worker, assignment, worker.child, worker.stop
        self._heartbeat, self._options = worker.heartbeat, assignment.submission.options
        self._attempt = Attempt(worker.store.files, assignment.submission, step, worker.heartbeat.beat, worker.lists)
        self._window = _Window()
        self._to_run = assignment.to_run
        self._call: _Call | None = None
        self._last_call: _Call | None = None
        self._loading_since: float | None = None
        self._pace = 0.0  # seconds for a call, lately
        self._next_share = self._after_sharing_interval()

    def run(self) -> Cause | None:
        """Returns why the worker must end, if it must."""
        cause = None
        try:
            try:
                self._call_all()
            except Leave as leave:
                cause = leave.cause
                self._give_back(cause)
            else:
                self._seal()
        except Fenced:
            self._child.kill()
        self._heartbeat.note(job=None, job_since=0.0, output="")
        return cause

    def _call_all(self) -> None:
        attempt, worker = self._attempt, self._worker
        for job_id, count in attempt.crashes.items():
            if count >= self._options.crash_limit:
                attempt.forced_failures[job_id] = failures.from_lost_workers(count)
        for job_id, count in attempt.overruns.items():
            if count >= OVERRUN_LIMIT:
                attempt.forced_failures[job_id] = blame.overrun_failure(worker.resources.get("walltime"))
        attempt.alone.update(attempt.overruns)
        self._look(now=True)
        while attempt.left & self._to_run:
            if self._stop.cause:
                raise Leave(self._stop.cause)
            setup = worker.setup(attempt.map_plan, self._options)
            if self._child.setup == setup and worker.loaded_map == attempt.map_plan.map:
                self._run_window()
            else:
                self._child.retire()
                attempt.store_lists()
                worker.lists.forget()
                self._child.start(setup)
                worker.loaded_map = attempt.map_plan.map
                self._await_child()
            if self._assignment.failures_left(attempt.map_plan) <= 0:
                attempt.flush()
                worker.store.log.commit(self._too_many_failures)
                self._look(now=True)

    def _await_child(self) -> None:
        self._loading_since = time.monotonic()
        event = self._next_event()
        self._loading_since = None
        if isinstance(event, Death):
            self._died(event)
        else:
            self._heartbeat.note(ready=self._heartbeat.facts.ready or time.time())

    def _run_window(self) -> None:
        """Returns when the child has come back or died, which may be before it has done them all."""
        attempt, child = self._attempt, self._child
        map_ = self._heartbeat.state.maps[attempt.map_plan.map]
        with self._heartbeat.storing():
            ids, table = next(self._worker.arguments.windows(map_, attempt.left & self._to_run))
        window = self._window = _Window(ids, ids.to_sequence())
        child.assign(self._task(ids, as_planned(table, map_, attempt.map_plan.version)))
        carried = carried_columns(map_, ids, table)
        while child.is_busy:
            event = self._next_event()
            if isinstance(event, Outcomes):
                if self._stop.signal and self._stop.cause:
                    # The signal may have reached these calls too, and cut them short.
                    raise Leave(self._stop.cause)
                self._add(
                    ids.slice(window.taken, window.taken + event.count), carried.slice(window.taken, event.count), event
                )
                window.taken += event.count
            elif isinstance(event, Death):
                self._died(event)
            elif isinstance(event, MayICall):
                self._announce(event.job_id)
            elif event is Pause.NEEDS_MEMORY:
                raise Leave(Cause.MEMORY)
            elif event is Pause.WORN:
                child.retire()
                self._heartbeat.note(recycles=self._heartbeat.facts.recycles + 1)
        self._window = _Window()

    def _task(self, ids: IdSet, table: pa.Table) -> Task:
        attempt, once = self._attempt, self._options.run_once
        return Task(
            submission=self._assignment.submission.id,
            jobs=ids,
            arguments=arrays.to_ipc(table.drop_columns("job_id")),
            crashes={job_id: count for job_id, count in attempt.crashes.items() if job_id in ids},
            forced_failures={job_id: failure for job_id, failure in attempt.forced_failures.items() if job_id in ids},
            alone=frozenset(job_id for job_id in attempt.alone if job_id in ids),
            keys=self._worker.keys.setdefault(attempt.map_plan.map, set()),
            resets=tuple(note for note in self._heartbeat.state.resets if note.jobs & ids),
            failures_left=self._assignment.failures_left(attempt.map_plan),
            announce=once or attempt.step.is_suspect,
            # If a call past these kills the worker, the next attempt starts within a burst of it.
            singly=math.inf if once else BURST - attempt.calls if attempt.step.is_suspect else 0,
        )

    def _add(self, ids: IdSet, arguments: pa.Table, outcomes: Outcomes) -> None:
        worker, facts = self._worker, self._heartbeat.facts
        result_file = self._attempt.add(ids, arguments, outcomes)
        columns = filter(None, map(parse_column, result_file.columns))
        worker.keys[result_file.map].update(column.name for column in columns if column.role in (KEY, FRAME))
        self._assignment.count_failures(outcomes.failed, outcomes.count)
        worker.unexplained_deaths = 0
        worker.calls += outcomes.count
        worker.longest_call = max(worker.longest_call * 0.9, *(each for _, _, each in outcomes.bursts))
        self._pace = max(result_file.seconds / outcomes.count, outcomes.bursts[-1][2])
        self._heartbeat.note(busy=facts.busy + result_file.seconds, memory=max(facts.memory, outcomes.memory))

    def _announce(self, job_id: int | None) -> None:
        self._look(now=self._options.run_once)
        is_ours = job_id is None or (job_id in self._to_run and job_id in self._attempt.left)
        may_call = is_ours and not self._stop.cause
        with self._heartbeat.storing():
            self._attempt.flush(job_id if may_call else None)
        self._child.reply(may_call)

    def _too_many_failures(self, state: State) -> CancelCommit | None:
        submission = state.submissions.get(self._assignment.submission.id)
        jobs = submission and state.to_run(submission)
        if self._assignment.failures >= (self._options.max_failures or math.inf):
            reason = f"a worker reached max_failures={self._options.max_failures}"
        else:
            reason = f"a worker saw {MOST_FAILED_ROWS:,} rows in succession fail alone"
            jobs = jobs and jobs & self._attempt.map_plan.jobs
        self._assignment.failed_rows = 0
        return CancelCommit(jobs, reason=reason) if jobs else None

    def _next_event(self) -> Event:
        attempt, child, heartbeat = self._attempt, self._child, self._heartbeat
        while True:
            interval = min(self._options.flush_interval, max(0.5, self._stop.age / 2)) * self._worker.flush_jitter
            flush_at = (attempt.held_since or math.inf) + interval
            if attempt.is_full or time.monotonic() >= flush_at:
                with heartbeat.storing():
                    attempt.save()
                continue
            self._look()
            self._watch_call()
            if heartbeat.beat():
                attempt.check_held()
            if self._stop.cause or not self._to_run or (self._call and self._call.job_id not in self._to_run):
                child.halt(_GRACE)
            elif self._assignment.sharing and time.monotonic() >= self._next_share:
                self._share(self._assignment.sharing)
            event = child.wait(min(0.1, min(flush_at, heartbeat.due, self._next_share_or_never()) - time.monotonic()))
            if isinstance(event, GaveUp):
                raise StorageError(event.text, event.errno)
            if event is not None:
                return event

    def _next_share_or_never(self) -> float:
        return self._next_share if self._next_share > time.monotonic() else math.inf

    def _look(self, *, now: bool = False) -> None:
        self._heartbeat.look(now=now)
        before, self._to_run = self._to_run, self._assignment.to_run
        if self._to_run is not before and self._to_run != before:
            if self._attempt.left - self._to_run:
                self._child.halt()
                self._attempt.flush(self._attempt.calling)  # a cancel keeps what has finished
            self._heartbeat.beat(now=True)

    def _watch_call(self) -> None:
        """Keep track of the running call, and let the heartbeat tell of one that lasts."""
        position, burst, heartbeat = self._child.position, self._child.burst, self._heartbeat
        if position is None or not 0 <= position < len(self._window.in_order):
            self._call = None
        elif not self._call or (self._call.job_id, self._call.burst) != (self._window.in_order[position], burst):
            self._call = self._last_call = _Call(self._window.in_order[position], burst, time.time())
        call, facts = self._call, heartbeat.facts
        if call and call.seconds >= _SLOW_CALL:
            output = self._child.output().decode(errors="surrogateescape")
            if self._child.burst == burst:  # or it is the next call's
                heartbeat.note(job=call.job_id, job_since=call.since, output=output)
        elif facts.job is not None:
            heartbeat.note(job=None, job_since=0.0, output="")
        is_watched = heartbeat.published.job is not None or (call is not None and call.seconds >= _WATCHED_CALL)
        if is_watched:
            heartbeat.tell_news()

    def _share(self, sharing: Sharing) -> None:
        """Offer idle workers part of what the child has not begun, if that would take long enough."""
        attempt, window = self._attempt, self._window
        self._next_share = self._after_sharing_interval()
        begun = max(window.taken, (self._child.position or 0) + self._child.rows_in_call)
        unstarted = (attempt.left & self._to_run) - (window.ids or attempt.left).slice(0, begun)
        seconds_each, delay = self._expected_seconds(), 2 * sharing.interval(self._heartbeat.processes)
        if not count_parts(len(unstarted), seconds_each, 1, delay):
            return
        with self._heartbeat.storing():
            requests = sharing.requests(attempt.step.resource_levels.get("memory", 0))
            if not (parts := count_parts(len(unstarted), seconds_each, len(requests), delay)):
                return
            # The running call counts as one of those that this worker keeps.
            tail = unstarted.slice(max(0, (len(unstarted) + 1) // (parts + 1) - 1), len(unstarted))
            if (keep := bisect_left(window.in_order, tail.start)) < len(window.ids):
                window.ids = window.ids.slice(0, self._child.shorten_task(keep))
            if tails := cut(tail - window.ids - attempt.marked, parts):
                attempt.split(tails, sharing)
                sharing.answer(requests[: len(tails)])

    def _expected_seconds(self) -> float:
        """For each of the next calls."""
        if self._loading_since is not None and (loading := time.monotonic() - self._loading_since) >= _SLOW_LOAD:
            return loading
        running = self._call.seconds if self._call else 0
        return max(self._pace, running / self._child.rows_in_call if running >= _SLOW_CALL else 0)

    def _after_sharing_interval(self) -> float:
        sharing = self._assignment.sharing
        return time.monotonic() + sharing.interval(self._heartbeat.processes) if sharing else math.inf

    def _died(self, death: Death) -> None:
        attempt, worker, window = self._attempt, self._worker, self._window
        if -death.ending.code in STOP_SIGNALS and not self._stop.cause:
            time.sleep(0.1)  # a scheduler signals all of a job's processes, in any order
        if self._stop.cause:
            raise Leave(self._stop.cause)
        announced = attempt.calling if attempt.calling is not None and attempt.calling in attempt.left else None
        if not attempt.left:
            return
        evidence = blame.DeathEvidence(
            window.in_order,
            window.taken,
            attempt.left.start,
            announced,
            attempt.crashes,
            worker.unexplained_deaths,
            self._options.crash_limit,
        )
        match blame.blame(death, evidence):
            case blame.Nobody():
                pass
            case blame.Unexplained(None):
                worker.unexplained_deaths += 1
            case blame.Unexplained(int(suspect)):
                attempt.alone.add(suspect)
                worker.unexplained_deaths = 1
            case blame.Guilty(job_id, failure):
                attempt.crashes[job_id] = attempt.crashes.get(job_id, 0) + 1
                worker.unexplained_deaths = 0
                if failure:
                    attempt.forced_failures[job_id] = failure
            case blame.NeedsMemory():
                raise Leave(Cause.MEMORY)
            case blame.CodeWontLoad(reason):
                raise RegistryError(reason)

    def _seal(self) -> None:
        attempt, began = self._attempt, time.monotonic()
        with self._heartbeat.storing():
            attempt.seal()
        if attempt.step.chunk == attempt.step.planned_chunk and not attempt.step.offers:
            limit = max(_SHORT_CHUNK, 20 * (time.monotonic() - began) / attempt.step.joined)
            self._assignment.claims.are_chunks_short = attempt.seconds / attempt.step.joined < limit

    def _give_back(self, cause: Cause) -> None:
        attempt, call = self._attempt, self._last_call
        self._child.kill()
        advanced = False
        if call and call.job_id in attempt.left and cause is not Cause.MEMORY:
            advanced = self._has_checkpointed(call.job_id) or (cause is Cause.WALLTIME and self._count_overrun(call))
        resource_levels = {"memory": self._worker.level("memory") + 1} if cause is Cause.MEMORY else {}
        with self._heartbeat.storing():
            attempt.give_back(cause, resource_levels, advanced=advanced)

    def _count_overrun(self, call: _Call) -> bool:
        """Whether it counts against a call that the wall time has cut short."""
        attempt, worker = self._attempt, self._worker
        if worker.can_climb("walltime") or not self._stop.had_all_time:
            return False
        count = blame.overruns(call.seconds, self._stop.age, is_first_call=not worker.calls)
        if self._child.rows_in_call > 1:
            count = min(count, 1)  # it was a whole batch, so its first row gets a try alone
        if count:
            attempt.overruns[call.job_id] = attempt.overruns.get(call.job_id, 0) + count
        return count > 0

    def _has_checkpointed(self, job_id: int) -> bool:
        """A long call that saves its own state makes progress, though no job finishes."""
        store, working_folder = self._worker.store, self._attempt.map_plan.version.code["folder"]
        folder = job_folder(store.files, store.id, working_folder, job_id, self._heartbeat.state.epoch(job_id))
        attempt, files = self._attempt.step.current_attempt, store.files
        with suppress(OSError):
            began = attempt.began
            if files.folder:  # a file's time comes from its server, so compare it with another file's
                claim = layout.step(self._assignment.submission.id, self._attempt.step.chunk, attempt.buffer)
                began = os.stat(files.where(claim)).st_mtime
            paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
            return any(os.stat(path).st_mtime >= began for path in paths)
        return False


def as_planned(arguments: pa.Table, map_: Map, version: Version) -> pa.Table:
    """Under the names that they had when the jobs were submitted."""
    if not map_.shape.first_names:
        return arguments
    planned = version.shape or Shape()
    names = {planned.first_name(name): name for name in (*version.arguments, *(each.name for each in planned.added))}
    renames = {name: names.get(first := map_.shape.first_name(name), f"later {first}") for name in map_.arguments}
    return arguments.rename_columns([renamed_column(column, renames) for column in arguments.column_names])


def carried_columns(map_: Map, ids: IdSet, arguments: pa.Table) -> pa.Table:
    """The columns that outcome records repeat: those which cost less to write again than to look up in each query."""
    (part,) = map_.parts_around(ids)
    if part.count >= LONG_AXIS:
        grouping = {column for axis in part.axes for column in axis.grouping}
        arguments = arguments.select([name for name in arguments.column_names if name in grouping or name == "job_id"])
    heavy = {column for part in map_.parts for axis in part.axes for column in axis.heavy} | {GROUP, REPEAT}
    hidden = {name for name in arguments.column_names if (column := parse_column(name)) and is_hidden(column.tag)}
    return arguments.select([name for name in arguments.column_names if name not in heavy | hidden])

"""The supervisor owns the files, the heartbeat and the signals, and runs none of the user's code.

supervisor ──fork──► keeper ──fork──► child
    │  tasks ───────────────────────────►│
    │◄─────────────────────────── outcomes
"""

import errno
import math
import os
import random
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from registry.base.errors import RegistryError, StorageError
from registry.base.resources import on_rungs
from registry.store import layout
from registry.store.arguments import GROUP, REPEAT, ArgumentReader
from registry.store.files import NO_SPACE
from registry.store.ids import IdSet
from registry.store.model import Submission
from registry.store.state import State
from registry.store.steps import Steps
from registry.store.store import Store
from registry.values import arrays
from registry.values.names import FRAME, HIDDEN_TAGS, KEY, parse_column
from registry.worker import failures
from registry.worker.attempt import Attempt
from registry.worker.claims import Claims
from registry.worker.handle import ChildHandle, Death
from registry.worker.job import job_folder
from registry.worker.keeper import Keeper
from registry.worker.link import LAP, Outcomes, Setup, Signal, Task
from registry.worker.pulse import Pulse
from registry.worker.start import storage_options
from registry.worker.stop import STOP_SIGNALS, Stop

_GRACE = 0.3  # seconds that a call gets to finish when its worker must stop


class _Leave(Exception):
    """This worker gives its chunk back and ends."""


class _Fenced(Exception):
    """This worker was given up for lost, and its chunk is another's."""


def supervise(root: str, submission_id: str, place: tuple[int, int, int], keeper: Keeper, stop: Stop) -> int:
    try:
        store = Store(root, storage_options())
        # On NFS, the commit that started us may take a while to show.
        deadline = time.monotonic() + 90
        while len(getattr(found := store.log.read().submissions.get(submission_id), "launches", ())) <= place[0]:
            if store.log.read().number >= int(os.environ["BATCHREG_COMMIT"]) and not found:
                return 0  # it is over already
            if time.monotonic() > deadline:
                raise RegistryError(f"The log at {root} does not show this submission. Is it the same file system?")
            store.files.list(layout.LOG)
            time.sleep(0.5)
        assert found
        return _Supervisor(store, found, place, ChildHandle(keeper), stop).run()
    finally:
        keeper.close()


class _Supervisor:
    def __init__(
        self, store: Store, submission: Submission, place: tuple[int, int, int], child: ChildHandle, stop: Stop
    ):
        self._store, self._submission, self._place, self._child, self._stop = store, submission, place, child, stop
        self._options, self._launch = submission.options, submission.launches[place[0]]
        self._resources = on_rungs(self._options.resources, self._launch.rungs)
        self._processes: int = self._resources.get("processes", 1)
        self._memory_rung = self._launch.rungs.get("memory", 0)
        self._arguments = ArgumentReader(store.files)
        self._pulse = Pulse(store, submission, place, stop.age)
        self._keys: dict[int, set[str]] = {}
        self._failures = self._blameless_deaths = 0
        self._longest_call = 0.0
        self._flush_jitter = random.uniform(0.7, 0.95)
        self._interrupted: int | None = None
        self._unsealed: Attempt | None = None
        stop.limit(self._resources.get("walltime"))

    def run(self) -> int:
        pulse = self._pulse
        try:
            pulse.beat()
            pulse.note(end=self._work())
            self._child.retire()
            pulse.beat(now=True)
            return 0
        except RegistryError as error:
            pulse.note(end="error", error=str(error))
            with suppress(OSError):
                print(f"batchreg: {error}", file=sys.stderr)
            self._child.kill()
            if isinstance(error, StorageError) and error.errno in NO_SPACE:
                with suppress(RegistryError, FileNotFoundError):
                    flag = layout.space_flag(self._submission.id, errno.errorcode[error.errno])
                    self._store.files.rename(layout.space_flag(self._submission.id), flag)
            with suppress(RegistryError):
                pulse.beat(now=True)
            return (error.errno if isinstance(error, StorageError) and error.errno in NO_SPACE else 1) or 1

    def _work(self) -> str:
        launch, index, slot = self._place
        rank, count = index * self._processes + slot, self._launch.count * self._processes
        claims = Claims(Steps(self._store.files, self._submission), self._pulse.worker, rank, count, self._launch.rungs)
        steps = claims.each(is_first_launch=launch == 0, is_restart=self._pulse.is_restart, before_search=self._seal)
        try:
            while not self._stop.cause and self._pulse.to_run and self._longest_call < self._stop.seconds_left:
                with self._pulse.storing():
                    step = next(steps, None)
                if step is None:
                    return "finished"
                if step.number or self._options.run_once:  # its first call may be one that kills whole workers
                    self._seal()
                self._attempt = Attempt(self._store.files, self._submission, step)
                try:
                    self._run_chunk()
                except _Fenced:
                    self._child.kill()
                except _Leave as leave:
                    self._give_back(str(leave))
                    return str(leave)
            return self._stop.cause or "finished"
        finally:
            self._seal()

    def _seal(self) -> None:
        """A short chunk is sealed once the child has begun the next, so that it need not wait for the disk."""
        attempt, self._unsealed = self._unsealed, None
        if attempt:
            with self._pulse.storing():
                attempt.seal(self._pulse.beat)

    def _run_chunk(self) -> None:
        attempt, pulse = self._attempt, self._pulse
        for job_id, count in attempt.crashes.items():
            if count >= self._options.crash_limit:
                attempt.verdicts[job_id] = failures.from_lost_workers(count)
        self._look(now=True)
        while jobs := attempt.left & pulse.to_run:
            with pulse.storing():
                ids, table = next(self._arguments.windows(pulse.state.maps[attempt.share.map], jobs))
            self._run_window(ids, table)
            if self._failures >= (self._options.max_failures or math.inf):
                attempt.flush()
                self._store.log.commit(self._too_many_failures)
                self._look(now=True)
        self._seal()
        self._unsealed = attempt
        if attempt.has_flushed:
            self._seal()

    def _too_many_failures(self, state: State) -> dict[str, Any] | None:
        submission = state.submissions.get(self._submission.id)
        jobs = submission and state.to_run(submission)
        reason = f"a worker reached max_failures={self._options.max_failures}"
        return {"kind": "cancel", "jobs": jobs, "reason": reason} if jobs else None

    def _run_window(self, ids: IdSet, table: Any) -> None:
        """Returns when the child has come back or died, which may be before it has done them all."""
        attempt, child = self._attempt, self._child
        map_ = self._pulse.state.maps[attempt.share.map]
        heavy = {column for part in map_.parts for axis in part.axes for column in axis.heavy} | {GROUP, REPEAT}
        carried = table.select([name for name in table.column_names if name not in heavy and not _is_hidden(name)])
        job_ids = ids.to_sequence()
        if child.setup is None or child.setup.version is not attempt.share.version:
            self._seal()
            child.retire()
            child.start(self._setup())
            if not isinstance(event := self._next_event(None), Signal):
                assert isinstance(event, Death)
                return self._died(event, None)
            self._pulse.note(ready=self._pulse.facts.ready or time.time())
        if not ids - self._pulse.to_run:
            child.assign(self._task(ids, table))
        self._seal()
        taken = 0
        while child.is_busy:
            event = self._next_event(job_ids)
            if isinstance(event, Outcomes):
                if event.failed and self._stop.cause and not self._options.run_once:
                    # A scheduler's signal also reaches the call, which may answer it by raising or exiting.
                    self._interrupted = job_ids[taken + event.failed[-1]]
                    raise _Leave(self._stop.cause)
                self._add(ids.slice(taken, taken + event.count), carried.slice(taken, event.count), event)
                taken += event.count
            elif isinstance(event, Death):
                self._died(event, self._culprit(event, job_ids, taken))
            elif event.what == "calling":
                self._announce(event.detail)
            elif event.what == "memory":
                raise _Leave("memory")
            elif event.what == "recycle":
                child.retire()
                self._pulse.note(recycles=self._pulse.facts.recycles + 1)
        if self._stop.cause and attempt.left & self._pulse.to_run:
            raise _Leave(self._stop.cause)

    def _setup(self) -> Setup:
        memory = self._resources.get("memory")
        version = self._attempt.share.version
        can_climb = (
            self._memory_rung + 1 < len(self._options.resources.get("memory", ())) and not self._options.run_once
        )
        limit = memory and memory // self._processes
        return Setup(self._store.files.url, self._store.id, version, self._options, limit, can_climb)

    def _task(self, ids: IdSet, table: Any) -> Task:
        attempt, once = self._attempt, self._options.run_once
        return Task(
            ids,
            arrays.to_ipc(table.drop_columns("job_id")),
            {job_id: count for job_id, count in attempt.crashes.items() if job_id in ids},
            {job_id: verdict for job_id, verdict in attempt.verdicts.items() if job_id in ids},
            self._keys.setdefault(attempt.share.map, set()),
            tuple(note for note in self._pulse.state.resets if note.jobs & ids),
            (self._options.max_failures or math.inf) - self._failures,
            announce=once or attempt.step.is_suspect,
            # If a call past these kills the worker, the next attempt starts within a lap of it.
            singly=math.inf if once else LAP - attempt.calls if attempt.step.is_suspect else 0,
        )

    def _add(self, ids: IdSet, arguments: Any, outcomes: Outcomes) -> None:
        piece = self._attempt.add(ids, arguments, outcomes)
        columns = filter(None, map(parse_column, piece.columns))
        self._keys[piece.map].update(column.name for column in columns if column.role in (KEY, FRAME))
        self._failures += len(outcomes.failed)
        self._blameless_deaths = 0
        self._longest_call = max(self._longest_call * 0.9, *(each for _, _, each in outcomes.laps))
        facts = self._pulse.facts
        self._pulse.note(busy=facts.busy + outcomes.seconds, memory=max(facts.memory, outcomes.memory))

    def _announce(self, job_id: int | None) -> None:
        self._look(now=self._options.run_once)
        may_call = not self._stop.cause and (job_id is None or job_id in self._pulse.to_run)
        with self._pulse.storing():
            self._attempt.flush(job_id if may_call else None)
        self._child.reply(may_call)

    def _next_event(self, job_ids: Sequence[int] | None) -> Outcomes | Signal | Death:
        """Wait for the child, and meanwhile do all that goes by the clock."""
        attempt, child, pulse = self._attempt, self._child, self._pulse
        while True:
            interval = min(self._options.flush_interval, max(0.5, self._stop.age / 2)) * self._flush_jitter
            flush_at = (attempt.held_since or math.inf) + interval
            if attempt.is_full or time.monotonic() >= flush_at:
                with pulse.storing():
                    attempt.flush(attempt.calling)
                continue
            self._look()
            if pulse.beat() and attempt.is_fenced():
                raise _Fenced
            position = child.position
            is_dropped = job_ids is not None and position is not None and job_ids[position] not in pulse.to_run
            if self._stop.cause or is_dropped or not pulse.to_run:
                child.halt(_GRACE)
            event = child.wait(min(0.1, flush_at - time.monotonic(), pulse.due - time.monotonic()))
            if isinstance(event, Signal) and event.what == "error":
                raise StorageError(*event.detail)
            if event is not None:
                return event

    def _look(self, *, now: bool = False) -> None:
        if self._pulse.look(now=now):
            if self._attempt.left - self._pulse.to_run:
                self._child.halt()
                self._attempt.flush(self._attempt.calling)  # a cancel keeps what has finished
            self._pulse.beat(now=True)

    def _culprit(self, death: Death, job_ids: Sequence[int], taken: int) -> int | None:
        """The job to blame, if that is clear. The outcomes of the first `taken` have come."""
        if death.position < taken:
            return None
        if death.was_calling or death.position == taken:
            return job_ids[death.position]
        # It died between calls, and any since the last hand-over may have done the harm. The middle one will run
        # alone, which halves the field.
        self._attempt.crashes.setdefault(job_ids[(taken + death.position) // 2], 0)
        self._blameless_deaths = 0
        return None

    def _died(self, death: Death, job_id: int | None) -> None:
        attempt, ending, options = self._attempt, death.ending, self._options
        if -ending.code in STOP_SIGNALS and not self._stop.cause:
            time.sleep(0.1)  # a scheduler signals all of a job's processes, in any order
        if self._stop.cause:
            self._interrupted = job_id
            raise _Leave(self._stop.cause)
        if options.run_once and attempt.calling is not None and attempt.calling in attempt.left:
            job_id = attempt.calling  # wherever it died, that call has begun
        elif ending.cause == "asked":
            return
        if ending.cause == "memory" and death.setup.can_climb:
            raise _Leave("memory")
        if job_id is None:
            self._blameless_deaths += 1
            if self._blameless_deaths < max(3, options.crash_limit):
                return
            if not death.was_ready:
                how = "it ran out of memory" if ending.cause == "memory" else failures.describe_exit(ending.code)
                raise RegistryError(f"The process died while loading the code: {how}.\n{death.stack}")
            job_id, self._blameless_deaths = attempt.left.start, 0
        attempt.crashes[job_id] = attempt.crashes.get(job_id, 0) + 1
        if ending.cause == "timeout" or options.run_once or attempt.crashes[job_id] >= options.crash_limit:
            attempt.verdicts[job_id] = failures.from_ending(
                ending._replace(cause=ending.cause.replace("asked", "")),
                death.stack,
                death.log,
                timeout=options.call_timeout,
                memory_limit=death.setup.memory_limit,
            )

    def _give_back(self, cause: str) -> None:
        self._child.kill()
        self._attempt.flush(self._attempt.calling)
        rungs = {"memory": self._memory_rung + 1} if cause == "memory" else {}
        self._attempt.give_back({"why": cause}, rungs, advanced=self._has_checkpointed())

    def _has_checkpointed(self) -> bool:
        """A long call that saves its own state makes progress, though no job finishes."""
        if self._interrupted is None:
            return False
        working_folder = self._attempt.share.version.code["folder"]
        epoch = self._pulse.state.epoch(self._interrupted)
        folder = job_folder(self._store.files, self._store.id, working_folder, self._interrupted, epoch)
        with suppress(OSError):
            paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
            return any(os.stat(path).st_mtime >= self._attempt.step.time for path in paths)
        return False


def _is_hidden(name: str) -> bool:
    column = parse_column(name)
    return column is not None and column.tag in HIDDEN_TAGS

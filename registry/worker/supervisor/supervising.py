"""The supervisor owns the files, the heartbeat and the signals, and runs none of the user's code.

supervisor ──fork──► keeper ──fork──► child
    │  tasks ───────────────────────────►│
    │◄─────────────────────────── outcomes

This module is the worker's life: it claims a chunk, runs it, and idles or leaves when there is none.

    claims      which chunk comes next          chunk_run   takes the child through one chunk
    sharing     idle workers ask for work       attempt     flushes, splits and seals it
    heartbeat   the log and the heartbeat       blame       says what a death means
"""

import errno
import os
import sys
import time
from contextlib import suppress

from registry.base.environment import storage_options
from registry.base.errors import RegistryError, StorageError
from registry.store.format import layout
from registry.store.format.state import State
from registry.store.format.submissions import Cause, is_released
from registry.store.steps import Step, Steps
from registry.store.storage.files import NO_SPACE
from registry.store.store import Store
from registry.worker.keeper import Keeper
from registry.worker.stop import Stop
from registry.worker.supervisor.chunk_run import ChunkRun
from registry.worker.supervisor.handle import ChildHandle
from registry.worker.supervisor.heartbeat import Place
from registry.worker.supervisor.worker import Assignment, Worker

_SHORT_BREAK = 0.2  # seconds between two rounds, for which a worker keeps its share of a rate
_LONGEST_LAG = 90  # seconds until a commit shows on every node


def supervise(root: str, submission_id: str, place: Place, keeper: Keeper, stop: Stop) -> int:
    """Returns the worker's exit code."""
    try:
        store = Store(root, storage_options())
        if not (state := _await_launch(store, submission_id, place.launch)):
            return 0
        worker = Worker(store, state, state.submissions[submission_id], place, ChildHandle(keeper), stop)
        return Supervisor(worker).run()
    finally:
        keeper.close()


def _await_launch(store: Store, submission_id: str, launch: int) -> State | None:
    """The first state that shows this worker's launch; None if its submission is over already."""
    began = time.monotonic()
    while True:
        state = store.log.read()
        submission = state.submissions.get(submission_id)
        if submission and launch < len(submission.launches):
            return state
        if not submission and state.number >= int(os.environ["BATCHREG_COMMIT"]):
            return None
        if (waited := time.monotonic() - began) > _LONGEST_LAG:
            raise RegistryError(
                f"The log at {store.files.url} does not show this submission. Is it the same file system?"
            )
        time.sleep(min(0.5, 0.005 + waited / 4))


class Supervisor:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._heartbeat, self._stop = worker, worker.heartbeat, worker.stop
        self._assignments: dict[str, Assignment] = {}
        self._serving = worker.crew.id  # the submission whose files were last written
        self._idle_since: float | None = None
        self.is_finished = False
        self._next_check = 0.0  # of a pool's lease, and of all chunks of its rounds

    def run(self) -> int:
        try:
            self._heartbeat.beat()
            cause = self._work()
            self._worker.leave_limits()
            self._worker.child.retire()
            self.leave(cause)
        except RegistryError as error:
            return self._fail(error)
        return 0

    def leave(self, cause: Cause) -> None:
        for assignment in self._assignments.values():
            assignment.claims.stop_asking()
        self._heartbeat.note(end=cause)
        self._heartbeat.beat(now=True)

    def _work(self) -> Cause:
        while not self._stop.cause and self._worker.longest_call < self._stop.seconds_left:
            if claimed := self.claim():
                if cause := self._run_chunk(*claimed):
                    return cause
            elif self.is_finished:
                return Cause.FINISHED
            else:
                if self._idle_since and time.monotonic() - self._idle_since > _SHORT_BREAK:
                    self._worker.leave_limits()
                self._sleep(self.pause())
        return self._stop.cause or Cause.FINISHED

    def _run_chunk(self, assignment: Assignment, step: Step) -> Cause | None:
        submission = assignment.submission
        map_plan, _ = Steps(self._worker.store.files, submission).plan_of(step.chunk)
        if not submission.options.has_flights(map_plan.version):
            return ChunkRun(self._worker, assignment, step).run()
        from registry.worker.supervisor.flight_run import FlightRun

        return FlightRun(self._worker, assignment, step).run()

    def claim(self) -> tuple[Assignment, Step] | None:
        """The next chunk, of the oldest submission that has one. If there is none, it settles `is_finished`."""
        worker, heartbeat = self._worker, self._heartbeat
        is_search_due = False
        has_rounds_to_come = False
        if worker.crew.is_pool:
            is_search_due = self._idle_since is not None and time.monotonic() >= self._next_check
            # The lease is read before the log, so that no round which came before the release is missed.
            has_rounds_to_come = not (is_search_due and is_released(worker.store.files, worker.crew))
        heartbeat.look(now=worker.crew.is_pool)
        heartbeat.beat()
        if worker.crew.id not in heartbeat.state.submissions:
            has_rounds_to_come = False
        assignments = self._open_assignments()
        with heartbeat.storing():
            claimed = self._first_claim(assignments, search=False)
            may_get_offers = any(each.claims.may_get_more(heartbeat.processes) for each in assignments)
            self.is_finished = not has_rounds_to_come and not may_get_offers
            if self.is_finished and self._idle_since is not None:
                is_search_due = True  # a chunk may have been given back while it waited
            if not claimed and is_search_due:
                self._next_check = time.monotonic() + max(0.25, heartbeat.processes / 20)
                claimed = self._first_claim(assignments, search=True)
        if claimed:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        return claimed

    def _open_assignments(self) -> list[Assignment]:
        known, crew = self._assignments, self._worker.crew
        self._assignments = {
            key: known.get(key) or Assignment(self._worker, submission)
            for key, submission in self._heartbeat.state.submissions.items()
            if submission.crew == crew.id and not submission.is_pool
        }
        return [assignment for assignment in self._assignments.values() if assignment.to_run]

    def _first_claim(self, assignments: list[Assignment], *, search: bool) -> tuple[Assignment, Step] | None:
        for assignment in assignments:
            self._serving = assignment.submission.id
            if step := assignment.claims.search() if search else assignment.claims.next():
                return assignment, step
        return None

    def pause(self) -> float:
        """Seconds until an idle worker looks again: few at first, and 100 looks a second among thousands."""
        idle, processes = time.monotonic() - (self._idle_since or 0), self._heartbeat.processes
        least = processes / 100 if processes > 100 else max(0.001, processes**2 / 10_000)
        return max(least, min(0.5, idle / 20))

    def _sleep(self, seconds: float) -> None:
        began, heartbeat = time.monotonic(), self._heartbeat
        while not self._stop.cause and (left := began + seconds - time.monotonic()) > 0:
            time.sleep(min(0.1, left))
            heartbeat.beat()
            heartbeat.tell_news()
        heartbeat.note(idle=heartbeat.facts.idle + time.monotonic() - began)

    def _fail(self, error: RegistryError) -> int:
        self._heartbeat.note(end=Cause.ERROR, error=str(error), job=None, output="")
        with suppress(OSError):
            print(f"batchreg: {error}", file=sys.stderr)
        self._worker.child.kill()
        number = error.errno if isinstance(error, StorageError) and error.errno in NO_SPACE else None
        if number:
            with suppress(RegistryError, FileNotFoundError):
                flag = layout.space_flag(self._serving, errno.errorcode[number])
                self._worker.store.files.rename(layout.space_flag(self._serving), flag)
        with suppress(RegistryError):
            self._heartbeat.beat(now=True)
        return number or 1

"""Gathering what health.py judges by: the scheduler's answer, the heartbeats, and this machine's processes."""

import os
import time
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from registry.base import process
from registry.base.backend import WorkerState
from registry.dispatch import launching
from registry.dispatch.watch.health import (
    LEFT_BEHIND,
    LONG_SILENCE,
    LONGEST_OUTAGE,
    MANUAL,
    MISSING,
    End,
    Evidence,
    Health,
    Heard,
    Presence,
    WorkerId,
    is_gone,
    is_seen_to_end,
    is_waiting,
    judge_step,
    judge_worker,
    step_silence,
    worker_of,
    worker_silence,
)
from registry.dispatch.watch.poller import Answer, Poller
from registry.store.format import layout
from registry.store.format.submissions import Beat, Cause, Launch, Submission, read_beat
from registry.store.snapshot import Run
from registry.store.steps import OPEN, Step
from registry.store.storage.files import read_end, side_by_side
from registry.store.store import Store


class Monitor:
    """Watches one submission's workers. It remembers what it has read, so a look costs little when nothing changes."""

    def __init__(self, store: Store, submission: Submission) -> None:
        self._store, self._submission = store, submission
        self._lost_after = submission.options.lost_after
        self._is_copy = submission.root != store.files.url
        self._poller = Poller(lambda: launching.backend_of(store, submission), submission.name, self._lost_after / 2)
        self._answer = Answer()
        self._beats: dict[str, tuple[Beat | None, float]] = {}  # and when each was read
        self._ends: dict[WorkerId, End] = {}
        self._running_since: dict[WorkerId, float] = {}

    def assess(self, crew: Run, runs: list[Run], *, eager: bool) -> dict[str, Health]:
        """The health of each of `runs`: of `crew` itself, or of its rounds if it is a pool."""
        self._submission = submission = crew.submission
        if not self._is_copy:
            self._answer = self._poller.poll(submission.launches, crew.steps, eager=eager)
        answer, said = self._answer, self._said()
        if waiting := {worker for worker, state in said.items() if is_waiting(state)}:
            seen = {worker for run in runs for worker in self._seen_since_poll(run)}
            said |= dict.fromkeys(waiting & seen, WorkerState("running"))
        in_doubt = [worker for worker, state in said.items() if self._is_in_doubt(worker, state)]
        ends = side_by_side(lambda worker: judge_worker(self._evidence(worker, said[worker])), in_doubt)
        self._ends = {worker: end for worker, end in self._ends.items() if is_gone(said.get(worker))}
        self._ends |= {end.worker: end for end in ends if end}
        health = Health(
            submission.launches,
            launched=tuple(self._launched(number, is_trusted=True) for number in range(len(submission.launches))),
            active={worker: state for worker, state in said.items() if worker not in self._ends},
            ended=list(self._ends.values()),
            outage=answer.outage,
            is_answered=answer.states is not None and answer.launches == submission.launches,
            is_awaiting_scheduler=time.time() - answer.outage_since < LONGEST_OUTAGE,
        )
        return {run.submission.id: replace(health, lost_steps=self._lost_steps(run, said)) for run in runs}

    def _said(self) -> dict[WorkerId, WorkerState | None]:
        launches, polled, states = self._submission.launches, self._answer.launches, self._answer.states
        recorded = {each for launch in launches for each in launch.ids or ()}
        strays = [state for each, state in (states or {}).items() if each not in recorded and not is_gone(state)]
        said: dict[WorkerId, WorkerState | None] = {}
        for number, launch in enumerate(launches):
            is_polled = polled[number : number + 1] == (launch,)
            for index in range(launch.count if launch.ids is None else len(launch.ids)):
                state: WorkerState | None
                if self._is_copy:
                    state = LEFT_BEHIND
                elif launch.manual_processes:
                    state = MANUAL
                elif states is None or not is_polled:
                    state = None
                elif launch.ids is not None:
                    state = states.get(launch.ids[index], MISSING)
                elif strays:  # the driver died before it could record their ids
                    state = strays[0]
                else:
                    state = None if self._is_starting(number) else MISSING
                said[number, index] = state
        return said

    def _seen_since_poll(self, run: Run) -> set[WorkerId]:
        """An answer may be a minute old, and a worker that it calls queued may have taken a chunk since."""
        before = self._answer.steps
        moved = (step for chunk, step in run.steps.items() if chunk not in before or before[chunk].number < step.number)
        return {worker_of(step.worker) for step in moved if step.worker and step.state != OPEN}

    def _on_our_clock(self, key: Hashable, stamp: float, *, is_trusted: bool) -> float:
        silences = self._store.files.silences
        key = self._submission.id, key
        return time.time() - silences.seconds(key, stamp, is_trusted=is_trusted, patience=self._lost_after)

    def _is_trusted(self, writer: dict[str, Any], state: WorkerState | None) -> bool:
        """A wrong clock does no harm once the scheduler has seen the worker end."""
        return self._is_copy or process.is_here(writer) or is_seen_to_end(state)

    def _launched(self, number: int, *, is_trusted: bool) -> float:
        stamp = self._submission.launches[number].time
        return self._on_our_clock(("launch", number, is_trusted), stamp, is_trusted=is_trusted)

    def _patience(self, state: WorkerState | None) -> float:
        """A job of many nodes runs on when one dies, so its running says nothing of any one worker."""
        is_shared = self._submission.options.nodes > 1 and state is not None and state.state == "running"
        return self._lost_after / LONG_SILENCE if is_shared else self._lost_after

    def _is_starting(self, number: int) -> bool:
        launch = self._submission.launches[number]
        if process.is_here(launch.driver) and launch.driver["pid"] == os.getpid():
            return launching.is_starting(self._submission.id, launch)
        launched = self._launched(number, is_trusted=process.is_here(launch.driver))
        return not process.is_gone(launch.driver) and time.time() - launched < max(30, self._lost_after)

    def _is_in_doubt(self, worker: WorkerId, state: WorkerState | None) -> bool:
        if is_gone(state):
            end = self._ends.get(worker)
            return end is None or (not end.is_explained and state is not MISSING)
        if state is None:
            return bool(self._answer.outage) and worker not in self._ends
        if state.state != "running":
            self._running_since.pop(worker, None)
            return False
        self._running_since.setdefault(worker, time.time())
        return time.time() - self._launched(worker[0], is_trusted=True) > LONG_SILENCE * self._patience(state)

    def _evidence(self, worker: WorkerId, state: WorkerState | None) -> Evidence:
        launch = self._submission.launches[worker[0]]
        slots = range(launch.manual_processes or self._submission.options.processes)
        silence = worker_silence(state, self._patience(state))
        beats = [beat for slot in slots if (beat := self._beat(f"{worker[0]}.{worker[1]}.{slot}", silence, state))]
        launched = self._launched(worker[0], is_trusted=self._is_trusted(launch.driver, state))
        return Evidence(
            worker,
            state,
            time.time(),
            self._patience(state) if beats else self._lost_after,
            heard=tuple(Heard(beat, _presence(beat.process)) for beat in beats),
            since=launched if is_gone(state) else self._running_since.get(worker, launched),
            has_surely_failed=not beats and is_gone(state) and self._has_surely_failed(worker, launch),
            outage=self._answer.outage,
            outage_since=self._answer.outage_since,
        )

    def _beat(self, name: str, silence: float, state: WorkerState | None) -> Beat | None:
        """With its time on our clock. One that is young enough to settle the question is not read again."""
        beat, read_at = self._beats.get(name, (None, 0.0))
        now = time.time()
        is_ending = silence <= self._lost_after and is_gone(state)  # so its last beat may come any time
        if beat is None:
            is_due = is_ending or now - read_at > min(silence / 10, 5)
        else:
            is_due = now - beat.time > silence or process.is_gone(beat.process) or (is_ending and now - read_at > 1)
        if is_due:
            beat = read_beat(self._store.files, self._submission.id, name)
            if beat:
                is_trusted = self._is_trusted(beat.process, state)
                beat = replace(beat, time=self._on_our_clock(name, beat.time, is_trusted=is_trusted))
            self._beats[name] = (beat, now)
        return beat

    def _has_surely_failed(self, worker: WorkerId, launch: Launch) -> bool:
        if self._is_copy:
            return False
        if self._poller.is_local and process.is_here(launch.driver) and not launch.manual_processes:
            return True
        log = self._log_end(worker) or ""
        return "batchreg: " in log or "Traceback" in log

    def _lost_steps(self, run: Run, said: dict[WorkerId, WorkerState | None]) -> list[tuple[Step, End]]:
        lost = []
        for step in run.claimed:
            worker, holder = worker_of(step.worker), _presence(step.process)
            state, end = said.get(worker), self._ends.get(worker)
            is_trusted = self._is_trusted(step.process, state)
            taken = self._on_our_clock((run.submission.id, step.chunk), step.time, is_trusted=is_trusted)
            evidence = Evidence(worker, state, time.time(), self._patience(state))
            silence = step_silence(state, evidence.lost_after)
            if not end and holder is Presence.GONE:
                self._beats.pop(step.worker, None)  # it may have left a last one
            elif not end and evidence.now - taken > silence:
                self._beat(step.worker, silence, state)
            beat, _ = self._beats.get(step.worker, (None, 0.0))
            if verdict := judge_step(replace(step, time=taken), holder, beat, evidence, end):
                lost.append((step, verdict))
        return lost

    def _log_end(self, worker: WorkerId) -> str | None:
        return read_end(self._store.files, layout.worker_log(self._submission.id, *worker), 4096)

    def explain(self, health: Health) -> str:
        """Why the jobs of a submission without workers are lost."""
        refusal = health.launches[-1].refusal
        if not health.ended or (refusal and not health.launches[-1].ids):
            return f"no worker could be started: {refusal}" if refusal else "no worker was started"
        end = max(health.ended, key=lambda end: (end.worker[0], end.cause != Cause.FINISHED, end.time))
        launches = len(health.launches)
        reason = f"worker {end.worker[0]}.{end.worker[1]} is gone: {end.reason}"
        if launches > 1:
            reason += f" (launch {launches} of its submission)"
        log = self._log_end(end.worker)
        if log is None and not (self._is_copy or end.has_started or end.is_cancelled):
            return f"{reason}. It wrote no log: can the nodes see {self._store.files.url}?"
        return with_log(reason, log)


def with_log(reason: str, log: str | None) -> str:
    """Adds the last lines of a log, but for those that the reason has already."""
    last = (log or "").splitlines()[-12:]
    lines = [f"  {line}" for line in last if line.strip() and line.removeprefix("batchreg: ") not in reason]
    return "\n".join([reason + (". The end of its log:" if lines else ""), *lines])


def _presence(identity: dict[str, Any]) -> Presence:
    if not process.is_here(identity):
        return Presence.ELSEWHERE
    return Presence.GONE if process.is_gone(identity) else Presence.ALIVE

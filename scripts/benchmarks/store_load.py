"""How many file operations many workers make.

Thousands of workers don't fit on one machine, so their parts are played in turn: the workers' own code for claims,
heartbeats, flushes, seals and idling runs against a real folder, on a simulated clock. No call is made.

Each worker holds one chunk, and a call ends in each of its flush intervals. Its start lasts until its first flush.
After a steady time, nine of ten finish, one after the other, and ask for more. The tenth is in its last call, so it has
nothing to offer, and ends in the last minute. What ending costs is given for each worker, since its rate is that at
which they end.
"""

import heapq
import os
import random
import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

from registry import Backend, Registry
from registry.store.format.submissions import Cause
from registry.store.steps import Steps
from registry.values import arrays
from registry.worker.messages import Outcomes
from registry.worker.supervisor.attempt import Attempt
from registry.worker.supervisor.heartbeat import Place
from registry.worker.supervisor.source_lists import SourceLists
from registry.worker.supervisor.supervising import Supervisor
from registry.worker.supervisor.worker import Worker

AUDITED = {"open", "os.listdir", "os.link", "os.rename", "os.remove", "os.mkdir"}
STEADY_SECONDS, JOBS_EACH = 60, 12
counts = Counter()
sys.addaudithook(lambda event, _: counts.update([event]) if event in AUDITED else None)


class Figures(NamedTuple):
    at_start: float  # for each worker
    steady: float  # a second, for all
    last_minute: float
    at_end: float  # for each worker


class Nowhere(Backend):
    def start(self, command, count, *, name, resources, environment=None):
        return [str(index) for index in range(count)]

    def poll(self, name):
        return {}

    def cancel(self, name, ids=None):
        pass


class NeverStop:
    age = 0.0

    def limit(self, walltime):
        pass


def counted(name):
    real = getattr(os, name)
    return mock.patch.object(
        os, name, lambda *args: (counts.update([name]), real(*args) if name == "stat" else None)[1]
    )


def shared_listings():
    """Each listing counts, but those of one second share their answer, or the simulation would take an hour."""
    real, known = Steps.listing, {}

    def listing(steps):
        if (second := int(time.monotonic())) in known:
            counts.update(["os.listdir"])
        else:
            known.clear()
            known[second] = real(steps)
        return known[second]

    return mock.patch.object(Steps, "listing", listing)


def finish(attempt, count):
    ids = attempt.left.slice(0, count)
    records = arrays.to_ipc(arrays.table_of({"r--int": arrays.integers([1] * len(ids))}))
    outcomes = Outcomes(len(ids), records, [(len(ids), time.time(), 1)])
    attempt.add(ids, arrays.table_of({"job_id": ids.to_arrow()}), outcomes)


def life(store, submission, index, ends_at, spent):
    """One worker. It yields the time at which it next has something to do, and notes in `spent` what its end cost."""
    worker = Worker(store, store.log.read(), submission, Place(0, index, 0), None, NeverStop())
    supervisor, heartbeat = Supervisor(worker), worker.heartbeat
    heartbeat.beat()
    assignment, step = supervisor.claim()
    attempt = Attempt(store.files, submission, step, heartbeat.beat, SourceLists(store.objects))
    finish(attempt, 1)
    attempt.flush()
    flush_every = submission.options.flush_interval * worker.flush_jitter
    share_every = assignment.sharing.interval(heartbeat.processes)
    flush_at, share_at = random.uniform(0, flush_every), random.uniform(0, share_every)
    while time.monotonic() < ends_at:
        yield min(heartbeat.due, flush_at, share_at, ends_at)
        heartbeat.look()
        if heartbeat.beat():
            attempt.check_held()
        if time.monotonic() >= share_at:
            share_at += share_every
            assignment.sharing.requests(0)
        if time.monotonic() >= flush_at:
            flush_at += flush_every
            finish(attempt, 1)
            attempt.flush()
    before = counts.total()
    finish(attempt, JOBS_EACH)
    attempt.seal()
    while supervisor.claim() is None and not supervisor.is_finished:
        wakes_at = time.monotonic() + supervisor.pause()
        while time.monotonic() < wakes_at:
            spent.append(counts.total() - before)
            yield min(wakes_at, heartbeat.next_beat)
            before = counts.total()
            heartbeat.beat()
    supervisor.leave(Cause.FINISHED)
    spent.append(counts.total() - before)


def simulate(folder, workers):
    random.seed(0)
    reg = Registry(folder)
    with warnings.catch_warnings(action="ignore"):  # that other nodes can't see a temporary folder
        reg.map(abs, range(workers * JOBS_EACH)).submit(chunks=workers, backend=Nowhere())
    store = reg._store
    (submission,) = store.log.read().submissions.values()
    last_minute = STEADY_SECONDS + min(120, workers / 50)  # so that all who have finished are still waiting
    ends = [
        random.uniform(STEADY_SECONDS, last_minute) if index % 10 else last_minute + random.uniform(0, 60)
        for index in range(workers)
    ]
    clock, spent, totals = [0.0], [], {}
    with mock.patch.object(time, "monotonic", lambda: clock[0]), counted("fsync"), counted("stat"), shared_listings():
        counts.clear()
        lives = [life(store, submission, index, ends[index], spent) for index in range(workers)]
        queue = sorted((next(each), index) for index, each in enumerate(lives))
        for mark in (0, STEADY_SECONDS, last_minute, last_minute + 60, float("inf")):
            while queue and queue[0][0] < mark:
                clock[0], index = heapq.heappop(queue)
                if (due := next(lives[index], None)) is not None:
                    heapq.heappush(queue, (max(due, clock[0] + 0.001), index))
            totals[mark] = counts.total()
    assert reg.status().done == workers * JOBS_EACH
    return Figures(
        totals[0] / workers,
        (totals[STEADY_SECONDS] - totals[0]) / STEADY_SECONDS,
        (totals[last_minute + 60] - totals[last_minute]) / 60,
        sum(spent) / workers,
    )

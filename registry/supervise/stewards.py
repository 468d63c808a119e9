"""Leaving a steward, asking after it, and ending it. What it does is in steward_process.py."""

import base64
import os
import pickle
import sys
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from shlex import join, quote
from typing import Any

from registry.base import process, secrets
from registry.base.backend import Backend, backend_named, start_workers
from registry.base.errors import QuotaReached, RegistryError, StorageError, UncertainStart, warn
from registry.base.immutable import immutable
from registry.base.resources import at_levels
from registry.base.revealing import reveal
from registry.base.units import show_count
from registry.dispatch import launching
from registry.dispatch.submit.request import Request
from registry.dispatch.watch.health import MISSING, is_gone, is_waiting
from registry.dispatch.watch.monitor import with_log
from registry.dispatch.watch.poller import Poller
from registry.store.format import layout
from registry.store.format.commits import StewardCommit
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.state import State
from registry.store.format.submissions import Steward, Submission
from registry.store.snapshot import Snapshot
from registry.store.stage_states import Phase, stage_states, with_above
from registry.store.storage.files import random_name, read_end
from registry.store.store import Store

_OWN_BACKEND = "BATCHREG_STEWARD_BACKEND"
_MOST_GIVEN_UP = 2  # jobs of workers, for one steward: other submits may take the places that come free
_CANCEL_PATIENCE = 45  # seconds for a cancelled job to leave the queue
_NAPS = "1 2 3 4 5 6 7 8 9 10"
_WAY_OUT = "Any wait or submit goes on from here"


@immutable
class Standing:
    """How a steward is doing."""

    is_alive: bool  # False also if we can't tell
    remark: str
    is_gone: bool = False


class StewardMonitor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pollers: dict[str, Poller] = {}

    def look(self, snapshot: Snapshot, *, ignored: Collection[str] = (), eager: bool) -> dict[str, Standing]:
        """At the stewards that have something to do, by their keys."""
        standings = {}
        for key, steward in snapshot.state.stewards.items():
            if key not in ignored and steward.root == self._store.files.url and _is_needed(steward, snapshot):
                standing = self._standing(steward, eager)
                # One that is done strikes its record before it ends.
                if not standing.is_gone or self._store.log.read().stewards.get(key) == steward:
                    standings[key] = standing
        return standings

    def _standing(self, steward: Steward, eager: bool) -> Standing:
        if steward.problem:
            return Standing(False, f"The steward can't do its work. {_WAY_OUT}: {steward.problem}", is_gone=True)
        if steward.is_detached and not process.is_here(steward.driver):
            host = steward.driver["machine"].partition("/")[0]
            return Standing(False, f"A steward was left to look after the jobs: it is a process on {host}")
        if steward.token not in self._pollers:
            self._pollers[steward.token] = Poller(cache(lambda: _host_of(self._store, steward)), steward.name, 60)
        answer = self._pollers[steward.token].poll((), {}, eager=eager)
        if answer.states is None:
            return Standing(False, "A steward was left to look after the jobs: the scheduler has not said how it is")
        live = [state for state in answer.states.values() if not is_gone(state)]
        if not live:
            said = next(reversed(answer.states.values())).reason if answer.states else ""
            log = read_end(self._store.files, _log_path(steward), 4096)
            words = with_log(f"The steward is gone. {_WAY_OUT}: {said or 'it ended before the work did'}", log)
            return Standing(False, words, is_gone=True)
        if all(state.state == "held" for state in live):
            return Standing(False, f"The steward is held at the scheduler. {_WAY_OUT}: {live[0].reason}")
        how = "it is a process on this machine" if steward.is_detached else f"its job is {steward.name}"
        return Standing(True, f"A steward looks after the jobs: {how}")


def ensure_stewards(
    store: Store, unattended: IdSet = NO_IDS, *, request: Request | None = None, at_once: bool = False
) -> None:
    """Leave the stewards that are missing, and end those with nothing left to do. Doing it again changes nothing.

    A submission needs one if it has some of the jobs `unattended`, or if a stage waits for it and wants one.
    The `request` of a submit says where to leave one for stages that are ready now.
    Unless `at_once`, a spare one that is running ends by itself.
    """
    state = store.log.read()
    if not (unattended or state.stewards or unattended_stages(store, state)):
        return
    _dismiss_spare(store, at_once)
    snapshot = store.snapshot()
    awaited = jobs_awaited(store, snapshot)
    for run in snapshot.runs_with(unattended | awaited):
        # One that has failed or was cancelled is replaced only on request.
        if run.left(snapshot.state) & unattended or run.submission.id not in snapshot.state.stewards:
            _ensure_for(store, run.submission)
    if request and request.workers != 0 and _ready_stages(snapshot) & set(unattended_stages(store, snapshot.state)):
        others = StewardMonitor(store).look(snapshot, ignored=snapshot.runs, eager=True)
        if not any(standing.is_alive for standing in others.values()):
            _leave(store, snapshot.state, random_name(), request.backend, request.options.resources)


def _ensure_for(store: Store, submission: Submission) -> None:
    snapshot = store.snapshot()
    state = snapshot.state
    if submission.root != store.files.url or submission.id not in state.submissions:
        return
    if submission.awaits_work_command:  # which starts the stages itself
        return
    standing = StewardMonitor(store).look(snapshot, ignored=state.stewards.keys() - {submission.id}, eager=True)
    if submission.id in standing and standing[submission.id].is_alive:
        return
    try:
        backend = launching.backend_of(store, state.crew_of(submission))
    except RegistryError as error:
        return warn(f"No steward was left: {error}.")
    _leave(store, state, submission.id, backend, submission.options.resources)


def unattended_stages(store: Store, state: State) -> list[str]:
    """The stages whose submit waits for their rows, and wants a steward."""
    return [
        name
        for name, stage in state.stages.items()
        if stage.deferred
        and stage.deferred.root == store.files.url
        and stage.deferred.request.get("unattended") is not False
    ]


def jobs_awaited(store: Store, snapshot: Snapshot) -> IdSet:
    """The jobs that such stages wait for."""
    state, names = snapshot.state, unattended_stages(store, snapshot.state)
    states = stage_states(snapshot) if names else {}
    waiting = [name for name in names if states[name].goes_on]
    return IdSet.union(map_.jobs for name in with_above(state, waiting) if (map_ := state.find_map(name)))


def jobs_cared_for(state: State) -> IdSet:
    """Those that a steward was left for."""
    submissions = (state.submissions.get(key) for key, steward in state.stewards.items() if not steward.problem)
    return IdSet.union(state.to_run(each) for each in submissions if each)


def _leave(store: Store, seen: State, key: str, backend: Backend, resources: Mapping[str, Any]) -> None:
    """It starts first and is recorded then, so that a record without a job or process proves that it is gone."""
    store.files.make_folder(layout.run(key))
    steward = Steward(key, random_name(), store.files.url, launching.describe(backend), {}, process.identify())
    steward = _start(store, seen, steward, backend, at_levels(resources, {}))
    former = seen.stewards.get(key)

    def decide(state: State) -> tuple[StewardCommit | None, bool]:
        is_first = state.stewards.get(key) == former
        return StewardCommit(key, steward) if is_first else None, is_first

    is_ours = False
    try:
        _, is_ours = store.log.transact(decide)
    finally:
        spare = former if is_ours else steward
        if spare:
            _cancel(store, spare)
    if steward.problem:
        warn(f"No steward was left, so lost workers are replaced only while something waits: {steward.problem}")


def _start(store: Store, state: State, steward: Steward, backend: Backend, workers: Mapping[str, Any]) -> Steward:
    requests = _requests(backend._without_waits(workers))
    for resources in requests:
        steward = replace(steward, resources=resources, problem="")
        try:
            job = queue(store, state, steward, backend)
            if job and resources is not requests[-1] and backend._has_minimum_size(job):
                backend.cancel(steward.name)
                continue
            if job is None:
                steward = replace(steward, is_detached=True)
                command, environment = _command(store, steward), _environment(store, backend)
                start_workers(
                    _host_of(store, steward), command, 1, name=steward.name, resources={}, environment=environment
                )
            break
        except UncertainStart:
            break
        except (RegistryError, ValueError) as error:
            steward = replace(steward, problem=secrets.hide(str(error)))
            if isinstance(error, QuotaReached):
                break
    return steward


def _requests(workers: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a steward asks for: little, in its workers' queue. If that queue takes no such job, all that they ask."""
    small = {key: workers[key] for key in ("queue", "account", "extra") if key in workers}
    if "walltime" in workers:  # more than theirs may be more than the queue allows
        small["walltime"] = min(3600, max(120, workers["walltime"]))
    if "memory" in workers:
        small["memory"] = min(2 << 30, max(1 << 30, workers["memory"]))
    whole = small | {key: workers[key] for key in ("cpus", "gpus", "nodes") if workers.get(key)}
    if "memory" in workers:
        whole["memory"] = max(small["memory"], workers["memory"])
    return [small] if whole == small else [small, whole]


def queue(store: Store, state: State, steward: Steward, backend: Backend, delay: float = 0) -> str | None:
    """Queue a steward's next job, for when its workers have ended. None if the backend has no such jobs.

    If its workers fill the user's quota of jobs, the last of them make room, but never the only one.
    """
    submission = state.submissions.get(steward.key)
    crew = state.crew_of(submission) if submission else None
    given_up = 0
    while True:
        try:
            return backend.start_after(
                _command(store, steward),
                after=[crew.name] if crew else [],
                name=steward.name,
                resources=reveal(steward.resources),
                environment=_environment(store, backend),
                delay=delay,
            )
        except QuotaReached as refusal:
            given_up += 1
            if crew is None or given_up > _MOST_GIVEN_UP or not _give_up_a_job(store, crew.id, backend, refusal):
                raise


def _give_up_a_job(store: Store, key: str, backend: Backend, refusal: QuotaReached) -> bool:
    crew = store.log.read().submissions.get(key)
    if crew is None:
        return False
    launch = crew.launches[-1]
    live = [id_ for id_, state in backend.poll(crew.name).items() if not is_gone(state)]
    spare = [id_ for id_ in launch.ids or () if id_ in live and id_ not in launch.cancelled]
    if len(live) < 2 or not spare:
        return False
    workers, said = (len(live) - 1) * crew.options.nodes, secrets.hide(str(refusal))
    launching.record(store, crew, replace(launch, workers=workers, cancelled=(*launch.cancelled, spare[-1])))
    backend.cancel(crew.name, spare[-1:])
    warn(f"The run goes on with {show_count(workers, 'worker')}, so that its steward fits in your quota. {said}")
    deadline = time.monotonic() + _CANCEL_PATIENCE
    while time.monotonic() < deadline and not is_gone(backend.poll(crew.name).get(spare[-1], MISSING)):
        time.sleep(0.5)
    time.sleep(1)  # a scheduler's count may lag behind its queue
    return True


def _command(store: Store, steward: Steward) -> list[str]:
    """It runs no setup lines: it has the submitter's environment, and must hand that on unchanged."""
    python = [sys.executable, "-u", "-P", "-m", f"{__package__}.steward_process"]
    python += [store.files.url, steward.key, steward.token]
    log = store.files.where(_log_path(steward)) if store.files.folder else os.devnull
    # Its start would take a core from the workers, and a driver that waits may be done before it is needed.
    nap = f"kill -0 {os.getpid()} 2>/dev/null && sleep 0.1; [ -e {quote(log)} ] || exit 0"
    return launching.shell_command(
        [
            f"exec >>{quote(log)} 2>&1 || exit 2",
            f"cd {quote(launching.here())} 2>/dev/null",
            "unset BATCHREG_CORES",  # the local backend gives it a share, as if it were a worker
            *([f"for _ in {_NAPS}; do {nap}; done"] if steward.is_detached else []),
            f"exec {join(python)}",
        ]
    )


def _log_path(steward: Steward) -> str:
    return f"{layout.run(steward.key)}/steward.{steward.token}.log"


def _environment(store: Store, backend: Backend) -> dict[str, str]:
    """A backend of the user's own travels here, because the log must not choose code to load."""
    environment = launching.environment_for(store)
    if not type(backend).__module__.startswith("registry_backends") and _OWN_BACKEND not in os.environ:
        import cloudpickle

        try:
            packed = pickle.dumps((sys.path, cloudpickle.dumps(type(backend))))
        except Exception as error:
            raise RegistryError(f"the class {type(backend).__name__} can't be handed to it ({error})") from None
        environment[_OWN_BACKEND] = base64.b64encode(packed).decode()
    return environment


def load_own_backend(steward: Steward) -> None:
    """In a steward's process: learn the class that its submitter sent along, if it sent one."""
    if packed := os.environ.get(_OWN_BACKEND):
        path, pickled = pickle.loads(base64.b64decode(packed))
        sys.path.extend(folder for folder in path if folder not in sys.path)
        launching.learn_class(steward.backend["class"], pickle.loads(pickled))


def _host_of(store: Store, steward: Steward) -> Backend:
    """The backend that has the steward's own job or process."""
    if steward.is_detached:
        return backend_named("local", {})
    launching.check_owner(store, steward.key)
    return launching.restore(steward.backend)


def _is_needed(steward: Steward, snapshot: Snapshot) -> bool:
    return steward.key in snapshot.runs or bool(_ready_stages(snapshot))


def _ready_stages(snapshot: Snapshot) -> set[str]:
    """Those whose submit could be carried out now."""
    ready = (name for name, each in stage_states(snapshot).items() if each.phase in (Phase.READY, Phase.KNOWN))
    return {name for name in ready if snapshot.state.stages[name].deferred}


def record(store: Store, steward: Steward, new: Steward | None) -> bool:
    """Change or strike a steward's record. False if another has taken its place."""

    def decide(state: State) -> tuple[StewardCommit | None, bool]:
        is_current = state.stewards.get(steward.key) == steward
        return StewardCommit(steward.key, new) if is_current else None, is_current

    return store.log.transact(decide)[1]


def _dismiss_spare(store: Store, at_once: bool) -> None:
    for steward in store.log.read().stewards.values():
        if steward.root == store.files.url and not _is_needed(steward, store.snapshot()):
            with suppress(StorageError):  # it will find out for itself
                if record(store, steward, None):
                    _cancel(store, steward, even_running=at_once)
                    if steward.is_detached and store.files.folder:  # which ends one that has not begun
                        store.files.delete(_log_path(steward))


def _cancel(store: Store, steward: Steward, *, even_running: bool = True) -> None:
    with suppress(RegistryError, OSError):  # one that is left behind ends when it finds no record of itself
        backend = _host_of(store, steward)
        if even_running:
            backend.cancel(steward.name)
        elif ids := [each for each, state in backend.poll(steward.name).items() if is_waiting(state)]:
            backend.cancel(steward.name, ids)

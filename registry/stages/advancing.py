"""Submitting stages, taking the rows of those that are ready, and carrying out their deferred submits."""

import errno
import hashlib
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from registry.base import secrets
from registry.base.config import Config, load_config
from registry.base.errors import RegistryError, StorageError, warn
from registry.base.resources import at_levels
from registry.dispatch.submit import submitting
from registry.dispatch.submit.request import Request
from registry.dispatch.watch.watching import Watch
from registry.store.format.commits import DeferCommit
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.stages import DeferredSubmit
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.stage_states import Phase, StageState, jobs_read, stage_states, with_above
from registry.store.storage.files import random_name
from registry.store.store import Store

_PATIENCE = 30  # seconds for another process of this machine to take the rows


class Advance(NamedTuple):
    covered: IdSet = NO_IDS  # the jobs of the stages and those above them, as far as they are known
    was_due: bool = False  # some stage could go on; and has, unless the registry can only be read
    unattended: IdSet = NO_IDS  # jobs that were submitted now, and want a steward


def advance(
    store: Store, watch: Watch, snapshot: Snapshot, names: Sequence[str], *, at_submit: bool = False
) -> Advance:
    """For these stages and those above. One that goes on `at_submit` has not had to wait, and needs no steward."""
    state, states = snapshot.state, stage_states(snapshot)
    stages = [states[name] for name in with_above(state, names) if name in states]
    was_due, unattended = False, NO_IDS
    for stage in stages:
        deferred = state.stages[stage.name].deferred
        if not deferred or deferred.root != store.files.url or stage.phase not in (Phase.READY, Phase.KNOWN):
            continue
        was_due = True
        if store.is_writable:
            try:
                unattended |= _go_on(store, watch, stage, deferred, at_submit)
            except StorageError:
                raise
            except (RegistryError, TypeError, ValueError, OSError) as error:
                _block(store, stage, deferred, error)
    own = (state.map_named(name).jobs for name in names if name in states and states[name].is_known)
    covered = IdSet.union([*own, jobs_above(state, [each.name for each in stages])])
    return Advance(covered, was_due, unattended)


def jobs_above(state: State, stages: Iterable[str]) -> IdSet:
    return IdSet.union(jobs_read(state, query) for name in stages for query in state.stages[name].recipe.queries)


def _go_on(store: Store, watch: Watch, stage: StageState, deferred: DeferredSubmit, at_submit: bool) -> IdSet:
    """Returns the jobs that it has submitted, if they want a steward."""
    config, unattended = load_config(), NO_IDS
    if not stage.is_known:
        from registry.stages.rows import take_rows

        with _in_turn(store, stage.name):
            snapshot = store.snapshot()
            if stage_states(snapshot).get(stage.name) == stage:
                take_rows(store, config, snapshot, stage)
    if map_ := store.log.read().find_map(stage.name):
        request = Request.from_json(deferred.request)
        submission = submitting.hand_over(store, watch, config, map_.jobs, request, deferred=(stage.name, deferred.id))
        wants_steward = not at_submit if request.unattended is None else request.unattended
        if submission and wants_steward:
            unattended = submission.owned

    def release(now: Snapshot) -> tuple[DeferCommit | None, None]:
        """If there was nothing to submit."""
        is_left = _is_deferred(now.state, stage.name, deferred) and stage_states(now)[stage.name].read == stage.read
        return DeferCommit((stage.name,)) if is_left and stage_states(now)[stage.name].is_known else None, None

    store.transact(release)
    return unattended


@contextmanager
def _in_turn(store: Store, name: str) -> Iterator[None]:
    """Spares a driver and its steward on one machine the same work. It is only that: the log decides who took them."""
    place = hashlib.sha256(f"{store.files.url} {name}".encode()).hexdigest()[:32]
    with socket.socket(socket.AF_UNIX) as turn:
        deadline = time.monotonic() + _PATIENCE
        while sys.platform == "linux" and time.monotonic() < deadline:
            try:
                turn.bind(f"\0batchreg-{place}")  # an abstract name is no file, and goes with its process
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    break
                time.sleep(0.01)
        yield


def _block(store: Store, stage: StageState, deferred: DeferredSubmit, error: Exception) -> None:
    def decide(state: State) -> DeferCommit | None:
        is_ours = _is_deferred(state, stage.name, deferred)
        return (
            DeferCommit((stage.name,), replace(deferred, error=secrets.hide(str(error)), error_read=stage.read))
            if is_ours
            else None
        )

    store.log.commit(decide)


def _is_deferred(state: State, name: str, deferred: DeferredSubmit) -> bool:
    return name in state.stages and state.stages[name].deferred == deferred


def submit_above(
    store: Store, watch: Watch, config: Config, jobs: IdSet | None, request: Request, stages: Sequence[str]
) -> IdSet:
    """Submit what is missing above these stages, but for `jobs`, which have been seen to. Returns what it handed over.

    What is above is only completed: its running submissions get no more workers, and its deferred submits stay its own.
    """
    if jobs is None:
        return IdSet()
    state = store.log.read()
    names = stages_with_above(state, stages)
    spoken_for = (state.map_named(name).jobs for name in names if state.stages[name].deferred and name not in stages)
    above = jobs_above(state, names) - IdSet.union(spoken_for)
    submission = submitting.hand_over(store, watch, config, above - jobs, request)
    return submission.owned if submission else IdSet()


def defer_request(store: Store, request: Request, stages: Sequence[str], *, is_own: bool) -> None:
    """Keep the request for each of these stages, and of those above, whose rows are not known.

    `is_own` says that the request is meant for just these stages, so that a wider submit will leave it in place.
    """
    deferred = DeferredSubmit(random_name(), store.files.url, request.to_json())
    for name in stages_with_above(store.log.read(), stages):
        store.transact(partial(_defer, request, name, replace(deferred, is_own=is_own and name in stages)))


def warn_of_blocked(snapshot: Snapshot, stages: Sequence[str]) -> None:
    names = stages_with_above(snapshot.state, stages)
    for each in stage_states(snapshot).values():
        if each.name in names and each.phase is Phase.BLOCKED and each.read:
            warn(str(each))


def stages_with_above(state: State, stages: Sequence[str]) -> list[str]:
    return [name for name in with_above(state, stages) if name in state.stages]


def _defer(
    request: Request, name: str, deferred: DeferredSubmit, snapshot: Snapshot
) -> tuple[DeferCommit | None, None]:
    if name not in snapshot.state.stages or stage_states(snapshot)[name].is_known:
        return None, None
    old = snapshot.state.stages[name].deferred
    if old and old.root == deferred.root:
        if old.is_own and not deferred.is_own:
            deferred = replace(old, id=deferred.id, error="", error_read="")
        if replace(old, id=deferred.id) == deferred:
            return None, None
    _check_resources(request)
    return DeferCommit((name,), deferred), None


def _check_resources(request: Request) -> None:
    """What the backend can tell now should not wait until the rows are known."""
    with suppress(NotImplementedError):
        request.backend.script(["true"], 1, name="batchreg", resources=at_levels(request.options.resources, {}))


def drop_requests(store: Store, stages: Sequence[str]) -> None:
    def decide(state: State) -> DeferCommit | None:
        deferring = tuple(name for name in stages if name in state.stages and state.stages[name].deferred)
        return DeferCommit(deferring) if deferring else None

    store.log.commit(decide)

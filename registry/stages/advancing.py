"""What whoever watches does for stages: take the rows of those that are ready, and carry out their deferred submits."""

import errno
import hashlib
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from registry.base import secrets
from registry.base.config import load_config
from registry.base.errors import RegistryError, StorageError
from registry.dispatch import submitting
from registry.dispatch.request import Request
from registry.dispatch.watch import Watch
from registry.store.ids import NO_IDS, IdSet
from registry.store.snapshot import Snapshot
from registry.store.stage_commits import DeferCommit
from registry.store.stage_states import Phase, StageState, jobs_read, stage_states, with_above
from registry.store.stages import DeferredSubmit
from registry.store.state import State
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
        from registry.stages.taking import take_rows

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

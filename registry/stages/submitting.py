"""`submit` and `cancel` where there are stages."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from registry.base.config import Config
from registry.base.errors import warn
from registry.base.resources import at_levels
from registry.dispatch import submitting
from registry.dispatch.request import Request
from registry.dispatch.watch import Watch
from registry.stages.advancing import jobs_above
from registry.store.files import random_name
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot
from registry.store.stage_commits import DeferCommit
from registry.store.stage_states import Phase, stage_states, with_above
from registry.store.stages import DeferredSubmit
from registry.store.state import State
from registry.store.store import Store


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

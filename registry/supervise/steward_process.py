"""The steward's own process: a driver's wait, with nobody there. stewards.py starts it.

Each steward follows one submission. Once that is over, it starts the stages that are ready, whose submissions get
stewards of their own, and ends. At a scheduler it does not stay while workers run: it queues a job that takes over
when they have ended.
"""

import sys
import time
import traceback
from dataclasses import replace

from registry.base.environment import storage_options
from registry.base.errors import QuotaReached, RegistryError, UncertainStart, fit_to_show
from registry.dispatch import launching
from registry.dispatch.watch.health import Health, is_gone, is_waiting
from registry.dispatch.watch.watching import Observation, Watch
from registry.store.format.ids import IdSet
from registry.store.format.submissions import Steward
from registry.store.store import Store
from registry.supervise import stewards
from registry.supervise.driver import Driver
from registry.supervise.pacing import Pacer, nap

_RECORD_PATIENCE = 20  # seconds for its record to be committed
_ACCOUNTING_LAG = 20  # for a scheduler to say whether a worker was cancelled
_LONGEST_STAY = 30  # on a node, while there is nothing to do but wait


def main(root: str, key: str, token: str) -> None:
    store = Store(root, storage_options())
    if steward := _own_record(store, key, token):
        try:
            stewards.load_own_backend(steward)
            look_after(store, steward)
        except Exception as error:
            sys.stderr.write(fit_to_show(traceback.format_exc()))
            stewards.record(store, steward, replace(steward, problem=fit_to_show(str(error)) or type(error).__name__))
            sys.exit(1)


def _own_record(store: Store, key: str, token: str) -> Steward | None:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _RECORD_PATIENCE:
        state = store.log.read()
        if (steward := state.stewards.get(key)) and steward.token == token:
            return steward
        if waited > 2 and key not in state.submissions and not stewards.unattended_stages(store, state):
            break  # it was dismissed before it began
        time.sleep(0.02 + waited / 5)
    return None


def look_after(store: Store, steward: Steward) -> None:
    """Until its work is done, or a successor is queued."""
    driver, pacer, began = Driver(store, is_steward=True), Pacer(least=0.05), time.monotonic()
    if not steward.is_detached:
        _await_explanations(store, steward)
    launches = _launches(store, steward)
    while (state := store.log.read()).stewards.get(steward.key) == steward:
        stayed, submission = time.monotonic() - began, state.submissions.get(steward.key)
        pacer.begin_tick()
        observation, _ = driver.tick(submission.owned if submission else IdSet(), eager=not steward.is_detached)
        # Their submissions get stewards of their own, so there is nothing more for this one to wait for.
        driver.start_stages(stewards.unattended_stages(store, store.log.read()))
        pacer.end_tick()
        if submission is None:  # so the stages have been seen to since it closed
            stewards.record(store, steward, None)
            stewards.ensure_stewards(store)
            return
        if steward.key not in store.log.read().submissions:
            continue
        if steward.is_detached:
            nap(pacer.pause, observation.snapshot)
        elif _hands_on(store, steward, observation, launches, stayed):
            return
        else:
            time.sleep(0.5)


def _await_explanations(store: Store, steward: Steward) -> None:
    """A worker that was stopped and has left the queue may have been cancelled. Accounting tells, a little later."""
    deadline = time.monotonic() + _ACCOUNTING_LAG
    while time.monotonic() < deadline and (submission := store.log.read().submissions.get(steward.key)):
        health = Watch(store).look(submission.owned).health.get(steward.key)
        if not health or all(end.is_explained or end.worker[0] < len(health.launches) - 1 for end in health.ended):
            return
        launching.forget_backend(submission.crew)  # it has asked its accounting, and would not again
        time.sleep(2)


def _launches(store: Store, steward: Steward) -> int:
    state = store.log.read()
    submission = state.submissions.get(steward.key)
    return len(state.crew_of(submission).launches) if submission else 0


def _hands_on(store: Store, steward: Steward, observation: Observation, launches: int, stayed: float) -> bool:
    """Queue a successor, if nothing more is to be done before the workers end. It found `launches` when it began."""
    state, health = store.log.read(), observation.health.get(steward.key)
    if steward.key not in state.submissions:
        return False
    crew = state.crew_of(state.submissions[steward.key])
    last, has_launched = crew.launches[-1], len(crew.launches) > launches
    is_refused = has_launched and last.ids == []
    # A silence counts only while one process watches it, so a successor would have to begin again.
    is_timing = bool(health and any(map(is_gone, health.active.values())))
    longest_stay = max(_LONGEST_STAY, min(100, 1.1 * crew.options.lost_after)) if is_timing else _LONGEST_STAY
    if has_launched and last.ids:
        delay = 0.0
    elif is_refused or stayed > longest_stay or (health and _is_running_well(health)):
        delay = min(60, crew.options.lost_after)
    else:
        return False
    backend = launching.backend_of(store, crew)
    try:
        if is_refused or not any(map(is_waiting, backend.poll(steward.name).values())):  # this job may be a rerun
            stewards.queue(store, state, steward, backend, delay)
    except UncertainStart:
        pass  # if there is none, `status` will say so
    except QuotaReached:
        raise
    except RegistryError as error:
        if is_refused:  # that was this node's fault, and must not make a driver give up
            launching.record(store, crew, replace(last, empty_launches=last.empty_launches - 1))
        raise RegistryError(f"its node can't submit jobs. {error}") from None
    return True


def _is_running_well(health: Health) -> bool:
    """It came early, or a driver has replaced the workers since it was queued."""
    has_workers = any(state and not is_gone(state) for state in health.active.values())
    return has_workers and health.is_answered and not health.lost_steps


if __name__ == "__main__":
    main(*sys.argv[1:])

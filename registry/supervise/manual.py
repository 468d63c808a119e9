"""`batchreg work`: a worker that a person starts, and that no backend knows of."""

import os
import signal
import subprocess
import time
from collections.abc import Callable

from registry.base import process
from registry.base.errors import RegistryError
from registry.base.resources import LADDERS
from registry.base.units import show_count, to_count
from registry.dispatch import launching
from registry.dispatch.watch.monitor import with_log
from registry.dispatch.watch.watching import Observation
from registry.sources import variables
from registry.store.format import layout
from registry.store.format.submissions import Cause, Launch, Submission, read_beat
from registry.store.snapshot import Run, Snapshot
from registry.store.stage_states import stage_states
from registry.store.storage.files import read_end
from registry.store.store import Store
from registry.supervise.driver import Driver
from registry.supervise.pacing import Pacer
from registry.worker.stop import STOP_SIGNALS


def work(driver: Driver, processes: int | None, say: Callable[[str], None]) -> None:
    """Join one submission after another, until no job is left to any, and no stage is still to come."""
    processes = process.usable_cores() if processes is None else to_count(processes, "--processes")
    fruitless: dict[str, int] = {}  # for each submission that we have joined: turns in a row that brought nothing
    store, watch, pacer = driver.store, driver.watch, Pacer(least=0.05)
    while True:
        pacer.begin_tick()
        driver.start_stages(list(store.log.read().stages))
        observation = watch.look(eager=False)
        snapshot = observation.snapshot
        runs = [run for run in snapshot.runs_with(None) if _can_join(store, run)]
        if lost := [run for run in runs if _has_lost_chunks(observation, run)]:
            watch.fence(lost[0], observation.health[lost[0].submission.id])
        elif free := [run for run in runs if run.open_chunks or run.submission.id not in fruitless]:
            run, key = free[0], free[0].submission.id
            if key not in fruitless:
                say(f"Joining a submission that has {show_count(len(run.left(snapshot.state)), 'job')} left.")
            fruitless[key] = _take_turn(store, run, processes, fruitless.get(key, 0))
            pacer.end_tick(has_news=True)
        elif any(_is_in_others_hands(observation, run) for run in runs) or _has_stages_to_come(store, snapshot):
            pacer.end_tick()
            time.sleep(pacer.pause)
        else:
            return say("Nothing is left to do.")


def _take_turn(store: Store, run: Run, processes: int, fruitless: int) -> int:
    """Run one worker to its end. Returns the new count of fruitless turns."""
    before = _progress(store, run.submission.id)
    trouble = _join(store, run, processes)
    if _progress(store, run.submission.id) != before:
        return 0
    if trouble and fruitless > run.submission.options.launch_limit:  # enough turns to find a call that kills workers
        raise RegistryError(trouble)
    if not trouble:  # each turn costs a commit, and others were quicker to the work
        time.sleep(0.1 * (2 ** min(fruitless, 8) - 1))
    return fruitless + 1


def _has_stages_to_come(store: Store, snapshot: Snapshot) -> bool:
    submits = {name: stage.deferred for name, stage in snapshot.state.stages.items()}
    ours = {name for name, deferred in submits.items() if deferred and deferred.root == store.files.url}
    return any(each.goes_on for name, each in stage_states(snapshot).items() if name in ours)


def _can_join(store: Store, run: Run) -> bool:
    return run.submission.root == store.files.url and not run.submission.pool and not run.no_space


def _has_lost_chunks(observation: Observation, run: Run) -> bool:
    health = observation.health.get(run.submission.id)
    return bool(health and health.lost_steps)


def _is_in_others_hands(observation: Observation, run: Run) -> bool:
    """Then we stay, since its chunks come free if their workers are lost."""
    return bool(run.claimed) or run.submission.id not in observation.health


def _progress(store: Store, key: str) -> tuple[int, int]:
    snapshot = store.snapshot()
    run = snapshot.runs.get(key)
    return (len(run.left(snapshot.state)), sum(step.advances for step in run.steps.values())) if run else (0, 0)


def _join(store: Store, run: Run, processes: int) -> str:
    """Returns what went wrong, if anything."""
    for map_plan in run.submission.map_plans:
        if map_plan.jobs & run.unrecorded:
            variables.check_values(map_plan.version.sources, map_plan.version.ignored, "this shell")
    key, resources = run.submission.id, run.submission.options.resources
    levels = {ladder: len(steps) - 1 for ladder in LADDERS if (steps := resources.get(ladder))}
    launch = Launch(1, time.time(), process.identify(), 0, resource_levels=levels, manual_processes=processes)
    state = None
    while state is None:
        if (seen := store.log.read().submissions.get(key)) is None:
            return ""
        state = launching.append(store, seen, launch)
    submission = state.submissions[key]
    own = {"BATCHREG_INDEX": "0", "BATCHREG_CORES": str(process.usable_cores())}
    command = launching.worker_command(store, submission, state.number)
    code = _run(command, {**os.environ, **launching.environment_for(store), **own})
    return _trouble(store, submission, code)


def _run(command: list[str], environment: dict[str, str]) -> int:
    """A signal to stop goes to the worker first, so that it can give its jobs back."""
    received: list[int] = []
    worker: subprocess.Popen[bytes] | None = None

    def relay(number: int, _: object) -> None:
        received.append(number)
        if worker:
            worker.send_signal(number)

    before = {number: signal.signal(number, relay) for number in STOP_SIGNALS}
    try:
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as worker:
            if received:  # while the worker was being started
                worker.send_signal(received[0])
            code = worker.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
    return code


def _trouble(store: Store, submission: Submission, code: int) -> str:
    number = len(submission.launches) - 1
    beat = read_beat(store.files, submission.id, f"{number}.0.0")
    if code == 0 and (beat is None or beat.end == Cause.FINISHED):
        return ""
    why = (beat and (beat.error or beat.end)) or f"exit code {code}"
    log = read_end(store.files, layout.worker_log(submission.id, number, 0), 4096)
    return with_log(f"The worker on this machine gets nowhere: {why}", log)

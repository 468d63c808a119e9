"""Starting workers: the command that they run, and the call to the backend. Threads may do so side by side."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from shlex import join, quote
from typing import Any

import registry.worker
from registry.base import secrets
from registry.base.backend import Backend, describe_backend, restore_backend, start_workers
from registry.base.environment import STORAGE_OPTIONS
from registry.base.errors import RegistryError, UncertainStart
from registry.base.process import is_our_user
from registry.base.resources import at_levels
from registry.base.revealing import reveal, revealing_line
from registry.freezing.describe.origins import PYTHON
from registry.store.format import layout
from registry.store.format.commits import LaunchCommit
from registry.store.format.state import State
from registry.store.format.submissions import START_FAILED, Launch, Submission
from registry.store.store import Store

_classes: dict[str, type[Backend]] = {}  # by their names in the log: one of the user's own can't be found otherwise
_backends: dict[str, Backend] = {}  # by submission: each remembers what its scheduler has said
_starting: set[tuple[str, float]] = set()


def describe(backend: Backend) -> dict[str, Any]:
    """The backend as the log holds it. This process can restore it from then on, whatever its class."""
    record: dict[str, Any] = secrets.conceal(describe_backend(backend))
    learn_class(record["class"], type(backend))
    return record


def learn_class(name: str, backend_class: type[Backend]) -> None:
    _classes[name] = backend_class


def restore(record: Mapping[str, Any]) -> Backend:
    record = reveal(dict(record))
    known = _classes.get(record["class"])
    return known(*record["args"], **record["options"]) if known else restore_backend(record)


def backend_of(store: Store, submission: Submission, given: Backend | None = None) -> Backend:
    if submission.id not in _backends:
        if not given:
            check_owner(store, submission.id)
        _backends.setdefault(submission.id, given or restore(submission.backend))
    return _backends[submission.id]


def forget_backend(submission_id: str) -> None:
    _backends.pop(submission_id, None)


def check_owner(store: Store, key: str) -> None:
    """The scheduler would show us nothing of another user's, and their settings could name a command to run."""
    if folder := store.files.folder:
        owner = os.stat(store.files.where(layout.run(key))).st_uid
        if not is_our_user(owner, folder):
            raise RegistryError(f"user {owner} submitted these jobs, and only they can ask about the workers")


def shell_command(lines: list[str]) -> list[str]:
    return ["/bin/bash" if os.path.exists("/bin/bash") else shutil.which("bash") or "/bin/sh", "-c", "\n".join(lines)]


def worker_command(store: Store, submission: Submission, commit: int) -> list[str]:
    """For a submission's last launch.

    A shell runs the setup lines, so that every backend, also a third party's, treats them alike.
    """
    resources, files = submission.options.resources, store.files
    number, launch = len(submission.launches) - 1, submission.launches[-1]
    python = [sys.executable, "-u", "-P", os.path.join(registry.worker.__path__[0], "__main__.py")]
    before, _, after = layout.worker_log(submission.id, number, "#").partition("#")
    log = f'{quote(before)}"$BATCHREG_INDEX"{quote(after)}'
    report = f'echo "{START_FAILED}: exit code $?"'
    if files.folder:
        lines = [f"exec >>{quote(files.folder)}/{log} 2>&1 || exit 2"]
    else:
        lines = ['export BATCHREG_LOG="$(mktemp)"', 'exec >>"$BATCHREG_LOG" 2>&1']
        post = join([*python, PYTHON, "--post-log", files.url])
        report += f'; {post} {log} "$BATCHREG_LOG"; rm -f "$BATCHREG_LOG"'
    code = submission.map_plans[0].version.code if submission.map_plans else {"python": PYTHON, "folder": here()}
    processes = launch.manual_processes or submission.options.processes
    cpus = 0 if launch.manual_processes else resources.get("cpus", 0)
    arguments = [code["python"], files.url, submission.id, number, processes, cpus]
    lines += [
        f"trap {quote(report + '; exit 2')} EXIT",
        f"cd {quote(code['folder'])} 2>/dev/null",
        *_setup_lines(resources.get("setup", ()), report),
        f'export BATCHREG_COMMIT={commit} BATCHREG_SETUP_SECONDS="${{SECONDS:-0}}"',
        "shopt -s execfail 2>/dev/null",
        f"exec {join([*python, *map(str, arguments)])}",
    ]
    return shell_command(lines)


def _setup_lines(setup: Sequence[str], report: str) -> list[str]:
    """`report` is what the shell does if one fails."""
    lines = ["set -e", *map(revealing_line, setup), "set +e"]
    if not setup or not secrets.current():
        return lines
    # They may print a secret, as `set -x` and `env` do. So their output reaches the log when they end, by a filter.
    hide = join([sys.executable, "-I", "-S", secrets.__file__])
    show = f'exec >&9 2>&9 9>&-; {hide} <"$batchreg_output"; rm -f "$batchreg_output"'
    return [
        'batchreg_output="$(mktemp || mktemp /tmp/batchreg.XXXXXX)"',
        'exec 9>&1 >>"$batchreg_output" 2>&1',
        f"trap {quote(f'batchreg_code=$?; set +e; {show}; (exit $batchreg_code); {report}; exit 2')} EXIT",
        *lines,
        show,
        f"trap {quote(report + '; exit 2')} EXIT",
    ]


def here() -> str:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return os.sep


def environment_for(store: Store) -> dict[str, str]:
    """What workers need and the registry must not hold."""
    try:
        return {STORAGE_OPTIONS: json.dumps(store.storage_options)} if store.storage_options else {}
    except TypeError as error:
        raise TypeError(f"storage_options reach workers through their environment, so must be JSON: {error}") from None


@contextmanager
def starting(submission_id: str, launch: Launch) -> Iterator[None]:
    """Within this block, other threads know that the launch's missing ids are still to come."""
    _starting.add((submission_id, launch.time))
    try:
        yield
    finally:
        _starting.discard((submission_id, launch.time))


def is_starting(submission_id: str, launch: Launch) -> bool:
    return (submission_id, launch.time) in _starting


def start(store: Store, submission: Submission, commit: int) -> Launch:
    """Hand a submission's last launch to the backend. Returns it with the workers' ids."""
    launch, backend = submission.launches[-1], backend_of(store, submission)
    resources = at_levels(submission.options.resources, launch.resource_levels)
    if len(submission.launches) > 1 and "extra" in resources and store.files.list(layout.beats(submission.id)):
        resources = backend._without_waits(resources)  # a worker has begun, so what they were to wait for has come
    started = start_workers(
        backend,
        worker_command(store, submission, commit),
        launch.count,
        name=submission.name,
        resources=reveal(resources),
        environment=environment_for(store),
    )
    return replace(launch, ids=list(started), refusal=secrets.hide(started.refusal))


def record(store: Store, submission: Submission, launch: Launch) -> None:
    """Put `launch` in the place of the last one that `submission` has."""
    commit = LaunchCommit(submission.id, len(submission.launches) - 1, launch)
    store.log.commit(lambda state: commit if submission.id in state.submissions else None)


def append(store: Store, seen: Submission, launch: Launch) -> State | None:
    """Commit a further launch. None if the submission has closed, or has gained one, since it was seen."""

    def decide(state: State) -> tuple[LaunchCommit | None, bool]:
        now = state.submissions.get(seen.id)
        if now is None or len(now.launches) != len(seen.launches):
            return None, False
        return LaunchCommit(seen.id, len(seen.launches), launch), True

    state, is_ours = store.log.transact(decide)
    return state if is_ours else None


def add_workers(store: Store, seen: Submission, launch: Launch) -> Launch | None:
    """Commit a further launch, and start it. Returns it as it went, or None if another driver got there first."""
    with starting(seen.id, launch):
        if (state := append(store, seen, launch)) is None:
            return None
        submission = state.submissions[seen.id]
        try:
            started = start(store, submission, state.number)
        except UncertainStart:
            return launch
        except Exception as error:
            started = replace(launch, ids=[], refusal=secrets.hide(str(error)))
        if launch.workers > seen.workers:  # what the scheduler won't add now, it is not asked for again and again
            refused = launch.count - len(started.ids or ())
            started = replace(started, workers=max(seen.workers, launch.workers - refused))
        record(store, submission, started)
        return started


def cancel_workers(store: Store, submission: Submission, ids: list[str] | None = None) -> str:
    """Returns what went wrong, if anything. That is no disaster: workers also stop by reading the log."""
    if submission.root != store.files.url or submission.is_round or ids == []:
        return ""
    try:
        backend_of(store, submission).cancel(submission.name, ids)
    except Exception as error:
        return str(error)
    return ""

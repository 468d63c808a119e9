"""Committing a new submission and starting its first workers, in an order in which a refusal does no harm."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from registry.base.backend import Backend
from registry.base.errors import RegistryError, UncertainStart, warn
from registry.base.resources import at_levels
from registry.dispatch import launching
from registry.store.format import layout
from registry.store.format.commits import CloseCommit
from registry.store.format.submissions import Launch, Submission
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files
from registry.store.store import Store

Committer = Callable[[Submission], Submission | None]  # returns it as it was committed, if it was


def open_submission(
    store: Store, planned: Submission, backend: Backend, commit: Committer, *, erases_nothing: bool
) -> Submission | None:
    """The commit comes first if it `erases_nothing`: no worker is then unrecorded, and closing undoes a refusal.

    But a commit erases what is known of failed, lost and cancelled jobs, so for those the backend is asked first.
    """
    script(store, planned, backend)  # a resource that the backend can't honour must write nothing
    make_folders(store.files, planned)
    launching.backend_of(store, planned, backend)
    with launching.starting(planned.id, planned.launches[0]), _interrupt_deferred():
        submission = (_commit_then_start if erases_nothing else _start_then_commit)(store, planned, commit)
    if submission:
        _warn_if_unshared(store, backend)
    return submission


def _commit_then_start(store: Store, planned: Submission, commit: Committer) -> Submission | None:
    if submission := commit(planned):
        try:
            launch = _first_launch(store, submission, store.log.read().number)
        except Exception:
            store.transact(lambda snapshot: (_undo(snapshot, planned.id), None))
            raise
        if launch.ids:
            launching.record(store, submission, launch)
    return submission


def _start_then_commit(store: Store, planned: Submission, commit: Committer) -> Submission | None:
    submission, launch = None, _first_launch(store, planned, store.log.read().number + 1)
    try:
        submission = commit(replace(planned, launches=(launch,)))
    finally:
        if submission is None:
            launching.cancel_workers(store, planned)
    return submission


def script(store: Store, submission: Submission, backend: Backend) -> str:
    command = launching.worker_command(store, submission, store.log.read().number + 1)
    resources = at_levels(submission.options.resources, {})
    try:
        return backend.script(command, submission.launches[0].count, name=submission.name, resources=resources)
    except NotImplementedError:
        return ""


def make_folders(files: Files, submission: Submission) -> None:
    if not submission.is_round:
        files.make_folder(layout.logs(submission.id))
        files.make_folder(layout.beats(submission.id))
    files.make_folder(layout.offers(submission.id))  # looking for a folder that is missing costs more
    with files.writer(layout.space_flag(submission.id)):
        pass


def _first_launch(store: Store, submission: Submission, commit: int) -> Launch:
    """Raises if the backend has surely started no worker. Without ids, it may or may not have."""
    try:
        launch = launching.start(store, submission, commit)
    except UncertainStart as error:
        warn(f"{error} The jobs stay queued: waiting for them finds their workers, or starts others.")
        return submission.launches[0]
    if not launch.ids:
        raise RegistryError(f"The backend started no worker. {launch.refusal}")
    return launch


def _warn_if_unshared(store: Store, backend: Backend) -> None:
    folder = store.files.folder
    if folder and not backend._is_local and folder.startswith(os.path.realpath(tempfile.gettempdir()) + os.sep):
        warn(f"{folder} is in this machine's temporary folder, which other nodes can't see. Use a shared file system.")


def _undo(snapshot: Snapshot, key: str) -> CloseCommit | None:
    """Close a submission that the backend refused, so that its jobs are new again."""
    run = snapshot.runs.get(key)
    if run is None or run.steps:  # some worker has started after all
        return None
    return CloseCommit(key, (), ())


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """The first Ctrl-C waits until the workers' ids are recorded. A second does not; they are then found by name."""
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    interrupts: list[int] = []

    def defer(number: int, _: object) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if interrupts:
            signal.raise_signal(signal.SIGINT)

"""`clean`: the only thing that deletes files."""

import math
import os
import re
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress

from registry.base.units import show_bytes, show_count
from registry.maintain.summary import Progress, Summary
from registry.store.format import layout
from registry.store.format.commits import CleanCommit, RemoveCommit, SubmitCommit
from registry.store.format.needed import paths_of
from registry.store.log import list_log, parse_log
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Entry, Files, random_name, side_by_side
from registry.store.store import Store

_SUBMIT_SECONDS = 3600  # a run's folder is made a little before its submission is committed


def clean(
    store: Store, older_than: float, progress: Progress, *, old_results: bool = False, dry_run: bool = False
) -> Summary:
    if not dry_run:
        store.check_writable("clean")
    dropped = _drop_old_results(store, dry_run) if old_results else 0
    files = store.files
    storage_time = _storage_time(store)
    cutoff = storage_time - older_than
    # Listed first: whatever is committed after this is then either too young, or seen to be needed.
    listed = [entry for folder in layout.OWN_FOLDERS for entry in files.walk(folder) if layout.is_ours(entry.path)]
    old = [entry for entry in listed if entry.modified <= cutoff or not older_than]

    def decide(snapshot: Snapshot) -> tuple[CleanCommit | None, list[Entry]]:
        is_needed = _needs(store, snapshot, listed, storage_time, cutoff if older_than else math.inf)
        doomed = [entry for entry in old if not is_needed(entry)]
        if dry_run or not doomed:
            return None, doomed
        return CleanCommit(tuple(entry.path for entry in doomed)), doomed

    _, doomed = store.transact(decide)
    size = sum(entry.size for entry in doomed)
    what = f"{show_count(len(doomed), 'file')} ({show_bytes(size)})"
    if not dry_run:
        with progress("clean", size) as advance:
            side_by_side(lambda entry: advance(_delete(files, entry)), doomed)
        _remove_empty_folders(files, doomed)
    if not doomed:
        text = "Nothing to delete."
    elif dry_run:
        text = f"Would delete {what}."
    else:
        text = f"Deleted {what}."
    if dropped:
        later = " Their files go with a later clean, after the grace period." if older_than else ""
        text = f"{'Would destroy' if dry_run else 'Destroyed'} {show_count(dropped, 'set-aside result')}.{later} {text}"
    return Summary(text, len(doomed), size, dropped)


def _drop_old_results(store: Store, dry_run: bool) -> int:
    def decide(snapshot: Snapshot) -> tuple[RemoveCommit | None, int]:
        state = snapshot.state
        # Removing a job that may have started under run_once would let it run again.
        aside = state.all_jobs - state.jobs - (snapshot.maybe_started - snapshot.done)
        count = len(aside & snapshot.done) + sum(len(shelf.jobs) for shelf in state.shelves)
        if dry_run or not (aside or count):
            return None, count
        return RemoveCommit(aside, empties_shelves=True), count

    return store.transact(decide)[1]


def _storage_time(store: Store) -> float:
    """By the clock that gives files their times, which on a server may not be ours."""
    if not store.is_writable:  # so this is a dry run
        return time.time()
    probe = f"{layout.commit(0)}.{random_name()}.tmp"
    store.files.replace(probe, b"now\n")
    try:
        return next(entry.modified for entry in store.files.walk(layout.LOG) if entry.path == probe)
    finally:
        store.files.delete(probe)


def _needs(
    store: Store, snapshot: Snapshot, listed: list[Entry], storage_time: float, cutoff: float
) -> Callable[[Entry], bool]:
    """Whether a reader or worker that started since `cutoff` may want a file. All times are those of files."""
    log, now = store.log, snapshot.state
    begun = {_run_of(entry.path) for entry in listed if not _is_preparation(entry)}
    commit_times = {n: entry.modified for entry in listed for n in parse_log([entry.path.removeprefix("log/")])[0]}
    last_listed = max(commit_times, default=0)

    def time_of(number: int) -> float:
        return storage_time if number > last_listed else commit_times.get(number, 0.0)  # one that was purged is old

    number = now.number
    if number and time_of(number) > cutoff:
        number = bisect_right(range(1, now.number + 1), cutoff, key=time_of)
    then = now if number == now.number else log.load(number)
    since = side_by_side(log.commit_at, range(number + 1, now.number + 1))
    paths = {*paths_of(now), *paths_of(then)}
    paths.update(*(paths_of(commit) for commit in since), *(paths_of(each) for each in snapshot.result_files))
    submitted = [commit.submission.id for commit in since if isinstance(commit, SubmitCommit)]
    runs = {*then.submissions, *submitted, *then.stewards, *now.stewards}
    limits = [each.options.limits.id for each in now.submissions.values() if each.options.limits]
    deferred = (stage.deferred.request["options"].get("limits") for stage in now.stages.values() if stage.deferred)
    runs.update(limits, (each["id"] for each in deferred if each))
    # A worker stores a large value before the record that names it.
    of_open_runs = (entry.modified for entry in listed if _run_of(entry.path) in now.submissions)
    oldest_worker = min(of_open_runs, default=storage_time) if now.submissions else None
    checkpoints = list_log(store.files).checkpoints
    kept_checkpoint = max((each for each in checkpoints if each <= number), default=0)

    def is_needed(entry: Entry) -> bool:
        folder, _, name = entry.path.partition("/")
        if folder == layout.LOG:
            commits, checkpoint = parse_log([name])
            return bool(commits) or any(each >= kept_checkpoint for each in checkpoint)
        if folder == "dirs":
            return now.has_job_dir(entry.path) or then.has_job_dir(entry.path)
        if folder == "objects" and oldest_worker is not None and entry.modified > oldest_worker - 60:
            return True
        run = _run_of(entry.path)
        is_uncommitted = run not in begun and storage_time - entry.modified < _SUBMIT_SECONDS
        path = re.sub(r"(?<=\.buffer)\.\d+$", "", entry.path)  # where a store has no append, each frame is a file
        return path in paths or run in runs or bool(run and is_uncommitted)

    return is_needed


def _run_of(path: str) -> str:
    return path.split("/")[1] if path.startswith("runs/") else ""


def _is_preparation(entry: Entry) -> bool:
    return entry.path.rpartition("/")[2].startswith(("space.", "plan."))


def _delete(files: Files, entry: Entry) -> int:
    # An object has its content's name, so somebody may have stored it anew since it was listed.
    if files.folder and entry.path.startswith("objects/"):
        with suppress(FileNotFoundError):
            if os.stat(files.where(entry.path)).st_mtime != entry.modified:
                return 0
    files.delete(entry.path)
    return entry.size


def _remove_empty_folders(files: Files, deleted: Iterable[Entry]) -> None:
    folders = set()
    for entry in deleted:
        names = entry.path.split("/")[:-1]
        if names[0] in ("runs", "dirs"):
            shallowest = 3 if names[0] == "dirs" else 2
            folders |= {"/".join(names[:depth]) for depth in range(shallowest, len(names) + 1)}
        if run := _run_of(entry.path):
            folders |= {layout.logs(run), layout.beats(run), layout.offers(run)}
    if files.folder:
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                os.rmdir(files.where(folder))

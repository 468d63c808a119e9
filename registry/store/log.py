"""The commit log. A commit exists once its number is taken, and only one writer can take it.

A checkpoint holds the state after a commit, so that a reader need not start from the first. It only saves time.
"""

import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from registry.base import secrets
from registry.base.errors import DamageError, RegistryError, StorageError
from registry.store.format import layout
from registry.store.format.commits import CleanCommit, Commit, UpgradeCommit, commit_from_json
from registry.store.format.documents import build, document, parse_document
from registry.store.format.layout import FORMAT, Marker
from registry.store.format.needed import paths_of
from registry.store.format.state import State, check_readable
from registry.store.storage.files import Files, random_name, read_end, side_by_side

_LOG_NAME = re.compile(r"(\d{8,})(\.checkpoint(?:\.\d+)?)?\.json")

_FEWEST_COMMITS = 16  # between two checkpoints
_MANY_COMMITS = 256  # more take long to read, however small they are
_BYTES_PER_COMMIT = 512  # what checkpoints may then add to the log
_INTERIM_COMMITS = 24  # a reader opens no more than these, while the state is quick to write
_QUICK_TO_WRITE = 512 * 1024
T = TypeVar("T")


class LogListing(NamedTuple):
    commits: set[int]
    checkpoints: dict[int, str]  # their paths

    @property
    def last(self) -> int:
        return max(self.commits | self.checkpoints.keys(), default=0)


def parse_log(names: list[str]) -> LogListing:
    matches = [match for match in map(_LOG_NAME.fullmatch, names) if match]
    return LogListing(
        {int(match[1]) for match in matches if not match[2]},
        {int(match[1]): f"{layout.LOG}/{match[0]}" for match in matches if match[2]},
    )


def list_log(files: Files) -> LogListing:
    return parse_log(files.list(layout.LOG))


def write_checkpoint(files: Files, state: State) -> int:
    """Returns its size. Its name hides it from readers of an older format, so they can't skip the upgrade commit."""
    return files.replace(_checkpoint_path(state.number, state.format), document(state.compacted()))["size"]


def _checkpoint_path(number: int, format_: int) -> str:
    ending = "json" if format_ == 1 else f"{format_}.json"
    return f"{layout.LOG}/{number:08}.checkpoint.{ending}"


class Checkpoints:
    """Writes them further apart as the state grows, so that their bytes and time follow the number of commits."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._number = self._size = 0  # of the newest that we know of
        self._commit_sizes: dict[int, int] = {}  # of the commits since
        self._commit_bytes = 0

    def newest_state(self, listing: LogListing, upto: int) -> State:
        """Of the newest sound one."""
        for number in sorted((number for number in listing.checkpoints if number <= upto), reverse=True):
            path = listing.checkpoints[number]
            with suppress(FileNotFoundError, DamageError):
                fields = parse_document(self._files.read(path), self._files.where(path))
                check_readable(fields.get("format", 1), fields.get("features", ()))
                return build(State, fields)
        return State()

    def count_commit(self, number: int, size: int) -> None:
        if number > self._number and number not in self._commit_sizes:
            self._commit_sizes[number] = size
            self._commit_bytes += size

    def write_if_due(self, state: State) -> None:
        with suppress(StorageError, FileNotFoundError):
            if self._is_due(state):
                self._catch_up(state)
            if state.number % _INTERIM_COMMITS == 0:
                self._write_interim(state)
            elif self._is_due(state):
                self._start_from(state.number, write_checkpoint(self._files, state))

    def _write_interim(self, state: State) -> None:
        """It takes the place of the last one, so it adds nothing to the log's growth."""
        if self._size < _QUICK_TO_WRITE:
            write_checkpoint(self._files, state)
            self._files.delete(_checkpoint_path(state.number - _INTERIM_COMMITS, state.format))

    def _is_due(self, state: State) -> bool:
        commits = state.number - self._number
        is_many = commits >= max(_MANY_COMMITS, self._size // _BYTES_PER_COMMIT)
        return commits >= _FEWEST_COMMITS and (is_many or self._commit_bytes >= 2 * self._size)

    def _catch_up(self, state: State) -> None:
        """Another process may have written one."""
        checkpoints = list_log(self._files).checkpoints
        lasting = (number for number in checkpoints if number % _INTERIM_COMMITS)
        newest = max((number for number in lasting if number <= state.number), default=0)
        if newest > self._number:
            self._start_from(newest, self._files.size(checkpoints[newest]))

    def _start_from(self, number: int, size: int) -> None:
        self._number, self._size = number, size
        self._commit_sizes = {each: size for each, size in list(self._commit_sizes.items()) if each > number}
        self._commit_bytes = sum(self._commit_sizes.values())


class Log:
    def __init__(self, files: Files, marker: Marker) -> None:
        self._files, self._marker = files, marker
        self._checkpoints = Checkpoints(files)
        self._state: State | None = None
        self._cleans: dict[int, set[str]] = {}  # what each `clean` that this process has seen deleted
        self._lock = threading.RLock()

    def read(self) -> State:
        """The latest state, for one look at the log when nothing has changed."""
        return self._catch_up(is_checked=False)

    def recheck(self) -> State:
        """As `read`, but it also notices a log that was rewritten and is no longer than ours."""
        return self._catch_up(is_checked=True)

    def _catch_up(self, *, is_checked: bool) -> State:
        """A copy's log may be rewritten, and the commits of one history must never be applied to another's state."""
        with self._lock:
            if self._state is None:
                self._state = self.load()
                return self._state
            commit = self._commit_after(self._state)
            if (commit or is_checked) and not self._has_last_commit(self._state):
                if (loaded := self.load()).token != self._state.token:
                    self._state = loaded
                commit = self._commit_after(self._state)
            while commit:
                self._advance(commit.after(self._state), commit)
                commit = self._commit_after(self._state)
            return self._state

    def _commit_after(self, state: State) -> Commit | None:
        try:
            return self._read_commit(state.number + 1)
        except FileNotFoundError:
            return None

    def _has_last_commit(self, state: State) -> bool:
        return not state.number or state.token in (read_end(self._files, layout.commit(state.number), 64) or "")

    def load(self, upto: int | None = None) -> State:
        """From the newest sound checkpoint, and the commits after it."""
        listing = list_log(self._files)
        last = listing.last if upto is None else upto
        state = self._checkpoints.newest_state(listing, last)
        for commit in side_by_side(self.commit_at, range(state.number + 1, last + 1)):
            state = commit.after(state)
        return state

    def commit_at(self, number: int) -> Commit:
        path = layout.commit(number)
        try:
            return self._read_commit(number)
        except (FileNotFoundError, DamageError) as error:
            problem = "is missing" if isinstance(error, FileNotFoundError) else "does not match its checksum"
            raise DamageError(
                f"{self._files.where(path)} {problem}, and the log can't be read past it. Restore that file from a "
                "copy of the registry; `batchreg verify` (or reg.verify()) lists all damaged files."
            ) from None

    def commit(self, decide: Callable[[State], Commit | None]) -> State:
        """A transaction that has no result."""
        return self.transact(lambda state: (decide(state), None))[0]

    def transact(
        self, decide: Callable[[State], tuple[Commit | None, T]], *, since: int | None = None
    ) -> tuple[State, T]:
        """Commit what `decide` makes of the latest state. If another driver gets there first, it decides again.

        Returns the state after that, and the result of the last decision. If files were written for the commit
        before this call, `since` is the number of a commit that was read before they were.
        """
        while True:
            state = self.recheck()
            since = state.number if since is None else since
            commit, result = decide(state)
            if commit is None:
                return state, result
            self._check_not_cleaned(commit, since)
            after = self._publish_in_format(state, commit)
            if after is not None:
                return after, result
            if self.read().number == state.number:  # a mount that caches more than NFS does by default
                self._files.list(layout.LOG)
                time.sleep(0.05)

    def _publish_in_format(self, state: State, commit: Commit) -> State | None:
        """The first write to an older format upgrades it. None if another writer got there first."""
        if state.format < FORMAT:
            if not state.number and self._marker.format == FORMAT:  # a new registry
                return self._publish(state, replace(commit, format=FORMAT))
            # This commit is the upgrade: it wins or loses against an older writer's, which the marker could not.
            upgraded = self._publish(state, UpgradeCommit(format=FORMAT))
            if upgraded is None:
                return None
            state = upgraded
        if self._marker.format < state.format:  # also after an upgrade that was killed just here
            marker = self._marker._replace(format=state.format)
            self._files.replace(layout.MARKER, marker.to_bytes())
            self._marker = marker
        return self._publish(state, commit)

    def _publish(self, state: State, commit: Commit) -> State | None:
        if self._files.folder is None:  # it may be a copy, or be reached through another gateway than its maker's
            check_exclusive_create(self._files)
        commit = replace(commit, time=time.time(), token=random_name())
        data = document(commit.to_json())
        needed = {*commit.needs(), *(["secrets"] if secrets.MARK.encode() in data else [])}
        if new := needed - set(state.features):
            data = document(replace(commit, features=tuple(sorted(new.union(commit.features)))).to_json())
        # As others will read it; and first, so that a commit which can't be applied is never published.
        commit = commit_from_json(state.number + 1, json.loads(data)["body"])
        after = commit.after(state)
        for path in {path.rpartition("/")[0]: path for path in commit.new_paths()}.values():
            self._files.sync_folder(path)
        if not self._files.create(layout.commit(after.number), data):
            return None
        with self._lock:
            if self._state is state:
                self._advance(after, commit)
        self._checkpoints.count_commit(after.number, len(data))
        self._checkpoints.write_if_due(after)
        return after

    def _check_not_cleaned(self, commit: Commit, since: int) -> None:
        for number, deleted in list(self._cleans.items()):
            if number > since and not deleted.isdisjoint(paths_of(commit)):
                raise RegistryError("A `clean` with a short grace period deleted this call's files. Run it again.")

    def _read_commit(self, number: int) -> Commit:
        data = self._files.read(layout.commit(number))
        self._checkpoints.count_commit(number, len(data))
        return commit_from_json(number, parse_document(data, self._files.where(layout.commit(number))))

    def _advance(self, state: State, commit: Commit) -> None:
        self._state = state
        if isinstance(commit, CleanCommit):
            self._cleans[state.number] = set(commit.files)


def check_exclusive_create(files: Files) -> None:
    """Everything rests on this, and some S3 clones and mounts only pretend. It is probed until it passes once."""
    if files.is_proven_exclusive:
        return
    probe = f"{layout.MARKER}.{random_name()}.tmp"
    try:
        sound = files.create(probe, b"first") and not files.create(probe, b"second") and files.read(probe) == b"first"
    finally:
        files.delete(probe)
    if not sound:
        raise RegistryError(
            f"{files.url} lets two writers both create one file, so jobs can't run there safely. It can only hold a "
            "copy to read. Use a POSIX file system, or an S3 store with conditional put (If-None-Match)."
        )
    files.is_proven_exclusive = True

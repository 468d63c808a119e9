"""Checkpoints hold the state after a commit, so that a reader need not start from the first. They only save time."""

import re
from contextlib import suppress
from typing import NamedTuple

from registry.base.errors import DamageError, StorageError
from registry.store import layout
from registry.store.documents import build, document, parse_document
from registry.store.files import Files
from registry.store.state import State, check_readable

_LOG_NAME = re.compile(r"(\d{8,})(\.checkpoint(?:\.\d+)?)?\.json")

_FEWEST_COMMITS = 16  # between two checkpoints
_MANY_COMMITS = 256  # more take long to read, however small they are
_BYTES_PER_COMMIT = 512  # what checkpoints may then add to the log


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
    ending = "json" if state.format == 1 else f"{state.format}.json"
    return files.replace(f"{layout.LOG}/{state.number:08}.checkpoint.{ending}", document(state.compacted()))["size"]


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
            if self._is_due(state):
                self._start_from(state.number, write_checkpoint(self._files, state))

    def _is_due(self, state: State) -> bool:
        commits = state.number - self._number
        is_many = commits >= max(_MANY_COMMITS, self._size // _BYTES_PER_COMMIT)
        return commits >= _FEWEST_COMMITS and (is_many or self._commit_bytes >= 2 * self._size)

    def _catch_up(self, state: State) -> None:
        """Another process may have written one."""
        checkpoints = list_log(self._files).checkpoints
        newest = max((number for number in checkpoints if number <= state.number), default=0)
        if newest > self._number:
            self._start_from(newest, self._files.size(checkpoints[newest]))

    def _start_from(self, number: int, size: int) -> None:
        self._number, self._size = number, size
        self._commit_sizes = {each: size for each, size in list(self._commit_sizes.items()) if each > number}
        self._commit_bytes = sum(self._commit_sizes.values())

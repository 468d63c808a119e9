"""One registry's files: opening them, creating them, and taking snapshots."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from registry.base.errors import DamageError, RegistryError
from registry.store.format import layout
from registry.store.format.commits import Commit
from registry.store.format.layout import FORMAT, Marker, read_marker
from registry.store.format.state import State
from registry.store.log import Log, check_exclusive_create
from registry.store.snapshot import Run, Snapshot
from registry.store.storage.files import Files, random_name
from registry.store.storage.locations import open_files
from registry.store.storage.objects import Objects

T = TypeVar("T")
Location = str | os.PathLike[str]

# What an empty folder may hold: leavings of a file manager, or of a creation that was cut short.
_HARMLESS = re.compile(r"\.DS_Store|lost\+found|\.nfs.*|\.fuse_hidden.*|registry\.json\..*\.tmp")


class Store:
    def __init__(
        self,
        location: Location,
        storage_options: Mapping[str, Any] | None = None,
        *,
        readonly: bool = False,
        create: bool = False,
    ) -> None:
        self.files = open_files(location, storage_options)
        self.storage_options = dict(storage_options or {})
        self.readonly = readonly
        marker = read_marker(self.files) or self._create(allowed=create and not readonly)
        self.id = marker.id
        self.log = Log(self.files, marker)
        self.objects = Objects(self.files)
        self._latest: Snapshot | None = None

    def _create(self, *, allowed: bool) -> Marker:
        files = self.files
        if not allowed:
            raise RegistryError(f"There is no registry at {files.url}. Check the path.")
        if not files.runs_jobs:
            raise RegistryError(
                f"There is no registry at {files.url}, and jobs can't run there: that needs a POSIX file system or S3. "
                "Create it on one of those, and use copy_to."
            )
        strangers = foreign_names(files)
        if strangers and layout.MARKER not in strangers:
            raise RegistryError(
                f"{files.url} is not empty (it holds {strangers[0]!r}) and is no registry. "
                "Choose a new or empty folder."
            )
        files.make_folder("")
        check_exclusive_create(files)
        files.create(layout.MARKER, Marker(FORMAT, random_name()).to_bytes())
        return read_marker(files) or self._create(allowed=False)

    @property
    def is_writable(self) -> bool:
        folder = self.files.folder
        return not self.readonly and self.files.runs_jobs and (folder is None or os.access(folder, os.W_OK))

    def check_writable(self, action: str) -> None:
        if self.readonly:
            raise RegistryError(
                f"Can't {action}: {self.files.url} was opened read-only. Open it without readonly=True."
            )
        if not self.files.runs_jobs:
            raise RegistryError(
                f"Can't {action}: {self.files.url} can only be read and copied to. Copy it to a folder."
            )
        if self.files.folder is None:
            check_exclusive_create(self.files)  # as the first commit would, but before any upload or launch

    def transact(
        self, decide: Callable[[Snapshot], tuple[Commit | None, T]], *, since: int | None = None
    ) -> tuple[State, T]:
        """As `Log.transact`, for a decision that needs the state of each job."""
        return self.log.transact(lambda state: decide(self._snapshot_from(state)), since=since)

    def snapshot(self) -> Snapshot:
        return self._snapshot_from(self.log.recheck())

    def forget_runs(self) -> None:
        """The next snapshot reads every step and buffer anew, and so meets damage that has come since."""
        self._latest = None

    def _snapshot_from(self, state: State) -> Snapshot:
        while True:
            latest = self._latest
            known = latest.runs if latest else {}
            try:
                runs = {
                    key: (known.get(key) or Run(submission)).refreshed(self.files, submission)
                    for key, submission in state.submissions.items()
                }
            except DamageError:
                if self.log.read() is state:
                    raise
            else:
                # A submission that was closed meanwhile may have been cleaned away, or written to by a late worker.
                if not runs or runs.keys() <= self.log.read().submissions.keys():
                    break
            state = self.log.read()
        if not (latest and latest.state is state and all(run is known[key] for key, run in runs.items())):
            self._latest = latest = Snapshot(state, runs)
        return latest

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A Registry can't be pickled. Pass its path, and open it again where it is needed.")


def foreign_names(files: Files) -> list[str]:
    return sorted(name for name in files.list("") if not _HARMLESS.fullmatch(name))

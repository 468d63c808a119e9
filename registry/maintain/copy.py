"""`copy_to`: data first and the log last, so that the copy is a whole registry at every moment."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from registry.base.errors import RegistryError
from registry.base.units import show_bytes, show_count
from registry.maintain.inventory import distinct, inventory
from registry.maintain.summary import Progress, Summary
from registry.store.format import layout
from registry.store.format.commits import CleanCommit, CloseCommit, RepairCommit, SyncCommit, UpgradeCommit
from registry.store.format.documents import document, read_document
from registry.store.format.ids import IdSet
from registry.store.format.layout import FORMAT, Marker, read_marker
from registry.store.format.state import State
from registry.store.log import Log, list_log, write_checkpoint
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Entry, Files, side_by_side
from registry.store.store import Store, foreign_names


@dataclass(frozen=True)
class _Send:
    path: str
    size: int
    blocks: Callable[[], Iterator[bytes]]
    is_optional: bool = False  # it may vanish while we copy


def copy_to(store: Store, dest: Files, progress: Progress, *, dry_run: bool = False) -> Summary:
    source = store.files
    if f"{dest.url}/".startswith(f"{source.url}/"):
        raise ValueError(f"{dest.url} is the registry itself, or inside it. Copy it to another place.")
    found = _check_destination(store, dest)
    their_log = Log(dest, found or Marker(FORMAT, store.id))
    theirs = their_log.read()
    for key in theirs.submissions:
        if layout.COPIED not in dest.list(layout.chunks(key)):
            raise _own_work(dest, "it has a submission that no copy brought")
    snapshot = store.snapshot()
    state = snapshot.state
    shared, damaged = _shared_history(store, dest, their_log, theirs)
    there = {entry.path: entry for folder in layout.OWN_FOLDERS for entry in dest.walk(folder)}
    there = {path: entry for path, entry in there.items() if path not in damaged}
    data, steps = _data(source, snapshot, dest, theirs, there), _steps(snapshot, there)
    our_commits = sorted(list_log(source).commits)
    commits = [n for n in our_commits if n <= state.number and (n > shared or layout.commit(n) not in there)]
    count, size = len(data) + len(steps) + len(commits), sum(send.size for send in data)
    what = f"{show_count(count, 'file')} ({show_bytes(size)}) to {dest.url}"
    marker = Marker(state.format if state.number else FORMAT, store.id)
    if not dry_run and (found is None or found.format < marker.format):
        dest.make_folder("")
        dest.replace(layout.MARKER, marker.to_bytes())
    if not count or dry_run:
        return Summary(f"Would copy {what}." if count else f"{dest.url} is up to date.", count, size)
    with progress("copy", size) as advance:
        side_by_side(partial(_send, dest, advance), data, 8)
    side_by_side(lambda path: dest.replace(path, steps[path]), steps)
    if their_log.load().token != theirs.token:
        raise RegistryError(f"{dest.url} was changed while it was copied to. Run the copy again.")
    their_checkpoints = list_log(dest).checkpoints
    for number in range(theirs.number, shared, -1):
        if number in their_checkpoints:
            dest.delete(their_checkpoints[number])
        dest.delete(layout.commit(number))
    if state.number > shared:
        # Readers start from this, so they never see a state in between, whose files we did not send.
        write_checkpoint(dest, state)
    side_by_side(lambda n: dest.replace(layout.commit(n), _commit_file(source, n)), commits)
    return Summary(f"Copied {what}.", count, size)


def _commit_file(files: Files, number: int) -> bytes:
    """With the fields that this version does not know, too."""
    with files.needed(layout.commit(number)):
        return document(read_document(files, layout.commit(number)))


def _check_destination(store: Store, dest: Files) -> Marker | None:
    """None if it is yet to be made."""
    found = read_marker(dest)
    if found is None and (strangers := foreign_names(dest)):
        raise RegistryError(f"{dest.url} is not empty (it holds {strangers[0]!r}). Copy to a new or empty folder.")
    if found and found.id != store.id:
        raise RegistryError(f"{dest.url} is another registry, not a copy of this one. To join the two, use merge.")
    return found


def _shared_history(store: Store, dest: Files, their_log: Log, theirs: State) -> tuple[int, set[str]]:
    """The last commit that both have, and the files that a repair of the copy has found damaged since."""
    our_log, damaged = store.log, set[str]()
    number, token = theirs.number, theirs.token
    ours = our_log.read()
    while number and (number > ours.number or token != our_log.commit_at(number).token):
        commit = their_log.commit_at(number)
        is_upkeep = commit.kind in (SyncCommit.kind, CleanCommit.kind, UpgradeCommit.kind)
        if isinstance(commit, RepairCommit):
            damaged.update(commit.files)
        elif not is_upkeep and not (isinstance(commit, CloseCommit) and commit.copied):
            raise _own_work(dest, f"its commit {number} is a {commit.kind}")
        number -= 1
        token = their_log.commit_at(number).token if number else ""
    return number, damaged


def _own_work(dest: Files, sign: str) -> RegistryError:
    return RegistryError(
        f"{dest.url} has work of its own ({sign}), which a copy would destroy. "
        "Use merge to join the two, or copy to a new folder."
    )


def _data(source: Files, snapshot: Snapshot, dest: Files, copied: State, there: dict[str, Entry]) -> list[_Send]:
    sends = {}
    for item in distinct(inventory(snapshot)).values():
        if item.path not in there or (item.ref and there[item.path].size != item.size):
            size = item.size if item.ref else _size(source, item.path)
            sends[item.path] = _Send(item.path, size, partial(item.blocks, source))
    changing = [entry for entry in source.walk("dirs") if snapshot.state.has_job_dir(entry.path)]
    for key in snapshot.runs:
        for folder in (layout.beats(key), layout.logs(key)):
            changing += [entry for entry in source.walk(folder) if not entry.path.endswith(".tmp")]
    was_done = IdSet.union(each.done for each in copied.result_files)

    def differs(entry: Entry) -> bool:
        """A job may have rewritten its file since, and the two stores' clocks can't be trusted to show that."""
        place = layout.parse_job_dir(entry.path)
        if place is None or place[0] in was_done:
            return False
        with suppress(FileNotFoundError):
            return _digest(source, entry.path) != _digest(dest, entry.path)
        return True

    for entry in changing:
        if entry.path not in there or _may_have_changed(entry, there[entry.path]) or differs(entry):
            sends[entry.path] = _Send(entry.path, entry.size, partial(source.blocks, entry.path), is_optional=True)
    return list(sends.values())


def _may_have_changed(entry: Entry, copied: Entry) -> bool:
    margin = 1 if copied.modified % 1 == 0 else 0  # some stores keep whole seconds only
    return copied.size != entry.size or copied.modified <= entry.modified + margin


def _digest(files: Files, path: str) -> bytes:
    digest = hashlib.sha256()
    for block in files.blocks(path):
        digest.update(block)
    return digest.digest()


def _size(files: Files, path: str) -> int:
    with files.needed(path):
        return files.size(path)


def _steps(snapshot: Snapshot, there: dict[str, Entry]) -> dict[str, bytes]:
    """Each chunk's last step says all that the earlier ones did."""
    steps = {}
    for key, run in snapshot.runs.items():
        steps[layout.copied_flag(key)] = b"copied\n"
        for step in run.steps.values():
            steps[layout.step(key, step.chunk, step.number)] = document(step)
    return {path: data for path, data in steps.items() if path not in there}


def _send(dest: Files, advance: Callable[[int], object], send: _Send) -> None:
    try:
        dest.receive(send.path, send.blocks(), atomic=True)
    except FileNotFoundError:
        if not send.is_optional:
            raise
    advance(send.size)

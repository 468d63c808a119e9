"""`sync`: many small files of outcomes become a few large ones."""

from typing import Any

from registry.base.units import show_bytes, show_count
from registry.dispatch.closing import close
from registry.maintain.rewrite import TARGET_BYTES, batches, rewrite
from registry.maintain.summary import Progress, Summary
from registry.store import layout
from registry.store.documents import document, read_document
from registry.store.files import FileRef, Files
from registry.store.ids import IdSet
from registry.store.model import Piece, jobs_of, pieces_within
from registry.store.snapshot import Snapshot
from registry.store.state import State
from registry.store.store import Store


def sync(store: Store, progress: Progress, *, dry_run: bool = False) -> Summary:
    if not dry_run:
        store.check_writable("sync")
        snapshot = store.snapshot()
        for key, run in snapshot.runs.items():
            if not run.left(snapshot.state):
                close(store, key)
    snapshot = store.snapshot()
    work = [batch for batch in batches(_untidy(snapshot)) if len(batch) > 1 or not _is_merged(batch[0])]
    pieces = [piece for batch in work for piece in batch]
    size, jobs = sum(piece.file["size"] for piece in pieces), len(jobs_of(pieces))
    if not work:
        return Summary("Nothing to merge.")
    what = f"{show_count(len(pieces), 'file')} ({show_bytes(size)}, {show_count(jobs, 'job')}) into {len(work):,}"
    if dry_run:
        return Summary(f"Would merge {what}.", len(pieces), size, jobs)
    with progress("sync", size) as advance:
        merged = [rewrite(store.files, batch, store.files, batch[0].map, advance) for batch in work]
    old_histories, history = _merge_histories(store.files, snapshot.state)

    def decide(state: State) -> dict[str, Any] | None:
        # A job that was reset or merged by another meanwhile no longer counts in its old file, so not in ours either.
        now = store.snapshot()
        counting = {piece.file["path"]: piece.jobs for piece in now.pieces}
        kept: list[Piece] = []
        for batch, piece in zip(work, merged, strict=True):
            kept += pieces_within([piece], IdSet.union(counting.get(old.file["path"], IdSet()) for old in batch))
        commit = {"kind": "sync", "pieces": kept, "spent": now.spent & jobs_of(kept)}
        if history and all(ref in state.histories for ref in old_histories):
            commit["histories"] = [history, *(ref for ref in state.histories if ref not in old_histories)]
        return commit if kept else None

    written = [ref["path"] for ref in (*(piece.file for piece in merged), history) if ref]
    store.log.commit(decide, written, since=snapshot.state.number)
    return Summary(f"Merged {what}. `clean` deletes the old ones.", len(pieces), size, jobs)


def _untidy(snapshot: Snapshot) -> list[Piece]:
    """All that no worker is adding to, but for files that are large enough already."""
    growing = {buffer.path for run in snapshot.runs.values() for buffer in run.buffers.values()}
    return [
        piece
        for piece in snapshot.pieces
        if piece.file["path"] not in growing and not (_is_merged(piece) and piece.file["size"] > TARGET_BYTES // 4)
    ]


def _is_merged(piece: Piece) -> bool:
    return piece.chunk is None and piece.is_whole


def _merge_histories(files: Files, state: State) -> tuple[list[FileRef], FileRef | None]:
    small = [ref for ref in state.histories if ref["size"] < 1 << 20][:64]
    if len(small) < 2:
        return [], None
    histories = []
    for ref in small:
        with files.needed(ref["path"]):
            histories += read_document(files, ref["path"])
    return small, files.receive(layout.new_history_file(), [document(histories)])

"""`sync`: many small files of outcomes become a few large ones."""

from registry.base.units import show_bytes, show_count
from registry.dispatch.closing import close
from registry.maintain.rewrite import TARGET_BYTES, by_target, rewrite
from registry.maintain.summary import Progress, Summary
from registry.store import layout
from registry.store.commits import SyncCommit
from registry.store.documents import document, read_document
from registry.store.files import FileRef, Files
from registry.store.ids import IdSet
from registry.store.result_files import ResultFile, jobs_of, result_files_within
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
    work = [sources for sources in by_target(_untidy(snapshot)) if len(sources) > 1 or not _is_merged(sources[0])]
    result_files = [result_file for sources in work for result_file in sources]
    size, jobs = sum(result_file.file["size"] for result_file in result_files), len(jobs_of(result_files))
    if not work:
        return Summary("Nothing to merge.")
    what = f"{show_count(len(result_files), 'file')} ({show_bytes(size)}, {show_count(jobs, 'job')}) into {len(work):,}"
    if dry_run:
        return Summary(f"Would merge {what}.", len(result_files), size, jobs)
    with progress("sync", size) as advance:
        merged = [rewrite(store.files, sources, store.files, sources[0].map, advance) for sources in work]
    old_histories, history = _merge_histories(store.files, snapshot.state)

    def decide(now: Snapshot) -> tuple[SyncCommit | None, None]:
        # A job that was reset or merged by another meanwhile no longer counts in its old file, so not in ours either.
        counting = {result_file.file["path"]: result_file.jobs for result_file in now.result_files}
        kept: list[ResultFile] = []
        for sources, result_file in zip(work, merged, strict=True):
            kept += result_files_within(
                [result_file], IdSet.union(counting.get(old.file["path"], IdSet()) for old in sources)
            )
        histories = None
        if history and all(ref in now.state.histories for ref in old_histories):
            histories = (history, *(ref for ref in now.state.histories if ref not in old_histories))
        return SyncCommit(tuple(kept), now.maybe_started & jobs_of(kept), histories) if kept else None, None

    store.transact(decide, since=snapshot.state.number)
    return Summary(f"Merged {what}. `clean` deletes the old ones.", len(result_files), size, jobs)


def _untidy(snapshot: Snapshot) -> list[ResultFile]:
    """All that no worker is adding to, but for files that are large enough already."""
    growing = {buffer.path for run in snapshot.runs.values() for buffer in run.buffers.values()}
    return [
        result_file
        for result_file in snapshot.result_files
        if result_file.file["path"] not in growing
        and not (_is_merged(result_file) and result_file.file["size"] > TARGET_BYTES // 4)
    ]


def _is_merged(result_file: ResultFile) -> bool:
    return result_file.host is None and result_file.chunk is None and result_file.is_whole


def _merge_histories(files: Files, state: State) -> tuple[list[FileRef], FileRef | None]:
    small = [ref for ref in state.histories if ref["size"] < 1 << 20][:64]
    if len(small) < 2:
        return [], None
    histories = []
    for ref in small:
        with files.needed(ref["path"]):
            histories += read_document(files, ref["path"])
    return small, files.receive(layout.new_history_file(), [document(histories)])

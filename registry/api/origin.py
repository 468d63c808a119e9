"""What this process's `map` calls have given, and whether the Jobs of one still stand for it."""

from collections.abc import Callable

from registry.base.errors import ChangedError
from registry.store.format.ids import NO_IDS, IdSet
from registry.store.format.maps import Map
from registry.store.format.result_files import result_files_within
from registry.store.snapshot import Snapshot
from registry.store.store import Store

_mapped: dict[tuple[str, str], IdSet] = {}  # by registry
# By registry and map: calls that were under way at its last `map`, which could not tell what they had read.
_unchecked: dict[tuple[str, str], dict[int, IdSet]] = {}


def mapped_here(store: Store) -> IdSet:
    return _mapped.get((store.files.url, store.id), NO_IDS)


def note_mapped(store: Store, jobs: IdSet) -> None:
    _mapped[store.files.url, store.id] = mapped_here(store) | jobs


def note_under_way(store: Store, map_: Map) -> None:
    pending = map_.jobs & store.snapshot().pending if store.log.read().submissions else NO_IDS
    _unchecked.setdefault((store.files.url, store.id), {})[map_.number] = pending


def check_late_results(store: Store, snapshot: Snapshot, used: Callable[[], IdSet]) -> None:
    """Raises if one of those calls, whose result is `used`, has read a file as it no longer is."""
    unchecked = _unchecked.get((store.files.url, store.id), {})
    for number, jobs in list(unchecked.items()):
        map_ = snapshot.state.maps.get(number)
        if map_ and jobs and (late := jobs & map_.jobs & used() & snapshot.with_sources - snapshot.state.kept_jobs):
            from registry.define.seen import SeenFiles

            result_files = result_files_within(snapshot.files_with_results_of(late), late)
            for change in SeenFiles(store, snapshot, map_, map_.jobs).changes(result_files, outputs=False):
                raise ChangedError(
                    f"Some jobs of map {map_.name!r} were running when {change.what} changed. Run the `map` again."
                )
            unchecked[number] = jobs - late


class Origin:
    """A map as one call of `map` left it."""

    def __init__(self, map_: Map, commit: int) -> None:
        self._number, self._version, self._commit = map_.number, map_.version, commit

    def check(self, snapshot: Snapshot, jobs: IdSet, *, is_stage: bool) -> None:
        """Raises if an answer would not be that of the sources which that call had."""
        map_ = snapshot.state.maps.get(self._number)
        if map_ is None or self._version not in map_.versions:  # it was removed
            return
        jobs = map_.jobs if is_stage else jobs & map_.all_jobs
        replaced = (note.jobs for note in map_.replacements if note.commit > self._commit)
        if not is_stage and (jobs & map_.aside or jobs & IdSet.union(replaced)):
            raise self._replaced(map_, "other rows or data")
        if map_.version != self._version:
            by_version = snapshot.by_version(map_.number)
            if jobs - IdSet.union(own for key, own in by_version.items() if key != map_.version):
                raise self._replaced(map_, "other code")

    def _replaced(self, map_: Map, what: str) -> ChangedError:
        return ChangedError(
            f"Map {map_.name!r} has been given {what} since `map` returned these Jobs. Use the Jobs of the later call, "
            "or run the first one again, which brings its results back. To keep both, give each its own name=."
        )

"""A fixed set of jobs."""

from typing import Any

from registry.api.selection import Selection
from registry.base.units import show_count
from registry.dispatch import submitting
from registry.store.ids import IdSet


class Jobs(Selection):
    """A fixed set of jobs, from `reg.map`, `reg.jobs`, `reg["name"]`, `where` or `sample`."""

    __module__ = "registry"
    _ids: IdSet

    def __init__(self, parent: Selection, ids: IdSet, map_names: tuple[str, ...] | None, order: Any = None):
        self._store, self._watch = parent._store, parent._watch
        self._ids, self._map_names, self._ordered = ids, map_names, order

    def _order(self, jobs: IdSet) -> Any:
        return None if self._ordered is None else jobs.keep_rows(self._ordered)["job_id"].combine_chunks()

    def _subset(self, jobs: IdSet) -> "Jobs":
        # With no jobs to tell which columns there are, the maps of the parent do.
        maps = self._store.log.read().maps.values()
        names = () if jobs else tuple(m.name for m in maps if m.jobs & self._ids or m.name in (self._map_names or ()))
        return Jobs(self, jobs, names, self._ordered)

    def _as_jobs(self) -> "Jobs":
        return self

    def reset(self) -> None:
        """Make these jobs new again. Their results are destroyed, and any that are running are stopped."""
        self._store.check_writable("reset jobs")
        submitting.revoke(self._store, "reset", self._ids)

    def remove(self) -> None:
        """Take these jobs, and their results, out of the registry."""
        self._store.check_writable("remove jobs")
        submitting.revoke(self._store, "remove", self._ids)

    def __repr__(self) -> str:
        names = [repr(map_.name) for map_ in self._store.log.read().maps.values() if map_.jobs & self._ids]
        of = f" of {', '.join(names[:3])}{', …' if len(names) > 3 else ''}" if names else ""
        return f"<Jobs: {show_count(len(self), 'job')}{of} in {self._store.files.url}>"

"""A set of jobs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from registry.api.selection import Selection
from registry.base.units import show_count
from registry.store.format.commits import RemoveCommit, ResetCommit
from registry.store.format.ids import IdSet
from registry.store.format.state import State
from registry.store.stage_states import stage_states

if TYPE_CHECKING:
    from registry.values.table import Table


class Jobs(Selection):
    """A fixed set of jobs, from `reg.map`, `reg.jobs`, `reg["name"]`, `where` or `sample`.

    Those of a stage are whatever rows it has at the time.
    """

    __module__ = "registry"
    _fixed: IdSet
    _whole_maps: tuple[str, ...] = ()  # that it stands for, so that their rows which are set aside go with it

    def __init__(
        self,
        parent: Selection,
        ids: IdSet,
        map_names: tuple[str, ...] | None,
        order: Any = None,
        *,
        followed: Mapping[str, str] | None = None,
        is_whole: bool = False,
    ):
        self._store, self._driver = parent._store, parent._driver
        self._fixed, self._followed, self._is_whole = ids, followed or {}, is_whole
        self._map_names, self._ordered = map_names, order

    def _ordered_ids(self) -> Any:
        if self._is_whole or not self._followed:
            return self._ordered
        stage = self._store.log.read().stages.get(next(iter(self._followed)))
        return self._order_of(stage.taken.rows) if stage and stage.taken else None

    def _order(self, jobs: IdSet) -> Any:
        ordered = self._ordered_ids()
        return None if ordered is None else jobs.keep_rows(ordered)["job_id"].combine_chunks()

    def _subset(self, jobs: IdSet) -> "Jobs":
        # With no jobs to tell which columns there are, the maps of the parent do.
        subset = Jobs(self, jobs, () if jobs else self._names(self._store.log.read()), self._ordered_ids())
        subset._unjudged, subset._origin = self._unjudged, self._origin
        return subset

    def _names(self, state: State) -> tuple[str, ...]:
        ids = self._ids_in(state)
        return tuple(
            map_.name for map_ in state.maps.values() if map_.jobs & ids or map_.name in (self._map_names or ())
        )

    def _as_jobs(self) -> "Jobs":
        return self

    def reset(self) -> None:
        """Make these jobs new again, and stop any that are running. Their results are destroyed, also if set aside."""
        self._store.check_writable("reset jobs")

        def decide(state: State) -> tuple[ResetCommit | None, IdSet]:
            jobs = self._with_aside(state)
            return ResetCommit(jobs) if jobs else None, jobs

        self._driver.stop(*self._store.log.transact(decide))

    def remove(self) -> None:
        """Take these jobs, and their results, out of the registry. A whole map goes with its set-aside rows."""
        self._store.check_writable("remove jobs")

        def decide(state: State) -> tuple[RemoveCommit | None, IdSet]:
            jobs = self._with_aside(state)
            stages = tuple(name for name in self._followed if name in state.stages)
            return RemoveCommit(jobs, stages) if jobs or stages else None, jobs

        self._driver.stop(*self._store.log.transact(decide))

    def recheck(self) -> "Table":
        """Make the done jobs' calls again in this process, and compare. It stores nothing.

        The table has `job_id`, the arguments, `same`, and the values `stored` and `now` as text.
        """
        from registry.api.recheck import recheck

        snapshot = self._store.snapshot()
        return recheck(self._store, snapshot, self._known(snapshot) & snapshot.done)

    def _with_aside(self, state: State) -> IdSet:
        aside = (map_.aside for map_ in state.maps.values() if map_.name in (*self._followed, *self._whole_maps))
        return IdSet.union([self._ids_in(state), *aside])

    def __repr__(self) -> str:
        state = self._store.log.read()
        jobs, waiting = self._ids_in(state), []
        if stages := self._stage_names(state):
            snapshot = self._store.snapshot()
            jobs = self._among(snapshot)
            waiting = [name for name, each in stage_states(snapshot).items() if name in stages and not each.is_known]
        names = [map_.name for map_ in state.maps.values() if map_.jobs & jobs]
        parts = []
        if jobs or not waiting:
            parts.append(show_count(len(jobs), "job") + (f" of {_some(names)}" if names else ""))
        if waiting:
            parts.append(f"the rows to come of {_some(waiting)}")
        return f"<Jobs: {' and '.join(parts)} in {self._store.files.url}>"


def _some(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return f"{shown}, …" if len(names) > 3 else shown

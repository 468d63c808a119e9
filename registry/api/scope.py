"""Which jobs a Registry or a Jobs stands for."""

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

from registry.base.errors import ChangedError, IncompleteError, with_fit_errors
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot
from registry.store.stage_states import stage_states, stale_jobs, with_above
from registry.store.state import State
from registry.store.store import Store
from registry.supervise.driver import Driver

if TYPE_CHECKING:
    from registry.api.jobs import Jobs


class Scope:
    _store: Store
    _driver: Driver
    _fixed: IdSet | None = None  # None is all the jobs that there are at the time
    # Stages whose rows it has, whatever they are at the time; with the digest of the recipe that `map` gave, if any.
    _followed: Mapping[str, str] = {}
    _is_whole = True  # it is the registry, so a stage that waits only leaves it smaller
    _map_names: tuple[str, ...] | None = None

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if isinstance(member, FunctionType) and not name.startswith("_"):
                setattr(cls, name, with_fit_errors(member))

    @property
    def _ids(self) -> IdSet | None:
        """Its jobs, with those of stale stages; None for all."""
        return self._ids_in(self._store.log.read()) if self._followed else self._fixed

    def _ids_in(self, state: State) -> IdSet:
        if self._fixed is None:
            return state.jobs
        rows = (state.map_named(name).jobs for name in self._followed if name in state.stages)
        return IdSet.union([self._fixed & state.jobs, *rows])

    def _among(self, snapshot: Snapshot) -> IdSet:
        """The jobs that count."""
        return self._ids_in(snapshot.state) - stale_jobs(snapshot)

    def _stage_names(self, state: State) -> list[str]:
        if self._fixed is None:
            return list(state.stages)
        return [name for name in state.stages if name in self._followed or state.map_named(name).jobs & self._fixed]

    def _check_known(self, snapshot: Snapshot, stages: Iterable[str] | None = None) -> None:
        """Raises unless the rows of its stages, or else of these, are known."""
        state = snapshot.state
        for name, digest in self._followed.items():
            if digest and name in state.stages and state.stages[name].recipe.digest != digest:
                raise ChangedError(
                    f"Stage {name!r} has been given another query or other rows to read since `map` returned these "
                    f"Jobs. For its present rows use reg[{name!r}]. To keep both, give each `map` its own name=."
                )
        states = stage_states(snapshot)
        names = self._stage_names(state) if stages is None else stages
        if unknown := [name for name in names if name in states and not states[name].is_known]:
            causes = (states[name] for name in with_above(state, unknown) if name in states)
            lines = "\n".join(str(cause) for cause in causes if not cause.is_known)
            raise IncompleteError(f"The rows of stage {unknown[0]!r} are not known.\n{lines}")

    def _known(self, snapshot: Snapshot) -> IdSet:
        """The jobs that count, for what does not wait."""
        if not self._is_whole:
            self._check_known(snapshot)
        return self._among(snapshot)

    def _order(self, jobs: IdSet) -> Any:
        """The ids of `jobs` in this selection's order, or None if that is ascending."""
        return None

    def _subset(self, jobs: IdSet) -> "Jobs":
        raise NotImplementedError

    def _as_jobs(self) -> "Jobs":
        raise NotImplementedError

    def __len__(self) -> int:
        state = self._store.log.read()
        return len(self._known(self._store.snapshot()) if self._stage_names(state) else self._ids_in(state))

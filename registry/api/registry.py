"""A folder of jobs and their results."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Literal, Self

from registry.api.jobs import Jobs
from registry.api.origin import Origin, mapped_here, note_mapped, note_under_way
from registry.api.selection import Selection
from registry.base.backend import Backend
from registry.base.config import load_config
from registry.base.errors import DamageError, warn
from registry.base.units import Duration, show_count, to_count, to_flag, to_seconds
from registry.display.progress import byte_progress
from registry.store.format.commits import RenameCommit
from registry.store.format.ids import IdSet
from registry.store.format.maps import Version
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.store import Store
from registry.supervise.driver import Driver
from registry.supervise.pools import WarmWorkers

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from registry.define.mapping import MapCall
    from registry.maintain.summary import Summary

_named_stages: dict[tuple[str, str], set[str]] = {}
_warned: set[tuple[str, str]] = set()


class Registry(Selection):
    """Opens the registry at a path or fsspec URL, or creates one in a new or empty folder.

    It has the methods of `Jobs`, over all its jobs, except `reset` and `remove`: those are on `reg.jobs`.
    """

    __module__ = "registry"

    def __init__(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None, readonly: bool = False
    ) -> None:
        self._attach(Store(path, storage_options, readonly=readonly, create=True))

    @classmethod
    def _existing(cls, path: str | os.PathLike[str]) -> Self:
        """Never creates, so that a mistyped path leaves nothing behind."""
        registry = cls.__new__(cls)
        registry._attach(Store(path))
        return registry

    def _attach(self, store: Store) -> None:
        self._store, self._driver = store, Driver(store)
        self._mapped: dict[str, Version] = {}
        self._key = (store.files.url, store.id)
        with suppress(DamageError):  # so that verify can be called; all else will raise it
            store.log.read()

    def map(
        self,
        fn: Callable[..., Any],
        *args: Any,
        const: Mapping[str, Any] | None = None,
        name: str | None = None,
        seed: int | None = None,
        seed_by: str | Sequence[str] | None = None,
        on_change: Literal["error", "keep", "rerun"] = "error",
        batch: bool | int = False,
        track: str | Sequence[str] | None = None,
        ignore: str | Sequence[str] | None = None,
    ) -> Jobs:
        """Define a job for each row of arguments, and return them. Rows that the map already has are not added again.

        args       iterables, as for the built-in `map`; or one table, file, Query, `grid`, `rows` or `groups`
        const      keyword arguments that every call gets
        name       the map's name; by default, the function's
        seed       gives each job its own repeatable random streams, made from this and its arguments
        seed_by    the only arguments that go into the seed, so that jobs which agree in them draw the same
        on_change  if code, a file, a variable or a library has changed: "error" raises ChangedError, "keep" keeps
                   the old results as outdated, and "rerun" sets them aside until the change is undone
        batch      True or a number of rows: `fn` takes an array for each argument, and returns a value for each row
        track      arguments and consts that hold the paths of input files which we could not see a call read
        ignore     what does not count as a source: "numpy", "$USER", "logs/*", a global, a const or a column
        """
        from registry.define.mapping import MapCall

        self._store.check_writable("map")
        call = MapCall(fn, args, const, name, (seed, seed_by), on_change, batch=batch, track=track, ignore=ignore)
        return self._define(call)

    def _define(self, call: "MapCall") -> Jobs:
        self._store.check_writable("map")
        if self._store.log.read().find_map(call.name):
            call.check_against(self._mapped.get(call.name))
        if call.queries:
            from registry.stages.defining import define_stage

            recipe, state = define_stage(call, self._store, load_config())
            _named_stages.setdefault(self._key, set()).add(call.name)
            jobs = Jobs(self, IdSet(), (call.name,), followed={call.name: recipe.digest})
            map_, commit = state.find_map(call.name), state.number
        else:
            named, map_, commit = call.commit(self._store, load_config(), mapped_here(self._store))
            note_mapped(self._store, named.jobs)
            jobs = Jobs(self, named.jobs, (call.name,), self._order_of(named))
        self._mapped[call.name] = call.version
        if map_:
            jobs._origin = Origin(map_, commit)
            note_under_way(self._store, map_)
        return jobs

    def rename(self, name: str, to: str | None = None, *, arguments: Mapping[str, str] | None = None) -> None:
        """Rename a map, its arguments or both. If that is done already, or there is no such map, it does nothing."""
        self._rename(name, to, arguments)

    def _rename(self, name: str, to: str | None, arguments: Mapping[str, str] | None) -> bool:
        from registry.define.mapping import checked_name
        from registry.define.reshaping import rename

        self._store.check_writable("rename")
        names = {} if arguments is None else arguments
        if not isinstance(names, Mapping) or not all(isinstance(each, str) for pair in names.items() for each in pair):
            raise TypeError(f'arguments must be a dict of old and new names, such as {{"n": "size"}}, not {names!r}')
        if to is None and not names:
            raise ValueError("Say what to rename: give the map's new name, or arguments={old: new}.")
        name = checked_name(None, name or "")
        if to is not None:
            to = checked_name(None, to)

        def decide(state: State) -> tuple[RenameCommit | None, bool]:
            commit = rename(state, name, to, names)
            return commit, commit is not None

        if is_done := self._store.log.transact(decide)[1]:
            self._mapped.pop(name, None)
        return is_done

    @property
    def maps(self) -> list[str]:
        """The names of its maps, the oldest first."""
        return [map_.name for map_ in self._store.log.read().maps.values()]

    @property
    def jobs(self) -> Jobs:
        """All the jobs that there are now."""
        state = self._store.log.read()
        fixed = IdSet.union(map_.jobs for map_ in state.maps.values() if map_.name not in state.stages)
        names = tuple(map_.name for map_ in state.maps.values())
        jobs = Jobs(self, fixed, names, followed=dict.fromkeys(state.stages, ""), is_whole=True)
        jobs._whole_maps = names
        return jobs

    def __getitem__(self, name: str) -> Jobs:
        if not isinstance(name, str):
            raise TypeError(f"A registry is indexed by the name of a map, not by {name!r}. For one job, use result().")
        if name in (state := self._store.log.read()).stages:
            return Jobs(self, IdSet(), (name,), followed={name: ""})
        jobs = Jobs(self, state.map_named(name).jobs, (name,))
        jobs._whole_maps = (name,)
        return jobs

    def __contains__(self, name: str) -> bool:
        return self._store.log.read().find_map(name) is not None

    def __bool__(self) -> bool:
        return True

    def _subset(self, jobs: IdSet) -> Jobs:
        return self.jobs._subset(jobs)

    def _as_jobs(self) -> Jobs:
        return self.jobs

    def _before_answer(self, snapshot: Snapshot) -> None:
        if self._key in _warned or not (mapped_here(self._store) or self._key in _named_stages):
            return
        staged = (map_.jobs for map_ in snapshot.state.maps.values() if map_.name in _named_stages.get(self._key, ()))
        if others := self._among(snapshot) - IdSet.union([mapped_here(self._store), *staged]):
            _warned.add(self._key)
            warn(
                f"This covers the whole registry, with {show_count(len(others), 'job')} that no `map` call of this "
                "script named. To leave those out, reduce the Jobs that `map` returns, or remove them."
            )

    def workers(
        self,
        count: int | None = None,
        *,
        backend: str | Backend | None = None,
        resources: Mapping[str, Any] | None = None,
    ) -> AbstractContextManager[object]:
        """Keep workers for the length of a `with`. A `submit` inside with no backend or resources runs on them."""
        return WarmWorkers(self._driver, count, backend, resources)

    def executor(self, workers: int | None = None, **submit_options: Any) -> "Executor":
        """A `concurrent.futures.Executor` on warm workers. A second run makes only the missing and failed calls."""
        from registry.executor.executor import RegistryExecutor

        return RegistryExecutor(self._driver, workers, submit_options)

    def parallel(self, workers: int | None = None, **submit_options: Any) -> AbstractContextManager[None]:
        """Inside the `with`, `joblib.Parallel`, and so scikit-learn, uses such an executor."""
        from registry.executor.executor import RegistryExecutor
        from registry.executor.parallel import parallel

        return parallel(RegistryExecutor(self._driver, workers, submit_options))

    def result(self, job_id: int) -> Any:
        """Wait for one job, and return what it returned."""
        job_id = to_count(job_id, "job_id", minimum=0)
        self._store.log.read().map_of(job_id)  # raises if there is no such job
        return next(Jobs(self, IdSet.of([job_id]), ()).results())

    def log(self, job_id: int) -> str:
        """What one call wrote to stdout and stderr."""
        from registry.reading.logs import job_log

        return job_log(self._store.files, self._store.snapshot(), to_count(job_id, "job_id", minimum=0))

    def debug(self, job_id: int) -> Any:
        """Call one job in this process, with its arguments and seed. Nothing is stored, and an exception rises."""
        from registry.worker.replay import replay

        return replay(self._store, to_count(job_id, "job_id", minimum=0))

    def sync(self) -> "Summary":
        """Merge what workers have finished into a few large files. It deletes nothing."""
        from registry.maintain.sync import sync

        return sync(self._store, byte_progress)

    def clean(self, older_than: Duration = "1d", *, old_results: bool = False) -> "Summary":
        """Delete the files that nothing has needed for that long. `old_results` destroys what is set aside, too."""
        from registry.maintain.clean import clean

        seconds = to_seconds(older_than, "older_than", allow_zero=True)
        return clean(self._store, seconds, byte_progress, old_results=to_flag(old_results, "old_results"))

    def verify(self, repair: bool = False) -> "Summary":
        """Check every file against its checksum, and name the damaged files and jobs. `repair` makes those jobs new."""
        from registry.maintain.verify import verify

        return verify(self._store, byte_progress, repair=repair)

    def copy_to(
        self, dest: "str | os.PathLike[str] | Registry", *, storage_options: Mapping[str, Any] | None = None
    ) -> "Summary":
        """Make or update a consistent copy. It refuses if the copy has work of its own."""
        from registry.maintain.copy import copy_to
        from registry.store.storage.locations import open_files

        files = dest._store.files if isinstance(dest, Registry) else open_files(dest, storage_options)
        return copy_to(self._store, files, byte_progress)

    def merge(self, source: "str | os.PathLike[str] | Registry") -> "Summary":
        """Add another registry's jobs and results. Where both have a result, this one's is kept."""
        from registry.maintain.merge import merge

        other = source._store if isinstance(source, Registry) else Store(source, readonly=True)
        return merge(self._store, other, load_config(), byte_progress)

    def __repr__(self) -> str:
        state = self._store.log.read()
        jobs, maps = show_count(len(self), "job"), show_count(len(state.maps), "map")
        return f"<Registry {self._store.files.url}: {jobs} in {maps}>"

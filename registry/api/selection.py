"""What a Registry and a Jobs both do, each over its own jobs."""

import os
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

from registry.api.origin import Origin, check_late_results, mapped_here
from registry.base import secrets
from registry.base.backend import Backend
from registry.base.config import load_config
from registry.base.errors import ChangedError, IncompleteError, QueryError, with_fit_errors
from registry.base.units import Duration, show_count, to_count, to_flag, to_seconds
from registry.dispatch.submit.submitting import Submitted
from registry.dispatch.watch.watching import Observation
from registry.display.progress import job_progress
from registry.display.status import Overview, Status
from registry.reading import failures
from registry.stages.advancing import jobs_above, stages_with_above
from registry.store.format.ids import IdSet
from registry.store.format.maps import Input, Map
from registry.store.format.stages import NamedRows, StoredQuery
from registry.store.format.state import State
from registry.store.snapshot import Snapshot
from registry.store.stage_states import stage_states, stale_jobs, with_above
from registry.store.store import Store
from registry.supervise.driver import Driver
from registry.supervise.pools import request_for

if TYPE_CHECKING:
    import duckdb

    from registry.api.jobs import Jobs
    from registry.display.info import Info
    from registry.inputs.stage_query import Query
    from registry.query.reduce import ParsedQuery
    from registry.query.rewrite.statement import Statement
    from registry.query.session import Session
    from registry.query.tables.views import Views
    from registry.values.table import Table


class _Raise:
    def __repr__(self) -> str:
        return "..."


_RAISE = _Raise()


class Selection:
    _store: Store
    _driver: Driver
    _fixed: IdSet | None = None  # None is all the jobs that there are at the time
    # Stages whose rows it has, whatever they are at the time; with the digest of the recipe that `map` gave, if any.
    _followed: Mapping[str, str] = {}
    _is_whole = True  # it is the registry, so a stage that waits only leaves it smaller
    _map_names: tuple[str, ...] | None = None
    _origin: Origin | None = None  # if `map` returned it, or the Jobs that it was chosen from
    _unjudged = ""  # why jobs may be missing from it, if `where` chose them by results that were not there

    def __init_subclass__(cls) -> None:
        for name, member in (vars(Selection) | vars(cls)).items():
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

    def _check_origin(self, snapshot: Snapshot) -> None:
        if self._origin:
            self._origin.check(snapshot, self._fixed or IdSet(), is_stage=bool(self._followed))
        check_late_results(self._store, snapshot, lambda: self._with_above(snapshot.state))

    def _with_above(self, state: State) -> IdSet:
        """Its jobs, and those that its stages read."""
        above = jobs_above(state, stages_with_above(state, self._stage_names(state)))
        return self._ids_in(state) | above

    def _check_known(self, snapshot: Snapshot, stages: Iterable[str] | None = None) -> None:
        """Raises unless the rows of its stages, or else of these, are known."""
        state = snapshot.state
        self._check_origin(snapshot)
        for name, digest in self._followed.items():
            if not state.find_map(name) and any(name in map_.former_names for map_ in state.maps.values()):
                raise ChangedError(f"Stage {name!r} has been renamed since these Jobs were made. Ask for it anew.")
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

    def _order_of(self, named: Input) -> Any:
        """A table of the ids of a call's rows, in the order in which they were given. None if that is ascending."""
        if named.order is None:
            return None
        from registry.store.storage.parquet import read_parquet

        return read_parquet(self._store.files, named.order).select(["job_id"])

    def _subset(self, jobs: IdSet) -> "Jobs":
        raise NotImplementedError

    def _as_jobs(self) -> "Jobs":
        raise NotImplementedError

    def __len__(self) -> int:
        state = self._store.log.read()
        return len(self._known(self._store.snapshot()) if self._stage_names(state) else self._ids_in(state))

    def submit(
        self,
        chunks: int | None = None,
        *,
        chunk_size: int | None = None,
        cost: str | None = None,
        backend: str | Backend | None = None,
        workers: int | None = None,
        resources: Mapping[str, Any] | None = None,
        call_timeout: Duration | None = None,
        retries: int = 0,
        crash_limit: int = 3,
        max_failures: int | None = None,
        run_once: bool = False,
        recycle_calls: int | None = None,
        recycle_memory: str | None = None,
        recycle_slowdown: float | None = None,
        flush_interval: Duration | None = None,
        concurrency: int | None = None,
        limits: Mapping[str, str | float] | None = None,
        unattended: bool | None = None,
    ) -> "Jobs":
        """Hand every job that is not done, queued or running to workers, and return without waiting.

        The workers outlive this process.

        chunks, chunk_size  how many chunks to cut the jobs into, or how many jobs to put in each
        cost                an SQL expression over the arguments, by which chunks get equal cost
        backend             where workers run: "local", "slurm", "sge", "lsf", "pbs", "torque", "htcondor", "ssh", ...
        workers             how many run at once; 0 leaves the jobs for `batchreg work`
        resources           of a worker: walltime, memory, cpus, gpus, processes, nodes, queue, account, setup, extra
        call_timeout        the longest that one call may take
        retries             further tries of a call that raised
        crash_limit         how often a call may kill its process before it is failed
        max_failures        a worker that has seen this many cancels the rest
        run_once            never start a call again that may have started, until `reset`
        recycle_calls       replace the calling process after so many calls
        recycle_memory      or when it uses more than this
        recycle_slowdown    or when calls have become so many times slower
        flush_interval      the longest that a result waits before it is on disk
        unattended          leave a steward, which replaces lost workers while nobody waits
        concurrency         calls in flight in each process, as tasks or on threads; 16 for an `async def`
        limits              for all workers together: rates, as {"calls": "500/min"}, and totals, as {"dollars": 50}
        """
        self._submit({name: value for name, value in locals().items() if name != "self"})
        return self._as_jobs()

    def _submit(self, options: Mapping[str, Any]) -> Submitted:
        self._store.check_writable("submit")
        config, stages = load_config(), self._stage_names(self._store.log.read())
        request = request_for(self._store, config, options)
        return self._driver.submit(config, self._ids, request, stages, is_own=not self._is_whole)

    def wait(self, timeout: Duration | None = None, *, progress: bool | None = None) -> Status:
        """Wait until no job is queued or running, replacing lost workers. Raises TimeoutError after `timeout`."""
        seconds = None if timeout is None else to_seconds(timeout, "timeout", allow_zero=True)
        return self._status(self._wait(self._ids, seconds, progress))

    def _wait(
        self,
        jobs: IdSet | None,
        timeout: float | None = None,
        progress: bool | None = None,
        stages: Sequence[str] | None = None,
    ) -> Observation:
        observation = deque(self._follow(jobs, timeout, progress, stages), maxlen=1)[0]
        # Now, since the script may go on to change their files. What fails this raises when its answer is asked for.
        with suppress(ChangedError):
            check_late_results(self._store, observation.snapshot, lambda: observation.snapshot.jobs)
        return observation

    def _follow(
        self,
        jobs: IdSet | None,
        timeout: float | None = None,
        progress: bool | None = None,
        stages: Sequence[str] | None = None,
    ) -> Iterator[Observation]:
        """Each tick of a wait for these jobs, and for these stages or else its own."""
        names = self._stage_names(self._store.log.read()) if stages is None else stages
        try:
            with job_progress(self._store.files, jobs, progress, stages=names) as show:
                for observation in self._driver.follow(jobs, timeout, names):
                    show(observation)
                    yield observation
        except KeyboardInterrupt:
            from shlex import quote

            how = f"call cancel(), or run: batchreg cancel {quote(self._store.files.url)}"
            print(f"\nStopped waiting. The jobs continue; to stop them, {how}", file=sys.stderr)
            raise
        if not observation.is_over:
            raise TimeoutError(
                f"The jobs were not finished after {timeout:g} s, and continue.\n{self._status(observation)}"
            )

    def status(self) -> Status:
        """Count the jobs in each state. It starts nothing and writes nothing."""
        return self._status(self._driver.look(self._ids))

    def _status(self, observation: Observation) -> Status:
        return Status(self._overview(observation))

    def _overview(self, observation: Observation) -> Overview:
        snapshot, stages = observation.snapshot, self._stage_names(observation.snapshot.state)
        return Overview(self._store.files, snapshot, self._among(snapshot), observation.remarks, stages=stages)

    def cancel(self) -> None:
        """Stop the jobs that are queued or running. Finished results stay. A stage that waits loses its submit."""
        self._cancel()

    def _cancel(self) -> int:
        self._store.check_writable("cancel")
        return self._driver.cancel(self._ids, self._stage_names(self._store.log.read()))

    def _require_judged(self, way_out: str = "partial=True") -> None:
        if self._unjudged:
            raise IncompleteError(
                f"{self._unjudged} Call where() once they are done, or put the condition into the query, as in "
                f"'SELECT ... FROM results WHERE ...'. With {way_out}, the jobs are taken as they were chosen."
            )

    def _before_answer(self, snapshot: Snapshot) -> None:
        """A hook for a warning."""

    def where(
        self,
        condition: str,
        params: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        tables: Mapping[str, Any] | None = None,
    ) -> "Jobs":
        """The jobs for which an SQL condition holds now. It may name columns of the `jobs` table, and of results.

        jobs.where("n > ? AND job_state = 'failed'", [100])
        """
        from registry.query.rewrite.where import Condition

        with self._session() as session:
            parsed = Condition(session, condition, params, tables)
            snapshot = self._complete(parsed, {}, with_results=False) or self._driver.look(self._ids).snapshot
            # From the whole registry, the jobs of a stale stage can be picked too: resetting them may unblock it.
            jobs = self._ids_in(snapshot.state) if self._is_whole else self._known(snapshot)
            matching, unjudged = parsed.jobs(self._views(session, snapshot, jobs))
        chosen = self._subset(matching)
        if unjudged:
            chosen._unjudged = (
                f"These jobs may not be the right ones: where({condition!r}) reads results, and "
                f"{show_count(len(unjudged), 'job')} that it had to judge had none."
            )
        return chosen

    def reduce(
        self,
        query: str | None = None,
        *,
        by: str | Sequence[str] | None = None,
        params: Sequence[Any] | Mapping[str, Any] | None = None,
        partial: bool = False,
        tables: Mapping[str, Any] | None = None,
    ) -> "Table":
        """Wait for the jobs, then answer in SQL: all rows, expressions grouped `by` columns, or a full query.

        A full query may also read each map by its name, and the data frames in `tables`.
        Raises IncompleteError if some jobs are not done, unless `partial`, which reads what is on disk now.
        """
        with self._prepared(query, by, params, partial, tables) as (_, prepared):
            return prepared.answer()

    @contextmanager
    def _prepared(
        self, query: str | None, by: Any, params: Any, partial: bool, tables: Mapping[str, Any] | None = None
    ) -> Iterator[tuple["Session", "ParsedQuery"]]:
        from registry.query.reduce import ParsedQuery

        with self._session() as session:
            prepared = ParsedQuery(session, query, by, params, tables)
            if prepared.tables and not partial:
                self._require_judged()
            named = self._named_rows(prepared.maps_read(self._store.log.read()))
            snapshot = None if partial else self._complete(prepared, named, with_results="results" in prepared.tables)
            if snapshot is None:
                snapshot = (
                    self._driver.look(self._ids).snapshot if "jobs" in prepared.tables else self._store.snapshot()
                )
                self._check_known(snapshot, [map_.name for map_ in prepared.maps_read(snapshot.state)])
            if "results" in prepared.tables:
                self._before_answer(snapshot)
            jobs = self._known(snapshot) if prepared.tables else IdSet()
            views = self._views(session, snapshot, jobs)
            views.named_rows = named
            prepared.prepare(views)
            yield session, prepared

    def _named_rows(self, maps: Iterable[Map]) -> dict[str, IdSet]:
        """On Jobs from `map`, a map's name means the rows that this process has given it, if it has given any."""
        if not self._origin:
            return {}
        found, mapped = {}, mapped_here(self._store)
        for map_ in maps:
            if (jobs := mapped & map_.jobs) and map_.name not in self._store.log.read().stages:
                found[map_.name] = jobs
                if others := len(map_.jobs - jobs):
                    from registry.define.settling import tell

                    notice = (
                        f"{map_.name!r} stands for the {show_count(len(jobs), 'row')} that this script has mapped, "
                        f"which leaves out {others:,}. On reg or reg[{map_.name!r}], it stands for all rows."
                    )
                    tell([notice])
        return found

    def _complete(self, statement: "Statement", rows: Mapping[str, IdSet], *, with_results: bool) -> Snapshot | None:
        """Wait for the maps that a query names, and for these jobs if `with_results`. None if that is nothing."""
        state = self._store.log.read()
        maps = statement.maps_read(state)
        if not maps and not with_results:
            return None
        stages = [map_.name for map_ in maps if map_.name in state.stages]
        own: IdSet | None = IdSet()
        if with_results:
            stages += self._stage_names(state)
            own = self._ids
        awaited = None if own is None else IdSet.union([own, *(rows.get(map_.name, map_.jobs) for map_ in maps)])
        snapshot = self._wait(awaited, stages=stages).snapshot
        self._check_known(snapshot, stages)
        jobs = IdSet.union(map_.jobs & rows.get(map_.name, map_.jobs) for map_ in statement.maps_read(snapshot.state))
        if with_results:
            jobs |= self._among(snapshot)
        if jobs - snapshot.done:
            raise failures.incomplete(self._store.files, snapshot, jobs)
        return snapshot

    def _session(self) -> "Session":
        from registry.query.session import Session

        return Session(self._store.files, load_config())

    def _views(self, session: "Session", snapshot: Snapshot, jobs: IdSet) -> "Views":
        from registry.query.tables.views import Views

        names = [map_.name for map_ in snapshot.state.maps.values()] if self._map_names is None else self._map_names
        return Views(session, snapshot, jobs, names)

    def results(self, default: Any = _RAISE) -> Iterator[Any]:
        """Wait for the jobs, then yield what each returned, in order. This unpickles what was pickled.

        A job that is not done raises IncompleteError, unless `default` is given to stand for it.
        """
        if default is _RAISE:
            self._require_judged("default=")
        snapshot = self._wait(self._ids).snapshot
        self._check_known(snapshot)
        self._before_answer(snapshot)
        jobs = self._among(snapshot)
        return self._values(snapshot, jobs, self._order(jobs), default)

    def _values(self, snapshot: Snapshot, jobs: IdSet, order: Any = None, default: Any = _RAISE) -> Iterator[Any]:
        from registry.reading.results import stream_results

        def missing(job_id: int) -> Any:
            if default is _RAISE:
                raise failures.not_done(self._store.files, snapshot, job_id)
            return default

        return stream_results(self._store.files, snapshot, jobs, order, missing)

    def export(
        self,
        path: str | os.PathLike[str],
        query: str | None = None,
        *,
        partial: bool = False,
        verbatim: bool = False,
        tables: Mapping[str, Any] | None = None,
    ) -> None:
        """Stream what `reduce` would give to a Parquet, CSV or JSON Lines file, chosen by its ending.

        In CSV, text that a spreadsheet would run as a formula is escaped, unless `verbatim`.
        """
        from registry.query.export import Exporter

        exporter = Exporter(path, verbatim=verbatim)
        with self._prepared(query, None, None, partial, tables) as (session, prepared):
            exporter.write(session, prepared)

    def connect(self) -> "duckdb.DuckDBPyConnection":
        """A DuckDB connection with the tables `results` and `jobs` as they are now. It does not wait."""
        from registry.query.session import Session

        snapshot = self._driver.look(self._ids).snapshot
        jobs = self._known(snapshot)
        session = Session(self._store.files, load_config(), is_lent=True)
        views = self._views(session, snapshot, jobs)
        views.create_results()
        views.create_jobs()
        session.check_files()
        return session.connection

    def errors(self) -> "Table":
        """The failed and lost jobs, grouped by cause, each with a count and an example."""
        from registry.values.table import Table

        snapshot = self._driver.look(self._ids).snapshot
        return Table(failures.errors_table(failures.causes(self._store.files, snapshot, self._among(snapshot))))

    def as_completed(self, default: Any = _RAISE) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield `(arguments, value)` once for each job, as results reach the disk. This unpickles what was pickled.

        At the end, jobs that are not done raise IncompleteError, unless `default` is given to stand for their values.
        """
        from registry.reading.results import with_arguments

        if default is _RAISE:
            self._require_judged("default=")
        files, given = self._store.files, IdSet()
        for observation in self._follow(self._ids):
            snapshot = observation.snapshot
            self._before_answer(snapshot)
            self._check_origin(snapshot)
            fresh = (snapshot.done & self._among(snapshot)) - given
            given |= fresh
            yield from with_arguments(files, snapshot, fresh, default)
        self._check_known(snapshot)
        if rest := self._among(snapshot) - given:
            if default is _RAISE:
                instead = "default= gives a value in their place"
                raise failures.incomplete(files, snapshot, self._among(snapshot), instead)
            yield from with_arguments(files, snapshot, rest, default)

    def sample(self, n: int, seed: int = 0, *, by: str | Sequence[str] | None = None) -> "Jobs":
        """`n` of these jobs at random, or all if there are fewer: for a pilot run. With `by`, `n` of each group."""
        snapshot = self._store.snapshot()
        jobs, n, seed = self._known(snapshot), to_count(n, "n", minimum=0), to_count(seed, "seed", minimum=0)
        if by:
            from registry.query.reduce import sample_by

            with self._session() as session:
                return self._subset(sample_by(session, self._views(session, snapshot, jobs), by, n, seed))
        ranks = random.Random(seed).sample(range(len(jobs)), min(n, len(jobs)))
        order = self._order(jobs)
        if order is None:
            return self._subset(IdSet.of(jobs.at(sorted(ranks))))
        return self._subset(IdSet.of(order[rank].as_py() for rank in ranks))

    def info(self) -> "Info":
        """What each map is, and what its results were made from. It runs none of your code."""
        from registry.display.info import Info

        snapshot = self._store.snapshot()
        with self._session() as session:
            return Info(self._store, session, snapshot, self._ids_in(snapshot.state), self._stage_names(snapshot.state))

    def select(
        self,
        query: str | None = None,
        *,
        by: str | Sequence[str] | None = None,
        params: Sequence[Any] | Mapping[str, Any] | None = None,
        partial: bool = False,
    ) -> "Query":
        """`reduce`, for later: a table for `map`, `grid`, `groups` or `const`, whose rows are taken once there.

        With `partial`, jobs that end without being done don't block the stage that reads it.
        """
        from registry.inputs.stage_query import Query
        from registry.query.parameters import stored_params
        from registry.query.reduce import ParsedQuery

        with self._session() as session:
            parsed = ParsedQuery(session, query, by, params)
        if "jobs" in parsed.tables:
            raise QueryError("A stage's query can't read `jobs`, which changes as they run. Read `results` or a map.")
        keys = (by,) if isinstance(by, str) else tuple(by or ())
        tables = tuple(name for name in parsed.table_names if name.lower() != "results")
        query, keys = secrets.conceal((query, keys))
        stored = StoredQuery(
            query, keys, stored_params(params) if params else "", to_flag(partial, "partial"), tables=tables
        )
        named = self._named_rows(parsed.maps_read(self._store.log.read()))
        stored = replace(stored, named_rows=tuple(NamedRows(*each) for each in sorted(named.items())))
        if "results" in parsed.tables:
            if self._fixed is None or self._is_whole:
                raise QueryError(
                    "The results of the whole registry would include those of the stage that reads them. "
                    "Name the maps, as in 'FROM fit', or call select on the Jobs that `map` returned."
                )
            if not partial:
                self._require_judged()
            snapshot = self._store.snapshot()
            self._check_known(snapshot, ())
            maps = tuple(map_.name for map_ in snapshot.state.maps.values() if map_.all_jobs & self._fixed)
            stored = replace(stored, jobs=self._fixed, maps=maps, stages=tuple(self._followed))
        return Query(stored, (self._store.files.url, self._store.id))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page on how the jobs ran."""
        from registry.query.output_file import OutputFile
        from registry.report.page import write_report

        output, observation = OutputFile(path), self._driver.look(self._ids)
        with self._session() as session:
            write_report(
                output,
                self._store,
                observation,
                self._among(observation.snapshot),
                session,
                stages=self._stage_names(observation.snapshot.state),
            )

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p><code>{escape(repr(self))}</code></p>{self.status()._repr_html_()}"

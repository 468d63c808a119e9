"""The ways in which results leave a registry."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from registry.api.running import Running
from registry.base.config import load_config
from registry.base.errors import IncompleteError
from registry.base.units import show_count
from registry.query import failures
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot

if TYPE_CHECKING:
    import duckdb

    from registry.api.jobs import Jobs
    from registry.query.reduce import ParsedQuery
    from registry.query.session import Session
    from registry.query.statement import Statement
    from registry.query.views import Views
    from registry.values.table import Table


class _Raise:
    def __repr__(self) -> str:
        return "..."


_RAISE = _Raise()


class Answers(Running):
    _unjudged = ""  # why jobs may be missing from it, if `where` chose them by results that were not there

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
        from registry.query.where import Condition

        with self._session() as session:
            parsed = Condition(session, condition, params, tables)
            snapshot = self._complete(parsed, with_results=False) or self._driver.look(self._ids).snapshot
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
            snapshot = None if partial else self._complete(prepared, with_results="results" in prepared.tables)
            if snapshot is None:
                snapshot = (
                    self._driver.look(self._ids).snapshot if "jobs" in prepared.tables else self._store.snapshot()
                )
                self._check_known(snapshot, [map_.name for map_ in prepared.maps_read(snapshot.state)])
            if "results" in prepared.tables:
                self._before_answer(snapshot)
            jobs = self._known(snapshot) if prepared.tables else IdSet()
            prepared.prepare(self._views(session, snapshot, jobs))
            yield session, prepared

    def _complete(self, statement: "Statement", *, with_results: bool) -> Snapshot | None:
        """Wait for the maps that a query names, and for these jobs if `with_results`. None if that is nothing."""
        state = self._store.log.read()
        maps = statement.maps_read(state)
        if not maps and not with_results:
            return None
        stages = [map_.name for map_ in maps if map_.name in state.stages]
        stages += self._stage_names(state) if with_results else []
        own = self._ids if with_results else IdSet()
        awaited = None if own is None else IdSet.union([own, *(map_.jobs for map_ in maps)])
        snapshot = self._wait(awaited, stages=stages).snapshot
        self._check_known(snapshot, stages)
        named = IdSet.union(map_.jobs for map_ in statement.maps_read(snapshot.state))
        jobs = named | self._among(snapshot) if with_results else named
        if jobs - snapshot.done:
            raise failures.incomplete(self._store.files, snapshot, jobs)
        return snapshot

    def _session(self) -> "Session":
        from registry.query.session import Session

        return Session(self._store.files, load_config())

    def _views(self, session: "Session", snapshot: Snapshot, jobs: IdSet) -> "Views":
        from registry.query.views import Views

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
        from registry.query.stream import stream_results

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

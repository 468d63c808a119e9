"""What a Registry and a Jobs both do, each over its own jobs."""

import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from registry.base.backend import Backend
from registry.base.config import load_config
from registry.base.units import Duration, to_count, to_seconds
from registry.dispatch import submitting
from registry.dispatch.request import make_request
from registry.dispatch.status import Status
from registry.dispatch.watch import Sight, Watch
from registry.display.progress import job_progress
from registry.query import failures
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot
from registry.store.store import Store

if TYPE_CHECKING:
    import duckdb

    from registry.api.jobs import Jobs
    from registry.query.reduce import Query
    from registry.query.session import Session
    from registry.query.table import Table
    from registry.query.views import Views


class _Raise:
    def __repr__(self) -> str:
        return "..."


_RAISE = _Raise()


class Selection:
    _store: Store
    _watch: Watch
    _ids: IdSet | None = None  # None is all the jobs that there are at the time
    _map_names: tuple[str, ...] | None = None

    def _among(self, snapshot: Snapshot) -> IdSet:
        return snapshot.jobs if self._ids is None else self._ids & snapshot.jobs

    def _order(self, jobs: IdSet) -> Any:
        """The ids of `jobs` in this selection's order, or None if that is ascending."""
        return None

    def _subset(self, jobs: IdSet) -> "Jobs":
        raise NotImplementedError

    def _before_answer(self, snapshot: Snapshot) -> None:
        """A hook for a warning."""

    def __len__(self) -> int:
        jobs = self._store.log.read().jobs
        return len(jobs if self._ids is None else self._ids & jobs)

    def where(self, condition: str, params: Sequence[Any] | Mapping[str, Any] | None = None) -> "Jobs":
        """The jobs for which an SQL condition on the `jobs` table holds now.

        jobs.where("n > ? AND job_state = 'failed'", [100])
        """
        from registry.query.reduce import select

        with self._session() as session:
            return self._subset(
                select(session, self._views(session, self._watch.look(self._ids).snapshot), condition, params)
            )

    def sample(self, n: int, seed: int = 0) -> "Jobs":
        """`n` of these jobs at random, or all if there are fewer: for a pilot run."""
        jobs = self._among(self._store.snapshot())
        count = min(to_count(n, "n", minimum=0), len(jobs))
        ranks = random.Random(to_count(seed, "seed", minimum=0)).sample(range(len(jobs)), count)
        order = self._order(jobs)
        return self._subset(IdSet.of(jobs.at(sorted(ranks)) if order is None else (order[r].as_py() for r in ranks)))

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
    ) -> "Jobs":
        """Hand every job that is not done, queued or running to workers, and return without waiting.

        The workers outlive this process. docs/reference.md explains each option.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        self._store.check_writable("submit")
        config = load_config()
        submitting.submit(self._store, self._watch, config, self._ids, make_request(config, options))
        return self._as_jobs()

    def _as_jobs(self) -> "Jobs":
        return self._subset(self._store.log.read().jobs)

    def wait(self, timeout: Duration | None = None, *, progress: bool | None = None) -> Status:
        """Wait until no job is queued or running, replacing lost workers. Raises TimeoutError after `timeout`."""
        seconds = None if timeout is None else to_seconds(timeout, "timeout", allow_zero=True)
        return self._status(self._wait(self._ids, seconds, progress))

    def _wait(self, jobs: IdSet | None, timeout: float | None = None, progress: bool | None = None) -> Sight:
        try:
            with job_progress(self._store.files, jobs, progress) as show:
                sight, is_over = self._watch.wait(jobs, timeout, show)
        except KeyboardInterrupt:
            from shlex import quote

            how = f"call cancel(), or run: batchreg cancel {quote(self._store.files.url)}"
            print(f"\nStopped waiting. The jobs continue; to stop them, {how}", file=sys.stderr)
            raise
        if not is_over:
            raise TimeoutError(f"The jobs were not finished after {timeout:g} s, and continue.\n{self._status(sight)}")
        return sight

    def status(self) -> Status:
        """Count the jobs in each state. It starts nothing and writes nothing."""
        return self._status(self._watch.look(self._ids))

    def _status(self, sight: Sight) -> Status:
        return Status(self._store.files, sight.snapshot, self._among(sight.snapshot), sight.remarks)

    def cancel(self) -> None:
        """Stop the jobs that are queued or running. Finished results stay."""
        self._store.check_writable("cancel")
        submitting.cancel(self._store, self._ids)

    def reduce(
        self,
        query: str | None = None,
        *,
        by: str | Sequence[str] | None = None,
        params: Sequence[Any] | Mapping[str, Any] | None = None,
        partial: bool = False,
    ) -> "Table":
        """Wait for the jobs, then answer in SQL: all rows, expressions grouped `by` columns, or a full query.

        Raises IncompleteError if some jobs are not done, unless `partial`, which reads what is on disk now.
        """
        with self._prepared(query, by, params, partial) as (_, prepared):
            return prepared.answer()

    @contextmanager
    def _prepared(self, query: str | None, by: Any, params: Any, partial: bool) -> Iterator[tuple["Session", "Query"]]:
        from registry.query.reduce import Query

        with self._session() as session:
            prepared = Query(session, query, by, params)
            if partial or "results" not in prepared.tables:
                snapshot = self._watch.look(self._ids).snapshot if "jobs" in prepared.tables else self._store.snapshot()
            else:
                snapshot = self._wait(self._ids).snapshot
                if self._among(snapshot) - snapshot.done:
                    raise failures.incomplete(self._store.files, snapshot, self._among(snapshot))
            if "results" in prepared.tables:
                self._before_answer(snapshot)
            prepared.prepare(self._views(session, snapshot))
            yield session, prepared

    def _session(self) -> "Session":
        from registry.query.session import Session

        return Session(self._store.files, load_config())

    def _views(self, session: "Session", snapshot: Snapshot) -> "Views":
        from registry.query.views import Views

        names = [map_.name for map_ in snapshot.state.maps.values()] if self._map_names is None else self._map_names
        return Views(session, snapshot, self._among(snapshot), names)

    def results(self, default: Any = _RAISE) -> Iterator[Any]:
        """Wait for the jobs, then yield what each returned, in order. This unpickles what was pickled.

        A job that is not done raises IncompleteError, unless `default` is given to stand for it.
        """
        snapshot = self._wait(self._ids).snapshot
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
        self, path: str | os.PathLike[str], query: str | None = None, *, partial: bool = False, verbatim: bool = False
    ) -> None:
        """Stream what `reduce` would give to a Parquet, CSV or JSON Lines file, chosen by its ending.

        In CSV, text that a spreadsheet would run as a formula is escaped, unless `verbatim`.
        """
        from registry.query.export import Exporter

        exporter = Exporter(path, verbatim=verbatim)
        with self._prepared(query, None, None, partial) as (session, prepared):
            exporter.write(session, prepared)

    def connect(self) -> "duckdb.DuckDBPyConnection":
        """A DuckDB connection with the tables `results` and `jobs` as they are now. It does not wait."""
        from registry.query.session import Session

        session = Session(self._store.files, load_config(), is_lent=True)
        views = self._views(session, self._watch.look(self._ids).snapshot)
        views.create_results()
        views.create_jobs()
        return session.connection

    def errors(self) -> "Table":
        """The failed and lost jobs, grouped by cause, each with a count and an example."""
        from registry.query.table import Table

        snapshot = self._watch.look(self._ids).snapshot
        return Table(failures.errors_table(failures.causes(self._store.files, snapshot, self._among(snapshot))))

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page on how the jobs ran."""
        from registry.display.report import write_report
        from registry.query.output_file import OutputFile

        output, sight = OutputFile(path), self._watch.look(self._ids)
        with self._session() as session:
            write_report(output, self._store, sight, self._among(sight.snapshot), session)

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p><code>{escape(repr(self))}</code></p>{self.status()._repr_html_()}"

"""What a Registry and a Jobs both do, each over its own jobs."""

import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from registry.api.completions import Completions
from registry.base import secrets
from registry.base.errors import QueryError
from registry.base.units import to_count, to_flag
from registry.store.ids import IdSet
from registry.store.stages import StoredQuery

if TYPE_CHECKING:
    from registry.api.jobs import Jobs
    from registry.inputs.stage_query import Query


class Selection(Completions):
    def sample(self, n: int, seed: int = 0) -> "Jobs":
        """`n` of these jobs at random, or all if there are fewer: for a pilot run."""
        jobs = self._known(self._store.snapshot())
        count = min(to_count(n, "n", minimum=0), len(jobs))
        ranks = random.Random(to_count(seed, "seed", minimum=0)).sample(range(len(jobs)), count)
        order = self._order(jobs)
        return self._subset(IdSet.of(jobs.at(sorted(ranks)) if order is None else (order[r].as_py() for r in ranks)))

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
        from registry.display.report import write_report
        from registry.query.output_file import OutputFile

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

"""What the report shows of call times and failures, summed up in SQL so that the answers stay small."""

from dataclasses import dataclass
from typing import NamedTuple

from registry.base.errors import QueryError
from registry.query.quoting import identifier
from registry.query.session import Session
from registry.query.tables import sources
from registry.query.tables.outcomes import MapRecords, Wanted
from registry.query.tables.views import Views
from registry.store.format.ids import IdSet
from registry.store.format.result_files import result_files_within
from registry.store.snapshot import Snapshot
from registry.values.labels import readable

BINS_PER_DECADE = 60
_NO_CALLS = (
    "SELECT 0::BIGINT AS job_id, '' AS job_map, 0::BIGINT AS job_started, 0::BIGINT AS job_nanos, "
    "'' AS job_error_kind WHERE false"
)
_MOST_ARGUMENTS = 20
_MOST_GROUPS = 8
_NUMBERS = ("BIGINT", "HUGEINT", "DOUBLE")


class Durations(NamedTuple):
    """A map's calls that took about 10 ** (bin / BINS_PER_DECADE) nanoseconds."""

    map: str
    bin: int
    calls: int
    failed: int
    seconds: float
    longest: float


class Timings:
    def __init__(self, session: Session, snapshot: Snapshot, jobs: IdSet) -> None:
        self._session = session
        result_files = result_files_within(snapshot.result_files, jobs)
        started = min((each.started for each in result_files), default=0)
        ended = max((each.ended for each in result_files), default=0)
        self._span = ended - started
        records = []
        for map_ in snapshot.state.maps.values():
            if own := [each for each in result_files if each.map == map_.number]:
                records.append(MapRecords(session, map_, own).select(Wanted(in_runs=("job_started", "job_nanos"))))
        session.view(
            "calls",
            "SELECT job_id, job_map, job_nanos, job_started / 1e6 AS began, began + job_nanos / 1e9 AS ended, "
            f"job_error_kind IS NOT NULL AS failed FROM ({sources.union([_NO_CALLS, *records])})",
        )

    def periods(self) -> list[tuple[float, float]]:
        """Times in which calls ran. They may overlap."""
        step = max(1.0, self._span / 20_000)
        return self._session.rows(f"SELECT min(began), max(ended) FROM calls GROUP BY floor(began / {step}::DOUBLE)")

    def finishes(self, step: float) -> list[tuple[float, int, int]]:
        """For each `step` seconds in which calls ended: the last end, how many, and how many of those failed."""
        return self._session.rows(
            "SELECT max(ended), count(*), count_if(failed)::BIGINT FROM calls "
            f"GROUP BY floor(ended / {step}::DOUBLE) ORDER BY 1"
        )

    def durations(self) -> list[Durations]:
        rows = self._session.rows(
            f"SELECT job_map, floor(log10(greatest(job_nanos, 1)) * {BINS_PER_DECADE})::INTEGER, count(*), "
            "count_if(failed)::BIGINT, sum(job_nanos) / 1e9, max(job_nanos) / 1e9 FROM calls GROUP BY 1, 2 ORDER BY 2"
        )
        return [Durations(*row) for row in rows]

    def slowest(self, most: int) -> list[tuple[int, str, float, bool]]:
        """The id, map and seconds of each, and whether it failed."""
        return self._session.rows(
            f"SELECT job_id, job_map, job_nanos / 1e9, failed FROM calls ORDER BY job_nanos DESC, job_id LIMIT {most}"
        )


class Group(NamedTuple):
    label: str
    jobs: int
    failed: int


@dataclass(frozen=True)
class Breakdown:
    argument: str
    groups: list[Group]

    @property
    def contrast(self) -> float:
        """How far the groups' rates are from all being the same: chi-squared, less what chance would give."""
        rate = sum(group.failed for group in self.groups) / sum(group.jobs for group in self.groups)
        if rate in (0, 1):
            return 0.0
        spread = sum((group.failed - rate * group.jobs) ** 2 / group.jobs for group in self.groups)
        return spread / (rate * (1 - rate)) - (len(self.groups) - 1)


def by_argument(session: Session, snapshot: Snapshot, jobs: IdSet) -> list[Breakdown]:
    """`jobs` are done or failed ones of one map. The most telling argument comes first."""
    Views(session, snapshot, jobs).create_jobs()
    columns = [(name, kind) for name, kind, *_ in session.rows("DESCRIBE jobs") if not name.startswith("job_")]
    totals = Group("", len(jobs), len(jobs & snapshot.failed))
    found = []
    for name, kind in columns[:_MOST_ARGUMENTS]:
        try:
            groups = _groups(session, identifier(name), kind, totals)
        except QueryError:  # mixed types, or too large for SQL
            continue
        if len(groups) > 1:
            found.append(Breakdown(name, groups))
    return sorted(found, key=lambda breakdown: -breakdown.contrast)


def _groups(session: Session, column: str, kind: str, totals: Group) -> list[Group]:
    source = f"(SELECT {column} AS x, job_state = 'failed' AS failed FROM jobs)"
    label = "x" if kind == "BLOB" else "left(x::VARCHAR, 200)"
    counts = "count(*), count_if(failed)::BIGINT"
    bounds = "min(x) FILTER (isfinite(x::DOUBLE)), max(x) FILTER (isfinite(x::DOUBLE))" if kind in _NUMBERS else "0, 0"
    distinct = "approx_count_distinct(x), approx_count_distinct(x) FILTER (failed)"
    ((values, failing, low, high),) = session.rows(f"SELECT {distinct}, {bounds} FROM {source}")
    if values <= _MOST_GROUPS:
        query = f"SELECT {label}, {counts} FROM {source} GROUP BY x ORDER BY x"
    elif failing > _MOST_GROUPS and low != high:
        share = f"(x::DOUBLE / 2 - {low / 2!r}::DOUBLE) / {high / 2 - low / 2 or 1!r}::DOUBLE"  # halves can't overflow
        slot = f"CASE WHEN isfinite(x::DOUBLE) THEN least({_MOST_GROUPS - 1}, floor({share} * {_MOST_GROUPS})) END"
        rows = session.rows(f"SELECT min(x), max(x), {counts} FROM {source} GROUP BY {slot} ORDER BY {slot}")
        return [Group(_range(first, last), count, failed) for first, last, count, failed in rows]
    else:
        # Grouping only the values that failed spares a group for each of millions of others.
        worst = (
            f"SELECT x AS worst FROM {source} WHERE failed GROUP BY x ORDER BY count(*) DESC, x LIMIT {_MOST_GROUPS}"
        )
        query = (
            f"SELECT {label}, {counts} FROM {source} SEMI JOIN ({worst}) ON x IS NOT DISTINCT FROM worst "
            "GROUP BY x ORDER BY 3 DESC, x"
        )
    groups = [
        Group("NULL" if value is None else readable(value), count, failed)
        for value, count, failed in session.rows(f"{query} LIMIT {2 * _MOST_GROUPS}")
    ]
    if others := totals.jobs - sum(group.jobs for group in groups):
        groups.append(Group("all others", others, totals.failed - sum(group.failed for group in groups)))
    return groups


def _range(first: float | None, last: float | None) -> str:
    def show(end: float | None) -> str:
        if end is None:
            return "NULL"
        return f"{end:.4g}" if isinstance(end, float) else str(end)

    low, high = show(first), show(last)
    return low if low == high else f"{low} to {high}"

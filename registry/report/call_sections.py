"""The report on the calls: their times, the slowest, the failures and the warnings."""

import os
from collections import Counter

from registry.base.terminal import cut_short
from registry.base.units import show_count, show_seconds
from registry.query.session import Session
from registry.reading.failures import FailureCause, causes, show_arguments
from registry.reading.warnings import WarningCounter, changed_consts
from registry.report.charts import (
    Chart,
    Markup,
    count_ticks,
    escaped,
    joined,
    legend,
    note,
    percent,
    section,
    table,
    tag,
)
from registry.report.data import BINS_PER_DECADE, Breakdown, Durations, Timings, by_argument
from registry.store.format.ids import IdSet
from registry.store.snapshot import Snapshot

MOST_MAPS = 40
_MOST_CAUSES = 15
_MOST_SLOWEST = 10
_MOST_FAILING_MAPS = 4
_MOST_BREAKDOWNS = 6
_LONGEST_TRACEBACK = 3000


def call_times(timings: Timings) -> Markup:
    found = timings.durations()
    if not found:
        return section("Call times", note("No call has ended yet."))
    by_map: dict[str, list[Durations]] = {}
    for row in found:
        by_map.setdefault(row.map, []).append(row)
    dearest = sorted(by_map.values(), key=lambda rows: -sum(row.seconds for row in rows))[:MOST_MAPS]
    header = ["map", "calls", "median", "mean", "99th percentile", "longest", "in all"]
    return section(
        "Call times",
        legend({"good": "done", "bad": "failed"}),
        _histogram(found),
        table(header, map(_statistics, dearest), numbers=range(1, 7)),
        note(
            "Percentiles are within 2%. Calls shorter than a millisecond may share a mean time with their neighbours."
        ),
    )


def _histogram(found: list[Durations]) -> Markup:
    first, last = found[0].bin // BINS_PER_DECADE, found[-1].bin // BINS_PER_DECADE + 1
    step = next((size for size in (1, 2, 3, 4, 6, 10) if (last - first) * BINS_PER_DECADE <= 90 * size), 12)
    calls, failed = Counter[int](), Counter[int]()
    for row in found:
        calls[row.bin // step * step] += row.calls
        failed[row.bin // step * step] += row.failed
    chart, most = Chart("How many calls took how long", 140), max(calls.values())
    chart.y_axis(count_ticks(most))
    chart.x_axis(((n - first) / (last - first), show_seconds(10.0**n / 1e9)) for n in range(first, last + 1))
    for slot, count in calls.items():
        left, right = ((edge / BINS_PER_DECADE - first) / (last - first) for edge in (slot, slot + 0.9 * step))
        tip = f"{show_seconds(_seconds(slot))} to {show_seconds(_seconds(slot + step))}: {show_count(count, 'call')}"
        if count > failed[slot]:
            chart.box((left, right), (1 - count / most, 1), "good", tip)
        if failed[slot]:
            chart.box((left, right), (1 - failed[slot] / most, 1), "bad", f"{tip}, {failed[slot]:,} failed")
    return chart.svg()


def _seconds(slot: float) -> float:
    return float(10 ** (slot / BINS_PER_DECADE) / 1e9)


def _statistics(rows: list[Durations]) -> list[str]:
    calls, total = sum(row.calls for row in rows), sum(row.seconds for row in rows)

    def quantile(share: float) -> float:
        seen = 0
        for row in rows:
            if (seen := seen + row.calls) >= share * calls:
                break
        return min(_seconds(row.bin + 0.5), row.longest)

    times = (quantile(0.5), total / calls, quantile(0.99), rows[-1].longest, total)
    return [cut_short(rows[0].map, 80), f"{calls:,}", *map(show_seconds, times)]


def slowest(session: Session, snapshot: Snapshot, timings: Timings) -> Markup:
    rows = [
        [
            str(job_id),
            show_seconds(seconds),
            cut_short(name, 80),
            "failed" if failed else "done",
            tag("code", show_arguments(session.files, snapshot, job_id)),
        ]
        for job_id, name, seconds, failed in timings.slowest(_MOST_SLOWEST)
    ]
    listed = table(["job", "time", "map", "state", "arguments"], rows, numbers=(0, 1))
    return section("Slowest jobs", listed if rows else note("No call has ended yet."))


def failures_by_cause(session: Session, snapshot: Snapshot, jobs: IdSet) -> Markup:
    found = causes(session.files, snapshot, jobs, _MOST_CAUSES)
    if not found:
        return section("Failures", note("No job is failed or lost."))
    rest = len(jobs & (snapshot.failed | snapshot.lost)) - sum(cause.count for cause in found)
    return section(
        "Failures by cause",
        table(["jobs", "map", "kind", "place", "example"], map(_cause_row, found), numbers=(0,)),
        note(f"Rarer causes account for {show_count(rest, 'more job')}: see batchreg errors.") if rest else "",
    )


def _cause_row(cause: FailureCause) -> list[str]:
    story = cause.traceback or cause.error
    if len(story) > _LONGEST_TRACEBACK:  # the end of a traceback says the most
        story = f"{story[: _LONGEST_TRACEBACK // 3]}\n…\n{story[-_LONGEST_TRACEBACK // 2 :]}"
    example = tag(
        "details",
        tag("summary", cause.headline, tag("code", f"job {cause.job_id}: {cause.arguments}")),
        tag("pre", escaped(story, _LONGEST_TRACEBACK)),
    )
    return [
        f"{cause.count:,}",
        cut_short(cause.map, 80),
        cause.kind,
        tag("code", os.path.basename(cause.place)),
        example,
    ]


def warnings_by_cause(session: Session, snapshot: Snapshot, jobs: IdSet) -> Markup:
    found = WarningCounter(session.files).causes(snapshot, jobs)
    parts = [tag("p", escaped(sentence, 1000)) for sentence in changed_consts(snapshot, jobs)[:_MOST_CAUSES]]
    rows = [
        [
            f"{cause.jobs:,}",
            cut_short(cause.map, 80),
            cause.message,
            tag("code", f"job {cause.job_id}: {show_arguments(session.files, snapshot, cause.job_id)}"),
        ]
        for cause in found[:_MOST_CAUSES]
    ]
    if rows:
        rarer = f"Left out: {show_count(len(found) - len(rows), 'rarer warning')}." if len(found) > len(rows) else ""
        parts += [
            table(["jobs", "map", "warning", "example"], rows, numbers=(0,)),
            note("Warnings that differ only in their numbers count as one.", rarer),
        ]
    return section("Warnings", *parts) if parts else joined([])


def failures_by_argument(session: Session, snapshot: Snapshot, jobs: IdSet) -> Markup:
    failed, ended = snapshot.failed & jobs, (snapshot.done | snapshot.failed) & jobs
    maps = sorted((m for m in snapshot.state.maps.values() if m.jobs & failed), key=lambda m: -len(m.jobs & failed))
    parts = []
    for map_ in maps[:_MOST_FAILING_MAPS]:
        found = by_argument(session, snapshot, map_.jobs & ended)[:_MOST_BREAKDOWNS]
        worst = max((group.failed / group.jobs for each in found for group in each.groups), default=0) or 1
        cards = tag("div", *(_breakdown(each, worst) for each in found), class_="cards")
        parts += [
            tag("h3", cut_short(map_.name, 80)),
            cards if found else note("No argument tells its jobs apart in SQL."),
        ]
    order = note("Of the jobs that have ended. The argument that tells most about failing comes first.")
    return section("Failures by argument", *parts, order) if parts else joined([])


def _rate(failed: int, jobs: int) -> str:
    return f"1 in {jobs / failed:,.0f}" if 0 < 1000 * failed < jobs else percent(failed / jobs)


def _breakdown(breakdown: Breakdown, worst: float) -> Markup:
    rows = (
        [
            tag("code", cut_short(group.label, 40)),
            f"{group.failed:,} of {group.jobs:,}",
            _rate(group.failed, group.jobs),
            tag("b", class_="bar", style=f"width:{50 * group.failed / group.jobs / worst:.0f}px"),
        ]
        for group in breakdown.groups
    )
    return table([cut_short(breakdown.argument, 40), "failed", "rate", ""], rows, numbers=(1, 2))

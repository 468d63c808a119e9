"""The report's two charts over time: progress, and the timeline of workers and chunks."""

import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

from registry.base.terminal import cut_short
from registry.base.units import show_count, show_seconds
from registry.display.charts import Chart, count_ticks, percent, round_steps
from registry.display.markup import Markup, legend, note, section
from registry.display.report_workers import WorkerHistory, rows_chart, sample
from registry.query.timings import Timings

_POINTS = 400
_MOST_CUTS = 50
_MOST_BOXES = 3000
_MOST_SPLITS = 800
_OUTCOMES = {"good": "chunk finished", "cool": "running", "bad": "cut short", "idle": "worker without a chunk"}


class Clock:
    """A time axis without the long pauses, since a week between two submissions would flatten both."""

    def __init__(self, periods: Iterable[tuple[float, float]]) -> None:
        spans = _merged(sorted(periods), 0)
        pauses = sorted((later[0] - span[1] for span, later in pairwise(spans)), reverse=True)
        shortest = max(60, sum(end - start for start, end in spans) / 4, *pauses[_MOST_CUTS : _MOST_CUTS + 1])
        self._spans = _merged(spans, shortest)
        self._offsets = list(accumulate((end - start for start, end in self._spans), initial=0.0))
        self.length = max(self._offsets[-1], 1e-3)

    def at(self, moment: float) -> float:
        """As a fraction of the axis."""
        slot = max(0, bisect_right(self._spans, moment, key=lambda span: span[0]) - 1)
        start, end = self._spans[slot]
        return (self._offsets[slot] + max(0, min(moment, end) - start)) / self.length

    def draw(self, chart: Chart) -> None:
        units = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
        size, unit = next((pair for pair in units if self.length >= 3 * pair[0]), units[-1])
        chart.x_axis((step * size / self.length, f"{step:g} {unit}") for step in round_steps(self.length / size, 8))

    def mark_cuts(self, chart: Chart) -> None:
        for offset in self._offsets[1:-1]:
            chart.upright(offset / self.length, "cut")

    def __str__(self) -> str:
        start, end, cuts = self._spans[0][0], self._spans[-1][1], len(self._spans) - 1
        paused = f"{show_count(cuts, 'pause')}, {show_seconds(end - start - self.length)} in all"
        return f"From {show_time(start)} to {show_time(end)}." + (f" Dashes stand for {paused}." if cuts else "")


def _merged(periods: list[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for start, end in periods:
        if spans and start - spans[-1][1] <= gap:
            spans[-1] = (spans[-1][0], max(spans[-1][1], end))
        else:
            spans.append((start, max(start, end)))
    return spans


def show_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment))


def progress(clock: Clock, timings: Timings, total: int) -> Markup:
    chart = Chart("Finished jobs over time", 170)
    clock.draw(chart)
    chart.y_axis(count_ticks(total))
    finished, done = [(0.0, 1.0)], [(0.0, 1.0)]
    count = failed = 0
    for moment, more, more_failed in timings.finishes(clock.length / _POINTS):
        count, failed, x = count + more, failed + more_failed, clock.at(moment)
        finished += [(x, finished[-1][1]), (x, 1 - count / total)]
        done += [(x, done[-1][1]), (x, 1 - (count - failed) / total)]
    areas = [(done, "good")]
    if failed:
        areas.insert(0, (finished, "bad"))  # behind the other, so that only the failed share shows
    for points, colour in areas:
        chart.area([*points, (1, points[-1][1]), (1, 1)], colour)
    clock.mark_cuts(chart)
    keys = legend({"good": f"{count - failed:,} done", "bad": f"{failed:,} failed"})
    return section("Progress", keys, chart.svg(), note(str(clock)))


def timeline(clock: Clock, workers: list[WorkerHistory], map_names: dict[int, str]) -> Markup:
    if not workers:
        return section("Workers and chunks", note("This registry has no record of the workers that ran these jobs."))
    shown, cut = sample(workers)
    chart, rows = rows_chart("The chunks of each worker over time", [worker.label for worker in shown])
    clock.draw(chart)
    for worker, row in zip(shown, rows, strict=True):
        chart.box((clock.at(worker.start), clock.at(worker.end)), row, "idle", worker.title)
        for neighbours in _neighbours(worker.attempts, _MOST_BOXES // len(shown)):
            _draw_attempts(chart, clock, row, neighbours, map_names)
        splits = [clock.at(moment) for attempt in worker.attempts for moment in attempt.get("splits", ())]
        for x in splits[:: -(-len(splits) * len(shown) // _MOST_SPLITS) or 1]:
            chart.box((x - 0.001, x + 0.001), row, "warm", "split")
    clock.mark_cuts(chart)
    attempts = [attempt for worker in workers for attempt in worker.attempts]
    short = sum(attempt.get("why", "held") not in ("held", "") for attempt in attempts)
    counts = f"{show_count(len(attempts), 'attempt')} at chunks, {short:,} cut short."
    if count := sum(len(attempt.get("splits", ())) for attempt in attempts):
        counts += f" {show_count(count, 'split')}, where a worker offered the rest of its chunk to others."
    key = "A row is a worker: #1 0.3 is submission 1, launch 0, index 3."
    keys = legend(_OUTCOMES | ({"warm": "split"} if count else {}))
    return section("Workers and chunks", keys, chart.svg(), note(key, counts, _idle_time(workers), cut))


def _draw_attempts(
    chart: Chart, clock: Clock, row: tuple[float, float], attempts: list[dict[str, Any]], map_names: dict[int, str]
) -> None:
    """As one box."""
    first, chunks = attempts[0], sum(attempt.get("chunks", 1) for attempt in attempts)
    reasons = sorted({cut_short(attempt["why"], 20) for attempt in attempts if attempt.get("why")} - {"held"})
    if reasons:
        colour = "bad"
    elif attempts[-1].get("why"):
        colour = "cool"
    else:
        colour = "good"
    start, end = first["start"], max(attempt["end"] for attempt in attempts)
    what = f"chunk {first['chunk']}" if chunks == 1 else f"{chunks:,} chunks"
    if len(attempts) == 1:
        what = f"{what} of {cut_short(map_names.get(first['map'], '?'), 24)}"
        if first.get("split_off"):
            what = f"part of {what}"
    left, right = clock.at(start), clock.at(end)
    seam = min(0.001, (right - left) / 4)
    chart.box((left, right - seam), row, colour, ", ".join([what, show_seconds(end - start), *reasons[:3]]))


def _idle_time(workers: list[WorkerHistory]) -> str:
    lived = sum(worker.end - worker.start for worker in workers)
    busy = sum(
        end - start
        for worker in workers
        for start, end in _merged([(attempt["start"], attempt["end"]) for attempt in worker.attempts], 0)
    )
    if lived <= busy:
        return ""
    waited = min(lived - busy, sum(worker.beat.get("idle", 0) for worker in workers))
    waiting = f"; for {show_seconds(waited)} of that they waited for work" if waited else ""
    return f"Workers had no chunk for {show_seconds(lived - busy)}, {percent(1 - busy / lived)} of their time{waiting}."


def _neighbours(attempts: list[dict[str, Any]], most: int) -> Iterator[list[dict[str, Any]]]:
    """Neighbours share a box when there are too many to draw."""
    size = -(-len(attempts) // most) or 1
    return (attempts[start : start + size] for start in range(0, len(attempts), size))

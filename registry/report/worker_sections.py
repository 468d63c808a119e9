"""The report on the workers: progress over time, the timeline, how busy they were, and their memory."""

import math
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from registry.base.terminal import cut_short
from registry.base.units import show_bytes, show_count, show_seconds
from registry.report.charts import Chart, Markup, count_ticks, legend, note, percent, round_steps, section, table
from registry.report.data import Timings

_MOST_SHOWN = 80
_USES = {"good": "in your function", "warm": "starting up", "cool": "reading and writing", "idle": "idle or overhead"}
_POINTS = 400
_MOST_CUTS = 50
_MOST_BOXES = 3000
_MOST_SPLITS = 800
_OUTCOMES = {"good": "chunk finished", "cool": "running", "bad": "cut short", "idle": "worker without a chunk"}


@dataclass
class WorkerHistory:
    """One calling process of a worker, from its last heartbeat and its attempts at chunks."""

    submission: int
    name: str
    beat: dict[str, Any]
    attempts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def label(self) -> str:
        return f"#{self.submission} {self.name.removesuffix('.0')}"

    @property
    def title(self) -> str:
        return f"{self.label} on {cut_short(self.beat.get('host', 'an unknown host'), 40)}"

    @property
    def start(self) -> float:
        return float(min([self.beat.get("started", float("inf")), *(attempt["start"] for attempt in self.attempts)]))

    @property
    def end(self) -> float:
        return float(max([self.beat.get("time", 0), *(attempt["end"] for attempt in self.attempts)]))

    @property
    def uses(self) -> list[float]:
        """Seconds, in the order of _USES. Files are written while calls run, and a call counts first."""
        beat = self.beat
        left, seconds = max(0.0, beat["time"] - beat["started"]), []
        starting = (beat["ready"] or beat["time"]) - beat["started"]
        for claimed in (beat["busy"], starting, beat["storing"]):
            seconds.append(min(left, max(0.0, claimed)))
            left -= seconds[-1]
        return [*seconds, left]


def workers_of(histories: list[dict[str, Any]], maps: set[int]) -> list[WorkerHistory]:
    """Of the submissions that ran any of these maps. A pool of warm workers and its rounds count as one."""
    crews: dict[str | int, list[dict[str, Any]]] = {}
    for slot, history in enumerate(histories):
        crews.setdefault(history.get("pool", slot), []).append(history)
    found = []
    for number, crew in enumerate(crews.values(), 1):
        attempts = [attempt for history in crew for attempt in history["attempts"]]
        if any(attempt["map"] in maps for attempt in attempts):
            workers = {
                name: WorkerHistory(number, name, beat) for each in crew for name, beat in each["workers"].items()
            }
            for attempt in sorted(attempts, key=lambda attempt: attempt["start"]):
                name = attempt["worker"]
                workers.setdefault(name, WorkerHistory(number, name, {})).attempts.append(attempt)
            found += sorted(workers.values(), key=lambda worker: [(len(n), n) for n in worker.name.split(".")])
    return found


def sample(workers: Sequence[WorkerHistory]) -> tuple[list[WorkerHistory], str]:
    """As many as a chart has room for, and a sentence if that is not all."""
    if len(workers) <= _MOST_SHOWN:
        return list(workers), ""
    chosen = [workers[n * (len(workers) - 1) // (_MOST_SHOWN - 1)] for n in range(_MOST_SHOWN)]
    return chosen, f"Drawn are {_MOST_SHOWN} of the {len(workers):,} workers, evenly spread."


def rows_chart(label: str, labels: Sequence[str]) -> tuple[Chart, list[tuple[float, float]]]:
    """A chart with a row for each label, and the top and bottom of each row."""
    count = len(labels)
    pitch = max(5, min(18, 300 // count))
    chart, every = Chart(label, pitch * count), math.ceil(13 / pitch)
    for row in range(0, count, every):
        chart.label_left((row + 0.5) / count, labels[row])
    return chart, [((row + 0.1) / count, (row + 0.9) / count) for row in range(count)]


def occupancy(workers: list[WorkerHistory]) -> Markup:
    measured = [worker for worker in workers if worker.beat and sum(worker.uses)]
    if not measured:
        return section("Occupancy", note("No worker has reported yet."))
    totals = [sum(seconds) for seconds in zip(*(worker.uses for worker in measured), strict=True)]
    shown, left_out = sample(measured)
    chart, rows = rows_chart("The share of each worker's life, by use", [worker.label for worker in shown])
    chart.x_axis((n / 4, f"{25 * n}%") for n in range(5))
    for worker, row in zip(shown, rows, strict=True):
        at, life = 0.0, sum(worker.uses)
        for (colour, use), seconds in zip(_USES.items(), worker.uses, strict=True):
            if seconds:
                chart.box((at, at + seconds / life), row, colour, f"{worker.title}: {show_seconds(seconds)} {use}")
                at += seconds / life
    shares = {c: f"{percent(t / sum(totals))} {use}" for (c, use), t in zip(_USES.items(), totals, strict=True)}
    lived = f"{show_count(len(measured), 'worker')} lived {show_seconds(sum(totals))} in all."
    return section("Occupancy", legend(shares), chart.svg(), note(lived, left_out))


def memory(workers: list[WorkerHistory]) -> Markup:
    measured = [worker for worker in workers if worker.beat.get("memory")]
    if not measured:
        return section("Memory and recycles", note("No worker has reported yet."))
    largest = sorted(measured, key=lambda worker: -worker.beat["memory"])
    most = largest[0].beat["memory"]
    shown, left_out = sample(measured)
    chart, rows = rows_chart("The peak memory of each worker", [worker.label for worker in shown])
    size, unit = (1 << 30, "GB") if most > 2 << 30 else (1 << 20, "MB")
    chart.x_axis((step * size / most, f"{step:,g} {unit}") for step in round_steps(most / size))
    for worker, row in zip(shown, rows, strict=True):
        peak, count = worker.beat["memory"], worker.beat["recycles"]
        tip = f"{worker.title}: {show_bytes(peak)}, {show_count(count, 'recycle')}"
        chart.box((0, peak / most), row, "warm" if count else "cool", tip)
    recycles = sum(worker.beat["recycles"] for worker in measured)
    summary = (
        f"The peak of a calling process was {show_bytes(largest[len(largest) // 2].beat['memory'])} in the median "
        f"worker and {show_bytes(most)} in the largest. In all: {show_count(recycles, 'recycle')}."
    )
    cells = (
        [w.title, show_bytes(w.beat["memory"]), f"{w.beat['recycles']:,}", w.beat["end"] or "no end recorded"]
        for w in largest[:5]
    )
    return section(
        "Memory and recycles",
        legend({"cool": "never recycled", "warm": "recycled"}),
        chart.svg(),
        note(summary, left_out),
        table(["largest workers", "peak memory", "recycles", "end"], cells, numbers=(1, 2)),
    )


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
    shown, left_out = sample(workers)
    chart, rows = rows_chart("The chunks of each worker over time", [worker.label for worker in shown])
    clock.draw(chart)
    for worker, row in zip(shown, rows, strict=True):
        chart.box((clock.at(worker.start), clock.at(worker.end)), row, "idle", worker.title)
        for neighbours in _neighbours(worker.attempts, _MOST_BOXES // len(shown)):
            _draw_attempts(chart, clock, row, neighbours, map_names)
        splits = [clock.at(moment) for attempt in worker.attempts for moment in attempt.get("splits", ())]
        every = math.ceil(len(splits) * len(shown) / _MOST_SPLITS) or 1
        for x in splits[::every]:
            chart.box((x - 0.001, x + 0.001), row, "warm", "split")
    clock.mark_cuts(chart)
    attempts = [attempt for worker in workers for attempt in worker.attempts]
    short = sum(attempt.get("why", "held") not in ("held", "") for attempt in attempts)
    counts = f"{show_count(len(attempts), 'attempt')} at chunks, {short:,} cut short."
    if count := sum(len(attempt.get("splits", ())) for attempt in attempts):
        counts += f" {show_count(count, 'split')}, where a worker offered the rest of its chunk to others."
    key = "A row is a worker: #1 0.3 is submission 1, launch 0, index 3."
    keys = legend(_OUTCOMES | ({"warm": "split"} if count else {}))
    return section("Workers and chunks", keys, chart.svg(), note(key, counts, _idle_time(workers), left_out))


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
    size = math.ceil(len(attempts) / most) or 1
    return (attempts[start : start + size] for start in range(0, len(attempts), size))

"""The report on the workers: what their lives went on, their memory and their recycles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from registry.base.terminal import cut_short
from registry.base.units import show_bytes, show_count, show_seconds
from registry.display.charts import Chart, percent, round_steps
from registry.display.markup import Markup, legend, note, section, table

_MOST_SHOWN = 80
_USES = {"good": "in your function", "warm": "starting up", "cool": "reading and writing", "idle": "idle or overhead"}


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
    chart, every = Chart(label, pitch * count), -(-13 // pitch)
    for row in range(0, count, every):
        chart.label_left((row + 0.5) / count, labels[row])
    return chart, [((row + 0.1) / count, (row + 0.9) / count) for row in range(count)]


def occupancy(workers: list[WorkerHistory]) -> Markup:
    measured = [worker for worker in workers if worker.beat and sum(worker.uses)]
    if not measured:
        return section("Occupancy", note("No worker has reported yet."))
    totals = [sum(seconds) for seconds in zip(*(worker.uses for worker in measured), strict=True)]
    shown, cut = sample(measured)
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
    return section("Occupancy", legend(shares), chart.svg(), note(lived, cut))


def memory(workers: list[WorkerHistory]) -> Markup:
    measured = [worker for worker in workers if worker.beat.get("memory")]
    if not measured:
        return section("Memory and recycles", note("No worker has reported yet."))
    largest = sorted(measured, key=lambda worker: -worker.beat["memory"])
    most = largest[0].beat["memory"]
    shown, cut = sample(measured)
    chart, rows = rows_chart("The peak memory of each worker", [worker.label for worker in shown])
    unit = 1 << (30 if most > 2 << 30 else 20)
    chart.x_axis((step * unit / most, f"{step:,g} {'GB' if unit >> 30 else 'MB'}") for step in round_steps(most / unit))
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
        note(summary, cut),
        table(["largest workers", "peak memory", "recycles", "end"], cells, numbers=(1, 2)),
    )

"""`status --watch`: look again and again, and show each look. It starts nothing and writes nothing."""

import itertools
import re
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from registry.base.errors import RegistryError
from registry.base.terminal import first_line, printable, table_text
from registry.base.units import show_count, show_seconds
from registry.dispatch.watch.health import worker_of
from registry.dispatch.watch.watching import Observation
from registry.display.status import MapStatus, Overview
from registry.reading.failures import FailureCause, causes, show_arguments
from registry.reading.logs import running_calls
from registry.reading.warnings import WarningCounter
from registry.store.format.ids import IdSet
from registry.store.storage.files import Files
from registry.supervise.pacing import Pacer

_GRACE = 8  # seconds in which a process that waits may yet replace lost workers
_MOST_HEARTBEATS = 64
_MOST_CALLS = 5
_MOST_CAUSES = 3
_BAR_WIDTHS = 10, 30


class Look(NamedTuple):
    observation: Observation
    overview: Overview


def looks(look: Callable[[bool], Look]) -> Iterator[Look]:
    """Until the work ends. `look` is told whether to wait for the scheduler's answer, which only the first does."""
    pacer, worked = Pacer(least=0.25, most=2), time.monotonic()
    for number in itertools.count():
        pacer.begin_tick()
        seen = look(number == 0)
        yield seen
        pacer.end_tick()
        snapshot, jobs, now = seen.observation.snapshot, seen.overview.jobs, time.monotonic()
        if snapshot.pending & jobs or any(stage.goes_on for stage in seen.overview.waiting.values()):
            worked = now
        elif now - worked > _GRACE or not any(note.jobs & jobs for note in snapshot.workerless):
            return
        time.sleep(pacer.pause)


class Screen:
    """The lines of one screen, for each look."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._warnings = WarningCounter(files)
        self._failed = IdSet()
        self._failures: list[FailureCause] = []

    def lines(self, look: Look, width: int, height: int) -> list[str]:
        """They may be wider than `width`. If they are too many, the maps that have ended go first."""
        observation, overview = look
        try:
            details = [self._calls(overview), self._failure_lines(overview), self._warning_lines(overview)]
        except RegistryError as error:
            details = [[f"The details can't be read: {error}"]]
        # Why a stage is stuck is too long to stand beside its bar, and must not be cut.
        notes = [*(str(stage) for stage in overview.unknown if not stage.goes_on), *overview.hindrances()]
        hindrances = [
            part for note in notes for line in note.split("\n") for part in textwrap.wrap(line, max(1, width))
        ]
        below: list[str] = []
        for paragraph in (_workers(observation), hindrances, *details):
            if paragraph:
                below += ["", *map(printable, paragraph)]
        return [*_bars(overview.maps, width, max(height // 2, height - len(below))), *below][:height]

    def _calls(self, overview: Overview) -> list[str]:
        snapshot = overview.snapshot
        rows = [
            [
                show_seconds(max(1, overview.time - call.since)),
                snapshot.state.map_of(call.job_id).name,
                f"job {call.job_id}",
                printable(show_arguments(self._files, snapshot, call.job_id)),
            ]
            for call in running_calls(self._files, snapshot, overview.jobs, _MOST_HEARTBEATS)[:_MOST_CALLS]
        ]
        return _titled("Longest-running calls", rows)

    def _failure_lines(self, overview: Overview) -> list[str]:
        if (failed := overview.snapshot.failed & overview.jobs) != self._failed:
            self._failures = causes(self._files, overview.snapshot, failed, _MOST_CAUSES, lost=False)
            self._failed = failed
        rows = [[f"{c.count:,}", c.map, f"{c.headline} ({c.arguments})"] for c in self._failures]
        if rest := len(failed) - sum(cause.count for cause in self._failures):
            rows.append([f"{rest:,}", "", "of rarer causes"])
        return _titled("Failures", rows)

    def _warning_lines(self, overview: Overview) -> list[str]:
        found = self._warnings.causes(overview.snapshot, overview.jobs)
        rows = [[f"{cause.jobs:,}", cause.map, first_line(cause.message)] for cause in found[:_MOST_CAUSES]]
        if rarer := found[_MOST_CAUSES:]:
            rows.append(["", "", f"and {show_count(len(rarer), 'rarer warning')}"])
        return _titled("Warnings", rows)


def _bars(maps: list[MapStatus], width: int, most: int) -> list[str]:
    if not maps:
        return ["There are no jobs."]
    shown = maps
    if len(maps) > most:
        by_activity = sorted(maps, key=lambda map_: (not map_.counts["running"], not map_.counts["queued"]))
        kept = {map_.name for map_ in by_activity[: max(1, most - 1)]}
        shown = [map_ for map_ in maps if map_.name in kept]
    names, texts = [printable(map_.name)[:30] for map_ in shown], [_progress_text(map_) for map_ in shown]
    room = width - max(map(len, names)) - max(map(len, texts)) - 4
    length = max(_BAR_WIDTHS[0], min(_BAR_WIDTHS[1], room))
    rows = [[name, _bar(map_, length), text] for name, map_, text in zip(names, shown, texts, strict=True)]
    hidden = [f"and {show_count(len(maps) - len(shown), 'more map')}"] if len(shown) < len(maps) else []
    return [*_aligned(rows, [False] * 3), *hidden]


def _progress_text(map_: MapStatus) -> str:
    if map_.waits_for:
        return re.split("[.:,] ", map_.waits_for)[0].removesuffix(".")
    pace = [map_.rate, f"{map_.time_left} left"] if map_.time_left else []
    return ", ".join([map_.in_words(("failed", "lost", "cancelled", "new")), *pace])


def _bar(map_: MapStatus, length: int) -> str:
    """It is full only when every job has ended, and a single failure shows."""
    done, failed, total = (map_.counts[name] for name in ("done", "failed", "total"))
    if not total:
        return ("·" if map_.waits_for else "█") * length
    ended = length * (done + failed) // total
    bad = max(1, length * failed // total) if failed else 0
    return ("█" * (ended - bad) + "×" * bad).ljust(length, "░")  # noqa: RUF001


def _workers(observation: Observation) -> list[str]:
    busy = idle = queued = 0
    runs = observation.snapshot.runs
    for crew, health in {runs[key].submission.crew: each for key, each in observation.health.items()}.items():
        holders = {
            worker_of(step.worker) for run in runs.values() if run.submission.crew == crew for step in run.claimed
        }
        others = health.active.keys() - holders
        busy += len(health.active.keys() & holders)
        queued += len(others & health.waiting.keys())
        idle += len(others - health.waiting.keys())
    if not busy + idle + queued:
        return []
    return [f"Workers: {busy:,} busy, {idle:,} idle" + (f", {queued:,} queued" if queued else "")]


def _titled(title: str, rows: list[list[str]]) -> list[str]:
    """The first column holds numbers."""
    if not rows:
        return []
    return [title, *(f"  {line}" for line in _aligned(rows, [True] + [False] * (len(rows[0]) - 1)))]


def _aligned(rows: list[list[str]], is_number: list[bool]) -> list[str]:
    return table_text(rows[0], is_number, rows[1:], rule=False).split("\n")

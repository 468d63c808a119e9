"""Where things stand: a row of counts for each map, and sentences on anything amiss."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from registry.base.errors import RegistryError
from registry.base.terminal import first_line, printable, table_html, table_text
from registry.base.units import show_bytes, show_count, show_seconds
from registry.reading.failures import causes
from registry.reading.warnings import WarningCounter
from registry.store.format.ids import IdSet
from registry.store.format.result_files import ResultFile, result_files_within
from registry.store.snapshot import STATES, Snapshot
from registry.store.stage_states import StageState, stage_states, with_above
from registry.store.storage.files import Files

_MOST_REASONS = 5
_MOST_WARNINGS = 3
_LONGEST_EXAMPLE = 400


class MapStatus(NamedTuple):
    name: str
    jobs: IdSet
    result_files: list[ResultFile]
    counts: dict[str, int]  # the total, and each state
    rate: str
    time_left: str
    waits_for: str = ""  # of a stage whose rows are not known: the rest of a sentence that begins with its name

    def in_words(self, states: Sequence[str] = STATES) -> str:
        """How many jobs are done, and how many are in each of these other states."""
        others = (f"{self.counts[state]:,} {state}" for state in states if state != "done" and self.counts[state])
        return self.waits_for or ", ".join([f"{self.counts['done']:,} of {self.counts['total']:,} done", *others])


class Overview:
    """All that `status`, `status --watch` and the report say of some jobs."""

    def __init__(
        self, files: Files, snapshot: Snapshot, jobs: IdSet, remarks: Sequence[str] = (), stages: Sequence[str] = ()
    ) -> None:
        """`stages` names the stages that it covers. `jobs` has none of those whose rows are not known."""
        self.files, self.snapshot, self.jobs, self._remarks = files, snapshot, jobs, remarks
        self.time = time.time()
        self._stages = stages
        self.unknown = unknown_stages(snapshot, stages)
        self.waiting = {stage.name: stage for stage in self.unknown if stage.name in stages}
        self.counts = self._count(jobs) | {"waiting": len(self.waiting)}

    def _count(self, jobs: IdSet) -> dict[str, int]:
        return {"total": len(jobs)} | {state: len(self.snapshot.in_state(state) & jobs) for state in STATES}

    @cached_property
    def maps(self) -> list[MapStatus]:
        by_map: dict[int, list[ResultFile]] = {}
        for result_file in self.snapshot.result_files:
            by_map.setdefault(result_file.map, []).append(result_file)
        found = []
        for map_ in self.snapshot.state.maps.values():
            if stage := self.waiting.get(map_.name):
                found.append(MapStatus(map_.name, IdSet(), [], self._count(IdSet()), "", "", stage.reason))
            elif (jobs := map_.jobs & self.jobs) or map_.name in self._stages:
                counts, result_files = self._count(jobs), by_map.get(map_.number, [])
                pace = self._pace(result_files, pending=counts["queued"] + counts["running"])
                found.append(MapStatus(map_.name, jobs, result_files, counts, *pace))
        return found

    def _pace(self, result_files: list[ResultFile], pending: int) -> tuple[str, str]:
        """The rate and the time left, from the submissions that are running the map, or else from its last."""
        recent = [each for each in result_files if each.origin in self.snapshot.runs]
        if result_files and not recent and not pending:
            last = max(result_files, key=lambda each: each.ended)
            recent = [each for each in result_files if each.origin == last.origin and each.host is not None]
        if not recent:
            return "", ""
        started, ended = min(each.started for each in recent), max(each.ended for each in recent)
        rate = sum(each.rows for each in recent) / max(1e-3, ended - started)
        time_left = show_seconds(max(1, pending / rate - (self.time - ended))) if pending else ""
        return _show_rate(rate), time_left

    def table(self) -> list[list[str]]:
        """The header and the rows, without the columns that would be empty."""
        counted = ["total", *(state for state in STATES if self.counts[state] or state == "done")]
        header = ["map", *counted, "rate", "time left"]
        rows = [
            [map_.name, "waiting", *[""] * (len(header) - 2)]
            if map_.waits_for
            else [map_.name, *(f"{map_.counts[name]:,}" for name in counted), map_.rate, map_.time_left]
            for map_ in self.maps
        ]
        if len(rows) != 1:
            total, *others = (f"{self.counts[name]:,}" for name in counted)
            rows.append(["all", f"{total}+" if self.waiting else total, *others, "", ""])
        used = [slot for slot in range(len(header)) if any(row[slot] for row in rows)]
        return [[row[slot] for slot in used] for row in (header, *rows)]

    @cached_property
    def notes(self) -> list[str]:
        notes = list(map(str, self.unknown))
        for map_ in self.maps:
            label = f"{map_.name}: " if len(self.maps) > 1 else ""
            for notes_on in (self._failure, self._warnings, self._edits, self._spent, _estimate):
                notes += [label + note for note in notes_on(map_)]
        return [*notes, *self.hindrances()]

    def _spent(self, map_: MapStatus) -> Iterator[str]:
        reporting = [each for each in map_.result_files if each.spent]
        running = [each for each in reporting if each.origin in self.snapshot.runs]
        seconds = max((each.ended for each in running), default=0) - min((each.started for each in running), default=0)
        words = []
        for name in sorted({name for each in reporting for name in each.spent}):
            total, lately = (sum(each.spent.get(name, 0) for each in some) for some in (reporting, running))
            rate = f" ({_show_rate(lately / seconds)})" if lately and seconds > 0 else ""
            words.append(f"{total:,.10g} {name}{rate}")
        if words:
            yield f"Spent: {', '.join(words)}."

    def _edits(self, status: MapStatus) -> Iterator[str]:
        snapshot, map_ = self.snapshot, self.snapshot.state.map_named(status.name)
        if outdated := len(snapshot.outdated & status.jobs):
            yield f"{outdated:,} outdated: kept through a change. In the table jobs, job_outdated tells which."
        shelved = [each for shelf in snapshot.state.shelves if shelf.map == map_.number for each in shelf.result_files]
        if map_.aside:
            shelved += result_files_within(status.result_files, map_.aside & snapshot.done)
        if count := sum(len(each.done) for each in shelved):
            size = show_bytes(sum(each.file["size"] * len(each.done) / each.rows for each in shelved))
            yield f"{show_count(count, 'result')} set aside ({size}). clean(old_results=True) destroys them."

    def _failure(self, map_: MapStatus) -> Iterator[str]:
        if map_.counts["failed"]:
            try:
                (cause,) = causes(self.files, self.snapshot, map_.jobs, 1, lost=False)
                brief = replace(
                    cause, arguments=cause.arguments[:_LONGEST_EXAMPLE], error=cause.headline[:_LONGEST_EXAMPLE]
                )
                yield f"The commonest failure: {brief}"
            except RegistryError as error:
                yield f"The failures can't be read: {error}"

    def _warnings(self, map_: MapStatus) -> Iterator[str]:
        try:
            found = WarningCounter(self.files).causes(self.snapshot, map_.jobs)
        except RegistryError as error:
            yield f"The warnings can't be read: {error}"
            return
        yield from (first_line(f"A warning in {cause}")[:_LONGEST_EXAMPLE] for cause in found[:_MOST_WARNINGS])
        if rarer := found[_MOST_WARNINGS:]:
            yield f"And {show_count(len(rarer), 'rarer warning')}. In SQL, job_warnings has them all."

    def hindrances(self) -> list[str]:
        """Why jobs are lost or cancelled, and what keeps workers from running."""
        lines = []
        for state, notes in (("lost", self.snapshot.losses), ("cancelled", self.snapshot.cancellations)):
            reasons = Counter[str]()
            for note in notes:
                reasons[note.reason] += len(note.jobs & self.jobs)
            told = [f"{count:,} {state}: {reason}" for reason, count in reasons.items() if reason and count]
            lines += told[:_MOST_REASONS]
        return [*lines, *self._remarks]


class Status:
    """How many jobs are in each state. Printed, it adds rates, estimates, and the reasons for anything amiss."""

    __module__ = "registry"

    total: int
    new: int
    queued: int
    running: int
    done: int
    failed: int
    lost: int
    cancelled: int
    waiting: int  # stages, not jobs: those whose rows are not known

    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        vars(self).update(overview.counts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Status) and self._overview.counts == other._overview.counts

    def __hash__(self) -> int:
        return hash(tuple(self._overview.counts.values()))

    def __repr__(self) -> str:
        header, *rows = self._overview.table()
        cells = [list(map(printable, row)) for row in rows]
        table = table_text(header, [name != "map" for name in header], cells, rule=False)
        return "\n".join([table, *(printable(line) for note in self._overview.notes for line in note.split("\n"))])

    def _repr_html_(self) -> str:
        from html import escape

        header, *rows = self._overview.table()
        said = "".join(f'<pre style="white-space: pre-wrap">{escape(note)}</pre>' for note in self._overview.notes)
        return table_html(header, rows) + said


def unknown_stages(snapshot: Snapshot, names: Sequence[str]) -> list[StageState]:
    """Those whose rows are not known, among these stages and the stages above them."""
    if not names:
        return []
    states = stage_states(snapshot)
    return [states[name] for name in with_above(snapshot.state, names) if name in states and not states[name].is_known]


def _estimate(map_: MapStatus) -> Iterator[str]:
    """What the new jobs will need, judged by those that have run."""
    if (new := map_.counts["new"]) and (ran := map_.result_files):
        seconds = sum(each.seconds for each in ran) / sum(each.rows for each in ran)
        yield (
            f"At {show_seconds(seconds)} a call, the {show_count(new, 'new job')} will need about "
            f"{show_seconds(seconds * new)} of CPU time, and "
            f"{show_bytes(max(each.memory for each in ran))} of memory for each process."
        )


def _show_rate(rate: float) -> str:
    if rate >= 10:
        return f"{rate:,.0f}/s"
    return f"{rate:.2g}/s" if rate >= 0.1 else f"{3600 * rate:.3g}/h"

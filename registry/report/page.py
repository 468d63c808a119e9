"""One self-contained HTML page on how the jobs ran. Each part is capped, so its size does not grow with the jobs."""

import time
from collections.abc import Sequence

from registry.base.terminal import cut_short
from registry.dispatch.history import histories
from registry.dispatch.watch.watching import Observation
from registry.display.status import Overview
from registry.query.output_file import OutputFile
from registry.query.session import Session
from registry.report import call_sections, stage_sections, worker_sections
from registry.report.charts import Markup, escaped, note, page, table, tag
from registry.report.data import Timings
from registry.store.format.ids import IdSet
from registry.store.snapshot import STATES
from registry.store.stage_states import stale_jobs
from registry.store.store import Store

_MOST_NOTES = 12

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2530; --faint: #5f6b7a; --rule: #dfe3e8; --paper: #fff;
  --good: #2f7fb8; --bad: #d1432f; --warm: #e8a838; --cool: #62bfae; --idle: #cfd5dc }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e3e7ec; --faint: #9aa5b1; --rule: #343b45; --paper: #171b21; --idle: #4a535f } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 960px; margin: 28px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h3 { font-size: 14px; margin: 14px 0 2px }
h2 { font-size: 17px; margin: 26px 0 6px; padding-top: 14px; border-top: 1px solid var(--rule) }
.note { color: var(--faint); font-size: 13px; margin: 4px 0 10px }
.tiles { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 14px 0; color: var(--faint) }
.tiles b { display: block; font-size: 22px; color: var(--ink) } .tiles .alarm b { color: var(--bad) }
.legend { margin: 4px 0; font-size: 13px } .legend span { margin-right: 18px; display: inline-block }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--c) }
.good { --c: var(--good) } .bad { --c: var(--bad) } .warm { --c: var(--warm) }
.cool { --c: var(--cool) } .idle { --c: var(--idle) }
svg { display: block; width: 100% } svg text { font-size: 11px; fill: var(--faint) } rect, polygon { fill: var(--c) }
.grid { stroke: var(--rule) } .cut { stroke: var(--ink); stroke-dasharray: 4 3 }
.box { fill: var(--paper); stroke: var(--faint) } .waiting { stroke-dasharray: 4 3 }
.arrow { fill: none; stroke: var(--faint) } svg .name { font-size: 13px; font-weight: 600; fill: var(--ink) }
.scroll { overflow-x: auto } table { border-collapse: collapse; margin: 6px 0; overflow-wrap: break-word }
th, td { text-align: left; vertical-align: baseline; padding: 3px 18px 3px 0; border-bottom: 1px solid var(--rule) }
th { color: var(--faint); font-weight: 600 }
.n { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
code, pre { font: 12px/1.45 ui-monospace, monospace }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 6px 0 }
summary { cursor: pointer; overflow-wrap: anywhere } summary code { display: block; color: var(--faint) }
.cards { display: flex; flex-wrap: wrap; gap: 4px 28px; font-size: 13px } .cards td, .cards th { padding-right: 10px }
.bar { display: block; height: 9px; background: var(--bad) }
"""


def write_report(
    output: OutputFile,
    store: Store,
    observation: Observation,
    jobs: IdSet,
    session: Session,
    stages: Sequence[str] = (),
) -> None:
    snapshot = observation.snapshot
    maps = snapshot.state.maps
    workers = worker_sections.workers_of(histories(store), {n for n, map_ in maps.items() if map_.jobs & jobs})
    timings = Timings(session, snapshot, jobs)
    name = store.files.url.rstrip("/").rpartition("/")[2]
    parts = _overview(
        name,
        Overview(store.files, snapshot, jobs, observation.remarks, stages),
        len(snapshot.jobs - stale_jobs(snapshot)),
    )
    parts.append(stage_sections.stage_graph(store.files, snapshot, stages))
    if periods := [*timings.periods(), *((worker.start, worker.end) for worker in workers)]:
        clock = worker_sections.Clock(periods)
        parts += [
            worker_sections.progress(clock, timings, len(jobs)),
            worker_sections.timeline(clock, workers, {number: map_.name for number, map_ in maps.items()}),
            worker_sections.occupancy(workers),
            call_sections.call_times(timings),
            worker_sections.memory(workers),
            call_sections.slowest(session, snapshot, timings),
        ]
    else:
        parts.append(note("No job has run yet."))
    parts += [
        call_sections.failures_by_cause(session, snapshot, jobs),
        call_sections.failures_by_argument(session, snapshot, jobs),
        call_sections.warnings_by_cause(session, snapshot, jobs),
    ]
    with output.writing() as file:
        file.write(page(f"{name}: batchreg report", _STYLE, *parts).encode())


def _overview(name: str, overview: Overview, all_jobs: int) -> list[Markup]:
    header, *rows = overview.table()
    tiles = (
        tag(
            "div",
            tag("b", f"{count:,}"),
            "stages waiting" if state == "waiting" else state,
            class_="alarm" if state in ("failed", "lost") else "",
        )
        for state in ("total", *STATES, "waiting")
        if (count := overview.counts[state]) or state in ("total", "done")
    )
    shown = rows if len(rows) <= call_sections.MOST_MAPS else [*rows[: call_sections.MOST_MAPS], ["…"], rows[-1]]
    scope = f"A selection of the registry's {all_jobs:,} jobs. The charts of workers cover all that those workers ran."
    return [
        tag("h1", name),
        note(f"As of {worker_sections.show_time(time.time())}.", scope if overview.counts["total"] < all_jobs else ""),
        tag("div", *tiles, class_="tiles"),
        table(header, ([cut_short(row[0], 80), *row[1:]] for row in shown), numbers=range(1, len(header))),
        *(tag("pre", escaped(line, 1500)) for line in overview.notes[:_MOST_NOTES]),
    ]

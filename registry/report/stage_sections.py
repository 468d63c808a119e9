"""The report's graph of stages: each map is a box with its counts, below the maps that it reads."""

from collections.abc import Iterator, Sequence

from registry.base.terminal import cut_short
from registry.display.status import MapStatus, Overview
from registry.report.charts import WIDTH, Markup, joined, legend, note, section, tag
from registry.store.snapshot import Snapshot
from registry.store.stage_states import stale_jobs, with_above
from registry.store.storage.files import Files

_MOST_BOXES = 40
_IN_A_ROW = 4
_BOX_WIDTH, _BOX_HEIGHT, _GAP = 200, 58, 36
_PADDING = 10

Point = tuple[float, float]


def stage_graph(files: Files, snapshot: Snapshot, stages: Sequence[str]) -> Markup:
    """Of these stages and all above them. It counts whole maps, whatever else the report is narrowed to."""
    state = snapshot.state
    names = with_above(state, stages)
    if not names:
        return joined([])
    whole = Overview(files, snapshot, snapshot.jobs - stale_jobs(snapshot), stages=list(state.stages))
    by_name = {map_.name: map_ for map_ in whole.maps}
    above = {name: state.stages[name].recipe.above if name in state.stages else () for name in names[:_MOST_BOXES]}
    corners = _corners(above)
    arrows = [_arrow(corners[source], corners[name]) for name, sources in above.items() for source in sources]
    boxes = [_box(name, by_name.get(name), corner) for name, corner in corners.items()]
    height = max(y for _, y in corners.values()) + _BOX_HEIGHT + 1
    graph = tag("svg", *arrows, *boxes, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label="The graph of stages")
    cut = f"Drawn are the first {_MOST_BOXES} of {len(names):,} maps." if len(names) > _MOST_BOXES else ""
    key = "An arrow leads from a map to a stage that reads it. A dashed stage's rows are not known."
    return section("Stages", legend({"good": "done", "bad": "failed", "idle": "other"}), graph, note(key, cut))


def _corners(above: dict[str, tuple[str, ...]]) -> dict[str, Point]:
    """The top left of each box. `above` lists each map after those that it reads."""
    rows: list[list[str]] = []
    row_of: dict[str, int] = {}
    for name, sources in above.items():
        row = 1 + max((row_of[source] for source in sources), default=-1)
        while row < len(rows) and len(rows[row]) == _IN_A_ROW:
            row += 1
        if row == len(rows):
            rows.append([])
        rows[row].append(name)
        row_of[name] = row
    pitch = _BOX_WIDTH + _GAP
    return {
        name: ((WIDTH - pitch * len(names) + _GAP) / 2 + pitch * slot, 1 + row * (_BOX_HEIGHT + _GAP))
        for row, names in enumerate(rows)
        for slot, name in enumerate(names)
    }


def _arrow(source: Point, target: Point) -> Markup:
    top, bottom = source[1] + _BOX_HEIGHT, target[1]
    start, end = source[0] + _BOX_WIDTH / 2, target[0] + _BOX_WIDTH / 2
    # One that passes rows of boxes swings out, so that it is not taken for the arrows between those.
    swing = 0 if bottom - top == _GAP else _BOX_WIDTH
    pulls = f"{start + swing:g},{top + _GAP / 2:g} {end + swing:g},{bottom - _GAP:g}"
    head = "v8 m-4,-6 l4,6 l4,-6"
    return tag("path", d=f"M{start:g},{top:g} C{pulls} {end:g},{bottom - 8:g} {head}", class_="arrow")


def _box(name: str, map_: MapStatus | None, corner: Point) -> Markup:
    x, y = corner
    words = map_.in_words() if map_ else "no jobs"
    style = "box waiting" if map_ and map_.waits_for else "box"
    return tag(
        "g",
        tag("title", f"{name}: {words}"),
        tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5, class_=style),
        tag("text", cut_short(name, 24), x=x + _PADDING, y=y + 19, class_="name"),
        tag("text", cut_short(words, 33), x=x + _PADDING, y=y + 35),
        *_bar(map_.counts if map_ else {}, x + _PADDING, y + 43),
    )


def _bar(counts: dict[str, int], x: float, y: float) -> Iterator[Markup]:
    if total := counts.get("total"):
        done, failed = counts["done"], counts["failed"]
        for colour, count in (("idle", total), ("bad", failed and done + failed), ("good", done)):
            if count:
                yield tag("rect", x=x, y=y, width=(_BOX_WIDTH - 2 * _PADDING) * count / total, height=6, class_=colour)

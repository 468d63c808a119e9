"""Cutting jobs into chunks. A chunk has jobs of one map only."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

from registry.base.config import Config
from registry.dispatch.submit.limits import check_waiting
from registry.dispatch.submit.request import MAX_CHUNKS, Request
from registry.store.format import layout
from registry.store.format.ids import IdSet
from registry.store.format.maps import Map
from registry.store.format.submissions import MapPlan
from registry.store.snapshot import Snapshot
from registry.store.storage.files import Files
from registry.worker.const_tables import with_tables
from registry.worker.job import runnable

if TYPE_CHECKING:
    import pyarrow as pa

_SHORTEST_CHUNK = 0.005  # seconds; about what it costs to claim and seal one
_RECENT_FILES = 16


def plan(
    files: Files, config: Config, snapshot: Snapshot, jobs: IdSet, request: Request, home: tuple[Files, str]
) -> list[MapPlan]:
    """`home` is where a plan by cost is written: some files, and the submission's id."""
    maps = [(map_, own) for map_ in snapshot.state.maps.values() if (own := map_.jobs & jobs)]
    for map_, _ in maps:
        check_options(map_, request)
    sizes = [len(own) for _, own in maps]
    costs = [_costs(files, config, snapshot, own, request.cost) for _, own in maps] if request.cost else []
    if request.chunk_size:
        counts = [request.chunks_for(size) for size in sizes]
    else:
        chunks = request.chunks_for(len(jobs))
        if request.pool and not request.chunks:
            chunks = min(chunks, sum(_chunks_worth_claiming(snapshot, map_, len(own)) for map_, own in maps))
        counts = _apportion(chunks, [total for _, _, total in costs] or sizes, sizes)
    if sum(counts) > MAX_CHUNKS:
        raise ValueError(
            f"That makes {sum(counts):,} chunks, and a submission can have {MAX_CHUNKS:,}. Use larger ones."
        )
    map_plans = [
        MapPlan(
            map_.number,
            with_tables(runnable(files, map_), snapshot.state.stages.get(map_.name)),
            own,
            count,
            request.chunk_size or 0,
        )
        for (map_, own), count in zip(maps, counts, strict=True)
    ]
    if not costs:
        return map_plans
    dearest_first = sorted(zip(map_plans, costs, strict=True), key=lambda pair: -pair[1][1][0].as_py())
    return [_by_cost(*home, map_plan, ids, each) for map_plan, (ids, each, _) in dearest_first]


def check_options(map_: Map, request: Request) -> None:
    check_waiting(map_, request.options)
    if request.options.run_once and map_.versions[map_.version].batch:
        raise ValueError(
            f"run_once can't go with batch= (map {map_.name!r}): a batch that fails is called again in halves. "
            "Map it without batch, or submit it without run_once."
        )


def _chunks_worth_claiming(snapshot: Snapshot, map_: Map, jobs: int) -> int:
    """For warm workers, chunks can be most of a round's cost. If calls turn slower than the last, chunks are split."""
    latest = snapshot.state.result_files[-_RECENT_FILES:]
    recent = [result_file for result_file in latest if result_file.map == map_.number and result_file.rows]
    if not recent:
        return jobs
    seconds_each = sum(each.seconds for each in recent) / sum(each.rows for each in recent)
    return min(jobs, 1 + int(jobs * seconds_each / _SHORTEST_CHUNK))


def _apportion(chunks: int, weights: Sequence[float], sizes: Sequence[int]) -> list[int]:
    """One chunk for each map, and each further one to the map whose chunks are heaviest."""
    if len(sizes) == 1 or chunks > MAX_CHUNKS:
        return [chunks] + [1] * (len(sizes) - 1)
    counts = [1] * len(sizes)
    heaviest = [(-float(weight), slot) for slot, weight in enumerate(weights) if sizes[slot] > 1]
    heapq.heapify(heaviest)
    for _ in range(chunks - len(sizes)):
        slot = heapq.heappop(heaviest)[1]
        counts[slot] += 1
        if counts[slot] < sizes[slot]:
            heapq.heappush(heaviest, (-weights[slot] / counts[slot], slot))
    return counts


def _costs(
    files: Files, config: Config, snapshot: Snapshot, jobs: IdSet, cost: str
) -> "tuple[pa.Array, pa.Array, float]":
    """Ids and their costs, dearest first, and the total."""
    import pyarrow.compute as pc

    from registry.query.reduce import costs
    from registry.query.session import Session
    from registry.query.tables.views import Views
    from registry.values.arrays import whole

    with Session(files, config) as session:
        table = costs(session, Views(session, snapshot, jobs), cost)
    for row in (0, len(table) - 1):
        job_id, value = (column[row].as_py() for column in table.columns)
        if value is None or not 0 <= value < math.inf:
            raise ValueError(f"cost={cost!r} must be a finite number, zero or more, but for job {job_id} it is {value}")
    return whole(table["job_id"]), whole(table["job_cost"]), pc.sum(table["job_cost"]).as_py()


def _by_cost(files: Files, submission: str, map_plan: MapPlan, ids: "pa.Array", costs: "pa.Array") -> MapPlan:
    """The dearest jobs go one by one to the lightest chunk. The many cheap ones then level the chunks, in slices."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from registry.store.arguments import write_id_list
    from registry.values import arrays

    if not costs[0].as_py():
        return map_plan
    dear = min(len(ids), 8 * map_plan.chunks)
    loads = [(0.0, 0, chunk) for chunk in range(map_plan.chunks)]
    members: list[list[int]] = [[] for _ in loads]
    for job_id, cost in zip(ids[:dear].to_pylist(), costs[:dear].to_pylist(), strict=True):
        load, count, chunk = loads[0]
        heapq.heapreplace(loads, (load + cost, count + 1, chunk))
        members[chunk].append(job_id)
    sums = arrays.view(pc.cumulative_sum(costs[dear:]), "d")
    loads.sort()
    total = sum(load for load, _, _ in loads) + (sums[-1] if len(sums) else 0)
    parts, start = {}, 0
    for position in range(len(loads) - 1, -1, -1):  # the heaviest first: what it has too much, the others share
        load, _, chunk = loads[position]
        before = sums[start - 1] if start else 0
        wanted = before + total / (position + 1) - load
        stop = bisect_left(sums, wanted, start) if position else len(sums)
        if stop < len(sums) and sums[stop] - wanted <= wanted - (sums[stop - 1] if stop > start else before):
            stop += 1
        parts[chunk] = pa.concat_arrays([arrays.integers(members[chunk]), ids[dear + start : dear + stop]])
        total, start = total - load - (sums[stop - 1] - before if stop > start else 0), stop
    ordered = [parts[chunk] for chunk in range(map_plan.chunks)]
    file = write_id_list(files, layout.new_run_file(submission, "plan", "parquet"), pa.concat_arrays(ordered))
    return replace(map_plan, size=0, bounds=tuple(accumulate(map(len, ordered), initial=0)), file=file)

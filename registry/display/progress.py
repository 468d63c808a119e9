"""Progress on stderr: quiet unless someone is watching."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from registry.base.units import show_count
from registry.dispatch.watch.watching import Observation
from registry.display.status import unknown_stages
from registry.reading.failures import causes
from registry.reading.warnings import warn_of_changed_consts
from registry.store.format.ids import IdSet
from registry.store.snapshot import Snapshot
from registry.store.stage_states import StageState, jobs_read, stale_jobs, with_above
from registry.store.storage.files import Files

_REMARK_AFTER = 30  # seconds; a short time in the queue is no news
_SHAPE = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} jobs [{elapsed}<{remaining}{postfix}]"
_OPEN_ENDED_SHAPE = "  ?%|{bar}| {n:,}/{total:,}+ jobs [{elapsed}{postfix}]"  # stages will add jobs


def is_watched(progress: bool | None = None) -> bool:
    if progress is not None:
        return progress
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


def _bar(**options: Any) -> Any:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread of its own
    return tqdm(file=sys.stderr, dynamic_ncols=True, **options)


@contextmanager
def job_progress(
    files: Files, jobs: IdSet | None, progress: bool | None, stages: Sequence[str] = ()
) -> Iterator[Callable[[Observation], None]]:
    """What a wait says of these jobs and stages, or of all if `jobs` is None. Call what it gives with each look."""
    bar = _JobBar(files)

    def show(observation: Observation) -> None:
        snapshot = observation.snapshot
        names = list(snapshot.state.stages) if jobs is None else stages
        wanted = _jobs_waited_for(snapshot, jobs, names)
        warn_of_changed_consts(files.url, snapshot, wanted)
        if is_watched(progress):
            bar.show(observation, wanted, unknown_stages(snapshot, names))

    try:
        yield show
    finally:
        bar.close()


def _jobs_waited_for(snapshot: Snapshot, jobs: IdSet | None, stages: Sequence[str]) -> IdSet:
    """A stage's are its own and those above it."""
    state = snapshot.state
    sets = [snapshot.jobs if jobs is None else jobs & snapshot.jobs]
    for name in with_above(state, stages):
        if stage := state.stages.get(name):
            sets += [state.map_named(name).jobs, *(jobs_read(state, query) for query in stage.recipe.queries)]
    return IdSet.union(sets) - stale_jobs(snapshot) if stages else sets[0]


class _JobBar:
    """A bar that counts finished jobs, and above it the first failure and what keeps workers from running."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._bar: Any = None
        self._began = time.monotonic()
        self._told: set[str] = set()

    def show(self, observation: Observation, jobs: IdSet, unknown: list[StageState]) -> None:
        snapshot = observation.snapshot
        failed = snapshot.failed & jobs
        finished = len(snapshot.done & jobs) + len(failed)
        total = max(1, len(jobs - snapshot.new - snapshot.cancelled))  # only what this wait can see finish
        shape = _OPEN_ENDED_SHAPE if unknown else _SHAPE
        if self._bar is None:
            if not snapshot.pending & jobs and not any(stage.goes_on for stage in unknown):
                return
            self._bar = _bar(total=total, initial=finished, bar_format=shape, smoothing=0, mininterval=0, miniters=0)
        if failed and "failure" not in self._told:
            (cause,) = causes(self._files, snapshot, IdSet.of([failed.start]), 1)
            self._tell("failure", f"Job {cause.job_id} ({cause.arguments}) failed: {cause.error}")
        if time.monotonic() - self._began > _REMARK_AFTER:
            for line in observation.remarks:
                self._tell(line.partition(": ")[2], line)
        for stage in unknown:
            self._tell(f"{stage.name} {stage.goes_on}", str(stage))
        facts = []
        if failed:
            facts.append(f"{len(failed):,} failed")
        if unknown:
            facts.append(f"{show_count(len(unknown), 'stage')} waiting")
        self._bar.total, self._bar.bar_format = total, shape
        self._bar.set_postfix_str(", ".join(facts), refresh=False)
        self._bar.update(finished - self._bar.n)

    def _tell(self, topic: str, line: str) -> None:
        """Once for each topic."""
        if topic not in self._told:
            self._told.add(topic)
            self._bar.write("".join(c if c.isprintable() else " " for c in line[:400]), file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def byte_progress(verb: str, total: int) -> Iterator[Callable[[int], object]]:
    if not total or not is_watched():
        yield lambda count: None
        return
    with _bar(desc=verb, total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:
        yield bar.update

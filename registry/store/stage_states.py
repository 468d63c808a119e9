"""Whether each stage's rows are known, and if not, what it waits for. It reads no file."""

import hashlib
from collections.abc import Iterable, Iterator
from enum import Enum

from registry.base.immutable import immutable
from registry.base.units import show_count
from registry.store.format.documents import to_json
from registry.store.format.ids import IdSet
from registry.store.format.stages import Stage, StoredQuery
from registry.store.format.state import State
from registry.store.snapshot import Snapshot


class Phase(Enum):
    KNOWN = "its rows are those that its queries give"
    IDLE = "it is new or stale, and has not been submitted since"
    WAITING = "something above it is still to run"
    READY = "whoever watches next will take its rows"
    BLOCKED = "it can't go on until someone mends the cause"


@immutable
class StageState:
    name: str
    above: tuple[str, ...]
    phase: Phase
    reason: str = ""  # follows the stage's name in a sentence, as in "waits for 3 jobs of 'fit'"
    read: str = ""  # a digest of what its queries would read, once that is settled

    @property
    def is_known(self) -> bool:
        return self.phase is Phase.KNOWN

    @property
    def goes_on(self) -> bool:
        """Whether its rows will come with no help from a person."""
        return self.phase in (Phase.WAITING, Phase.READY)

    def __str__(self) -> str:
        return f"Stage {self.name!r} {self.reason}"


def stage_states(snapshot: Snapshot) -> dict[str, StageState]:
    """By name, each after those above it."""
    found: dict[str, StageState] = {}
    for name in with_above(snapshot.state, snapshot.state.stages):
        if stage := snapshot.state.stages.get(name):
            found[name] = _state_of(snapshot, name, stage, found)
    return found


def stale_jobs(snapshot: Snapshot) -> IdSet:
    """The jobs of stages whose rows are not known. They are in no count and no answer."""
    unknown = (name for name, each in stage_states(snapshot).items() if not each.is_known)
    return IdSet.union(snapshot.state.map_named(name).jobs for name in unknown)


def with_above(state: State, names: Iterable[str]) -> list[str]:
    """These maps and all that they read, however indirectly, each after those above it."""
    ordered: dict[str, None] = {}

    def visit(name: str) -> None:
        if name not in ordered:
            if name in state.stages:
                for each in state.stages[name].recipe.above:
                    visit(each)
            ordered[name] = None

    for name in names:
        visit(name)
    return list(ordered)


def results_of(state: State, query: StoredQuery) -> IdSet:
    whole = (map_.jobs for name in query.stages if (map_ := state.find_map(name)))
    return IdSet.union([query.jobs & state.jobs, *whole])


def jobs_read(state: State, query: StoredQuery) -> IdSet:
    only = {each.map: each.jobs for each in query.named_rows}
    named = (map_.jobs & only.get(name, map_.jobs) for name in query.tables if (map_ := state.find_map(name)))
    return IdSet.union([results_of(state, query), *named])


def _state_of(snapshot: Snapshot, name: str, stage: Stage, earlier: dict[str, StageState]) -> StageState:
    state, recipe, deferred = snapshot.state, stage.recipe, stage.deferred

    def found(phase: Phase, reason: str, read: str = "") -> StageState:
        if not deferred and phase is not Phase.KNOWN:
            why = "is stale, since its query or what that reads has changed" if stage.taken else "is not submitted"
            return StageState(name, recipe.above, Phase.IDLE, f"{why}. Call submit() to take its rows.", read)
        return StageState(name, recipe.above, phase, reason, read)

    if recipe.rename:
        return StageState(name, recipe.above, Phase.IDLE, f"is stale, since {recipe.rename}. Run its `map` call again.")
    if gone := next(_gone(state, recipe.queries), None):
        reason = f"is blocked: map {gone!r}, which it reads, was removed. Run both `map` calls again."
        return StageState(name, recipe.above, Phase.BLOCKED, reason)
    unknown = [earlier[each] for each in recipe.above if each in earlier and not earlier[each].is_known]
    if stuck := [each.name for each in unknown if not each.goes_on]:
        return found(Phase.BLOCKED, f"is blocked by stage {stuck[0]!r}.")
    if unknown:
        return found(Phase.WAITING, f"waits for stage {', '.join(repr(each.name) for each in unknown)}.")
    reads = [(query, jobs_read(state, query)) for query in recipe.queries]
    if pending := IdSet.union(jobs for _, jobs in reads) & snapshot.pending:
        return found(Phase.WAITING, f"waits for {_by_map(state, pending)}.")
    if unsent := [each for each in recipe.above if each in state.stages and state.stages[each].deferred]:
        return found(Phase.WAITING, f"waits for the jobs of stage {unsent[0]!r} to be submitted.")
    if missing := IdSet.union(jobs for query, jobs in reads if not query.partial) - snapshot.done:
        kind = next(each for each in ("failed", "lost", "cancelled", "new") if missing.start in snapshot.in_state(each))
        return found(
            Phase.BLOCKED,
            f"is blocked by {_by_map(state, missing)}, not done: job {missing.start} is {kind}. "
            "Mend that and submit again, or go on without them by select(partial=True).",
        )
    read = _digest(snapshot, recipe.digest, [jobs & snapshot.done for _, jobs in reads])
    if deferred and deferred.error and deferred.error_read == read:
        return found(Phase.BLOCKED, f"is blocked: {deferred.error}", read)
    if stage.taken and stage.taken.read == read:
        return found(Phase.KNOWN, "", read)
    return found(Phase.READY, "is ready: the next wait or submit takes its rows.", read)


def _gone(state: State, queries: Iterable[StoredQuery]) -> Iterator[str]:
    for query in queries:
        yield from (name for name in query.above if not state.find_map(name))
        if query.jobs and not query.jobs & state.all_jobs:
            yield from query.maps  # a map of that name may have been made anew, with other jobs


def _by_map(state: State, jobs: IdSet) -> str:
    counts = ((map_.name, len(map_.jobs & jobs)) for map_ in state.maps.values())
    return " and ".join(f"{show_count(count, 'job')} of {name!r}" for name, count in counts if count)


def _digest(snapshot: Snapshot, recipe: str, done: list[IdSet]) -> str:
    """A done job's result changes only with its epoch. So no value need be read, and `sync` changes nothing."""
    everything = IdSet.union(done)
    epochs = sorted((note.commit, jobs) for note in snapshot.state.resets if (jobs := note.jobs & everything))
    return hashlib.sha256(to_json([recipe, done, epochs])).hexdigest()[:32]

"""The commits that define a stage, defer its submit, and give it its rows."""

from dataclasses import dataclass, field, replace

from registry.store.commits import CancelCommit, Commit, MapCommit
from registry.store.ids import NO_IDS, IdSet
from registry.store.stages import DeferredSubmit, Recipe, Stage, Taken
from registry.store.state import State


@dataclass(frozen=True)
class StageCommit(MapCommit):
    """Makes a map a stage, or gives a stage new code or a new recipe."""

    kind = "stage"
    recipe: Recipe = field(kw_only=True)

    def apply(self, state: State) -> State:
        stage = state.stages.get(self.name)
        stage = replace(stage, recipe=self.recipe) if stage else Stage(self.recipe)
        return replace(super().apply(state), stages=state.stages | {self.name: stage})


@dataclass(frozen=True)
class RowsCommit(MapCommit):
    """These are a stage's rows from now on. Its other jobs are set aside, and those of `stopped` are cancelled."""

    kind = "rows"
    taken: Taken = field(kw_only=True)
    stopped: IdSet = NO_IDS

    def apply(self, state: State) -> State:
        state = super().apply(state)
        if self.stopped:
            state = CancelCommit(self.stopped, "its stage no longer had its row").apply(state)
        map_, jobs = state.maps[self.map], self.taken.rows.jobs
        state = state.with_map(replace(map_, arguments=self.arguments, jobs=jobs, aside=map_.all_jobs - jobs))
        return replace(state, stages=state.stages | {self.name: replace(state.stages[self.name], taken=self.taken)})


@dataclass(frozen=True)
class DeferCommit(Commit):
    """Keeps a submit for these stages until their rows are known; or, with none, drops theirs."""

    kind = "hold"
    stages: tuple[str, ...]
    deferred: DeferredSubmit | None = field(default=None, metadata={"key": "held"})

    def apply(self, state: State) -> State:
        return state.deferring(self.stages, self.deferred)

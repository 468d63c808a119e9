"""The log grows with the number of commits, and what is kept from one to the next stays right."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import Registry
from registry.store.format.commits import CancelCommit, CloseCommit, ResetCommit, SyncCommit
from registry.store.format.documents import build, document, parse_document
from registry.store.format.ids import IdSet
from registry.store.format.notes import Note, noted, union_of
from registry.store.format.result_files import ResultFile
from registry.store.format.state import State


def result_file(done, failed=()):
    ref = {"path": "results/0/none.parquet", "size": 0, "crc32": 0}
    return ResultFile(0, "", "", ref, done=IdSet.of(done), failed=IdSet.of(failed))


def scattered(number):
    return random.Random(number).sample(range(50_000), 100)


WRITES = {
    "resets": lambda reg, number: reg._subset(IdSet.of(scattered(number))).reset(),
    "maps": lambda reg, number: reg.map(abs, range(3), name=f"map{number}"),
    "results": lambda reg, number: reg._store.log.commit(
        lambda _: CloseCommit("", (result_file(scattered(number)),), ())
    ),
}


@pytest.mark.parametrize("kind", WRITES)
@pytest.mark.damages
def test_ten_times_the_commits_take_about_ten_times_the_bytes(reg, kind):
    reg.map(abs, range(50_000))
    sizes, drivers = [], [reg, Registry("reg")]  # neither may write a checkpoint that the other has made needless
    for number in range(300):
        WRITES[kind](drivers[number % 2], number)
        if number + 1 in (30, 300):
            sizes.append(sum(path.stat().st_size for path in Path("reg/log").iterdir()))
    assert sizes[1] < 15 * sizes[0]
    assert len(list(Path("reg/log").glob("*checkpoint*"))) >= 3
    assert Registry("reg")._store.log.read().compacted() == reg._store.log.read().compacted()


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["done", "failed", "lost", "cancel", "reset", "load"]),
            st.sets(st.integers(0, 9), min_size=1),
        )
    )
)
def test_the_unions_and_epochs_that_a_state_keeps_are_those_of_its_records(steps):
    state, epochs = State(), {}
    for kind, ids in steps:
        jobs = IdSet.of(ids)
        if kind == "load":
            state = build(State, parse_document(document(state.compacted()), ""))
            continue
        commits = {
            "done": SyncCommit((result_file(ids),)),
            "failed": CloseCommit("", (result_file((), ids),), ()),
            "lost": CloseCommit("", (), (Note(jobs),)),
            "cancel": CancelCommit(jobs),
            "reset": ResetCommit(jobs),
        }
        state = commits[kind].after(state)
        for field in ("done", "failed"):
            assert union_of(state.result_files, field) == union_of(list(state.result_files), field)
        for notes in (state.cancelled, state.lost):
            assert noted(notes) == noted(list(notes))
        if kind == "reset":
            epochs |= dict.fromkeys(ids, state.number)
            assert not jobs & IdSet.union(each.jobs for each in (*state.result_files, *state.cancelled, *state.lost))
        assert sorted((job, note.commit) for note in state.resets for job in note.jobs) == sorted(epochs.items())
        assert [state.epoch(job) for job in range(10)] == [epochs.get(job, 0) for job in range(10)]

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from registry.store.format.ids import IdSet

near_edges = st.builds(lambda block, offset: max(0, block * 65536 + offset), st.integers(0, 3), st.integers(-70, 70))
sets = st.lists(st.builds(range, near_edges, near_edges, st.sampled_from([1, 1, 2, 977])), max_size=3).map(
    lambda ranges: set().union(*ranges)
)


@settings(max_examples=25)
@given(sets, sets, st.integers(0, 200_000), st.integers(0, 200_000))
def test_it_behaves_as_a_set_of_integers(left, right, start, stop):
    a, b, ordered = IdSet.of(left), IdSet.of(right), sorted(left)
    for ids, expected in ((a | b, left | right), (a & b, left & right), (a - b, left - right)):
        assert (list(ids), len(ids), bool(ids)) == (sorted(expected), len(expected), bool(expected))
    assert list(a.slice(start, stop)) == ordered[start:stop]
    assert a.at(range(0, len(left), 1001)) == ordered[::1001]
    assert a.to_arrow().to_pylist() == ordered
    assert IdSet.from_arrow(a.to_arrow()[::-1]) == IdSet.from_json(json.loads(json.dumps(a.to_json()))) == a


@settings(max_examples=60)
@given(near_edges, near_edges, near_edges, near_edges)
def test_spans_give_what_the_same_ids_give_one_by_one(a, b, c, d):
    left, right = IdSet.span(a, b), IdSet.span(c, d)
    in_left, in_right = set(range(a, b)), set(range(c, d))
    for ids, expected in ((left & right, in_left & in_right), (left - right, in_left - in_right)):
        assert (ids, len(ids), list(ids)) == (IdSet.of(expected), len(expected), sorted(expected))

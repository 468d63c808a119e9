"""A fault at every storage operation in turn, from `map` to the end of a run."""

import pytest
from faults.kit import sweep

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("mode", ["error", "death", "done"])
@pytest.mark.parametrize("phase", ["map", "submit", "work", "wait"])
def test_the_run_can_be_finished_with_the_exact_answer(phase, mode):
    assert sweep(phase, mode) >= 5


def test_run_once_repeats_no_call_and_gives_up_at_most_one():
    assert sweep("work-once", "death") >= 5

"""A kill at every storage operation in turn leaves a whole registry, and the command can be run again."""

import pytest
from faults.kit import sweep

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("phase", ["sync", "clean", "repair", "first-copy", "later-copy", "merge"])
def test_maintenance_can_be_cut_short_anywhere(phase):
    assert sweep(phase, "death") >= 5


def test_setting_aside_bringing_back_adding_an_argument_and_renaming_can_too():
    assert sweep("edit", "death") >= 10

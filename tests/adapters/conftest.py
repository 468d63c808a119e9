import pytest

from registry.executor import repeats


@pytest.fixture
def new_run():
    """Call it to have executors count equal calls from 0 again, as in another run of the program."""
    return repeats._counts.clear

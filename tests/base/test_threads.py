import threading

import pytest

from registry.base.threads import map_in_threads


def test_items_are_done_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)
    assert map_in_threads(lambda x: (together.wait(), x)[1], range(6), 3) == list(range(6))


def test_an_error_rises_and_no_more_items_are_begun():
    begun = []
    with pytest.raises(IndexError):
        map_in_threads(lambda x: begun.append(x) or "a"[x], range(5), 1)
    assert begun == [0, 1]

"""How long a stamp of another host has stayed the same."""

from types import SimpleNamespace

import pytest

from registry.base import clocks


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e6)
    monkeypatch.setattr(clocks, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now - 1e5))
    return clock


@pytest.mark.parametrize("skew", [-1200, 0, 1200])
def test_a_wrong_clock_changes_no_silence(clock, skew):
    silences = clocks.Silences()

    def read(stamp):
        return silences.seconds("worker", stamp + skew, is_trusted=False, patience=90)

    for _ in range(5):
        clock.now += 30
        assert read(last := clock.now) == 0
    clock.now += 100
    assert read(last) == 100


def test_a_stamp_that_no_wrong_clock_explains_is_old_at_first_sight(clock):
    assert clocks.Silences().seconds("worker", clock.now - 3600, is_trusted=False, patience=90) > 90


def test_after_an_outage_a_silence_begins_anew(clock):
    silences, stamp = clocks.Silences(), clock.now
    began = clocks.time.monotonic()
    clock.now += 100
    silences.note_operation(began)
    clock.now += 5
    assert silences.seconds("worker", stamp, is_trusted=True, patience=90) == 5
    assert silences.seconds("worker", stamp, is_trusted=True, patience=900) == 105

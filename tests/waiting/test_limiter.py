"""The limiter on a simulated clock, with members whose own clocks disagree."""

import heapq
import itertools

import pytest

from registry.store.format.submissions import Limits
from registry.worker.limits.limiter import Limiter


def simulate(limits, members, seconds, *, service_rate=None, killed_at=None, cost=0.25, concurrency=50):
    """Calls take 0.3 s. Half of the members die at `killed_at`. Returns how many got through, and were refused."""
    accounts, flying, numbers = {}, [], itertools.count()
    through = refused = 0
    tokens = service_rate or 0

    def update(decide):
        accounts.update(decide(dict(accounts)))
        return dict(accounts)

    limiters = [Limiter(limits, str(n), update, concurrency, 600.0 * n) for n in range(members)]
    busy = [0] * members
    for now in (tick / 200 for tick in range(200 * seconds)):
        alive = members // 2 if killed_at and now > killed_at else members
        tokens = min(service_rate, tokens + service_rate / 200) if service_rate else 1
        while flying and flying[0][0] <= now:
            _, call, n, began, is_through = heapq.heappop(flying)
            busy[n] -= 1
            limiters[n].end(
                call, began, {"dollars": cost} if is_through else {}, got_through=is_through, is_done=is_through
            )
            if not is_through:
                limiters[n].refused(began, now + 600 * n, 1)
        for n, limiter in enumerate(limiters[:alive]):
            own = now + 600 * n
            limiter.keep_up(own)
            while busy[n] < concurrency and limiter.next_begin(own) <= own:
                limiter.begin(call := next(numbers), own)
                is_through = tokens >= 1
                tokens -= is_through and bool(service_rate)
                through, refused, busy[n] = through + is_through, refused + (not is_through), busy[n] + 1
                heapq.heappush(flying, (now + (0.3 if is_through else 0.02), call, n, own, is_through))
    return through, refused


@pytest.mark.parametrize(("members", "killed_at"), [(1, None), (4, None), (4, 20)])
def test_a_stated_rate_is_used_and_not_passed(members, killed_at):
    through, refused = simulate(Limits("", {"calls": 50}), members, 60, service_rate=50, killed_at=killed_at)
    assert (0.95 * 3000 <= through <= 3010, refused) == (True, 0), through


def test_a_rate_of_what_calls_report():
    assert 0.95 * 1200 <= simulate(Limits("", {"dollars": 10}), 2, 30)[0] <= 1210


@pytest.mark.parametrize(("members", "rate"), [(1, 5), (1, 50), (3, 50)])
def test_a_limit_that_is_not_stated_is_found(members, rate):
    through, refused = simulate(Limits(""), members, 120, service_rate=rate, concurrency=4 * rate // members)
    assert through >= 0.75 * 120 * rate and refused <= 0.1 * through, (through, refused)


@pytest.mark.parametrize("killed_at", [None, 0.1, 0.5])
def test_a_total_is_never_passed(killed_at):
    through, _ = simulate(Limits("", totals={"dollars": 50}), 3, 20, killed_at=killed_at, concurrency=8)
    assert 180 <= through <= 200

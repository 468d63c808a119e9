"""How fast one process may begin calls. It reads no file and no clock: each method is told the time."""

import math
from collections import deque
from collections.abc import Mapping

CALLS = "calls"

_CATCH_UP = 0.1  # seconds of a rate that may be made up for at once, after a late turn
_CUT = 0.9
_SETTLED = 3.0  # seconds without a refusal, after which a pace was nearly right
_LONGEST_WAIT = 60.0


def backoff(count: int) -> float:
    """Before the next try, after this many in a row."""
    return float(min(_LONGEST_WAIT, 0.5 * 2 ** min(count - 1, 10)))


class Pace:
    """`rates` are for each second, of which this process has its `share`."""

    def __init__(self, rates: Mapping[str, float], now: float) -> None:
        self._rates, self.share = rates, 1.0
        self._free_at = dict.fromkeys(rates, now)
        self.paused_until = -math.inf
        # With no rate for calls, it finds one between the service's refusals.
        self._found, self._found_at = math.inf, -math.inf
        self._last_begin = -math.inf
        self._refused_at: float | None = None  # the start of the last pause
        self._refused_before: float | None = None  # and of the one before
        self._was_settled = False
        self._through: deque[float] = deque(maxlen=100_000)  # when the calls began that were not refused
        self._first_begin: float | None = None
        self._is_due = False  # a new estimate, once the pause is over and the answers are in

    def next_begin(self, now: float) -> float:
        if self._is_due and now >= self.paused_until:
            self._estimate(now)
        return max([self.paused_until, self._last_begin + 1 / self._rate_found(now), *self._free_at.values()])

    def begin(self, now: float, costs: Mapping[str, float]) -> None:
        """`costs` are what the call is expected to spend."""
        if self._first_begin is None:
            self._first_begin = now
        self._last_begin = max(self._last_begin + 1 / self._rate_found(now), now - _CATCH_UP / 2)
        for name in self._rates:
            self._free_at[name] = max(self._free_at[name], now - _CATCH_UP, self.paused_until)
        self.correct(costs)

    def correct(self, extra: Mapping[str, float]) -> None:
        for name, rate in self._rates.items():
            self._free_at[name] += extra.get(name, 0) / (rate * self.share)

    def got_through(self, began: float) -> None:
        self._through.append(began)

    def refused(self, began: float, now: float, seconds: float) -> bool:
        """Whether this starts a pause. A call that began before the last one ended tells nothing new."""
        if began < self.paused_until:
            return False
        self._refused_before, self._refused_at = self._refused_at, now
        self._was_settled = now - self.paused_until >= _SETTLED and self._found < math.inf
        self._found, self._is_due = self._rate_found(now), CALLS not in self._rates
        self.pause(now, seconds)
        return True

    def pause(self, now: float, seconds: float) -> None:
        self.paused_until = max(self.paused_until, now + seconds)
        self._found, self._found_at = self._rate_found(now), self.paused_until

    def _estimate(self, now: float) -> None:
        assert self._refused_at is not None and self._first_begin is not None
        self._is_due = False
        if self._was_settled:
            self._found *= _CUT
            return
        # Between two refusals, the service has let through what it allows. Before the first, it may allow a burst.
        if self._refused_before is None:
            since = max(self._first_begin, self._refused_at - 10)
            until = now if self._refused_at - since < _SETTLED else self._refused_at
        else:
            since, until = self._refused_before, self._refused_at
        if count := sum(began >= since for began in self._through):
            self._found = _CUT * min(self._found, count / max(until - since, 0.01))
        else:  # the service is down, which says nothing of its limit
            self._found = max(self._found / 2, min(self._found, 1.0)) if self._found < math.inf else 1.0

    def _rate_found(self, now: float) -> float:
        """It grows slowly while it is near the limit, and fast if there proves to be none."""
        seconds = max(0.0, now - self._found_at) if self._found < math.inf else 0
        return self._found * (1 + seconds / 100 + (seconds / 25) ** 4)

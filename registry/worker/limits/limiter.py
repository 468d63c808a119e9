"""Whether this process may begin a call now, under the limits that all the workers of a submit share.

The members that have work divide each rate evenly. Of a total, a member reserves what its next calls should cost.
It reads no clock: each method is told the time.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from registry.store.format.submissions import Limits
from registry.worker.limits.ledger import Account
from registry.worker.limits.pace import CALLS, Pace

Accounts = dict[str, Account]
Update = Callable[[Callable[[Accounts], Accounts]], Accounts]

_SILENT_TURNS = 6  # after which a member's share goes to the others
_MOST_UNREPORTED = 20  # calls that may end without reporting a name which `limits` has
_ROUNDING = 1e-9


class Limiter:
    def __init__(self, limits: Limits, member: str, update: Update, concurrency: int, now: float) -> None:
        self._limits, self._member, self._update, self._concurrency = limits, member, update, concurrency
        self._names = [*limits.rates, *limits.totals]
        self._pace = Pace(limits.rates, now)
        self._own, self._others = Account(), Accounts()
        self._spent, self._paying = defaultdict[str, float](float), Counter[str]()
        self._expected: dict[object, dict[str, float]] = {}  # by call in flight
        self._committed = defaultdict[str, float](float)  # the sum of those
        self._heard: dict[str, tuple[int, float]] = {}  # each member's count of turns, and since when we know it
        self._next_turn = self._last_turn = -math.inf
        self._members, self._succeeded = 1, 0
        self._pauses, self._pause_seconds = 0, 0.0
        self.stop_reason = ""  # why no further call will ever begin

    def next_begin(self, now: float) -> float:
        """When to ask again, if that is later than now."""
        if now >= self._next_turn:
            self._take_turn(now, is_active=True)
        if not self._has_allowance():
            self._next_turn = min(self._next_turn, self._last_turn + self._interval / 5)
            return max(self._next_turn, now + 0.001)
        return self._pace.next_begin(now)

    def keep_up(self, now: float) -> None:
        """While no call is waiting to begin."""
        if now >= self._next_turn:
            self._take_turn(now, is_active=True)

    def begin(self, call: object, now: float) -> None:
        self._expected[call] = costs = {name: self._cost(name) or 0.0 for name in self._names}
        for name, cost in costs.items():
            self._committed[name] += cost
        self._pace.begin(now, costs)

    def is_in_flight(self, call: object) -> bool:
        return call in self._expected

    def end(self, call: object, began: float, spent: Mapping[str, float], *, got_through: bool, is_done: bool) -> None:
        expected, spent = self._expected.pop(call), {**spent, CALLS: 1}
        for name, cost in expected.items():
            self._committed[name] -= cost
        self._pace.correct({name: spent.get(name, 0) - cost for name, cost in expected.items()})
        for name, amount in spent.items():
            self._spent[name] += amount
        self._paying.update(spent.keys())
        if is_done:
            self._succeeded += 1
        if got_through:
            self._pace.got_through(began)
        if self._succeeded >= _MOST_UNREPORTED and (unknown := self._unknown_cost()):
            reported = ", ".join(sorted(self._paying.keys() - {CALLS})) or "nothing"
            self.stop_reason = (
                f"limits names {unknown!r}, but {self._succeeded} calls have reported only {reported}. "
                f"Call current_job().spend({unknown}=...) in the function, or mend the name"
            )

    def refused(self, began: float, now: float, seconds: float) -> bool:
        """The service has throttled a call. Returns whether that starts a pause, for all members."""
        if is_new := self._pace.refused(began, now, seconds):
            self._pauses, self._pause_seconds, self._next_turn = self._pauses + 1, seconds, now
        return is_new

    def forget_in_flight(self, now: float) -> None:
        """Calls that it will never see end are taken to have cost what was expected."""
        for call, costs in list(self._expected.items()):
            self.end(call, now, {name: cost for name, cost in costs.items() if cost}, got_through=False, is_done=False)

    def leave(self, now: float) -> None:
        """It has no work for now, so the others get its share."""
        if self._own.is_active:
            self._take_turn(now, is_active=False)
            self._next_turn = now

    @property
    def _interval(self) -> float:
        """Between turns. It grows with the members, so that all together take at most twenty a second."""
        return max(0.25, self._members / 20)

    def _cost(self, name: str) -> float | None:
        """Of a call, going by those that have reported it."""
        if name == CALLS:
            return 1.0
        tries = self._paying[name] + sum(each.paying.get(name, 0) for each in self._others.values())
        return self._all_spent(name) / tries if tries else None

    def _all_spent(self, name: str) -> float:
        return self._spent[name] + sum(each.spent.get(name, 0) for each in self._others.values())

    def _unknown_cost(self) -> str | None:
        return next((name for name in self._names if self._cost(name) is None), None)

    def _has_allowance(self) -> bool:
        if self.stop_reason:
            return False
        if self._unknown_cost() and (self._expected or not self._own.is_probing):
            return False
        own = self._own
        return all(
            self._spent[name] + self._committed[name] + (self._cost(name) or 0)
            <= (own.spent.get(name, 0) + own.reserved.get(name, 0)) * (1 + _ROUNDING)
            for name in self._limits.totals
        )

    def _take_turn(self, now: float, *, is_active: bool) -> None:
        was_active = self._own.is_active
        self._own = self._update(partial(self._decide, now, is_active))[self._member]
        self._pace.share = 1 / self._members
        self._last_turn, self._next_turn = now, now + self._interval
        if is_active and not was_active and self._members > 1 and self._limits.rates:
            # Until the others have made room; and then out of step with them.
            gap = self._members / self._limits.rates.get(CALLS, math.inf)
            self._pace.pause(now, self._interval + gap * zlib.crc32(self._member.encode()) / 2**32)

    def _decide(self, now: float, is_active: bool, accounts: Accounts) -> Accounts:
        others = {name: self._as_heard(name, each, now) for name, each in accounts.items() if name != self._member}
        for name, account in others.items():
            if name in self._others and account.pauses > self._others[name].pauses:
                self._pace.pause(now, account.pause_seconds)
        self._others = others
        active = [each for each in others.values() if each.is_active]
        self._members = len(active) + 1
        own = Account(
            turns=self._own.turns + 1,
            is_active=is_active,
            spent=dict(self._spent),
            paying=dict(self._paying),
            reserved=self._reservations(active) if is_active else {},
            is_probing=is_active and bool(self._unknown_cost()) and not any(each.is_probing for each in active),
            pauses=self._pauses,
            pause_seconds=self._pause_seconds,
        )
        return others | {self._member: own}

    def _as_heard(self, name: str, account: Account, now: float) -> Account:
        """A member that has fallen silent loses its share. It keeps what it had reserved, which it may have spent."""
        turns, since = self._heard.get(name, (-1, now))
        if account.turns != turns:
            self._heard[name] = account.turns, now
        elif account.is_active and now - since > _SILENT_TURNS * self._interval:
            return replace(account, is_active=False)
        return account

    def _reservations(self, active: list[Account]) -> dict[str, float]:
        reserved = {}
        for name, total in self._limits.totals.items():
            committed = max(0.0, self._committed[name]) if self._expected else 0.0
            cost = self._cost(name)
            if not cost:
                reserved[name] = committed
                continue
            free = total - self._all_spent(name) - sum(each.reserved.get(name, 0) for each in self._others.values())
            calls = math.floor((free - committed) / cost + _ROUNDING)
            lately = self._spent[name] - self._own.spent.get(name, 0)
            wanted = max(self._concurrency, math.ceil(2 * lately / cost))
            reserved[name] = committed + cost * max(0, min(wanted, math.ceil(calls / self._members)))
            if calls < 1 and not self._expected and not any(each.reserved.get(name) for each in active):
                self.stop_reason = f"another call would pass the limit of {total:g} {name} for this submit"
        return reserved

"""What this guard's requests have reserved of each budget, and the requests that wait to reserve.

A reservation must fit in what is left of the budget, and in this guard's grant (grants.py).
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from admission.accounts.budget import Budget
from admission.accounts.grants import Claim, Exchange
from admission.accounts.totals import Payer, Spending, Totals

# A request that lacks only a grant may wait this long for it, even if it may not queue at all.
GRANT_SECONDS = 3.0
# A user's grant is given back after this long without a request, or sooner past so many accounts.
IDLE_SECONDS, MOST_ACCOUNTS = 3600.0, 20_000


class _Need(NamedTuple):
    amount: int
    flex: bool
    # By the wall clock. From then on, no smaller request passes it.
    urgent_at: float


@dataclass(eq=False, slots=True)
class _Account:
    """One budget, as this guard uses it."""

    budget: Budget
    grant: float
    spare: float
    reserved: int = 0
    # Since its last claim was made.
    billed: float = 0
    headroom: float = 0
    # By the store's last answer: another guard's requests wait for it, and ours do.
    contested: bool = False
    short: bool = False
    used_at: float = 0
    waiting: OrderedDict[asyncio.Future[int], _Need] = field(default_factory=OrderedDict)
    flex_waiting: OrderedDict[asyncio.Future[int], _Need] = field(default_factory=OrderedDict)

    @property
    def busy(self) -> bool:
        return bool(self.reserved or self.waiting or self.flex_waiting)


def _key(budget: Budget) -> str:
    """A user's name is the caller's own text, so the store gets a hash of it."""
    return blake2b(repr((*budget.payer, budget.bound)).encode(), digest_size=16).hexdigest()


class Reservations:
    def __init__(self, spending: Callable[[Payer], Spending], has_store: bool) -> None:
        self._spending, self._has_store = spending, has_store
        # It is set when the store should be asked before the next regular time.
        self.wants_store = asyncio.Event()
        self._store_is_up, self._guards = True, 1
        # The least recently used comes first.
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        # Those to claim for at the next visit to the store.
        self._changed: set[str] = set()

    @property
    def has_grants(self) -> bool:
        return bool(self._accounts)

    @property
    def awaits_other_guards(self) -> bool:
        return self._guards > 1 and any(self._accounts[key].short for key in self._changed)

    def prepare(self, budgets: Iterable[Budget]) -> None:
        """Have a grant ready for each of these, before any request asks."""
        for budget in budgets:
            self._open(budget)

    def reserved(self, budget: Budget) -> int:
        return account.reserved if (account := self._accounts.get(_key(budget))) else 0

    async def reserve(
        self, budget: Budget, amount: int, flex: bool, patience: float, on_wait: Callable[[], None]
    ) -> int | None:
        """Returns what was reserved, which is at most what is left, or None after `patience`."""
        account, now = self._open(budget), time.time()
        need = _Need(amount, flex, math.inf if flex else now + patience / 2)
        queue = account.flex_waiting if flex else account.waiting
        first = next(iter((account.waiting or queue).values()), None)
        passes = not first or (now < first.urgent_at and not flex)
        if passes and (taken := self._take(account, need)) is not None:
            return taken
        if self._fits(account, need):
            patience = max(patience, GRANT_SECONDS * self._has_store)
        queue[turn := asyncio.get_running_loop().create_future()] = need
        on_wait()
        try:
            self._wake(account)
            await asyncio.wait([turn], timeout=patience)
        except asyncio.CancelledError:
            if turn.done():
                self.release(budget, turn.result())
            raise
        finally:
            if queue.pop(turn, None):
                self._wake(account)
        return turn.result() if turn.done() else None

    def release(self, budget: Budget, amount: int) -> None:
        """Call it after `charge`, if the request has a bill."""
        if not (amount and (account := self._accounts.get(key := _key(budget)))):
            return
        account.reserved -= amount
        self._changed.add(key)
        if account.contested and self._store_is_up:
            # The store decides whether our next request or the other guard's gets this.
            account.grant = min(account.grant, account.reserved)
            self.wants_store.set()
        self._wake(account)

    def charge(self, budget: Budget, totals: Totals) -> None:
        if account := self._accounts.get(_key(budget)):
            account.grant -= budget.amount(totals)
            account.billed += budget.amount(totals)

    def claims(self) -> dict[str, Claim]:
        """Call it when all the bills so far are on their way to the store."""
        claims = {key: self._claim(self._accounts[key]) for key in self._changed}
        self._changed.clear()
        for key in self._idle():
            self._accounts[key].headroom = 0
            claims[key] = self._claim(self._accounts[key])._replace(wants_headroom=False)
        return claims

    def take_answers(self, claims: Mapping[str, Claim], exchange: Exchange) -> None:
        self._store_is_up, self._guards = True, exchange.guards
        for key, account in self._accounts.items() if exchange.lapsed else ():
            account.grant = 0
            self._changed.update([key] if account.busy else ())
        for key in (each for each in exchange.contested if each in self._accounts):
            account = self._accounts[key]
            account.contested, account.headroom = True, 0
            self._changed.add(key)
            if key not in claims or claims[key].keep > claims[key].reserved:
                self.wants_store.set()
        for key, (grant, headroom, spare, contested) in exchange.answers.items():
            account = self._accounts[key]
            account.grant, account.spare = grant.amount - account.billed, spare
            account.headroom, account.contested = headroom, contested
            account.short = bool(grant.shortfall)
            if account.short or contested:
                self._changed.add(key)
            self._wake(account)
            if not (claims[key].wants_headroom or account.busy or key in self._changed):
                del self._accounts[key]

    def lose_store(self, unanswered: Iterable[str] = ()) -> None:
        """Until the store answers again, each guard may also use its part of what is ungranted."""
        self._store_is_up = False
        self._changed.update(unanswered)
        for key in list(self._changed):
            self._wake(self._accounts[key])

    def forget_idle(self) -> None:
        """For a guard without a store, which has no grants to give back first."""
        self._changed.clear()
        for key in self._idle():
            del self._accounts[key]

    def _open(self, budget: Budget) -> _Account:
        if not (account := self._accounts.get(key := _key(budget))):
            grant = 0 if self._has_store else math.inf
            spare = self._left(budget) // self._guards
            account = self._accounts[key] = _Account(budget, grant, spare)
        elif budget.limit < account.budget.limit and self._has_store:
            account.grant = min(account.grant, account.reserved)
        account.budget, account.used_at = budget, time.monotonic()
        self._accounts.move_to_end(key)
        self._changed.add(key)
        return account

    def _idle(self) -> list[str]:
        idle, since = list[str](), time.monotonic() - IDLE_SECONDS
        for key, account in self._accounts.items():
            if account.used_at > since and len(self._accounts) - len(idle) <= MOST_ACCOUNTS:
                break
            if not account.busy:
                idle.append(key)
        return idle

    def _left(self, budget: Budget) -> int:
        return budget.left(self._spending(budget.payer))

    def _fits(self, account: _Account, need: _Need) -> bool:
        """Flex requests may wait for many minutes after they reserve, so they leave half."""
        left = self._left(account.budget)
        most = left // (2 * self._guards) if need.flex else left
        return not (account.reserved and left) or account.reserved + need.amount <= most

    def _take(self, account: _Account, need: _Need) -> int | None:
        amount = min(need.amount, self._left(account.budget))
        granted = account.grant + (0 if self._store_is_up else account.spare)
        if amount and not (self._fits(account, need) and account.reserved + amount <= granted):
            return None
        account.reserved += amount
        return amount

    def _wake(self, account: _Account) -> None:
        """It looks only at the head of the queue, so its cost doesn't grow with the queue."""
        while queue := account.waiting or account.flex_waiting:
            turn, need = next(iter(queue.items()))
            if (taken := self._take(account, need)) is None:
                self._changed.add(_key(account.budget))
                if not account.short and (self._fits(account, need) or not need.flex):
                    self.wants_store.set()
                return
            del queue[turn]
            turn.set_result(taken)

    def _claim(self, account: _Account) -> Claim:
        first = next(iter((account.waiting or account.flex_waiting).values()), None)
        if account.contested or not first:
            account.grant = min(account.grant, account.reserved + account.headroom)
        account.billed = 0
        claim = Claim(account.budget, account.grant, account.reserved)
        if first and (self._fits(account, first) or not first.flex):
            return claim._replace(waiting=first.amount, urgent_at=first.urgent_at)
        return claim

"""Weighted fair queuing: of those who wait, the one with the lowest virtual time goes next.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
It orders tenants for an engine, for a judge and for uploads, and a tenant's users among themselves.
The owner of the queue says what counts as service.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

# The priority negated, whether it is not favoured, the virtual time, a serial number, and the key.
Position = tuple[float, bool, float, int, K]
# One queue names all its lanes in the same way, so that they can be sorted.
Lane = int | tuple[int | str, ...]


@dataclass(slots=True)
class Account(Generic[K, T]):
    weight: float = 1
    priority: int = 0
    # It goes before the others of its priority, whatever its virtual time.
    favoured: bool = False
    # The service that it has had, and that it has been charged in advance, each over its weight.
    served: float = 0
    advance: float = 0
    # What waits, oldest first. A lane with a lower number goes before one with a higher.
    lanes: dict[Lane, OrderedDict[T, None]] = field(default_factory=dict)
    position: Position[K] | None = None

    @property
    def virtual_time(self) -> float:
        return self.served + self.advance

    def heads(self) -> list[T]:
        return [next(iter(self.lanes[lane])) for lane in sorted(self.lanes)]


class FairQueue(Generic[K, T]):
    def __init__(self) -> None:
        self.waiting: dict[K, Account[K, T]] = {}
        self.accounts: dict[K, Account[K, T]] = {}
        self._order: list[Position[K]] = []
        self._serials = count()
        # The highest `served` at each priority.
        self._most_served: dict[int, float] = {}

    def join(self, key: K, item: T, lane: Lane = 0, weight: float = 1, priority: int = 0) -> None:
        account = self._account(key)
        if priority != account.priority:
            # The virtual times of different priorities drift apart, so the old one means nothing.
            account.served = 0
            self._remove(account)
        account.weight, account.priority = weight, priority
        account.lanes.setdefault(lane, OrderedDict())[item] = None
        if not account.position:
            # Idle time earns no credit. The rival's advance is left out, since it may be refunded.
            self.charge(key, max(0, self._least_served(priority) - account.virtual_time) * weight)
            self.waiting[key] = account
            self._reorder(key, account)

    def leave(self, key: K, item: T) -> None:
        account = self._account(key)
        for lane, items in list(account.lanes.items()):
            items.pop(item, None)
            if not items:
                del account.lanes[lane]
        if not account.lanes:
            self.waiting.pop(key, None)
            self._remove(account)

    def favour(self, key: K, favoured: bool) -> None:
        account = self._account(key)
        changed, account.favoured = account.favoured != favoured, favoured
        if changed and account.position:
            self._reorder(key, account)

    def charge(self, key: K, service: float, advance: float = 0) -> None:
        """Either amount may be negative, to give some back."""
        account = self._account(key)
        account.served += service / account.weight
        account.advance = max(0, account.advance + advance / account.weight)
        most = self._most_served.get(account.priority, 0)
        self._most_served[account.priority] = max(most, account.served)
        if account.position and account.position[2] != account.virtual_time:
            self._reorder(key, account)

    def in_order(self) -> Iterator[K]:
        """Those who wait. It must not be read further once anything has changed."""
        return (position[-1] for position in self._order)

    def heads(self) -> Iterator[tuple[K, T]]:
        """The first item of each lane, in the order of service."""
        return ((key, item) for key in self.in_order() for item in self.waiting[key].heads())

    def forget_all_but(self, keys: Container[K]) -> None:
        self.accounts = {key: each for key, each in self.accounts.items() if key in keys}

    def _account(self, key: K) -> Account[K, T]:
        return self.accounts.get(key) or self.accounts.setdefault(key, Account())

    def _least_served(self, priority: int) -> float:
        """That of the first who waits. While nobody does, nobody is owed anything."""
        for start in ((-priority, True), (-priority,)):
            first = bisect_left(self._order, start)
            if first < len(self._order) and self._order[first][0] == -priority:
                return self.waiting[self._order[first][-1]].served
        return self._most_served.get(priority, 0)

    def _reorder(self, key: K, account: Account[K, T]) -> None:
        self._remove(account)
        rank = -account.priority, not account.favoured, account.virtual_time
        account.position = (*rank, next(self._serials), key)
        insort(self._order, account.position)

    def _remove(self, account: Account[K, T]) -> None:
        if account.position:
            del self._order[bisect_left(self._order, account.position)]
        account.position = None

"""Whose turn it is: of those who wait, the one who has been served least for its weight.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
It orders tenants for an engine, for a judge and for uploads, and a tenant's users among themselves.
The owner says what counts as service.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

# The priority negated, whether it is not favoured, the counter, a number that breaks ties by age,
# and the name.
Place = tuple[float, bool, float, int, str]
# One FairTurns names all its lanes in the same way, so that they can be sorted.
Lane = int | tuple[int | str, ...]


@dataclass(slots=True)
class Account(Generic[T]):
    weight: float = 1
    priority: int = 0
    # It goes before the others of its priority, whatever its counter.
    favoured: bool = False
    # Service so far, divided by the weight.
    served: float = 0
    # The same for service that has been promised and not yet given.
    advance: float = 0
    # What waits, oldest first. A lane with a lower number goes before one with a higher.
    lanes: dict[Lane, OrderedDict[T, None]] = field(default_factory=dict)
    place: Place | None = None

    @property
    def counter(self) -> float:
        return self.served + self.advance

    def heads(self) -> list[T]:
        return [next(iter(self.lanes[lane])) for lane in sorted(self.lanes)]


class FairTurns(Generic[T]):
    def __init__(self) -> None:
        self.waiting: dict[str, Account[T]] = {}
        self._accounts: dict[str, Account[T]] = {}
        self._places: list[Place] = []
        self._serials = count()
        # The highest `served` at each priority.
        self._most_served: dict[int, float] = {}

    def join(
        self,
        name: str,
        item: T,
        lane: Lane = 0,
        weight: float = 1,
        priority: int = 0,
        favoured: bool = False,
    ) -> None:
        account = self.account(name)
        if priority != account.priority:
            # Counters of different priorities drift apart, so the old one means nothing here.
            account.served = 0
            self._unplace(account)
        account.weight, account.priority = weight, priority
        self.favour(name, favoured)
        account.lanes.setdefault(lane, OrderedDict())[item] = None
        if not account.place:
            self._lift(name, self._least_served(priority))
            self.waiting[name] = account
            self._place(name, account)

    def leave(self, name: str, item: T) -> None:
        account = self.account(name)
        for lane, items in list(account.lanes.items()):
            items.pop(item, None)
            if not items:
                del account.lanes[lane]
        if not account.lanes:
            self.waiting.pop(name, None)
            self._unplace(account)

    def favour(self, name: str, favoured: bool) -> None:
        account = self.account(name)
        changed, account.favoured = account.favoured != favoured, favoured
        if changed and account.place:
            self._unplace(account)
            self._place(name, account)

    def _lift(self, name: str, served: float) -> None:
        """Take away the credit of time in which somebody was idle, or could not have been served.

        `served` leaves out the rival's advance. That may be refunded, which would put the rival
        ahead of the one who was lifted.
        """
        account = self.account(name)
        self.charge(name, max(0, served - account.counter) * account.weight)

    def charge(self, name: str, service: float, advance: float = 0) -> None:
        """Either amount may be negative, to give some back."""
        account = self.account(name)
        account.served += service / account.weight
        account.advance = max(0, account.advance + advance / account.weight)
        most = self._most_served.get(account.priority, 0)
        self._most_served[account.priority] = max(most, account.served)
        if account.place and account.place[2] != account.counter:
            self._unplace(account)
            self._place(name, account)

    def in_order(self) -> Iterator[str]:
        """Those who wait. It must not be read further once anything has changed."""
        return (place[-1] for place in self._places)

    def at(self, position: int) -> str | None:
        """Among those who wait."""
        return self._places[position][-1] if position < len(self._places) else None

    def heads(self) -> Iterator[tuple[str, T]]:
        """The first of each lane, in the order of their turns."""
        return ((name, item) for name in self.in_order() for item in self.waiting[name].heads())

    def account(self, name: str) -> Account[T]:
        return self._accounts.get(name) or self._accounts.setdefault(name, Account())

    def __len__(self) -> int:
        return len(self._accounts)

    def forget_all_but(self, names: Container[str]) -> None:
        self._accounts = {name: each for name, each in self._accounts.items() if name in names}

    def _least_served(self, priority: int) -> float:
        """That of the first who waits. While nobody does, nobody is owed anything."""
        for start in ((-priority, True), (-priority,)):
            first = bisect_left(self._places, start)
            if first < len(self._places) and self._places[first][0] == -priority:
                return self.waiting[self._places[first][-1]].served
        return self._most_served.get(priority, 0)

    def _place(self, name: str, account: Account[T]) -> None:
        serial = next(self._serials)
        account.place = -account.priority, not account.favoured, account.counter, serial, name
        insort(self._places, account.place)

    def _unplace(self, account: Account[T]) -> None:
        if account.place:
            del self._places[bisect_left(self._places, account.place)]
        account.place = None

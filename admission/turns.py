"""Whose turn it is: of those who wait, the one who has been served least for its weight.

This is the virtual token counter of Sheng et al., "Fairness in Serving Large Language Models".
It orders tenants for an engine, for a judge and for uploads. The owner says what service is.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class Account(Generic[T]):
    weight: float = 1
    priority: int = 0
    # Service so far, divided by the weight.
    served: float = 0
    # The same for service that has been promised and not yet given.
    advance: float = 0
    # What waits, oldest first. A lane with a lower number goes before one with a higher.
    lanes: dict[int, OrderedDict[T, None]] = field(default_factory=dict)

    @property
    def counter(self) -> float:
        return self.served + self.advance

    def heads(self) -> list[T]:
        return [next(iter(self.lanes[lane])) for lane in sorted(self.lanes)]


class FairTurns(Generic[T]):
    def __init__(self) -> None:
        self.waiting: dict[str, Account[T]] = {}
        self._accounts: dict[str, Account[T]] = {}
        # The highest `served` at each priority.
        self._most_served: dict[int, float] = {}

    def join(self, name: str, item: T, lane: int = 0, weight: float = 1, priority: int = 0) -> None:
        account = self.account(name)
        if priority != account.priority:
            # Counters of different priorities drift apart, so the old one means nothing here.
            account.served = 0
            self.waiting.pop(name, None)
        account.weight, account.priority = weight, priority
        if name not in self.waiting:
            rivals = [each.served for each in self.waiting.values() if each.priority == priority]
            self.lift(name, min(rivals, default=self._most_served.get(priority, 0)))
            self.waiting[name] = account
        account.lanes.setdefault(lane, OrderedDict())[item] = None

    def leave(self, name: str, item: T) -> None:
        lanes = self.account(name).lanes
        for lane in [lane for lane in lanes if item in lanes[lane]]:
            del lanes[lane][item]
            if not lanes[lane]:
                del lanes[lane]
        if not lanes:
            self.waiting.pop(name, None)

    def lift(self, name: str, served: float) -> None:
        """Take away the credit of time in which somebody was idle, or could not have been served.

        `served` leaves out the rival's advance. That may be refunded, which would put the rival
        ahead of the one who was lifted.
        """
        account = self.account(name)
        account.served = max(account.served, served - account.advance)

    def charge(self, name: str, service: float, advance: float = 0) -> None:
        """Either amount may be negative, to give some back."""
        account = self.account(name)
        account.served += service / account.weight
        account.advance = max(0, account.advance + advance / account.weight)
        most = self._most_served.get(account.priority, 0)
        self._most_served[account.priority] = max(most, account.served)

    def in_order(self) -> list[str]:
        waiting = self.waiting
        return sorted(waiting, key=lambda name: (-waiting[name].priority, waiting[name].counter))

    def heads(self) -> Iterator[tuple[str, T]]:
        """The first of each lane, in the order of their turns."""
        return ((name, item) for name in self.in_order() for item in self.waiting[name].heads())

    def account(self, name: str) -> Account[T]:
        return self._accounts.get(name) or self._accounts.setdefault(name, Account())

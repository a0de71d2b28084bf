"""The rows of the usage record."""

import operator
from datetime import date
from decimal import Decimal
from typing import NamedTuple

TRILLION = 10**12


def in_currency(cost: int) -> Decimal:
    return Decimal(cost) / TRILLION


class StoreError(Exception):
    """The usage store can't be read or written. The message is one line, without a password."""


class Totals(NamedTuple):
    # Those that were served.
    requests: int = 0
    prompt_tokens: int = 0
    # The part of the prompt tokens that came from the cache.
    cached_tokens: int = 0
    output_tokens: int = 0
    # The requests that were held to a target, with those refused for want of room.
    timed: int = 0
    on_time: int = 0
    # The served requests' part of the steps' time.
    engine_seconds: float = 0
    # In trillionths of the policy's currency.
    cost: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))

    def tokens_at(self, cached_token_price: float) -> float:
        """What quotas and budgets count."""
        discount = (1 - cached_token_price) * self.cached_tokens
        return self.prompt_tokens - discount + self.output_tokens


class UsageKey(NamedTuple):
    day: date
    tenant: str
    user: str
    model: str


class Payer(NamedTuple):
    """A tenant as a whole, or one of its users."""

    tenant: str
    user: str | None = None


class Spending(NamedTuple):
    """What a payer has used on one day, and in that day's month."""

    day: date
    today: Totals = Totals()
    this_month: Totals = Totals()

    def on(self, day: date) -> "Spending":
        """As it stands on a later day."""
        if day <= self.day:
            return self
        same_month = day.replace(day=1) <= self.day
        return Spending(day, Totals(), self.this_month if same_month else Totals())

    def plus(self, day: date, more: Totals) -> "Spending":
        now = self.on(day)
        today = now.today.plus(more) if day == now.day else now.today
        month = now.this_month.plus(more) if day >= now.day.replace(day=1) else now.this_month
        return Spending(now.day, today, month)

"""Dividing what is left of a budget among the guards that share a usage store.

The store holds a grant for each guard: the amount that the guard may reserve and spend without
asking. What has been spent and all the grants together never exceed the budget. Far from a budget's
end, each grant has headroom, so no request waits for the store. When another guard's requests wait,
a guard gives back all that its own requests have not reserved.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from admission.accounts.budget import Budget


class Grant(NamedTuple):
    """One guard's row in the store, for one budget."""

    amount: float = 0
    # What the guard's first waiting request lacks, and when that request becomes urgent.
    shortfall: float = 0
    urgent_at: float = math.inf


class Claim(NamedTuple):
    """What a guard asks of one budget."""

    budget: Budget
    # The part of its grant that it goes on using while it waits for the answer.
    keep: float
    reserved: float
    # What its first waiting request would reserve. Times are on the wall clock.
    waiting: float = 0
    urgent_at: float = math.inf
    wants_headroom: bool = True


class Answer(NamedTuple):
    grant: Grant
    # The part of the next claim's `keep` that may be unreserved.
    headroom: float
    # This guard's part of what nobody has been granted. It is used only while the store is down.
    spare: float
    # Another guard has requests that wait for this budget.
    contested: bool


class Exchange(NamedTuple):
    """What one visit to the store has brought."""

    # Budgets go by their keys here.
    answers: Mapping[str, Answer] = {}
    contested: Collection[str] = ()
    guards: int = 1
    # The others had taken this guard for dead, so it has only the grants in `answers`.
    lapsed: bool = False


def answer(claim: Claim, left: int, others: Collection[Grant], guards: int, now: float) -> Answer:
    free = ungranted = left - sum(math.ceil(each.amount) for each in others)
    rivals = sorted((each for each in others if each.shortfall), key=lambda each: each.urgent_at)
    for rival in (each for each in rivals if each.urgent_at < claim.urgent_at):
        # An earlier request goes first if it can, and once it is urgent nothing passes it.
        if rival.shortfall <= free - claim.reserved or rival.urgent_at < now:
            free -= math.ceil(rival.shortfall)
    needed = claim.reserved + min(claim.waiting, left)
    headroom = left // (2 * guards) if claim.wants_headroom and not rivals else 0
    # Two guards that each held a part of what they need would wait for each other.
    offered = 0 if rivals and needed > free else min(needed + headroom, free)
    amount = max(min(claim.keep, left), claim.reserved, offered)
    grant = Grant(amount, max(0, needed - amount), claim.urgent_at)
    return Answer(grant, headroom, max(0, ungranted - amount) // guards, bool(rivals))

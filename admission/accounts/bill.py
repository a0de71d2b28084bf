"""What a request pays for, however it ended."""

from enum import Enum, auto
from typing import NamedTuple

from admission.accounts.lease import Lease
from admission.accounts.totals import Totals

# What a caller is told.
PREEMPTED = "The request was stopped to make room for another tenant. It costs nothing. Try again."


class Ending(Enum):
    FINISHED = auto()
    # Its client left while it ran.
    ABANDONED = auto()

    # The other endings cost no tokens.
    REFUSED = auto()
    # Its client left before it had started.
    NEVER_RAN = auto()
    # The engine found fault with the request.
    REJECTED = auto()
    FAILED = auto()
    # The engine died or fell silent while it had the request.
    ENGINE_LOST = auto()
    # No connection to the engine could be made.
    UNREACHED = auto()
    # The engine refused it for want of a place.
    ENGINE_FULL = auto()
    # Its room was taken back for another tenant.
    PREEMPTED = auto()
    # The gateway has not said what became of it.
    UNREPORTED = auto()
    # This service was stopped, and could wait no longer for it.
    SHUT_DOWN = auto()


ENGINE_FAULTS = (Ending.FAILED, Ending.ENGINE_LOST, Ending.UNREACHED)
# The engine did no work for these. Any other ending counts in its tenant's share, even a free one.
NOT_RUN = (Ending.NEVER_RAN, Ending.REJECTED, Ending.UNREACHED, Ending.ENGINE_FULL)


class Outcome(NamedTuple):
    """What is known of a request that has ended. A figure is None if nobody has reported it."""

    ending: Ending
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # Another try follows, unseen by its client.
    runs_again: bool = False


class Bill(NamedTuple):
    ending: Ending
    prompt_tokens: int = 0
    # The part of the prompt that the engine found in its cache.
    cached_tokens: int = 0
    output_tokens: int = 0
    # It only counted tokens, so it is in no quota and no record.
    free: bool = False

    @property
    def served(self) -> bool:
        return self.ending in (Ending.FINISHED, Ending.ABANDONED) and not self.free

    @property
    def totals(self) -> Totals:
        return Totals(int(self.served), self.prompt_tokens, self.cached_tokens, self.output_tokens)


def bill_for(lease: Lease, outcome: Outcome) -> Bill:
    ending, prompt, output, cached, _ = outcome
    if not Bill(ending).served:
        return Bill(ending)
    cost = lease.measured.cost
    if cost.only_counts:
        return Bill(ending, free=True)
    if output is None and ending is Ending.FINISHED:
        output = cost.output_tokens
    elif output is None or (ending is Ending.ABANDONED and lease.measured.delivery.hides_output):
        # The engine was making tokens that nobody saw, so the time that it ran has to tell.
        paced = min(round(lease.ticket.steps_run * cost.sequences), cost.most_output)
        output = max(output or 0, paced)
    prompt = min(cost.prompt_tokens if prompt is None else prompt, cost.ceiling)
    output = min(output, cost.ceiling)
    return Bill(ending, prompt, min(cached or 0, prompt), output)

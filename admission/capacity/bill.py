"""What a request pays for, however it ended."""

from enum import Enum, auto
from typing import NamedTuple

from admission.capacity.engine_time import BYTES_PER_UNIT, decode_time, prefill_time
from admission.capacity.lease import Lease
from admission.usage.totals import Totals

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
# The engine worked on these, so they count in their tenant's share although they are free.
WAIVED = (Ending.FAILED, Ending.ENGINE_LOST, Ending.PREEMPTED, Ending.UNREPORTED, Ending.SHUT_DOWN)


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
    # What the fair share counts, in the time that the engine takes for one token.
    engine_time: float = 0
    # It only counted tokens, so it is in no quota and no record.
    free: bool = False
    # The engine said how much was cached.
    tells_cached: bool = False

    @property
    def served(self) -> bool:
        return self.ending in (Ending.FINISHED, Ending.ABANDONED) and not self.free

    @property
    def totals(self) -> Totals:
        return Totals(int(self.served), self.prompt_tokens, self.cached_tokens, self.output_tokens)


def bill_for(lease: Lease, outcome: Outcome) -> Bill:
    ending, prompt, output, cached, _ = outcome
    if not Bill(ending).served:
        return Bill(ending, engine_time=lease.charged if ending in WAIVED else 0)
    cost = lease.measured.cost
    time = cost.surplus_bytes / BYTES_PER_UNIT
    if cost.only_counts:
        return Bill(ending, engine_time=time, free=True)
    if output is None and ending is Ending.FINISHED:
        output = cost.output_tokens
    elif output is None or (ending is Ending.ABANDONED and lease.measured.delivery.hides_output):
        # The engine was making tokens that nobody saw, so the time that it ran has to tell.
        paced = min(round(lease.steps_run * cost.sequences), cost.most_output)
        output = max(output or 0, paced)
    prompt = min(cost.prompt_tokens if prompt is None else prompt, cost.ceiling)
    output = min(output, cost.ceiling)
    tells_cached = cached is not None
    if cached is None and ending is Ending.ABANDONED and lease.likely_cached:
        # vLLM gives this figure only at a reply's end.
        cached = lease.likely_cached
    # An engine reports cached tokens only if a flag says so. A share need not wait for that.
    time += prefill_time(prompt, min(lease.cached_tokens if cached is None else cached, prompt))
    time += decode_time(prompt, cost.sequences, output)
    # Sequences that are held without making tokens are of no use to anybody else either.
    time += max(0, cost.sequences * lease.steps_held - output) if cost.sequences > 1 else 0
    return Bill(ending, prompt, min(cached or 0, prompt), output, time, tells_cached=tells_cached)

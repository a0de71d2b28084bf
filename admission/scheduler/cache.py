"""What a replica's KV cache holds, and how full the running requests are going to make it.

Reserving max_tokens would leave most of a cache empty, and so would reserving each request's likely
output: requests are not all at their largest at once. What must fit is the peak of their sum.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

from admission.scheduler.ticket import Blocks, Ticket

# Each end in a forecast may be wrong by about this part of the request's size.
DOUBT = 0.7
# It bounds the tokens that we remember of an engine that doesn't give its cache's size.
MOST_REMEMBERED = 8_000_000


def _matched(blocks: Blocks, held: Container[Hashable]) -> int:
    """The tokens of the longest beginning that is held."""
    count = bisect_left(blocks, True, key=lambda block: block[0] not in held)
    return blocks[count - 1][1] if count else 0


def _sized(blocks: Blocks) -> Iterator[tuple[bytes, int]]:
    start = 0
    for hash_, end in blocks:
        yield hash_, end - start
        start = end


class HeldBlocks:
    """The blocks of some prompts, each counted once however many of them have it."""

    def __init__(self) -> None:
        self.tokens = 0
        # For each hash, its holders and its tokens.
        self._blocks: dict[bytes, list[int]] = {}

    def matched(self, blocks: Blocks) -> int:
        return _matched(blocks, self._blocks)

    def add(self, blocks: Blocks) -> None:
        for hash_, size in _sized(blocks):
            if hash_ not in self._blocks:
                self._blocks[hash_] = [0, size]
                self.tokens += size
            self._blocks[hash_][0] += 1

    def remove(self, blocks: Blocks) -> None:
        for hash_, _ in blocks:
            self._blocks[hash_][0] -= 1
            if not self._blocks[hash_][0]:
                self.tokens -= self._blocks.pop(hash_)[1]


class LeftBehind:
    """What ended requests have left in the cache, of which the engine evicts the oldest."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[Hashable, float] = OrderedDict()
        self._tokens = 0.0

    def matched(self, blocks: Blocks) -> int:
        return _matched(blocks, self._sizes)

    def add(self, blocks: Blocks, rest: float) -> None:
        """As in the engine, a prompt's end goes before its beginning."""
        self.discard(blocks)
        pieces: list[tuple[Hashable, float]] = [*_sized(blocks), (object(), rest)]
        for key, size in reversed(pieces):
            # Each entry counts for something, so that their number has a bound too.
            self._sizes[key] = size = max(size, 32)
            self._tokens += size

    def discard(self, blocks: Blocks) -> None:
        self._tokens -= sum(self._sizes.pop(hash_, 0) for hash_, _ in blocks)

    def shrink_to(self, room: float) -> None:
        while self._sizes and self._tokens > min(room, MOST_REMEMBERED):
            self._tokens -= self._sizes.popitem(last=False)[1]


class Growth(NamedTuple):
    """One running request's future."""

    steps_left: float
    sequences: int
    # The cache tokens that it holds now, and that are freed when it ends.
    tokens: float


def peak_growth(requests: list[Growth]) -> float:
    """The most by which the requests' tokens will ever exceed what they are now."""
    peak = level = step = 0.0
    width = sum(each.sequences for each in requests)
    for steps_left, sequences, tokens in sorted(requests):
        level += width * (steps_left - step)
        peak, step, width = max(peak, level), steps_left, width - sequences
        level -= tokens + sequences * steps_left
    return peak


class CacheForecast:
    def __init__(self) -> None:
        self.running = HeldBlocks()
        # The same blocks, and those of conversations between turns. The engine shows the latter as
        # free, but to use them would cost their next turns a whole prefill.
        self.kept = HeldBlocks()
        self.left_behind = LeftBehind()
        # The running requests whose prompts will be kept.
        self.lingering: set[Ticket] = set()
        # By how much the peak may well be higher.
        self.doubt = 0.0
        # The outputs, and the ends of prompts that are in no block.
        self._unshared: dict[Ticket, float] = {}
        self._unshared_tokens = self._growth = 0.0
        # What the engine holds beyond our own count, such as other guards' requests.
        self._error = self._last_error = 0.0

    @property
    def counted(self) -> float:
        return self.running.tokens + self._unshared_tokens

    @property
    def now(self) -> float:
        return self.counted + self._error

    @property
    def with_kept(self) -> float:
        return self.kept.tokens + self._unshared_tokens + self._error

    @property
    def at_peak(self) -> float:
        return self.with_kept + self._growth

    def add(self, ticket: Ticket, output: float, growth: float) -> None:
        """It holds `output` from the start."""
        self.running.add(ticket.blocks)
        self.left_behind.discard(ticket.blocks)
        self._unshared[ticket] = _outside_blocks(ticket) + output
        self._unshared_tokens += self._unshared[ticket]
        self._growth += growth

    def remove(self, ticket: Ticket, was_read: bool) -> None:
        self.running.remove(ticket.blocks)
        self.lingering.discard(ticket)
        self._unshared_tokens -= self._unshared.pop(ticket)
        growth = ticket.sequences * ticket.steps_left
        self._growth = max(0, self._growth - growth) if self._unshared else 0
        if was_read:
            rest = _outside_blocks(ticket) + ticket.sequences * ticket.steps_run
            self.left_behind.add(ticket.blocks, rest)

    def forecast(self) -> None:
        """Work the peak out anew. Between calls, each new request adds all its likely output."""
        requests = []
        for ticket in self._unshared:
            output = ticket.sequences * ticket.steps_run
            self._unshared[ticket] = _outside_blocks(ticket) + output
            own = ticket.prompt_tokens - ticket.cached_tokens + output
            freed = 0 if ticket in self.lingering else own
            requests.append(Growth(ticket.steps_left, ticket.sequences, freed))
        self._unshared_tokens = sum(self._unshared.values())
        self._growth = peak_growth(requests)
        # The ends are only guessed. Their error grows as the root of their number, so it matters
        # most in a cache that few requests fill. It can't exceed all the growth that there is.
        all_growth = sum(each.sequences * each.steps_left for each in requests)
        ends = (each.tokens + each.sequences * each.steps_left for each in requests if each.tokens)
        self.doubt = min(DOUBT * math.hypot(*ends), all_growth)

    def correct(self, error: float) -> None:
        """A request's end reaches us and the page at different moments, so one reading can be off
        by a whole request. The higher of two is the safe one.
        """
        self._error, self._last_error = max(error, self._last_error), error

    def forget_error(self) -> None:
        self._error = self._last_error = 0


def _outside_blocks(ticket: Ticket) -> float:
    return ticket.prompt_tokens - (ticket.blocks[-1][1] if ticket.blocks else 0)

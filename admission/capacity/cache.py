"""How full a replica's KV cache is, and how full the running requests are going to make it.

Reserving max_tokens would leave most of a cache empty, and so would reserving each request's likely
output: requests are not all at their largest at once. What must fit is the peak of their sum.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from admission.bounds.prefix import Block
from admission.capacity.lease import Lease

# Each end in a forecast may be wrong by about this part of the request's size.
DOUBT = 0.7
# In tokens. It bounds what we remember of an engine that doesn't give its cache's size.
LARGEST_CACHE = 8_000_000


class SharedBlocks:
    """The blocks of some prompts, each counted once however many of them have it."""

    def __init__(self) -> None:
        self.tokens = 0
        # For each hash, its holders and its tokens.
        self._blocks: dict[bytes, list[int]] = {}

    def matched(self, blocks: Sequence[Block]) -> int:
        """The tokens of the longest beginning that is here."""
        count = bisect_left(blocks, True, key=lambda block: block.hash not in self._blocks)
        return blocks[count - 1].end if count else 0

    def add(self, blocks: Sequence[Block]) -> None:
        start = 0
        for hash_, end in blocks:
            if hash_ not in self._blocks:
                self._blocks[hash_] = [0, end - start]
                self.tokens += end - start
            self._blocks[hash_][0] += 1
            start = end

    def remove(self, blocks: Sequence[Block]) -> None:
        for hash_, _ in blocks:
            self._blocks[hash_][0] -= 1
            if not self._blocks[hash_][0]:
                self.tokens -= self._blocks.pop(hash_)[1]


class RecentPrompts:
    """The prompts that an engine has most likely still cached: its latest, as far as they fit."""

    def __init__(self) -> None:
        # The engine's replies say what was cached, for all that we have seen.
        self.reported = True
        self._blocks: OrderedDict[bytes, int] = OrderedDict()
        self._tokens = 0

    def matched(self, blocks: Sequence[Block]) -> int:
        count = bisect_left(blocks, True, key=lambda block: block.hash not in self._blocks)
        return blocks[count - 1].end if count else 0

    def add(self, blocks: Sequence[Block], room: float) -> None:
        """As in the engine, a prompt's end is evicted before its beginning."""
        for position, (hash_, end) in reversed(list(enumerate(blocks))):
            size = max(1, end - (blocks[position - 1].end if position else 0))
            self._tokens += size - self._blocks.pop(hash_, 0)
            self._blocks[hash_] = size
        while self._tokens > max(0, min(room, LARGEST_CACHE)):
            self._tokens -= self._blocks.popitem(last=False)[1]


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
        self.running = SharedBlocks()
        # The same blocks, and those of conversations between turns. The engine shows the latter as
        # free, but to use them would cost their next turns a whole prefill.
        self.kept = SharedBlocks()
        # The outputs, and the ends of prompts that are in no block.
        self._unshared: dict[Lease, float] = {}
        self._unshared_tokens = 0.0
        self._growth = 0.0
        # By how much the peak may well be higher.
        self.doubt = 0.0
        # What the engine holds beyond our own count, such as other guards' requests.
        self._error = self._last_error = 0.0
        # All the tokens that have ever been left in the cache for nobody's use.
        self.left_behind = 0.0

    @property
    def now(self) -> float:
        return self.running.tokens + self._unshared_tokens + self._error

    @property
    def with_kept(self) -> float:
        return self.kept.tokens + self._unshared_tokens + self._error

    @property
    def at_peak(self) -> float:
        return self.with_kept + self._growth

    def add(self, lease: Lease, tokens: float, growth: float) -> None:
        """`tokens` is all that it holds from the start."""
        blocks = lease.measured.blocks
        self.running.add(blocks)
        self._unshared[lease] = tokens - (blocks[-1].end if blocks else 0)
        self._unshared_tokens += self._unshared[lease]
        self._growth += growth

    def remove(self, lease: Lease, growth: float) -> None:
        self.running.remove(lease.measured.blocks)
        unshared = self._unshared.pop(lease)
        self.left_behind += unshared
        self._unshared_tokens -= unshared
        self._growth = max(0, self._growth - growth) if self._unshared else 0

    def stop_keeping(self, blocks: Sequence[Block], still_cached: bool) -> None:
        before = self.kept.tokens
        self.kept.remove(blocks)
        self.left_behind += still_cached * (before - self.kept.tokens)

    def see_hit(self, tokens: int, expected: int) -> None:
        """Tokens that a request found unexpectedly had been left behind before. They count once."""
        self.left_behind -= max(0, tokens - expected)

    def forecast(self) -> None:
        """Work the peak out anew. Between calls, each new request adds all its likely output."""
        requests = []
        for lease in self._unshared:
            cost, blocks = lease.measured.cost, lease.measured.blocks
            output = cost.sequences * lease.steps_run
            self._unshared[lease] = cost.prompt_tokens - (blocks[-1].end if blocks else 0) + output
            stays = lease.conversation and lease.conversation.lingers
            freed = 0 if stays else cost.prompt_tokens - lease.cached_tokens + output
            requests.append(Growth(lease.steps_left, cost.sequences, freed))
        self._unshared_tokens = sum(self._unshared.values())
        self._growth = peak_growth(requests)
        # The ends are only guessed. Their error grows as the root of their number, so it matters
        # most in a cache that few requests fill. It can't exceed all the growth that there is.
        all_growth = sum(each.sequences * each.steps_left for each in requests)
        ends = (each.tokens + each.sequences * each.steps_left for each in requests if each.tokens)
        self.doubt = min(DOUBT * math.hypot(*ends), all_growth)

    def correct(self, used: float, unread: float) -> None:
        """The engine says that it uses so much. It may hold any part of the `unread` prompts."""
        counted = self.now - self._error
        error = used - min(max(used, counted - unread), counted)
        # A request's end reaches us and the page at different moments, so one reading can be off
        # by a whole request. The higher of two is the safe one.
        self._error, self._last_error = max(error, self._last_error), error

    def forget_error(self) -> None:
        self._error = self._last_error = 0

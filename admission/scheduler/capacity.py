"""What an engine runs out of, and so what a request can wait for."""

import math
from enum import StrEnum, auto
from typing import NamedTuple

# The smallest and largest fraction of a capacity that is left free for light tenants.
MIN_HEADROOM, MAX_HEADROOM = 0.04, 0.125


class Capacity(NamedTuple):
    """What a replica can hold at once, or what one request takes. Unknown is infinite."""

    sequences: float
    cache_tokens: float

    def plus(self, other: "Capacity", times: float = 1) -> "Capacity":
        return Capacity(self[0] + times * other[0], self[1] + times * other[1])

    def holds(self, other: "Capacity") -> bool:
        return other.sequences <= self.sequences and other.cache_tokens <= self.cache_tokens

    def fraction_of(self, whole: "Capacity") -> float:
        """The larger of its two fractions of the whole."""
        return max(self[0] / max(whole[0], 1), self[1] / max(whole[1], 1))


ZERO, UNLIMITED = Capacity(0, 0), Capacity(math.inf, math.inf)


class WaitReason(StrEnum):
    """The values appear in metrics and in the request log. README.md explains each."""

    SEQUENCES = auto()
    CACHE = auto()
    PREFILL = auto()
    TOKENIZER = auto()
    ADAPTER = auto()
    TARGET = auto()
    TURN = auto()
    RUNNING_REQUESTS = auto()
    REPLICA = auto()
    BUDGET = auto()

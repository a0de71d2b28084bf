"""What an engine runs out of."""

import math
from enum import StrEnum, auto
from typing import NamedTuple


class Room(NamedTuple):
    """What a replica can hold at once, or what one request takes of that."""

    # Either is infinite where it is not known.
    sequences: float
    cache_tokens: float

    def plus(self, other: "Room", times: float = 1) -> "Room":
        return Room(self[0] + times * other[0], self[1] + times * other[1])

    def holds(self, other: "Room") -> bool:
        return other.sequences <= self.sequences and other.cache_tokens <= self.cache_tokens

    def part_of(self, whole: "Room") -> float:
        """The larger of its two fractions of the whole."""
        return max(self[0] / max(whole[0], 1), self[1] / max(whole[1], 1))


NO_ROOM = Room(0, 0)
ENDLESS = Room(math.inf, math.inf)


class Access(NamedTuple):
    """How much of a replica a request may use."""

    # What it must leave free for others.
    headroom: Room = NO_ROOM
    # Set for a tenant that is below its share. It may use cache that is only forecast or is kept
    # for paused conversations, and have its prompt read beside another.
    light: bool = False


class Lack(StrEnum):
    """What a request waits for."""

    SEQUENCES = auto()
    CACHE = auto()
    # The engine has prompts enough to read.
    PREFILL = auto()
    # It has text enough to tokenize for calls that count it or cut it off.
    TOKENIZER = auto()
    # Other LoRA adapters have all its places for them.
    ADAPTER = auto()
    # It would put the latency target of a higher priority at risk.
    TARGET = auto()
    # Another request goes first.
    TURN = auto()
    RUNNING_REQUESTS = auto()
    # No replica of its engine is up.
    REPLICA = auto()
    # Other requests have reserved what is left of a budget. It has not joined a queue yet.
    BUDGET = auto()

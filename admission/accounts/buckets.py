"""Token buckets that hold one period's worth and refill evenly.

A request takes its whole cost or nothing. One that is larger than the bucket passes
when the bucket is full, and leaves a debt.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from cachetools import LRUCache

# Each user has its own, and there is no end to the users. These take about 20 MB.
MOST_BUCKETS = 65_536


class Bucket(NamedTuple):
    key: str
    size: float
    # The seconds that it takes to fill.
    period: float

    def seconds_to_gain(self, amount: float) -> float:
        return amount * self.period / self.size


class Buckets(Protocol):
    async def take(self, bucket: Bucket, need: float, amount: float) -> float:
        """Take `amount` if the bucket holds `need`, and return what it held before.

        An amount of 0 only looks, and a negative one gives back. A negative need takes
        from a bucket that is in debt.
        """


class LocalBuckets:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # For each key: its level, and when that was. Past the most, the longest unused is forgiven.
        self._levels: LRUCache[str, tuple[float, float]] = LRUCache(MOST_BUCKETS)

    async def take(self, bucket: Bucket, need: float, amount: float) -> float:
        now, (key, size, period) = self._clock(), bucket
        level, then = self._levels.get(key, (size, now))
        level = min(size, level + (now - then) * size / period)
        left = level - amount if amount < 0 or level >= need else level
        self._levels[key] = left, now
        return level

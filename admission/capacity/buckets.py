"""Token buckets that hold one period's worth and refill evenly.

A request takes its whole cost or nothing. One that is larger than the bucket passes
when the bucket is full, and leaves a debt.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Protocol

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
        # For each key: its level, when that was, and when it will be full.
        self._levels: OrderedDict[str, tuple[float, float, float]] = OrderedDict()

    async def take(self, bucket: Bucket, need: float, amount: float) -> float:
        now, (key, size, period) = self._clock(), bucket
        level, then, _ = self._levels.pop(key, (size, now, now))
        level = min(size, level + (now - then) * size / period)
        left = level - amount if amount < 0 or level >= need else level
        self._levels[key] = left, now, now + bucket.seconds_to_gain(size - left)
        self._forget(now)
        return level

    def _forget(self, now: float) -> None:
        """A full bucket is the same as none. Past the most, the longest unused is forgiven."""
        while self._levels:
            oldest, (_, _, full_at) = next(iter(self._levels.items()))
            if full_at >= now and len(self._levels) <= MOST_BUCKETS:
                return
            del self._levels[oldest]

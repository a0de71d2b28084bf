"""The same buckets in Valkey or Redis, where replicas share them."""

import asyncio
import logging
from contextlib import suppress

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import MovedError

from admission.accounts.buckets import Bucket
from admission.process.errors import SetupError

log = logging.getLogger(__name__)

# Each bucket is a hash with `level` in tokens and `at` in the store's microseconds.
KEY_PREFIX = "admission:quota:v1:"
# A store that is slower than this is treated as down.
TIMEOUT_SECONDS = 0.25
# That time is counted in slices, so a pause of our own event loop uses up only one.
SLICES = 25
PROBE_SECONDS = 1.0
CONNECTIONS = 16

# LocalBuckets.take as one atomic step, on the store's clock so that replicas' needn't agree.
TAKE = """
local size, period = tonumber(ARGV[1]), tonumber(ARGV[2])
local need, amount = tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local stored = redis.call('HMGET', KEYS[1], 'level', 'at')
local elapsed = math.max(0, now - (tonumber(stored[2]) or now))
local level = math.min(size, (tonumber(stored[1]) or size) + elapsed / 1e6 * size / period)
local left = level
if amount < 0 or level >= need then left = level - amount end
redis.call('HSET', KEYS[1], 'level', left, 'at', now)
-- A full bucket is the same as none.
redis.call('EXPIRE', KEYS[1], math.ceil(math.min((size - left) * period / size, 1e9)) + 1)
return string.format('%.17g', level)
"""


class StoreDown(Exception):
    pass


class SharedBuckets:
    def __init__(self, url: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self._url, self._timeout = url, timeout
        try:
            # A retry after a lost reply would charge twice.
            pool = redis.asyncio.BlockingConnectionPool.from_url(
                url, max_connections=CONNECTIONS, retry=Retry(NoBackoff(), 0)
            )
        except ValueError as error:
            raise SetupError(f"Bad --quota-store: {error}.") from error
        self._client = redis.asyncio.Redis.from_pool(pool)
        self._cluster: redis.asyncio.RedisCluster | None = None
        self._take = self._client.register_script(TAKE)
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self.up = True

    async def take(self, bucket: Bucket, need: float, amount: float) -> float:
        # The clock starts at a call's turn, so that a burst here isn't blamed on the store.
        async with self._turns:
            if not self.up:
                raise StoreDown
            return await self._ask(KEY_PREFIX + bucket.key, *bucket[1:], need, amount)

    async def watch(self) -> None:
        """Find out, with or without traffic, when the store goes and when it is back."""
        try:
            while True:
                if not self.up and (cluster := self._cluster):
                    # Its map may name a node that went silent, so the next call asks for a new one.
                    self._cluster = None
                    with suppress(Exception):
                        await cluster.aclose()
                with suppress(StoreDown):
                    # A real write: a read-only replica answers PING too.
                    async with self._turns:
                        await self._ask(KEY_PREFIX + "probe", 1, 1, 0, 0)
                    if not self.up:
                        log.info("The quota store is back.")
                    self.up = True
                await asyncio.sleep(PROBE_SECONDS)
        finally:
            await self.close()

    async def close(self) -> None:
        await self._client.aclose()
        if self._cluster:
            await self._cluster.aclose()

    async def _ask(self, key: str, *arguments: float) -> float:
        asking = asyncio.create_task(self._run(key, arguments))
        try:
            for _ in range(SLICES):
                await asyncio.wait([asking], timeout=self._timeout / SLICES)
                if asking.done():
                    return asking.result()
            raise TimeoutError("it is too slow")
        except Exception as error:  # No fault of a store may fail a request, or end the guard.
            if self.up:
                log.warning("Lost the quota store (%s). Using own buckets.", error)
            self.up = False
            raise StoreDown(str(error)) from error
        finally:
            asking.cancel()

    async def _run(self, key: str, arguments: tuple[float, ...]) -> float:
        if not self._cluster:
            with suppress(MovedError):
                return float(await self._take(keys=[key], args=arguments))
            # The store is one node of a cluster, and has run nothing.
            self._cluster = self._cluster or redis.asyncio.RedisCluster.from_url(
                self._url, retry=Retry(NoBackoff(), 0), require_full_coverage=False
            )
        return float(await self._cluster.execute_command("EVAL", TAKE, 1, key, *arguments))

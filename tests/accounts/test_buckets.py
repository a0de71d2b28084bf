"""The local buckets and those in a real Valkey behave alike."""

import asyncio

import pytest

from admission.accounts.buckets import Bucket, LocalBuckets
from admission.accounts.shared_buckets import SharedBuckets
from tests.support.processes import Valkey


@pytest.fixture(params=["local", "shared"])
async def buckets(request):
    if request.param == "local":
        yield LocalBuckets()
        return
    with Valkey() as valkey:
        yield SharedBuckets(valkey.url)


async def test_take_look_refund_and_debt(buckets):
    steps = [(4, 4, 6), (4, 4, 2), (0, -100, 2), (6, 10, 6), (0, 0, -4), (0, -1, -4), (0, 0, -3)]
    for need, amount, before in steps:
        assert await buckets.take(Bucket("key", 6, 60), need, amount) == pytest.approx(
            before, abs=0.4
        )


async def test_parallel_takes_cannot_overshoot(buckets):
    levels = await asyncio.gather(*[buckets.take(Bucket("key", 10, 60), 1, 1) for _ in range(100)])
    assert sum(level >= 1 for level in levels) == 10


async def test_a_bucket_refills(buckets):
    await buckets.take(Bucket("key", 60_000, 60), 0, 60_000)
    await asyncio.sleep(0.05)
    assert 40 < await buckets.take(Bucket("key", 60_000, 60), 0, 0) < 60_000

import asyncio

import pytest

from admission.gateway import arrivals
from admission.gateway.arrivals import BATCH, STRIDE, Arrivals
from admission.tasks import Tasks


@pytest.mark.parametrize("newcomer", [("chat", ""), ("batch", "ada")], ids=["tenant", "teammate"])
async def test_a_call_behind_a_burst_goes_ahead_of_it_and_none_is_lost(monkeypatch, newcomer):
    monkeypatch.setattr(arrivals, "PAUSE_SECONDS", 0)
    door, order = Arrivals(Tasks()), []

    async def call(*who):
        in_burst = await door.wait(*who)
        order.append(who)
        return in_burst

    burst = [asyncio.create_task(call("batch", "")) for _ in range(1000)]
    await asyncio.create_task(call(*newcomer))
    assert order.index(newcomer) < STRIDE + BATCH
    assert 700 < sum(await asyncio.gather(*burst)) < 1000 - STRIDE


async def test_a_steady_caller_is_in_no_burst_and_one_that_leaves_blocks_nobody():
    door = Arrivals(Tasks())
    calls = [asyncio.create_task(door.wait("a", "")) for _ in range(2 * STRIDE)]
    await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    assert not any([await door.wait("b", "") for _ in range(3 * STRIDE)])
    await door.wait("a", "")
    assert not await door.wait("a", "")

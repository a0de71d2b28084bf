"""Guards that share a usage store never exceed a budget together."""

import asyncio
import random
import threading
from contextlib import suppress
from unittest.mock import Mock

import pytest

from admission.accounts import record, reservations
from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.accounts.store import UsageStore
from admission.accounts.totals import StoreError, Totals, UsageKey
from admission.v1 import verdict_pb2 as pb
from tests.support.pipelines import Bench


@pytest.fixture
async def start(smol, place, monkeypatch):
    """Starts a guard, whose `visiting` is the task that visits the store."""
    monkeypatch.setattr(record, "SYNC_SECONDS", 0.05)
    monkeypatch.setattr(record, "POLL_SECONDS", 0.01)
    guards = []

    async def start(tokens, key="limits"):
        policy = f"{key}: {{tokens_per_day: {tokens}}}"
        guards.append(guard := Bench(smol, policy, guard=True, store=UsageStore(place)))
        await guard.record.start()
        guard.visiting = asyncio.create_task(guard.record.run())
        return guard

    yield start
    for guard in guards:
        guard.visiting.cancel()
        guard.record.store.close()


def asking(most):
    return {"prompt": [5] * 10, "max_tokens": most}


async def use(guard, most, part=1, seconds=0):
    """Returns the tokens that the request used, or its refusal's reason."""
    lease = await guard.acquire(asking(most), user="ada")
    if not isinstance(lease, Lease):
        return pb.Reason.Name(lease.violations[0].reason)
    await asyncio.sleep(seconds)
    output = int(part * lease.admission.cost.output_tokens)
    return guard.settle(lease, Outcome(Ending.FINISHED, 10, output)).totals.tokens_at(1)


@pytest.mark.parametrize("key", ["limits", "user_limits"])
async def test_three_guards_use_a_budget_up_and_no_more(start, key):
    guards, chance = [await start(20_000, key) for _ in range(3)], random.Random(1)

    async def call(delay, *request):
        await asyncio.sleep(delay)
        return await use(*request)

    sizes = [chance.choice([50, 700, 3000, 8000]) for _ in range(60)]
    results = await asyncio.gather(
        *(
            call(chance.random() / 3, chance.choice(guards), most, chance.choice([0.1, 1]), 0.01)
            for most in sizes
        )
    )
    assert {each for each in results if isinstance(each, str)} == {"REASON_QUOTA_EXHAUSTED"}
    assert 19_900 < sum(each for each in results if not isinstance(each, str)) <= 20_000


async def test_an_unspent_budget_refuses_nobody_at_either_guard(start):
    guards = [await start(5000), await start(5000)]
    results = await asyncio.gather(*(use(guard, 8000, 0.004) for guard in guards * 8))
    assert all(20 < each < 40 for each in results)


async def test_a_user_who_has_spent_all_at_one_guard_gets_nothing_at_another(start):
    first, second = await start(5000, "user_limits"), await start(5000, "user_limits")
    assert [await use(second, 90), await use(first, 8000)] == [100, 4900]
    for guard in (second, await start(5000, "user_limits")):
        assert await use(guard, 90) == "REASON_QUOTA_EXHAUSTED"


@pytest.mark.parametrize("dies", [False, True])
async def test_a_guard_that_stops_or_dies_gives_its_reservations_back(start, monkeypatch, dies):
    first, second = await start(5000), await start(5000)
    await first.acquire(asking(8000))
    first.visiting.cancel()
    waiting = asyncio.create_task(use(second, 90))
    for _ in range(3):
        await second.record.sync()
    assert not waiting.done()
    if dies:
        monkeypatch.setattr(record, "DEAD_SECONDS", 0)
    else:
        await first.record.close()
    assert await waiting == 100


async def test_a_guard_that_was_taken_for_dead_does_not_use_its_old_grant(start, monkeypatch):
    frozen, other = await start(5000, "user_limits"), await start(5000, "user_limits")
    await use(frozen, 90)
    frozen.visiting.cancel()
    await frozen.record.sync()
    with monkeypatch.context() as patch:
        patch.setattr(record, "DEAD_SECONDS", 0)
        assert await use(other, 8000) == 4900
    await other.record.sync()
    await frozen.record.sync(only_grants=True)
    frozen.visiting = asyncio.create_task(frozen.record.run())
    assert await use(frozen, 90) == "REASON_QUOTA_EXHAUSTED"


async def test_far_from_the_end_no_request_waits_for_the_store(start):
    guards = [await start(10**6), await start(10**6)]
    for guard in guards:
        guard.visiting.cancel()
    leases = [await guard.acquire(asking(8000)) for guard in guards * 10]
    assert {lease.waited_for for lease in leases} == {None}


async def test_through_an_outage_guards_keep_to_their_parts(start, monkeypatch):
    monkeypatch.setattr(reservations, "GRANT_SECONDS", 0)
    guards = [await start(10_000), await start(10_000)]
    for guard in guards * 2:
        guard.record.reservations.prepare(guard.record.budgets)
        await guard.record.sync()
    for guard in guards:
        monkeypatch.setattr(guard.record.store, "exchange", Mock(side_effect=StoreError("down")))
        await guard.record.sync()
    checks = [await guard.check(asking(490), charge_quota=True) for guard in guards * 20]
    assert 16 <= sum(isinstance(each, Lease) for each in checks) <= 20


async def test_a_store_that_hangs_holds_a_new_user_up_only_until_it_counts_as_down(
    start, monkeypatch
):
    monkeypatch.setattr(record, "SLOW_SECONDS", 0.05)
    guard, over = await start(5000, "user_limits"), threading.Event()
    monkeypatch.setattr(guard.record.store, "exchange", lambda *_: over.wait())
    assert (await use(guard, 90), guard.record.up) == (100, False)
    guard.visiting.cancel()
    with suppress(asyncio.CancelledError):
        await guard.visiting
    over.set()


async def test_an_idle_users_grant_is_given_back_and_forgotten(start, monkeypatch):
    guard = await start(5000, "user_limits")
    await use(guard, 90)
    monkeypatch.setattr(reservations, "IDLE_SECONDS", 0)
    for _ in range(2):
        await guard.record.sync()
    with guard.record.store._transaction() as connection:
        assert not connection.exec_driver_sql("SELECT * FROM admission_grants").all()
    assert not guard.record.reservations.has_grants


async def test_a_guard_that_started_in_an_outage_asks_the_store_once_it_is_back(start, monkeypatch):
    first = await start(5000, "user_limits")
    await use(first, 8000)
    await first.record.sync()
    with monkeypatch.context() as patch:
        patch.setattr(UsageStore, "prepare", Mock(side_effect=StoreError("down")))
        second = await start(5000, "user_limits")
    await second.record.sync()
    assert second.record.up
    assert await use(second, 90) == "REASON_QUOTA_EXHAUSTED"


async def test_a_grant_that_is_more_than_is_left_does_not_keep_the_store_busy(start):
    guard = await start(10_000)
    guard.visiting.cancel()
    await guard.acquire(asking(990))
    await guard.record.sync()
    # Another guard has billed a request whose tokens were estimated too low.
    key = UsageKey(guard.record.today(), guard.record.budgets[0].payer.tenant, "", "m")
    guard.record.store.write("other", 1, {key: Totals(prompt_tokens=8500)})
    await guard.record.sync()
    waiting = await guard.begin(guard.acquire(asking(4000)))
    for _ in range(3):
        guard.record.reservations.wants_store.clear()
        await guard.record.sync()
    assert not (waiting.done() or guard.record.reservations.wants_store.is_set())
    waiting.cancel()

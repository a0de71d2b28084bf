"""A tenant's users: their turns, their limits and their budgets."""

from datetime import date
from statistics import median

import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.bounds.table import NAMES
from admission.v1 import verdict_pb2 as pb
from tests.scheduler.simulation import World
from tests.support.pipelines import Bench, settle

ASKED = {"prompt": [5] * 10, "max_tokens": 40}


async def use(bench, tenant="team", user="", output=40, cached=0):
    """The bound that refuses the request, or None once it has been served."""
    verdict = await bench.acquire(ASKED, tenant, user)
    if not isinstance(verdict, Lease):
        return NAMES[verdict.violations[0].bound]
    bench.settle(verdict, Outcome(Ending.FINISHED, 10, output, cached))
    await settle()
    return None


@pytest.mark.parametrize("flood", [(120, 300, (50, 400)), (100, 200, (1500, 4000))])
def test_beside_a_teammates_flood_a_user_waits_about_as_long_as_a_tenant(flood):
    def waits(tenant):
        world = World({"team": {}, "own": {}}, patience=400)
        world.keep(flood[0], "team", *flood[1:], user="flood").chat(tenant=tenant, user="mate")
        # The first requests of all overshoot a limit that nobody has stated.
        calls = [c for c in world.run(60).calls[tenant] if c.user == "mate" and c.began > 35]
        return median((call.first_token or world.now) - call.began for call in calls)

    assert waits("team") <= 2 * waits("own")


def test_users_share_their_tenants_turn_and_win_it_no_more():
    world = World({"many": {}, "one": {}}, sequences=32, patience=400)
    for user, callers in (("a", 90), ("b", 30), ("c", 30)):
        world.keep(callers, "many", 200, (50, 150), user=user)
    world.keep(60, "one", 200, (50, 150)).run(60)
    assert len(world.done["many"]) == pytest.approx(len(world.done["one"]), rel=0.15)
    served = [sum(call.user == user for call in world.done["many"]) for user in "abc"]
    assert max(served) < 1.3 * min(served)


@pytest.mark.parametrize(
    "limit",
    [
        "requests_per_minute: 2",
        "tokens_per_minute: 100",
        "tokens_per_day: 100",
        "tokens_per_month: 100",
    ],
)
async def test_a_user_limit_stops_one_user_and_no_teammate(smol, limit):
    bench = Bench(smol, f"tenants: {{team: {{user_limits: {{{limit}}}}}}}", guard=True)
    assert [await use(bench, user="a") for _ in range(3)] == [None, None, limit.split(":")[0]]
    assert await use(bench, user="b") is None


async def test_a_user_at_its_running_requests_waits_and_a_teammate_passes(smol):
    bench = Bench(smol, "tenants: {team: {user_limits: {running_requests: 1}}}", guard=True)
    first = await bench.acquire(ASKED, "team", "a")
    second = await bench.begin(bench.acquire(ASKED, "team", "a"))
    assert await use(bench, user="b") is None
    assert not second.done()
    bench.settle(first, Outcome(Ending.FINISHED))
    assert isinstance(await second, Lease)


async def test_a_spent_budget_says_when_it_resets_and_then_does(smol):
    policy = "tenants: {team: {limits: {tokens_per_day: 100, tokens_per_month: 150}}}"
    bench = Bench(smol, policy, guard=True)
    assert [await use(bench), await use(bench)] == [None, None]
    (found,) = (await bench.acquire(ASKED, "team")).violations
    assert found.reason == pb.REASON_QUOTA_EXHAUSTED
    assert "resets at 2030-01-31 00:00 UTC, and a retry before then is useless" in found.message
    bench.day = date(2030, 1, 31)
    assert [await use(bench), await use(bench)] == [None, "tokens_per_month"]
    bench.day = date(2030, 2, 1)
    assert await use(bench) is None


async def test_requests_under_way_hold_a_budget_and_give_back_what_they_leave(smol):
    bench = Bench(smol, "tenants: {team: {limits: {tokens_per_day: 100}}}", guard=True)
    running = [await bench.acquire(ASKED, "team") for _ in range(2)]
    third = await bench.begin(use(bench))
    assert not third.done()
    for lease in running:
        bench.settle(lease, Outcome(Ending.FAILED))
    assert await third is None


async def test_requests_without_max_tokens_run_side_by_side_under_a_budget(smol):
    bench = Bench(smol, "tenants: {team: {limits: {tokens_per_day: 13000}}}", guard=True)
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    calls = [await bench.begin(bench.acquire(chat, "team")) for _ in range(3)]
    assert [call.result().measured.cost.most_output for call in calls] == [4096] * 3


async def test_an_audited_budget_is_counted_and_refuses_nothing(smol):
    bench = Bench(smol, "tenants: {team: {audit_limits: {tokens_per_month: 50}}}", guard=True)
    assert [await use(bench) for _ in range(3)] == [None] * 3
    assert bench.metric("admission_audited_total", bound="tokens_per_month") == 2


async def test_users_that_have_left_are_not_counted_and_have_no_label(smol):
    bench = Bench(smol, "tenants: {team: {}}", guard=True)
    for user in range(500):
        bench.now += 1
        await use(bench, user=f"user-{user}")
        bench.scheduler.tick()
    samples = [s for family in bench.pipeline.metrics.registry.collect() for s in family.samples]
    assert "user-" not in str(samples)
    tenants = bench.pipeline.backend.tenants
    assert not tenants.users_running
    assert not tenants.users_waiting

"""What each way of ending costs, and what a quota makes of it."""

import json

import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.bounds.table import NAMES
from admission.v1 import verdict_pb2 as pb
from tests.support.pipelines import Bench, settle

ASKED = {"prompt": [5] * 10, "max_tokens": 400}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
LONG = {"content": "river " * 2970}


def guard(smol, policy=""):
    return Bench(smol, policy, guard=True)


@pytest.mark.parametrize(
    ("body", "outcome", "paid"),
    [
        (ASKED, Outcome(Ending.FINISHED, 12, 30, 8), (12, 8, 30)),
        (ASKED, Outcome(Ending.FINISHED), (10, 0, 400)),
        (ASKED, Outcome(Ending.FINISHED, 10**12, 10**12, 10**13), (8192, 8192, 8192)),
        (ASKED, Outcome(Ending.ABANDONED, None, 7), (10, 0, 7)),
        # Nobody saw these outputs. They ran for 3 seconds, at 50 tokens a second.
        (ASKED, Outcome(Ending.ABANDONED), (10, 0, 150)),
        (ASKED | {"n": 2}, Outcome(Ending.ABANDONED), (10, 0, 300)),
        (ASKED | {"max_tokens": 90}, Outcome(Ending.ABANDONED), (10, 0, 90)),
        (ASKED | {"include_reasoning": False}, Outcome(Ending.ABANDONED, None, 3), (10, 0, 150)),
        (ASKED, Outcome(Ending.FAILED, 12, 30), (0, 0, 0)),
        (ASKED, Outcome(Ending.ENGINE_LOST, 12, 30), (0, 0, 0)),
        (ASKED, Outcome(Ending.UNREPORTED), (0, 0, 0)),
    ],
)
async def test_quota_and_metrics_read_one_bill(smol, body, outcome, paid):
    bench = guard(smol, "limits: {tokens_per_minute: 60000}\ntenants: {neighbour: {}}")
    earlier = await bench.acquire(ASKED, "neighbour")
    bench.now += 2
    bench.settle(earlier, Outcome(Ending.FINISHED, 10, 100))
    lease = await bench.acquire(body)
    bench.now += 3
    bill = bench.settle(lease, outcome)
    prompt, cached, output = bill[1:4]
    assert (prompt, cached, output) == pytest.approx(paid, rel=0.01)
    assert bench.metric("admission_served_tokens_total", tenant="other") == prompt + output
    assert bench.metric("admission_cached_tokens_total", tenant="other") == cached
    reserved = lease.measured.cost.tokens
    assert await bench.quota_left(60_000) == min(60_000, 60_000 + reserved - prompt - output)


async def test_a_share_is_charged_for_a_prompt_that_was_only_expected_to_be_cached(smol):
    async def charged(cached):
        bench, history = guard(smol, "engine: {max_sequences: 4}"), [CHAT["messages"][0] | LONG]
        bench.settle(await bench.acquire({"messages": history}), Outcome(Ending.FINISHED, 3000, 1))
        lease = await bench.acquire({"messages": history + CHAT["messages"]})
        return bench.settle(lease, Outcome(Ending.FINISHED, 3020, 1, cached)).engine_seconds

    assert await charged(0) > 5 * max(await charged(None), await charged(2950))


async def test_cached_tokens_have_their_own_price(smol):
    bench = guard(smol, "limits: {tokens_per_minute: 5000}\ncached_token_price: 0.1")
    bench.settle(await bench.acquire(ASKED), Outcome(Ending.FINISHED, 3000, 20, 2000))
    assert await bench.quota_left(5000) == 5000 - 1000 - 200 - 20
    assert bench.metric("admission_usage_tokens_total", kind="prompt") == 3000


@pytest.mark.parametrize("limits", ["", ", max_tokens: 4000"])
async def test_a_default_of_ours_refuses_nobody(smol, limits):
    bench = guard(smol, f"limits: {{tokens_per_minute: 1000{limits}}}")
    bench.settle(await bench.acquire(CHAT), Outcome(Ending.FINISHED, 30, 20))
    assert await bench.quota_left(1000) == 950
    assert all([isinstance(await bench.acquire(CHAT), Lease) for _ in range(5)])


@pytest.mark.parametrize("tokens", [50, 1900])
async def test_the_time_to_retry_leaves_out_a_reservation_that_may_come_back(smol, tokens):
    bench = guard(smol, "limits: {tokens_per_minute: 2000}")
    stream = await bench.acquire(ASKED | {"max_tokens": 8000})
    refusal = await bench.acquire(ASKED | {"max_tokens": tokens})
    assert 0 < refusal.retry_after.ToMilliseconds() <= 2000
    bench.settle(stream, Outcome(Ending.FINISHED, 10, 40))
    await settle()
    assert isinstance(await bench.acquire(ASKED | {"max_tokens": tokens}), Lease)


async def test_a_debt_that_is_real_is_told_in_full(smol):
    bench = guard(smol, "limits: {tokens_per_minute: 2000}")
    bench.settle(await bench.acquire(ASKED | {"max_tokens": 8000}), Outcome(Ending.FINISHED))
    await settle()
    assert (await bench.acquire(ASKED)).retry_after.ToSeconds() > 180


@pytest.mark.parametrize(("n", "written"), [(1, 4000), (8, 1246)])
async def test_a_limit_that_is_written_in_fits_the_request_and_is_its_price(smol, n, written):
    bench = guard(smol, "limits: {max_tokens: 4000, request_tokens: 10000}")
    measured = (await bench.acquire(CHAT | {"n": n})).measured
    assert json.loads(measured.adjusted)["max_tokens"] == written
    assert measured.cost.output_tokens == n * written


@pytest.mark.parametrize(
    "limit",
    [
        "n: 1",
        "messages: 1",
        "request_bytes: 20",
        "prompt_tokens: 5",
        "request_tokens: 9",
        "temperature: 0",
    ],
)
async def test_a_tenant_that_observes_keeps_its_model_and_cost(smol, limit):
    body = {"messages": CHAT["messages"] * 900, "n": 2, "max_tokens": 9, "temperature": 1}
    bench = guard(smol, f"tenants: {{trial: {{mode: observe, limits: {{{limit}}}}}}}")
    observed, plain = await bench.acquire(body, "trial"), await bench.acquire(body)
    assert [NAMES[each.bound] for each in observed.admission.audited] == [limit.split(":")[0]]
    assert (observed.measured.model, observed.measured.cost) == (smol.name, plain.measured.cost)


async def test_a_lost_report_counts_in_the_share_and_a_late_one_in_the_quota(smol):
    policy = (
        "engine: {max_sequences: 1}\nlimits: {tokens_per_minute: 9000}\ntenants: {a: {}, b: {}}"
    )
    bench = guard(smol, policy)
    late = await bench.acquire(ASKED, "a")
    waiting = [await bench.begin(bench.acquire(ASKED, tenant)) for tenant in "ab"]
    bench.settle(late, Outcome(Ending.UNREPORTED))
    bench.settle(
        bench.pipeline.restore(late.caller, late.measured, 1), Outcome(Ending.FINISHED, 10, 300)
    )
    assert await bench.quota_left(9000, "a") == 9000 - 310 - 410
    assert [each.done() for each in waiting] == [False, True]


@pytest.mark.parametrize("ending", [Ending.ENGINE_LOST, Ending.FAILED, Ending.PREEMPTED])
async def test_tokens_that_are_waived_still_took_the_engines_time(smol, ending):
    bench = guard(smol, "engine: {max_sequences: 1}")
    bill = bench.settle(await bench.acquire(ASKED), Outcome(ending))
    assert (bill.totals.tokens_at(1), bench.metric("admission_engine_time_share") > 0) == (0, True)


async def test_a_request_that_never_ran_is_not_counted_as_one(smol):
    bench = guard(smol, "limits: {requests_per_minute: 1}")
    bench.settle(await bench.acquire(ASKED), Outcome(Ending.FAILED))
    await settle()
    bench.settle(await bench.acquire(ASKED), Outcome(Ending.FINISHED))
    await settle()
    assert isinstance(await bench.acquire(ASKED), pb.Refusal)

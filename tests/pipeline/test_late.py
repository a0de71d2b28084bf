"""`when_late: refuse`: a request that would miss its tenant's target gets a typed refusal."""

import grpc
import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.dialects.errors import openai_error
from admission.gateway.status import as_grpc
from admission.v1 import verdict_pb2 as pb
from tests.support.pipelines import Bench, settle

ASKED = {"prompt": "Hi", "max_tokens": 9}
ONE_SLOT = "engine: {max_sequences: 1}\n"


def policy(more=""):
    limits = "limits: {tokens_per_minute: 1000, tokens_per_day: 5000}"
    return f"tenants: {{chat: {{target: {{first_token_seconds: 1}}, {limits}, {more}}}}}"


async def wait_too_long(bench, call):
    waiting = await bench.begin(call)
    bench.now += 2
    bench.pipeline.backend.tick()
    await settle()
    return waiting


@pytest.mark.parametrize("rpc", ["Acquire", "Generate"])
async def test_a_late_request_is_refused_typed_counted_and_free(smol, rpc):
    guard = rpc == "Acquire"
    bench = Bench(smol, ONE_SLOT * guard + policy("when_late: refuse"), guard=guard)
    call = bench.acquire if guard else bench.generate
    await call(ASKED)
    waiting = await bench.begin(call(ASKED, "chat"))
    # The bucket's own clock stands still, so only a refund can fill it.
    bench.scheduler.clock = lambda: 2
    bench.scheduler.tick()
    refusal = await waiting

    (found,) = refusal.violations
    assert (found.bound, found.reason) == (pb.BOUND_TARGET, pb.REASON_OVERLOADED)
    assert "latency target" in found.message
    assert as_grpc(refusal).code == grpc.StatusCode.RESOURCE_EXHAUSTED
    answer = openai_error(refusal)
    assert (answer.status, int(answer.headers["retry-after"]) >= 1) == (429, True)
    assert bench.metric("admission_refusals_total", bound="target", tenant="chat") == 1
    assert bench.metric("admission_engine_refusals_total", bound="target") == 1
    assert bench.metric("admission_requests_total", rpc=rpc, tenant="chat") == 1
    assert bench.metric("admission_target_requests_total", outcome="refused") == 1
    assert await bench.quota_left(1000, "chat") == 1000
    budgets = bench.pipeline.settlement.budgets
    (left,) = budgets.allowances(bench.pipeline.policies.current.tenant("chat"), "")
    assert (left.remaining, budgets._held) == (5000, {})


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ("", {}),
        ("when_late: serve", {}),
        ("when_late: refuse, mode: observe", {}),
        ("when_late: refuse", {"service_tier": "flex"}),
    ],
)
async def test_any_other_late_request_is_served(smol, settings, fields):
    bench = Bench(smol, ONE_SLOT + policy(settings), guard=True)
    running = await bench.acquire(ASKED)
    waiting = await wait_too_long(bench, bench.acquire(ASKED | fields, "chat"))
    assert not waiting.done()
    bench.settle(running, Outcome(Ending.FINISHED))
    assert isinstance(await waiting, Lease)


async def test_the_sampler_refuses_no_observing_tenant_for_being_late(smol):
    bench = Bench(smol, policy("when_late: refuse, mode: observe"))
    await bench.generate(ASKED)
    waiting = await wait_too_long(bench, bench.generate(ASKED, "chat"))
    assert waiting.cancel()


async def test_a_ticket_says_how_many_prompts_its_tokens_belong_to(smol):
    lease = await Bench(smol, guard=True).acquire(
        {"prompt": [[5] * 10] * 3, "max_tokens": 1, "n": 2}
    )
    assert (lease.ticket.prompt_tokens, lease.ticket.prompts, lease.ticket.sequences) == (30, 3, 6)

"""Calls that only count tokens take a turn, and are not billed."""

import asyncio
import json

from admission.accounts.bill import Ending, Outcome
from admission.accounts.caller import Caller, Want
from admission.dialects.table import dialect_of
from admission.engines import Backend
from admission.policy.policy import build_policy
from admission.policy.schema import parse
from admission.scheduler.capacity import WaitReason
from tests.support.pipelines import Bench, settle

POLICY = "tenants: {a: {limits: {requests_per_minute: 1}}, b: {}}\nengine: {max_sequences: %d}"
FINISHED = Outcome(Ending.FINISHED)
LONG = "word " * 200_000


async def begin(bench, tenant, path="/tokenize", **body):
    sent = dialect_of(path).submission(json.dumps({"prompt": "Hi"} | body).encode())
    return await bench.begin(
        bench.pipeline.admit(Caller("Acquire", tenant, wants=Want.LEASE), sent)
    )


async def test_a_flood_of_counting_goes_in_turn_with_other_tenants_and_costs_nothing(smol):
    bench = Bench(smol, POLICY % 1, guard=True)
    flood = [await begin(bench, "a") for _ in range(4)]
    other = await begin(bench, "b", "/v1/completions")
    assert [call.done() for call in (*flood, other)] == [True, False, False, False, False]
    for call in flood[:2]:
        assert bench.settle(call.result(), Outcome(Ending.FINISHED, 500, 500)).totals == (0,) * 8
        await settle()
    assert (other.done(), flood[2].done()) == (True, False)
    bench.settle(other.result(), FINISHED)
    await settle()
    assert flood[2].result().started


async def test_long_texts_reach_the_tokenizer_one_at_a_time_and_hold_up_nothing_else(smol):
    bench = Bench(smol, POLICY % 100, guard=True)
    first = await begin(bench, "b", prompt=LONG)
    cut = await begin(bench, "b", "/v1/completions", prompt=LONG, truncate_prompt_tokens=10)
    bench.now = 0.01
    last = await begin(bench, "b", prompt=LONG)
    assert bench.scheduler.flows.by_key["b", False].wait_reason is WaitReason.TOKENIZER
    assert (await begin(bench, "a", "/v1/completions")).done()
    bench.settle(first.result(), FINISHED)
    bench.scheduler.tick()
    await settle()
    assert (cut.done(), last.done()) == (True, False)
    # The engine goes on with a text whose client has left.
    bench.settle(cut.result(), Outcome(Ending.ABANDONED))
    for bench.now, started in ((1, False), (3, True)):
        bench.scheduler.tick()
        await settle()
        assert last.done() == started


async def test_a_fault_in_a_tick_is_counted_and_the_queue_goes_on(smol, monkeypatch, caplog):
    bench, ticks = Bench(smol, POLICY % 1, guard=True), []
    monkeypatch.setattr(bench.scheduler, "tick", lambda: 1 / (ticks.append(1) or len(ticks) - 1))
    ticking = await bench.begin(Backend.run(backend := bench.pipeline.backend))
    while len(ticks) < 2 and not ticking.done():
        await asyncio.sleep(0.01)
    assert ticking.cancel()
    assert backend.scheduler_faults == 1
    assert "ZeroDivisionError" in caplog.text


async def test_a_raised_running_requests_reaches_those_that_wait(smol):
    bench = Bench(smol, "limits: {running_requests: 1}", guard=True)
    calls = [await begin(bench, "", "/v1/completions") for _ in range(4)]
    raised = build_policy(parse(b"limits: {running_requests: 3}"), bench.pipeline.backend)
    bench.pipeline.backlog.configure(raised)
    await settle()
    assert [call.done() for call in calls] == [True, True, True, False]


async def test_a_request_that_was_judged_before_a_reload_does_not_bring_the_old_limit_back(smol):
    bench = Bench(smol, "limits: {running_requests: 50}", guard=True)
    lowered = build_policy(parse(b"limits: {running_requests: 1}"), bench.pipeline.backend)
    # The calls are still judged under the old policy.
    bench.pipeline.backlog.configure(lowered)
    calls = [await begin(bench, "", "/v1/completions") for _ in range(22)]
    assert sum(call.done() for call in calls) == 1

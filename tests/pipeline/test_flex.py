"""Flex gives way however often it must, and is run again without a new place in the queue."""

import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.gateway import reports
from admission.v1 import verdict_pb2 as pb
from tests.support.pipelines import Bench, settle

ASKED = {"prompt": [5], "max_tokens": 9}
FLEX = ASKED | {"service_tier": "flex"}
ONE_SLOT = "engine: {max_sequences: 1}\n"


async def test_after_ten_preemptions_the_flex_request_is_the_one_that_is_refused(smol):
    bench = Bench(smol, ONE_SLOT, guard=True)
    for attempt in range(1, 11):
        flex = await bench.acquire(FLEX, attempt=attempt)
        ordinary = await bench.begin(bench.acquire(ASKED))
        bench.now += 1
        bench.scheduler.tick()
        assert flex.preempted
        bench.settle(flex, Outcome(Ending.PREEMPTED, runs_again=True))
        bench.settle(await ordinary, Outcome(Ending.FINISHED))
    refusal = await bench.acquire(FLEX, attempt=11)
    assert refusal.violations[0].reason == pb.REASON_OVERLOADED
    assert refusal.HasField("retry_after")
    assert isinstance(await bench.acquire(ASKED, attempt=11), Lease)


@pytest.mark.parametrize("body", [ASKED, FLEX])
async def test_a_request_runs_again_although_its_tenants_queued_bytes_are_full(smol, body):
    bench, large = Bench(smol, ONE_SLOT + "limits: {queued_bytes: 5000}", guard=True), "x" * 2000
    running = await bench.acquire(ASKED)
    first = await bench.begin(bench.acquire(ASKED | {"user": large}))
    again = [await bench.begin(bench.acquire(body | {"user": large}, attempt=2)) for _ in range(3)]
    # They have taken none of the bytes that new requests may use.
    second = await bench.begin(bench.acquire(ASKED | {"user": large}))
    (found,) = (await bench.acquire(ASKED | {"user": large})).violations
    assert found.bound == pb.BOUND_QUEUED_BYTES
    calls = {first, second, *again}
    while calls:
        bench.settle(running, Outcome(Ending.FINISHED))
        await settle()
        (started,) = (each for each in calls if each.done())
        calls.remove(started)
        running = started.result()
        assert isinstance(running, Lease)


async def test_flex_holds_the_wanted_replicas_at_one(smol):
    bench = Bench(smol, ONE_SLOT, guard=True)
    running, *waiting = [await bench.begin(bench.acquire(FLEX)) for _ in range(50)]

    def wanted_after(seconds):
        bench.now += seconds
        bench.scheduler.tick()
        return bench.metric("admission_engine_wanted_replicas")

    assert [wanted_after(1), wanted_after(400)] == [1, 1]
    for each in waiting:
        each.cancel()
    await settle()
    assert wanted_after(400) == 1
    bench.settle(await running, Outcome(Ending.FINISHED))
    assert wanted_after(400) == 0


@pytest.mark.parametrize(("left", "abandoned"), [(True, 1), (False, 0)])
async def test_a_lease_whose_client_had_left_is_not_unreported(smol, monkeypatch, left, abandoned):
    monkeypatch.setattr(reports, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(reports, "LOST_SECONDS", 0 if not left else 60)
    bench = Bench(smol, ONE_SLOT, guard=True)
    from_envoy, lease = reports.Reports(bench.pipeline), await bench.acquire(ASKED)
    from_envoy.release(from_envoy.expect(lease, "openai"))
    assert from_envoy.take({"left": lease.caller.request_id if left else "another"})
    await settle()
    assert bench.metric("admission_abandoned_total") == abandoned
    assert bench.metric("admission_unreported_leases_total") == 1 - abandoned

"""A model's fallback takes what is late, what has waited too long, and what has no engine."""

import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.caller import Caller, Want
from admission.accounts.lease import Lease
from admission.bounds.table import NAMES
from admission.gateway import native
from admission.policy.policy import build_policy
from admission.policy.schema import parse
from admission.v1.admission_pb2 import AcquireRequest
from tests.support.pipelines import Bench, settle

TARGET = {"target": {"first_token_seconds": 1}}
SLOT = {"engine": {"max_sequences": 1}}
POLICY = {
    "models": {
        "big": {**SLOT, "fallback": "small", "aliases": "large", "price": {"output": 10}},
        "small": {**SLOT, "served_as": "small-v2", "price": {"output": 1}},
        "tiny": SLOT,
    },
    "tenants": {
        "serves": {**TARGET, "limits": {"requests_per_minute": 1}},
        "refuses": {**TARGET, "when_late": "refuse"},
        "narrow": {**TARGET, "models": ["big"]},
        "observes": {**TARGET, "mode": "observe"},
        "hasty": {"limits": {"queue_seconds": 0.01}},
    },
}
# Only `small` has too short a context for this prompt.
LONG, SHORT = {"prompt": "word " * 100}, 50


def asked(model="big", **fields):
    return {"model": model, "prompt": "Hi", "max_tokens": 9, **fields}


def bound_of(refusal):
    return NAMES[refusal.violations[0].bound]


class Fleet(Bench):
    def __init__(self, smol, **sections):
        super().__init__(smol, guard=True)
        self.smol, self.backend, self.lines = smol, self.pipeline.backend, []
        self.pipeline.settlement.request_log = SimpleNamespace(
            write=lambda lease, ending, *_: self.lines.append((lease.tenant.name, ending))
        )
        self.load(**sections)

    def load(self, **sections):
        models = {name: own | sections.get(name, {}) for name, own in POLICY["models"].items()}
        file = parse(json.dumps(POLICY | {"models": models}).encode())
        loaded = dict.fromkeys(["big", "tiny"], self.smol)
        loaded["small"] = replace(self.smol, context_tokens=SHORT)
        self.pipeline.policies.current = policy = build_policy(file, self.backend, loaded)
        self.backend.configure(policy)
        self.pipeline.backlog.configure(policy)
        for scheduler in self.backend.schedulers:
            scheduler.clock = lambda: self.now

    def set_up(self, model, up):
        scheduler = self.backend.scheduler(model)
        scheduler.replicas[0].up = up
        scheduler.refresh()

    async def after(self, seconds):
        self.now += seconds
        self.backend.tick()
        await settle()

    def post(self, path, body, tenant="", **caller):
        sent = AcquireRequest(http={"path": path, "body": json.dumps(body).encode()})
        submission = native.submission(AcquireRequest, sent.SerializeToString())
        return self.pipeline.admit(
            Caller("Acquire", tenant, wants=Want.LEASE, **caller), submission
        )


@pytest.fixture
def fleet(smol):
    return Fleet(smol)


@pytest.mark.parametrize("tenant", ["serves", "refuses"])
async def test_a_late_request_runs_and_is_billed_once_as_one_for_the_fallback(fleet, tenant):
    await fleet.acquire(asked())
    waiting = await fleet.begin(fleet.acquire(asked("large"), tenant))
    sent_by = time.time()
    await fleet.after(2)
    lease = await waiting

    assert (lease.admission.fallback_model, lease.fallback_from) == ("small", "big")
    assert json.loads(lease.measured.adjusted_body)["model"] == "small-v2"
    assert lease.arrived_at <= sent_by
    assert fleet.settle(lease, Outcome(Ending.FINISHED, 1, 5)).cost == 5 * 10**6
    assert fleet.lines == [(tenant, "finished")]
    labels = {"tenant": tenant, "model": "big", "fallback": "small", "reason": "target"}
    assert fleet.metric("admission_fallbacks_total", **labels) == 1
    assert fleet.metric("admission_requests_total", tenant=tenant) == 1
    assert fleet.metric("admission_usage_tokens_total", model="small", kind="output") == 5
    assert not fleet.metric("admission_refusals_total")
    assert not fleet.metric("admission_target_requests_total", outcome="refused")


async def test_the_fallback_waits_for_a_slow_quota_store_to_refund_the_first_try(fleet):
    take = fleet.buckets.take

    async def refunds_slowly(bucket, need, amount):
        await asyncio.sleep(0.01 * (amount < 0))
        return await take(bucket, need, amount)

    fleet.buckets.take = refunds_slowly
    fleet.set_up("big", False)
    assert (await asyncio.wait_for(fleet.acquire(asked(), "serves"), 10)).fallback_from == "big"


async def test_a_request_that_fits_stays_with_its_own_model(fleet):
    lease = await fleet.acquire(asked(), "refuses")
    assert (lease.measured.model, lease.admission.fallback_model) == ("big", "")


async def hinder(fleet, obstacle):
    """Returns the fields of a request that the fallback can't take."""
    if obstacle == "down":
        fleet.set_up("small", False)
    if obstacle == "late too":
        await fleet.acquire(asked("small"))
    return LONG if obstacle == "its bounds" else {}


OBSTACLES = pytest.mark.parametrize("obstacle", ["down", "late too", "its bounds"])


@OBSTACLES
async def test_under_serve_what_the_fallback_cannot_take_returns_and_is_served(fleet, obstacle):
    running = await fleet.acquire(asked())
    waiting = await fleet.begin(fleet.acquire(asked(**await hinder(fleet, obstacle)), "serves"))
    for _ in range(4):
        await fleet.after(2)
    fleet.settle(running, Outcome(Ending.FINISHED))
    lease = await waiting
    assert (lease.measured.model, lease.fallback_from) == ("big", "")
    assert (lease.ticket.sheds_late, json.loads(lease.measured.adjusted)["model"]) == (False, "big")
    assert not fleet.metric("admission_refusals_total") + fleet.metric("admission_fallbacks_total")


@OBSTACLES
async def test_under_refuse_it_is_refused_once_under_target(fleet, obstacle):
    await fleet.acquire(asked())
    waiting = await fleet.begin(fleet.acquire(asked(**await hinder(fleet, obstacle)), "refuses"))
    for _ in range(2):
        await fleet.after(2)
    assert bound_of(await waiting) == "target"
    assert fleet.lines == [("refuses", "refused")]
    assert fleet.metric("admission_refusals_total") == 1
    assert fleet.metric("admission_target_requests_total", model="big", outcome="refused") == 1


async def test_anybody_goes_at_once_if_the_engine_is_down_and_still_asks_for_a_replica(fleet):
    fleet.set_up("big", False)
    await fleet.after(1)
    assert fleet.metric("admission_engine_wanted_replicas", engine="big") == 0
    assert (await fleet.acquire(asked())).fallback_reason == "engine"
    await fleet.after(1)
    assert fleet.metric("admission_engine_wanted_replicas", engine="big") == 1


async def test_a_waiting_request_goes_when_its_engine_goes_down(fleet):
    await fleet.acquire(asked())
    waiting = await fleet.begin(fleet.acquire(asked()))
    await fleet.after(2)
    assert not waiting.done()
    fleet.set_up("big", False)
    await fleet.after(0)
    assert waiting.result().measured.model == "small"
    assert not fleet.pipeline.backlog._may_leave


@pytest.mark.parametrize("first", ["big", "small"])
async def test_with_both_down_it_takes_the_first_to_come_up(fleet, first):
    fleet.set_up("big", False)
    fleet.set_up("small", False)
    waiting = await fleet.begin(fleet.acquire(asked()))
    await fleet.after(2)
    fleet.set_up(first, True)
    await fleet.after(0)
    assert waiting.result().measured.model == first


async def test_with_its_engine_down_when_late_decides_at_a_busy_fallback(fleet):
    fleet.set_up("big", False)
    running = await fleet.acquire(asked("small"))
    served, refused = [await fleet.begin(fleet.acquire(asked(), t)) for t in ("serves", "refuses")]
    await fleet.after(2)
    assert bound_of(refused.result()) == "target"
    fleet.settle(running, Outcome(Ending.FINISHED))
    assert (await served).measured.model == "small"


async def test_it_goes_when_its_queue_seconds_run_out_and_waits_no_longer_there(fleet):
    await fleet.acquire(asked())
    lease = await fleet.acquire(asked(), "hasty")
    assert (lease.fallback_reason, lease.admission.queue_seconds >= 0.01) == ("queue_seconds", True)
    assert bound_of(await fleet.acquire(asked(), "hasty")) == "queue_seconds"


async def test_a_caller_whose_deadline_has_come_gets_no_lease_on_the_fallback(fleet):
    await fleet.acquire(asked())
    refusal = await fleet.post("/v1/completions", asked(), deadline=time.monotonic() + 0.06)
    assert bound_of(refusal) == "queue_seconds"


async def test_the_fallbacks_own_fallback_is_next(smol):
    fleet = Fleet(smol, small={"fallback": "tiny"})
    fleet.set_up("big", False)
    lease = await fleet.acquire(asked(**LONG))
    assert (lease.fallback_from, lease.admission.fallback_model) == ("big", "tiny")


@pytest.mark.parametrize(
    ("tenant", "path", "fields"),
    [
        ("narrow", "completions", {"prompt": "Hi"}),
        ("observes", "completions", {"prompt": "Hi"}),
        ("", "completions", {"prompt": "Hi", "service_tier": "flex"}),
        ("", "completions", {"prompt": "Hi", "prompt_logprobs": 1}),
        ("", "completions", {"prompt": "Hi", "model": "big:adapter"}),
        ("", "responses", {"input": "Hi", "previous_response_id": "resp_1"}),
        ("", "embeddings", {"input": "Hi"}),
        ("", "score", {"text_1": "Hi", "text_2": "Ho"}),
    ],
)
async def test_these_wait_for_their_own_model(fleet, tenant, path, fields):
    fleet.set_up("big", False)
    waiting = await fleet.begin(fleet.post(f"/v1/{path}", {"model": "big", **fields}, tenant))
    await fleet.after(2)
    assert not waiting.done()
    fleet.set_up("big", True)
    lease = await waiting
    assert (lease.measured.model, lease.ticket.sheds_late) == ("big", False)


@pytest.mark.parametrize("fields", [{"prompt": [5]}, {"logit_bias": {"5": 1}}])
async def test_token_ids_go_only_to_a_model_with_the_same_tokenizer(fleet, fields):
    fleet.set_up("big", False)
    fleet.settle(lease := await fleet.acquire(asked(**fields)), Outcome(Ending.FINISHED))
    assert lease.measured.model == "small"
    named = fleet.backend._catalog.named
    named["small"] = replace(named["small"], tokenizer=SimpleNamespace(size=7))
    waiting = await fleet.begin(fleet.acquire(asked(**fields)))
    assert waiting.cancel()


async def test_a_fallback_that_a_reload_has_taken_away_gets_nothing(fleet):
    running = await fleet.acquire(asked())
    waiting = await fleet.begin(fleet.acquire(asked(), "serves"))
    fleet.load(big={"fallback": None})
    await fleet.after(2)
    fleet.settle(running, Outcome(Ending.FINISHED))
    assert isinstance(lease := await waiting, Lease)
    assert lease.measured.model == "big"


async def test_a_client_that_leaves_at_the_fallback_leaves_nothing_behind(fleet):
    fleet.set_up("big", False)
    await fleet.acquire(asked("small"))
    waiting = await fleet.begin(fleet.acquire(asked(), "serves"))
    waiting.cancel()
    await settle()
    assert fleet.lines == [("serves", "never_ran")]
    assert not fleet.metric("admission_queued_requests") + fleet.metric("admission_queued_bytes")
    assert not fleet.pipeline.backlog._may_leave

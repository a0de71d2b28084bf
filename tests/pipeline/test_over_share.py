"""The log, the metrics and `admission top` say who is over their share."""

import math

import pytest
from prometheus_client import generate_latest

from admission.cli.top import Scrape, frame
from admission.engines.backend import why_missed
from admission.scheduler.fit.slo_tracker import Standing
from admission.scheduler.ticket import FlowKey
from tests.support.pipelines import Bench

POLICY = """
engine: {max_sequences: 8}
tenants: {chat: {target: {first_token_seconds: 1}}, search: {}, batch: {priority: -1}}
"""
CHAT = FlowKey("chat")
FORGER = "script\nERROR forged"


@pytest.fixture
async def bench(smol):
    bench = Bench(smol, POLICY, guard=True)
    for tenant in ("chat", "search", "batch"):
        await bench.acquire({"prompt": "Hi"}, tenant)
    bench.slos = bench.scheduler.slos
    (bench.slo,) = bench.slos.active
    bench.flows = {key.tenant: flow for key, flow in bench.scheduler.flows.by_key.items()}
    return bench


@pytest.mark.parametrize(
    ("standing", "over", "says"),
    [
        (Standing(CHAT), [], "the engine is slower"),
        (Standing(CHAT), ["batch"], "the engine is slower"),
        (
            Standing(CHAT, {CHAT: math.inf}, heavy_users={""}),
            ["chat"],
            "it asks for more than its share",
        ),
        (Standing(CHAT), ["search"], "over their share: 'search'"),
        (Standing(CHAT, {FlowKey("search"): 0.5}), [], "over their share: 'search'"),
        (
            Standing(CHAT, {CHAT: math.inf}, heavy_users={"ann"}, has_light_users=True),
            [],
            "their share: 'ann'",
        ),
        (Standing(CHAT, heavy_users={*"abcdefg"}, has_light_users=True), [], "'e' and 2 more"),
    ],
)
async def test_the_engine_is_blamed_only_if_nobody_is_over_their_share(bench, standing, over, says):
    bench.slo.standing, bench.slo.late, bench.slo.too_slow = standing, 1, 1
    assert says in why_missed(bench.slo, [bench.flows[name] for name in over])


async def test_a_surge_is_named_once_although_every_target_is_kept(bench, caplog):
    bench.scheduler.tick = lambda: None
    bench.slos.over_share = [bench.flows["search"]]
    bench.slo.standing = Standing(CHAT, heavy_users={FORGER}, has_light_users=True)
    for _ in range(3):
        bench.pipeline.backend.tick()
    assert caplog.messages == [
        "Tenant 'search' asks for more than its share of the engine.",
        "Users of tenant 'chat' are over their share: 'script\\nERROR forged'.",
    ]
    page = generate_latest(bench.pipeline.metrics.registry).decode()
    assert "forged" not in page
    scrape = Scrape(page)
    assert scrape.by("over_share", "tenant") == {"search": 1, "chat": 0, "batch": 0, "other": 0}
    head, *rows = frame(scrape, None).split("\n\n")[0].splitlines()
    start, end = head.lower().index("over"), head.lower().index("budget")
    shown = {row.split()[0]: row[start:end].strip() for row in rows}
    assert shown == {"search": "tenant", "chat": "1 user", "batch": "-", "other": "-"}

"""Which series a policy starts and ends, and what `admission top` keeps of them."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from prometheus_client import generate_latest

from admission.accounts.bill import Bill, Ending
from admission.cli.top import Scrape, frame
from admission.engines import External
from admission.model import Catalog
from admission.policy.policy import build_policy, read_policy
from admission.telemetry.metrics import LINGER_SECONDS, Metrics

TARGET = {"target": {"first_token_seconds": 1}}


async def follow(metrics, tenants, models):
    sections = {name: {"aliases": f"{name}-alias", "engine": {"url": name}} for name in models}
    file = read_policy(json.dumps({"tenants": tenants, "models": sections}).encode(), External)
    policy = build_policy(file, External)
    await metrics.follow(policy, Catalog(None, policy.models), set(models))


def labels(metrics, *names):
    samples = (each for family in metrics.registry.collect() for each in family.samples)
    return {tuple(map(s.labels.get, names)) for s in samples if s.labels.keys() >= set(names)}


async def sweep():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
async def metrics():
    task = asyncio.create_task((made := Metrics()).drop_removed_series())
    yield made
    assert task.cancel()


async def test_a_tenant_starts_series_only_for_the_models_that_it_may_call(metrics):
    await follow(metrics, {"narrow": {"models": ["a-alias"], **TARGET}}, "ab")
    pairs = {("narrow", "a"), ("narrow", "unknown"), *(("other", m) for m in (*"ab", "unknown"))}
    assert labels(metrics, "tenant", "model") == pairs


async def test_tenants_that_may_call_very_many_models_start_no_series_for_them(metrics):
    tenants = {f"t{n}": TARGET for n in range(50)} | {"narrow": {"models": ["m7"]}}
    await follow(metrics, tenants, [f"m{n}" for n in range(200)])
    assert {e for e in labels(metrics, "tenant", "model") if "unknown" not in e} == {
        ("narrow", "m7")
    }


async def test_what_a_reload_removes_loses_its_series_once_they_stand_still(metrics, monkeypatch):
    bill = Bill(Ending.FINISHED, output_tokens=5)
    await follow(metrics, {"idle": TARGET, "busy": {}}, "ab")
    metrics.count_bill("busy", "b", bill)
    await follow(metrics, {}, "a")
    await sweep()
    kept = {("other", "a"), ("other", "unknown")}
    assert labels(metrics, "tenant", "model") == kept | {("busy", "b")}
    assert (labels(metrics, "tenant"), labels(metrics, "engine")) == (
        {("other",), ("busy",)},
        {("a",)},
    )

    # A request that was still running ends, just when its series was due to go.
    metrics.count_bill("busy", "b", bill)
    for sweeps, served in ((1, 10), (2, None)):
        clock = SimpleNamespace(monotonic=lambda n=sweeps: time.monotonic() + n * LINGER_SECONDS)
        monkeypatch.setattr("admission.telemetry.metrics.time", clock)
        await follow(metrics, {}, "a")
        await sweep()
        read = metrics.registry.get_sample_value
        assert read("admission_served_tokens_total", {"tenant": "busy"}) == served
    assert labels(metrics, "tenant", "model") == kept


def test_top_shows_the_means_since_the_totals_that_it_kept():
    metrics, scrapes = Metrics(), []
    for seconds, on_time in ((9, False), (2, True)):
        for model in "ab":
            bill = Bill(Ending.FINISHED, first_token_seconds=seconds, on_time=on_time)
            metrics.count_timing("team", model, bill._replace(token_seconds=seconds / 100))
        scrapes.append(Scrape(generate_latest(metrics.registry).decode()))
    then = scrapes[0].totals()
    assert {tenant for by_tenant in then.values() for tenant in by_tenant} == {"team"}
    assert frame(scrapes[1], then).splitlines()[1].split()[5:10] == [
        "2.00",
        "s",
        "50/s",
        "-",
        "100%",
    ]

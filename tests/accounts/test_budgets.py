"""No request runs far past a budget, and an unspent one refuses no ordinary call."""

import json

import pytest

from admission.accounts.bill import Ending, Outcome
from admission.accounts.lease import Lease
from admission.v1 import verdict_pb2 as pb
from tests.support.pipelines import Bench, settle


def budget(smol, tokens, key="limits", **options):
    return Bench(smol, f"{key}: {{tokens_per_day: {tokens}}}", **{"guard": True} | options)


def asking(**more):
    return {"prompt": [5] * 10, "max_tokens": 8000} | more


@pytest.mark.parametrize("key", ["limits", "user_limits"])
@pytest.mark.parametrize(
    ("body", "written"),
    [
        (asking(), {"max_tokens": 990}),
        (asking(n=10), {"max_tokens": 99}),
        (asking(n_predict=8000), {"max_tokens": 990, "n_predict": 990}),
        ({"messages": [{"role": "user", "content": "Hi"}]}, {"max_tokens": 969}),
    ],
)
async def test_max_tokens_is_lowered_to_what_is_left(smol, key, body, written):
    lease = await budget(smol, 1000, key).acquire(body)
    assert json.loads(lease.measured.adjusted) == body | written


async def test_the_sampler_stops_there_too(smol):
    started = await budget(smol, 1000, guard=False).generate(asking())
    assert started.admission.cost.output_tokens == 990


async def test_a_request_that_fits_is_not_changed(smol):
    assert (await budget(smol, 9000).acquire(asking())).measured.adjusted is None


@pytest.mark.parametrize("more", [{"n": 128}, {"min_tokens": 4000}])
async def test_a_request_that_cannot_be_made_to_fit_is_refused(smol, more):
    (found,) = (await budget(smol, 1000).acquire(asking(**more))).violations
    assert (found.bound, found.reason) == (pb.BOUND_TOKENS_PER_DAY, pb.REASON_QUOTA_EXHAUSTED)


async def test_parallel_calls_run_side_by_side_and_further_ones_wait(smol):
    bench = budget(smol, 12_000)
    calls = [await bench.begin(bench.acquire(asking())) for _ in range(6)]
    assert [call.done() for call in calls] == [True] * 4 + [False] * 2
    for call in calls:
        assert bench.settle(await call, Outcome(Ending.FINISHED, 10, 80)).served
    assert not bench.pipeline.settlement.budgets._reserved


@pytest.mark.parametrize(("size", "more"), [(1000, {}), (12_000, {"ignore_eos": True})])
async def test_calls_that_use_all_they_ask_for_do_not_pass_the_budget_together(smol, size, more):
    bench, used = budget(smol, size), 0
    calls = [await bench.begin(bench.acquire(asking(**more))) for _ in range(20)]
    for call in calls:
        if isinstance(lease := await call, Lease):
            used += bench.settle(lease, Outcome(Ending.FINISHED)).totals.tokens_at(1)
    assert size / 2 < used <= size


async def test_a_caller_that_leaves_the_line_holds_nothing(smol):
    bench = budget(smol, 1000)
    running = await bench.acquire(asking())
    (await bench.begin(bench.acquire(asking()))).cancel()
    await settle()
    bench.settle(running, Outcome(Ending.FINISHED, 10, 5))
    assert not bench.pipeline.settlement.budgets._reserved

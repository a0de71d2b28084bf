"""The times that a gateway reports with Acquire's usage."""

import asyncio
import math
from types import SimpleNamespace

import grpc
import pytest

from admission.gateway import service
from admission.v1.admission_pb2 import AcquireRequest
from tests.support.pipelines import Bench
from tests.support.requests import request

POLICY = "tenants: {chat: {target: {first_token_seconds: 3, tokens_per_second: 10}}}"
# From the request's arrival to the guard's answer, and from then to the usage.
WAITED, HELD = 2, 60


class Aborted(Exception):
    pass


async def report(smol, monkeypatch, times):
    """Returns the call's status, the logged bill and the bench."""
    bench, bills, code = Bench(smol, POLICY, guard=True), [], grpc.StatusCode.OK
    log = SimpleNamespace(write=lambda lease, ending, bill, status: bills.append(bill))
    bench.pipeline.settlement.request_log = log
    lease = await bench.acquire(request(max_tokens=20), "chat")
    clock = SimpleNamespace(time=lambda: lease.arrived_at + WAITED, monotonic=lambda: bench.now)

    async def usage(_):
        bench.now += HELD
        tokens = {"prompt_tokens": 5, "completion_tokens": 11}
        return AcquireRequest(usage=tokens, times=times).SerializeToString()

    async def abort(code, _):
        raise Aborted(code)

    monkeypatch.setattr(service, "time", clock)
    monkeypatch.setattr(service, "next_message", usage)
    context = SimpleNamespace(write=lambda _: asyncio.sleep(0), abort=abort)
    try:
        await service.AdmissionService(bench, None, 1)._hold(lease, context)
    except Aborted as aborted:
        (code,) = aborted.args
    (bill,) = bills
    assert (bill.prompt_tokens, bill.output_tokens) == (5, 11)
    return code, bill, bench


def times(first, last):
    return {"first_token_seconds": first, "last_token_seconds": last}


@pytest.mark.parametrize(
    ("sent", "first_token", "token_seconds", "on_time"),
    [
        pytest.param(times(0.5, 1), 2.5, 0.05, True, id="on time"),
        pytest.param(times(0, 0.5), 2, 0.05, True, id="a first token at once"),
        pytest.param(times(1.5, 2), 3.5, 0.05, False, id="late because of the queue"),
        pytest.param(times(0.5, 2.5), 2.5, 0.2, False, id="slow"),
        pytest.param(times(None, 1.5), 3.5, None, True, id="a whole reply"),
        pytest.param(None, None, None, None, id="no times"),
    ],
)
async def test_times_count_from_the_requests_arrival(
    smol, monkeypatch, sent, first_token, token_seconds, on_time
):
    code, bill, bench = await report(smol, monkeypatch, sent)
    assert (code, bill.on_time) == (grpc.StatusCode.OK, on_time)
    figures = bill.first_token_seconds, bill.token_seconds
    assert figures == pytest.approx((first_token, token_seconds), abs=1e-5)
    assert bench.metric("admission_first_token_seconds_sum") == pytest.approx(first_token or 0)
    assert bench.metric("admission_target_requests_total") == bill.totals.timed == bool(sent)


@pytest.mark.parametrize(
    "pair", [(-1, 1), (2, 1), (1, None), (None, None), (math.nan, 1), (1, math.inf), (500, 900)]
)
async def test_times_that_cannot_be_true_are_refused_and_the_usage_is_billed(
    smol, monkeypatch, pair
):
    code, bill, _ = await report(smol, monkeypatch, times(*pair))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert (bill.first_token_seconds, bill.on_time) == (None, None)

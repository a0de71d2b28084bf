"""A tenant's flex and large requests do not keep its others from a judge."""

import asyncio
import json
from unittest.mock import Mock

import pytest

from admission.dialects.table import CHAT
from admission.gateway import native
from admission.judging.judges import Judges
from admission.policy.policy import NO_LIMITS, Tenant
from admission.process.tasks import Tasks
from admission.v1.admission_pb2 import CheckRequest
from admission.v1.generation_pb2 import GenerationRequest
from tests.support.pipelines import settle
from tests.support.requests import envelope


def chat(size, **more):
    return {"messages": [{"role": "user", "content": "a" * size}], **more}


def over_http(body):
    return CHAT.received(sent := json.dumps(body, indent=2).encode(), "", len(sent))


def over_grpc(sent):
    return native.submission(CheckRequest, envelope(CheckRequest, sent).SerializeToString())


@pytest.mark.parametrize("tier", ["flex", "auto"])
def test_flex_is_seen_before_parsing(tier):
    for submission in (
        over_http(chat(10**6, service_tier=tier)),
        over_http({"service_tier": tier} | chat(10**6, user="flex")),
        over_grpc(chat(9, service_tier=tier)).copy(),
        over_grpc(GenerationRequest(service_tier=tier)),
    ):
        assert submission.seems_flex == (tier == "flex")


async def test_ordinary_requests_go_before_flex_and_small_ones_before_large():
    judges, tenant, order = Judges(1, Tasks()), Tenant("a", 1, NO_LIMITS), []
    judges._start_one = Mock()

    async def judged(size, flex):
        async with judges.executor(tenant, size, flex):
            order.append((size, flex))

    sent = [(200_000, True), (9000, True), (10**6, False), (200_000, False), (9000, False)]
    calls = [asyncio.create_task(judged(*each)) for each in sent]
    await settle()
    judges._offer(Mock(models=judges.models))
    await asyncio.gather(*calls)
    assert order == sent[::-1]

"""Callers of Generate, and what they were really given."""

import asyncio
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from admission.client import refusal_of
from admission.v1.admission_pb2 import GenerateRequest
from admission.v1.admission_pb2_grpc import AdmissionServiceStub
from tests.support.requests import request

choose = random.Random(0)


class Delivered(NamedTuple):
    tenant: str
    tokens: int


def sized(prompt_tokens: int, new_tokens: int, **params: Any) -> GenerateRequest:
    prompt = choose.choices(range(100, 49000), k=prompt_tokens)
    return GenerateRequest(
        request=request(prompt, max_tokens=new_tokens, ignore_eos=True, **params)
    )


class Callers:
    def __init__(self, address: str) -> None:
        self._stub = AdmissionServiceStub(grpc.aio.insecure_channel(address))
        self.delivered: list[Delivered] = []
        self.refused = 0

    async def call(self, sent: GenerateRequest, tenant: str = "") -> None:
        """Counts the prompt and the output of a call that ran to its end."""
        try:
            call = self._stub.Generate(sent, metadata=[("x-tenant", tenant)])
            usage = [response async for response in call][-1].usage
        except grpc.RpcError as error:
            if not refusal_of(error):
                raise
            self.refused += 1
        else:
            tokens = usage.prompt_tokens + usage.completion_tokens
            self.delivered.append(Delivered(tenant, tokens))

    async def keep_calling(self, make: Callable[[], GenerateRequest], tenant: str = "") -> None:
        """Until it is cancelled."""
        while True:
            await self.call(make(), tenant)

    async def rates_over(self, warm_up: float, seconds: float) -> Callable[[str], float]:
        """Wait, and give each tenant's tokens a second in that time."""
        await asyncio.sleep(warm_up)
        first = len(self.delivered)
        await asyncio.sleep(seconds)
        window = self.delivered[first:]
        return lambda tenant: sum(d.tokens for d in window if d.tenant == tenant) / seconds


async def stop(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result

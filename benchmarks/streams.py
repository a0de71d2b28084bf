"""Clients of an engine's completions, light enough to share its cores."""

import asyncio
import json
import random
import re
import time
from typing import NamedTuple

from admission.engines.external.metrics_page import parse, together
from tests.support.processes import http_get

choose = random.Random(0)


class Outcome(NamedTuple):
    tenant: str
    sent_at: float
    # Seconds to the first token. None if the request was refused.
    first_token: float | None
    ended_at: float
    tokens: int


class Clients:
    def __init__(self, port: int, model: str) -> None:
        self.outcomes: list[Outcome] = []
        self._port, self._model = port, model

    async def call(self, tenant: str, prompt_tokens: int, output_tokens: int) -> Outcome:
        fields = {
            "model": self._model,
            "prompt": choose.choices(range(100, 49000), k=prompt_tokens),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body, began, first = json.dumps(fields).encode(), time.monotonic(), None
        tokens, path = prompt_tokens + output_tokens, "/v1/completions"
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nx-caller: {tenant}\r\nconnection: close\r\n"
        head += f"x-tenant: {tenant}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(head.encode() + body)
            if b" 200 " in await reader.readline():
                while data := await reader.read(65536):
                    if first is None and b"data:" in data:
                        first = time.monotonic() - began
        finally:
            writer.close()
        self.outcomes.append(outcome := Outcome(tenant, began, first, time.monotonic(), tokens))
        return outcome

    async def keep_calling(self, tenant: str, prompt: range, output: range) -> None:
        """Until it is cancelled."""
        while True:
            outcome = await self.call(tenant, choose.choice(prompt), choose.choice(output))
            if outcome.first_token is None:
                await asyncio.sleep(1)


async def _page(port: int) -> str:
    return (await asyncio.to_thread(http_get, f"http://127.0.0.1:{port}/metrics"))[1]


async def tokens_computed(port: int) -> float:
    """Prompt and output tokens, by the engine's own count."""
    series = r"^vllm:(?:prompt|generation)_tokens_total\{.*\} (.*)"
    return sum(map(float, re.findall(series, await _page(port), re.MULTILINE)))


async def until_idle(port: int) -> None:
    for _ in range(600):
        await asyncio.sleep(0.5)
        if not sum(together(parse(await _page(port)))[:2]):
            return
    raise SystemExit("The engine is busy with somebody else's requests.")

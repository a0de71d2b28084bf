"""Sending a file's requests, as many at once as keep a few waiting in the guard's queue."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any, NamedTuple

import aiohttp
from pydantic_core import from_json, to_json

from admission.batching.files import Line, Results
from admission.dialects.errors import QUEUE_HEADER
from admission.process.errors import SetupError
from admission.request import FLEX

FIRST_AT_ONCE = 32
# A request that has waited for longer than this shows that the engine is full.
WAIT_SECONDS = 0.5
# The tries for a line that fails while its model serves other requests. It gets more of them if
# its connection breaks (status 0) or it is answered as unavailable, which can be bad luck.
TRIES, UNAVAILABLE_TRIES, UNAVAILABLE = 3, 10, (0, 502, 503, 504)
# A run stops once so many lines in a row are left without a result. Fewer may be only one user's.
MOST_LEFT = 200
# A model's lines are left for a later run once all its requests have failed for so long.
OUTAGE_SECONDS = 600.0
NO_CONNECTION = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL
# Tiny requests that tell an outage from a line that is at fault. A model serves only some of them.
PROBES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/pooling": {"input": "Hi"},
}


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: Any
    # Both are empty for a success.
    code: str
    message: str

    @property
    def failed(self) -> bool:
        return not self.status or (self.status >= 500 and self.code != "preempted")


class Sender:
    def __init__(self, base_url: str, key: str, most: int, results: Results) -> None:
        self._origin, self._results = base_url.rstrip("/").removesuffix("/v1"), results
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        self._most, self._at_once = most, float(min(FIRST_AT_ONCE, most))
        self._seen_full = False
        # A guard that has never been reached is not waited for.
        self._reached = False
        # The models whose last request to succeed or fail has succeeded.
        self._serving: set[str] = set()
        self._down_since: dict[str, float] = {}
        # A line that crashes the engine makes others fail with it, so last tries take turns.
        self._last_try = asyncio.Lock()
        # Why some lines are left for a later run.
        self._left_because, self._left_in_a_row = "", 0

    async def run(self, lines: Iterable[Line], advance: Callable[[], None]) -> None:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=10)
        session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers)
        tasks: set[asyncio.Task[None]] = set()

        async def wait() -> None:
            done, _ = await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                tasks.remove(task)
                task.result()
                advance()
            if not (done or self._seen_full):
                # Long outputs say nothing for minutes, and the engine must not stand half empty.
                self._resize(1.25 * self._at_once)

        try:
            for line in lines:
                tasks.add(asyncio.create_task(self._send(session, line)))
                while len(tasks) >= self._at_once:
                    await wait()
            while tasks:
                await wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await session.close()
        if self._left_because:
            raise SetupError(f"Some lines have no result yet. {self._left_because}")

    async def _send(self, session: aiohttp.ClientSession, line: Line) -> None:
        if line.problem:
            self._results.write(line, None, "invalid_request", line.problem)
            return
        failures, most_failures, failed = 0, TRIES, False
        for tries in count():
            is_last = failures >= most_failures - 1
            async with self._last_try if is_last else nullcontext():
                if failed and line.model not in self._serving:
                    await self._probe(session, line.model)
                serving = line.model in self._serving
                reply = await self._post(session, line.model, line.url, line.body)
            if failed := reply.failed:
                if serving and is_last:
                    break
                if time.monotonic() - self._down_since[line.model] >= OUTAGE_SECONDS:
                    self._leave(f"{self._origin} does not serve: {reply.message}")
                    return
                failures += serving
                most_failures = UNAVAILABLE_TRIES if reply.status in UNAVAILABLE else TRIES
            elif reply.status == 429:
                if reply.headers.get("x-should-retry") == "false":
                    self._leave(reply.message)
                    return
                self._seen_full = True
                self._resize(self._at_once - (not tries))
            elif reply.code != "preempted":
                break
            await _pause(tries, reply.headers.get("retry-after", "") if reply.status == 429 else "")
        if reply.status == 200:
            self._left_in_a_row = 0
            waited = float(reply.headers.get(QUEUE_HEADER, 0)) > WAIT_SECONDS
            self._seen_full |= waited
            self._resize(self._at_once + (-0.25 if waited else 1))
        head = {"status_code": reply.status, "request_id": reply.headers.get("x-request-id")}
        response = head | {"body": reply.body} if reply.status else None
        self._results.write(line, response, reply.code, reply.message)

    async def _probe(self, session: aiohttp.ClientSession, model: str) -> None:
        for url, fields in PROBES.items():
            body = to_json(fields | {"service_tier": FLEX} | ({"model": model} if model else {}))
            if (await self._post(session, model, url, body)).status in (200, 429, *UNAVAILABLE):
                return

    async def _post(
        self, session: aiohttp.ClientSession, model: str, url: str, data: bytes
    ) -> _Reply:
        """Also notes whether the model serves, and stops the run if no line could succeed."""
        try:
            async with session.post(self._origin + url, data=data, allow_redirects=False) as got:
                body = _parsed(await got.read())
            reply = _Reply(got.status, got.headers, body, *_error_of(got.status, body))
        except (aiohttp.ClientError, TimeoutError) as error:
            reply = _Reply(0, {}, None, "connection_lost", str(error) or "no answer")
            if isinstance(error, NO_CONNECTION) and not self._reached:
                raise SetupError(f"{self._origin} does not serve: {reply.message}") from None
        self._reached = True
        if reply.status == 401:
            raise SetupError(f"{self._origin} refuses all requests: {reply.message}")
        if reply.failed:
            self._serving.discard(model)
            self._down_since.setdefault(model, time.monotonic())
        elif reply.status == 200:
            self._serving.add(model)
        # A full queue is no outage. Any other refusal may have come without the engine's help.
        if reply.status in (200, 429):
            self._down_since.pop(model, None)
        return reply

    def _leave(self, cause: str) -> None:
        """The line gets no result, so that a later run sends it again."""
        self._left_because, self._left_in_a_row = cause, self._left_in_a_row + 1
        if self._left_in_a_row >= MOST_LEFT:
            raise SetupError(f"{MOST_LEFT} lines in a row got no result. {cause}")

    def _resize(self, at_once: float) -> None:
        self._at_once = min(max(at_once, 2), self._most)


async def _pause(tries: int, advised: str = "") -> None:
    seconds = float(advised) if advised.isdecimal() else min(0.25 * 2 ** min(tries, 6), 10)
    await asyncio.sleep(seconds * random.uniform(1, 1.5))


def _parsed(body: bytes) -> Any:
    with suppress(ValueError):
        return from_json(body)
    return body.decode(errors="replace")


def _error_of(status: int, body: Any) -> tuple[str, str]:
    """Its code and its message. Both are empty for a success."""
    if status < 300:
        return "", ""
    error = body.get("error") if isinstance(body, dict) else None
    error = error if isinstance(error, dict) else {}
    return str(error.get("code") or status), str(error.get("message") or f"Status {status}.")

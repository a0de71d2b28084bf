"""Sending a file's requests, as many at once as keep a few waiting in the guard's queue."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import Any

import aiohttp
from pydantic_core import from_json

from admission.batching.files import Line, Results
from admission.dialects.errors import QUEUE_HEADER
from admission.process.errors import SetupError

FIRST_AT_ONCE = 32
# A request that has waited for longer than this shows that the engine is full.
WAIT_SECONDS = 0.5
# The tries for a request that the engine itself fails on, and for one that alone is not served.
TRIES, LONE_TRIES = 3, 10
# A run stops once so many lines in a row don't fit a budget. Fewer may be only one user's.
MOST_UNFUNDED = 200
# A run stops once the guard has served nothing for so long, for a cause other than a full queue.
OUTAGE_SECONDS = 600.0
NO_CONNECTION = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL


class Sender:
    def __init__(self, base_url: str, key: str, most: int, results: Results) -> None:
        self._origin, self._results = base_url.rstrip("/").removesuffix("/v1"), results
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        self._most, self._at_once = most, float(min(FIRST_AT_ONCE, most))
        self._seen_full = False
        # A guard that has never been reached is not waited for.
        self._reached = False
        self._down_since: float | None = None
        self._successes = self._unfunded_in_a_row = 0
        # Why some lines are left for a later run.
        self._unfunded = ""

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
        if self._unfunded:
            raise SetupError(f"Some lines have no result yet. {self._unfunded}")

    async def _send(self, session: aiohttp.ClientSession, line: Line) -> None:
        if line.problem:
            self._results.write(line, None, "invalid_request", line.problem)
            return
        failures, lone_failures, successes = 0, 0, self._successes
        for tries in count():
            try:
                async with session.post(
                    self._origin + line.url, data=line.body, allow_redirects=False
                ) as reply:
                    body = _parsed(await reply.read())
            except (aiohttp.ClientError, TimeoutError) as error:
                self._reached |= not isinstance(error, NO_CONNECTION)
                await self._sit_out(str(error) or "no answer", tries)
                continue
            self._reached = True
            status, (code, message) = reply.status, _error_of(reply.status, body)
            if status == 401:
                raise SetupError(f"{self._origin} refuses all requests: {message}")
            if status == 429 and reply.headers.get("x-should-retry") == "false":
                self._leave_unfunded(message)
                return
            if status in (502, 503, 504) and code != "preempted":
                lone_failures += self._successes > successes
                if lone_failures == LONE_TRIES:
                    break
                successes = self._successes
                await self._sit_out(message, tries)
                continue
            self._down_since = None
            failures += status >= 500 and code != "preempted"
            if status == 429:
                self._seen_full = True
                self._resize(self._at_once - (not tries))
                await _pause(tries, reply.headers.get("retry-after", ""))
            elif failures < TRIES and status >= 500:
                await _pause(tries)
            else:
                break
        if status == 200:
            self._successes, self._unfunded_in_a_row = self._successes + 1, 0
            waited = float(reply.headers.get(QUEUE_HEADER, 0)) > WAIT_SECONDS
            self._seen_full |= waited
            self._resize(self._at_once + (-0.25 if waited else 1))
        response = {"status_code": status, "request_id": reply.headers.get("x-request-id")}
        self._results.write(line, response | {"body": body}, code, message)

    def _leave_unfunded(self, message: str) -> None:
        """The line gets no result, so that a run after the budget's reset sends it again."""
        self._unfunded, self._unfunded_in_a_row = message, self._unfunded_in_a_row + 1
        if self._unfunded_in_a_row >= MOST_UNFUNDED:
            raise SetupError(f"{self._origin} refuses all requests: {message}")

    async def _sit_out(self, cause: str, tries: int) -> None:
        self._down_since = self._down_since or time.monotonic()
        if not self._reached or time.monotonic() - self._down_since >= OUTAGE_SECONDS:
            raise SetupError(f"{self._origin} does not serve: {cause}")
        await _pause(tries)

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

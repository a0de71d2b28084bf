"""One replica that the guard chooses itself: whether it is healthy, and what it is asked."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from admission.accounts.bill import Ending
from admission.engines.external.client import EngineClient, EngineKey
from admission.engines.external.follower import SMALL_FLEET, Follower
from admission.engines.external.metrics_page import PageLost, parse
from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.load import Load
from admission.scheduler.replica import Replica

log = logging.getLogger(__name__)

HEALTH_SECONDS = 1.0
# A busy engine can miss one check, so it is taken out only after so many in a row.
MISSES = 2


class Member:
    def __init__(
        self, queue: FairQueue, replica: Replica, url: str, key: EngineKey, follower: Follower
    ) -> None:
        self.replica, self.follower = replica, follower
        # Its first health check has ended.
        self.checked = asyncio.Event()
        self._queue, self._url, self._client = queue, url, EngineClient()
        self.key = key
        # The entries of its /v1/models, as it last gave them. Adapters come and go.
        self.listing: list[Any] = []
        self._suspected = asyncio.Event()

    async def run(self, on_listing: Callable[[], None]) -> None:
        async with aclosing(self._client), asyncio.TaskGroup() as group:
            group.create_task(self.follower.follow(self._read_load))
            await self._check_health(on_listing)

    async def get(self, path: str) -> str:
        """Raises PageLost unless the answer is 200."""
        return await self._client.get(self._url + path, self.replica.address, self.key.headers)

    def suspect(self, ending: Ending) -> None:
        """A request has failed on it."""
        if ending is Ending.UNREACHED:
            self._set_up(False, "a request could not connect")
        # The port of a process that has died can go on accepting, while a child of it lives.
        self.replica.in_doubt |= ending is Ending.ENGINE_LOST
        self._suspected.set()

    async def _read_load(self) -> Load:
        return parse(await self.get("/metrics"))

    async def _check_health(self, on_listing: Callable[[], None]) -> None:
        misses = 0
        while True:
            self._suspected.clear()
            try:
                await self.get("/health")
                misses, cause = 0, ""
            except PageLost as error:
                # An engine without that path has answered too.
                sure, answers = error.refused or error.status >= 500, 0 < error.status < 500
                misses, cause = 0 if answers else MISSES if sure else misses + 1, str(error)
            if not misses and await self._list_models():
                on_listing()
            if not misses or misses >= MISSES or not self.checked.is_set():
                self._set_up(not misses, cause)
            if self.replica.in_doubt and not misses and not self._suspected.is_set():
                self.replica.in_doubt = False
                self._queue.refresh()
            self.checked.set()
            # Even under a stream of failures it is not asked more often than this.
            await asyncio.sleep(HEALTH_SECONDS / 10)
            leisure = max(1, len(self._queue.replicas) / SMALL_FLEET / 2)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._suspected.wait(), HEALTH_SECONDS * leisure)

    async def _list_models(self) -> bool:
        """Returns whether their names have changed."""
        before = [each["id"] for each in self.listing]
        with suppress(PageLost, ValueError, KeyError, TypeError):
            entries = json.loads(await self.get("/v1/models"))["data"]
            self.listing = [each for each in entries if isinstance(each["id"], str)]
        return before != [each["id"] for each in self.listing]

    def _set_up(self, up: bool, cause: str) -> None:
        if up == self.replica.up and self.checked.is_set():
            return
        if up:
            log.info("The replica %s is up.", self.replica.address)
        else:
            log.warning(
                "The replica %s is down (%s), and gets nothing.", self.replica.address, cause
            )
        self.replica.up = up
        self._queue.refresh()

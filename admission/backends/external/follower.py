"""Keeping a replica's room in step with its metrics page."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from admission.backends.external.client import EngineClient, EngineKey, addresses_of
from admission.backends.external.metrics_page import Load, PageLost, parse, together
from admission.backends.external.readings import GROWING_SECONDS, Readings
from admission.backends.external.window import FIRST
from admission.capacity.fair_queue import FairQueue
from admission.capacity.replica import Replica
from admission.capacity.room import Lack, Room

log = logging.getLogger(__name__)

# A page that stays the same for this long, while requests end, is not the engine's any more.
FROZEN_SECONDS = 5.0


class Follower:
    def __init__(self, queue: FairQueue, replica: Replica, stated: Room) -> None:
        self.up = True
        self._queue, self._replica = queue, replica
        self._name = replica.address or "an engine"
        self._readings = Readings(queue, replica, stated, trusted=bool(replica.address))
        # The last load, when it first showed, and the replica's departures by then.
        self._last: tuple[Load | None, float, int] = (None, 0.0, 0)

    async def follow(self, read: Callable[[], Awaitable[Load]]) -> None:
        while True:
            try:
                self._see(await read())
            except PageLost as error:
                self._lose(error)
            began = time.monotonic()
            while time.monotonic() - began < self._readings.interval:
                await asyncio.sleep(GROWING_SECONDS)

    def _see(self, load: Load) -> None:
        last, since, departures = self._last
        # An engine's error ends a request and moves no counter, so a few prove nothing.
        ended = self._replica.departures - departures
        # A frozen page is looked for only while requests wait for sequences, since a working
        # engine's page must change then.
        if load != last or (self.up and not self._queue.short_of(Lack.SEQUENCES)):
            self._last = (load, time.monotonic(), self._replica.departures)
        elif time.monotonic() - since > FROZEN_SECONDS and ended > FIRST:
            raise PageLost("it has stopped changing")
        if not self.up:
            log.info("The metrics page of %s is back.", self._name)
        self.up = True
        self._readings.see(load)

    def _lose(self, error: PageLost) -> None:
        self._readings.go_blind()
        if self.up:
            says = "Lost the metrics page of %s (%s). Its room is %d until that is back."
            log.warning(says, self._name, error, self._replica.room.sequences)
        self.up = False


async def read_every_address(client: EngineClient, url: str, key: EngineKey) -> Load:
    """The sum over the addresses that answer. Raises PageLost if none does."""

    async def read(address: str) -> Load:
        return parse(await client.get(url, address, key.headers))

    results = await asyncio.gather(*map(read, await addresses_of(url)), return_exceptions=True)
    if loads := [each for each in results if isinstance(each, Load)]:
        return together(loads)
    raise PageLost(str(results[0]))

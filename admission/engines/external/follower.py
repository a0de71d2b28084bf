"""Keeping a replica's room in step with its metrics page."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from admission.engines.external.client import EngineClient, EngineKey, addresses_of
from admission.engines.external.metrics_page import PageLost, parse, together
from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.load import Load
from admission.scheduler.readings import Readings
from admission.scheduler.replica import Replica
from admission.scheduler.room import Lack, Room
from admission.scheduler.window import FIRST

log = logging.getLogger(__name__)

# A page that stays the same for this long, while requests end, is not the engine's any more.
FROZEN_SECONDS = 5.0
# A page costs its engine some milliseconds, so it is read often only while requests wait for it.
GROWING_SECONDS, READING_SECONDS, BUSY_SECONDS, IDLE_SECONDS = 0.1, 0.2, 0.5, 2.0
SMALL_FLEET = 8


def interval(queue: FairQueue, readings: Readings) -> float:
    """The seconds after which a replica's page should be read again."""
    replica = readings.replica
    if queue.short_of(Lack.SEQUENCES) and readings.could_grow:
        return GROWING_SECONDS if replica.unexplored or readings.window.growing else BUSY_SECONDS
    if queue.short_of(Lack.PREFILL) and replica.batch.awaits_prompts:
        return READING_SECONDS
    # Nobody waits for this reading, so a large fleet's pages are read less often.
    leisure = max(1, len(queue.replicas) / SMALL_FLEET)
    return leisure * (BUSY_SECONDS if replica.running else IDLE_SECONDS)


# Runs some of the scheduler's work, and keeps its faults from spreading.
Guarded = Callable[[Callable[[], None]], None]


class Follower:
    def __init__(self, queue: FairQueue, replica: Replica, stated: Room, guarded: Guarded) -> None:
        self.up = True
        self._queue, self._replica, self._guarded = queue, replica, guarded
        self._name = replica.address or "an engine"
        self._readings = Readings(replica, stated, trusted=bool(replica.address))
        # The last load, when it first showed, and the replica's departures by then.
        self._last: tuple[Load | None, float, int] = (None, 0.0, 0)

    async def follow(self, read: Callable[[], Awaitable[Load]]) -> None:
        while True:
            try:
                self._see(await read())
            except PageLost as error:
                self._lose(error)
            began = time.monotonic()
            while time.monotonic() - began < interval(self._queue, self._readings):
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
        self._guarded(partial(self._queue.see, self._readings, load))

    def see_refusal(self) -> None:
        """The engine has refused a request for being full."""
        if self.up:
            self._readings.see_refusal(self._queue.clock())
            self._queue.refresh()

    def _lose(self, error: PageLost) -> None:
        self._readings.go_blind()
        self._queue.refresh()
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

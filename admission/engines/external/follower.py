"""Keeping a replica's room in step with its metrics page."""

import asyncio
import logging
import math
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


def without_rank(replica: str) -> tuple[str, int | None]:
    """The scheduler calls each rank of an address ADDRESS/RANK."""
    address, _, rank = replica.partition("/")
    return address, int(rank) if rank else None


class Follower:
    """One page, which shows one data-parallel rank or several. Each is a replica to the queue."""

    def __init__(self, queue: FairQueue, address: str, stated: Room, guarded: Guarded) -> None:
        """`address` is empty for all of an engine whose replicas the gateway chooses among."""
        self.up, self.address = True, address
        self.on_ranks: Callable[[], None] = lambda: None
        # When the engine was last seen to make a token.
        self.made_at = -math.inf
        self._queue, self._guarded = queue, guarded
        self._stated, self._published = stated, math.inf
        self._follow([Replica(queue.model, address=address)])
        # The last loads, when they first showed, and the departures by then.
        self._last: tuple[list[Load], float, int] = ([], 0.0, 0)

    def restate(self, stated: Room | None = None, published: float | None = None) -> None:
        """For a rank's room by the policy, or for the most sequences by the engine's own word."""
        before = self._stated, self._published
        self._stated, self._published = stated or self._stated, published or self._published
        if before != (self._stated, self._published) or not self.address:
            self._follow(self.replicas)

    def fix_room(self, room: Room) -> None:
        """No page is read."""
        self.replicas[0].unfollow()
        self.replicas[0].room = room

    async def follow(self, read: Callable[[], Awaitable[list[Load]]]) -> None:
        while True:
            await self.read(read)
            began = time.monotonic()
            while time.monotonic() - began < min(interval(self._queue, r) for r in self._ranks):
                await asyncio.sleep(GROWING_SECONDS)

    async def read(self, read: Callable[[], Awaitable[list[Load]]]) -> None:
        try:
            self._see(await read())
        except PageLost as error:
            self._lose(error)

    def see_refusal(self, replica: str) -> None:
        """The engine has refused a request for being full."""
        for readings in self._ranks:
            if readings.replica.address == replica and readings.replica.followed:
                readings.see_refusal(self._queue.clock())
                self._queue.refresh()

    def _follow(self, replicas: list[Replica]) -> None:
        stated = self._stated._replace(sequences=min(self._stated.sequences, self._published))
        self.replicas = replicas
        self._ranks = [Readings(each, stated, trusted=bool(self.address)) for each in replicas]

    def _see(self, loads: list[Load]) -> None:
        if len(loads) != len(self.replicas):
            names = [f"{self.address}/{rank}" for rank in range(len(loads))]
            names = names if len(names) > 1 else [self.address]
            self._follow([Replica(self._queue.model, address=name) for name in names])
            self.on_ranks()
        (last, since, before), now = self._last, time.monotonic()
        departures = sum(each.departures for each in self.replicas)
        if any(new.made > old.made for new, old in zip(loads, last, strict=False)):
            self.made_at = now
        # A frozen page is looked for only while requests wait for sequences, since a working
        # engine's page must change then.
        if loads != last or (self.up and not self._queue.short_of(Lack.SEQUENCES)):
            self._last = (loads, now, departures)
        # An engine's error ends a request and moves no counter, so a few prove nothing.
        elif now - since > FROZEN_SECONDS and departures - before > FIRST:
            raise PageLost("it has stopped changing")
        if not self.up:
            log.info("The metrics page of %s is back.", self.address or "an engine")
        self.up = True
        for readings, load in zip(self._ranks, loads, strict=True):
            self._guarded(partial(self._queue.see, readings, load))

    def _lose(self, error: PageLost) -> None:
        for readings in self._ranks:
            readings.go_blind()
        self._queue.refresh()
        # An engine that is absent has a line of its own.
        if self.up and not (self.address and error.refused):
            says = "Lost the metrics page of %s (%s). Its room is %d until that is back."
            log.warning(says, self.address or "an engine", error, self.replicas[0].room.sequences)
        self.up = False


async def read_every_address(client: EngineClient, url: str, key: EngineKey) -> list[Load]:
    """The sum over the addresses that answer. Raises PageLost if none does."""

    async def read(address: str) -> list[Load]:
        return parse(await client.ask(url, address, key.headers))

    results = await asyncio.gather(*map(read, await addresses_of(url)), return_exceptions=True)
    if loads := [load for each in results if isinstance(each, list) for load in each]:
        return [together(loads)]
    raise PageLost(str(results[0]))

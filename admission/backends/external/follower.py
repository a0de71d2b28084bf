"""Keeping a queue's room in step with its engine's metrics page."""

import asyncio
import logging
import math
import time

from admission.backends.external.metrics_page import Load, MetricsPage, PageLost
from admission.backends.external.window import FIRST, Window
from admission.capacity.fair_queue import FairQueue
from admission.capacity.room import Room

log = logging.getLogger(__name__)

# A page costs its engine some milliseconds, so it is read often only while the room grows.
TICK_SECONDS = 0.1
BUSY_SECONDS, IDLE_SECONDS = 0.5, 5.0
# A page that stays the same for this long, while requests end, is not the engine's any more.
FROZEN_SECONDS = 5.0


class Follower:
    def __init__(self, queue: FairQueue, url: str, most: int | None) -> None:
        self.up = True
        self._queue = queue
        self._page = MetricsPage(url)
        self._most = most
        self._window = Window(max(FIRST, queue.ledger.used.sequences))
        # The last load, when it first showed, and the queue's departures by then.
        self._last: tuple[Load | None, float, int] = (None, 0.0, 0)
        self._resize()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while True:
                was_short = self._queue.short_of_room
                await self._read()
                self._resize()
                await self._pause(was_short)
        finally:
            await self._page.close()

    async def _read(self) -> None:
        queue = self._queue
        try:
            load = await self._page.read()
            self._check_moving(load)
        except PageLost as error:
            self._window.go_blind(self._most)
            if self.up:
                says = "Lost an engine's metrics page (%s). Its room is %d until that is back."
                log.warning(says, error, round(self._window.size))
            self.up = False
            return
        used = queue.ledger.used.sequences
        if not self.up:
            log.info("The engine's metrics page is back.")
            self._window.see_again(used)
        self.up = True
        self._window.follow(load, used, queue.short_of_room, time.monotonic())

    def _check_moving(self, load: Load) -> None:
        last, since, departures = self._last
        # An engine's error ends a request and moves no counter, so a few prove nothing.
        ended = self._queue.departures - departures
        # Only while requests wait does it matter, and only then is a change certain.
        if load != last or (self.up and not self._queue.short_of_room):
            self._last = (load, time.monotonic(), self._queue.departures)
        elif time.monotonic() - since > FROZEN_SECONDS and ended > FIRST:
            raise PageLost("it has stopped changing")

    def _resize(self) -> None:
        self._window.size = min(self._window.size, self._most or math.inf)
        self._queue.resize(Room(max(1, round(self._window.size)), math.inf))

    async def _pause(self, was_short: bool) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            at_most = self._window.size == self._most
            eager = self._queue.short_of_room and (self._window.growing or not was_short)
            usual = BUSY_SECONDS if self._queue.ledger.used.sequences else IDLE_SECONDS
            if (eager and not at_most) or time.monotonic() - began >= usual:
                return

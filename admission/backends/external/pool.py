"""One engine of the policy: its queue, its replicas, and following them."""

import asyncio
import math
from contextlib import aclosing
from functools import partial

from admission.backends.external.client import EngineClient
from admission.backends.external.follower import Follower, read_every_address
from admission.capacity.fair_queue import FairQueue, Headcount
from admission.capacity.replica import Replica
from admission.capacity.room import ENDLESS, Room
from admission.policy.schema import EngineSection
from admission.tasks import Tasks


def stated_room(section: EngineSection | None) -> Room:
    if not section:
        return ENDLESS
    return Room(section.max_sequences or math.inf, section.cache_tokens or math.inf)


class Pool:
    def __init__(self, headcount: Headcount, tasks: Tasks) -> None:
        self._replica, self._tasks = Replica(ENDLESS), tasks
        self.queue = FairQueue(headcount, [self._replica])
        self.follower: Follower | None = None
        self._section: EngineSection | None = None
        self._task: asyncio.Task[None] | None = None

    def configure(self, section: EngineSection | None) -> None:
        """The queue outlives a change of its section, and with it every lease that it has given."""
        if section == self._section:
            return
        self.stop()
        self._section, self.follower = section, None
        if section and section.metrics_url:
            self.follower = Follower(self.queue, self._replica, stated_room(section))
            self._task = self._tasks.spawn(self._follow(self.follower, str(section.metrics_url)))
        else:
            self._replica.room = stated_room(section)
            self.queue.refresh()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._replica.unfollow()

    async def _follow(self, follower: Follower, url: str) -> None:
        async with aclosing(EngineClient()) as client:
            await follower.follow(partial(read_every_address, client, url))

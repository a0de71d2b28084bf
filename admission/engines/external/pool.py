"""One engine of the policy: its queue, and the replicas that come and go behind it."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from admission.accounts.bill import ENGINE_FAULTS, Ending
from admission.engines.external.client import EngineClient, EngineKey, addresses_of
from admission.engines.external.follower import SMALL_FLEET, Follower, Guarded, read_every_address
from admission.engines.external.grouping import EngineGroup
from admission.engines.external.member import Member
from admission.engines.external.metrics_page import PageLost
from admission.policy.schema import EngineSection
from admission.process.tasks import Tasks
from admission.scheduler.fair_queue import FairQueue
from admission.scheduler.headcount import Headcount
from admission.scheduler.replica import Replica
from admission.scheduler.room import ENDLESS, Room

log = logging.getLogger(__name__)

DNS_SECONDS = 2.0
# Failed requests get one line of the log in this time.
LOG_SECONDS = 5.0


def stated_room(section: EngineSection | None) -> Room:
    if not section:
        return ENDLESS
    return Room(section.max_sequences or math.inf, section.cache_tokens or math.inf)


class Pool:
    """With `url` each address is a replica. Otherwise the gateway chooses, and all count as one."""

    def __init__(
        self, headcount: Headcount, tasks: Tasks, on_listing: Callable[[], None], guarded: Guarded
    ) -> None:
        self._guarded = guarded
        self.group, self._tasks, self._on_listing = EngineGroup({}), tasks, on_listing
        self.section: EngineSection | None = None
        self.key = EngineKey()
        self.queue = FairQueue(headcount)
        self._whole = Replica(self.queue.model, ENDLESS)
        self.queue.refresh([self._whole])
        # These are by address. They are replaced and never changed, since a scrape reads them.
        self.members: dict[str, Member] = {}
        self.followers: dict[str, Follower] = {}
        self.failures: Counter[tuple[str, Ending]] = Counter()
        # Its replicas have all been checked once, so none that is up means an outage.
        self.known = asyncio.Event()
        self.known.set()
        self._task: asyncio.Task[None] | None = None
        self._member_tasks: dict[str, asyncio.Task[None]] = {}
        self._logged_at = -math.inf

    @property
    def chooses(self) -> bool:
        return bool(self.section and self.section.url)

    @property
    def name(self) -> str:
        return next(iter(self.group.sections), "") or "default"

    def is_down(self, engine: str) -> bool:
        return self.known.is_set() and not any(r.takes(engine) for r in self.queue.replicas)

    def listing(self) -> Iterator[tuple[str, Any]]:
        """What its replicas serve, each entry with the name of the section that it belongs to."""
        for member in self.members.values():
            names = [name for name in self.group.sections if name not in member.replica.foreign]
            for entry in member.listing if names else ():
                own = (name for name in names if name in (entry["id"], entry.get("parent")))
                yield next(own, names[0]), entry

    def configure(self, group: EngineGroup) -> None:
        """The queue outlives a change of its sections, and with it every lease that it gave."""
        unchanged, self.group, section = group.sections == self.group.sections, group, group.whole
        if unchanged:
            return
        self.queue.turn_away_waiting(but_for=group.sections)
        stated, restated = stated_room(section), stated_room(section) != stated_room(self.section)
        self.section, self.key.file = section, section.api_key_file if section else None
        self._stop_following()
        if section and section.url:
            self.known.clear()
            self.queue.refresh([member.replica for member in self.members.values()])
            self._task = self._tasks.spawn(self._follow_names(section.url, restated))
            return
        self._set_members({})
        self.known.set()
        if section and section.metrics_url:
            follower = Follower(self.queue, self._whole, stated, self._guarded)
            self.followers = {"": follower}
            self._task = self._tasks.spawn(self._follow_page(follower, str(section.metrics_url)))
        else:
            self._whole.room = stated
        self.queue.refresh([self._whole])

    def close(self) -> None:
        """The engine has left the policy. What runs on it goes on to its end."""
        self.queue.turn_away_waiting()
        self._stop_following()
        self._set_members({})

    def _stop_following(self) -> None:
        if self._task:
            self._task.cancel()
        self._whole.unfollow()

    async def _follow_page(self, follower: Follower, url: str) -> None:
        async with aclosing(EngineClient(tls=url.startswith("https"))) as client:
            await follower.follow(partial(read_every_address, client, url, self.key))

    async def _follow_names(self, urls: tuple[str, ...], restated: bool) -> None:
        found: dict[str, list[str]] = {}
        while True:
            for url in urls:
                try:
                    found[url] = await addresses_of(url)
                except PageLost as error:
                    # The last addresses stay, and their health checks say whether they are gone.
                    if url not in found:
                        log.warning(
                            "The engine %s has no replica at %s: %s.", self.name, url, error
                        )
                    found.setdefault(url, [])
            self._set_members({each: url for url in urls for each in found[url]}, restated)
            restated = False
            for address, member in self.members.items():
                member.replica.foreign = {
                    name
                    for name, section in self.group.sections.items()
                    if not any(address in found[url] for url in section.url)
                }
            for member in self.members.values():
                await member.checked.wait()
            self._on_listing()
            self.known.set()
            await asyncio.sleep(DNS_SECONDS * max(1, len(urls) / SMALL_FLEET))

    def _set_members(self, urls: dict[str, str], restated: bool = False) -> None:
        """`urls` has the URL of each address. A member that is `restated` keeps its replica."""
        replicas = {address: member.replica for address, member in self.members.items()}
        members = {} if restated else {a: m for a, m in self.members.items() if a in urls}
        for address in self.members.keys() - members.keys():
            self._member_tasks.pop(address).cancel()
            replicas[address].up &= address in urls
        for address in (address for address in urls if address not in members):
            if not (replica := replicas.get(address)):
                replica = Replica(self.queue.model, address=address)
                replica.up = False
            follower = Follower(self.queue, replica, stated_room(self.section), self._guarded)
            members[address] = Member(self.queue, replica, urls[address], self.key, follower)
            if earlier := self.members.get(address):
                members[address].listing = earlier.listing
            self._member_tasks[address] = self._tasks.spawn(members[address].run(self._on_listing))
        self.members, self.followers = members, {a: each.follower for a, each in members.items()}
        if self.chooses:
            self.queue.refresh([member.replica for member in members.values()])

    def note_ending(self, address: str, ending: Ending) -> None:
        if ending is Ending.ENGINE_FULL and (follower := self.followers.get(address)):
            follower.see_refusal()
        if ending not in ENGINE_FAULTS:
            return
        self.failures[address, ending] += 1
        if time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            where = f"{self.name} at {address}" if address else self.name
            log.warning("A request failed on the engine %s: %s.", where, ending.name.lower())
        if member := self.members.get(address):
            member.suspect(ending)

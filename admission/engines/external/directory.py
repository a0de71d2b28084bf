"""Which replica of a fleet has a stored response."""

import asyncio
import random
from collections.abc import Iterable
from urllib.parse import quote

from cachetools import LRUCache

from admission.engines.external.member import Member
from admission.engines.external.pool import Pool

RESPONSES_REMEMBERED = 10_000
# A search asks every replica, so a flood of made-up ids must not multiply freely.
SEARCHES_AT_ONCE = 4


def healthy(pools: Iterable[Pool]) -> list[Member]:
    """In a random order, so that a retry finds another one."""
    members = [each for pool in pools for each in pool.members.values() if each.up]
    return random.sample(members, len(members))


class Directory:
    def __init__(self) -> None:
        self._holders: LRUCache[str, str] = LRUCache(RESPONSES_REMEMBERED)
        self._searches = asyncio.Semaphore(SEARCHES_AT_ONCE)

    async def holder(self, response_id: str, pools: Iterable[Pool]) -> Member | None:
        """Replicas are asked, since another guard may have placed the request that made it."""
        members = healthy(pools)
        known = self._holders.get(response_id)
        if len(members) < 2 or known:
            return next((m for m in members if not known or m.address == known), None)
        path = f"/v1/responses/{quote(response_id[:256], safe='').replace('.', '%2E')}"
        async with self._searches:
            asked = (each.ask(path) for each in members)
            answers = await asyncio.gather(*asked, return_exceptions=True)
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, str):
                self._holders[response_id] = member.address
                return member
        return None

"""What a fleet answers as one: its models, and which replica has a stored response."""

import asyncio
import json
import random
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from admission.backends.external.member import Member
from admission.backends.external.metrics_page import PageLost
from admission.backends.external.pool import Pool

LISTING_SECONDS = 5.0
RESPONSES_REMEMBERED = 10_000
# A search asks every replica, so a flood of made-up ids must not multiply freely.
SEARCHES_AT_ONCE = 4


def healthy(pools: Iterable[Pool]) -> list[Member]:
    """In a random order, so that a retry finds another one."""
    members = [each for pool in pools for each in pool.members.values() if each.replica.up]
    return random.sample(members, len(members))


class Directory:
    def __init__(self) -> None:
        self._listings: dict[str, tuple[float, list[Any]]] = {}
        self._holders: OrderedDict[str, str] = OrderedDict()
        self._searches = asyncio.Semaphore(SEARCHES_AT_ONCE)

    async def models(self, pools: Iterable[Pool]) -> list[Any]:
        """The engines' own entries, each id once."""
        listings = await asyncio.gather(*map(self._listing, pools))
        return list({each["id"]: each for listing in listings for each in listing}.values())

    async def holder(self, response_id: str, pools: Iterable[Pool]) -> Member | None:
        """Replicas are asked, since another guard may have placed the request that made it."""
        members = healthy(pools)
        known = self._holders.get(response_id)
        if len(members) < 2 or known:
            return next((m for m in members if not known or m.replica.address == known), None)
        async with self._searches:
            answers = await asyncio.gather(
                *(each.get(f"/v1/responses/{response_id}") for each in members),
                return_exceptions=True,
            )
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, str):
                self._holders[response_id] = member.replica.address
                if len(self._holders) > RESPONSES_REMEMBERED:
                    self._holders.popitem(last=False)
                return member
        return None

    async def _listing(self, pool: Pool) -> list[Any]:
        """An engine that is down goes on listing what it last did, or else its name."""
        unlisted = [] if pool.name == "default" else [{"id": pool.name, "object": "model"}]
        asked_at, listing = self._listings.get(pool.name, (-LISTING_SECONDS, unlisted))
        if time.monotonic() - asked_at < LISTING_SECONDS:
            return listing
        for member in healthy([pool])[:2]:
            try:
                entries = json.loads(await member.get("/v1/models"))["data"]
                listing = [each for each in entries if isinstance(each["id"], str)]
            except (PageLost, ValueError, KeyError, TypeError):
                continue
            self._listings[pool.name] = time.monotonic(), listing
            break
        return listing

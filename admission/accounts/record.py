"""What each payer has used, as this process knows it, and keeping that in step with the store.

A request only touches memory. Twice a second, what is new is written to the store as one numbered
batch, and the totals of those who are active are read back, with what other guards have added.
"""

import asyncio
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, MutableMapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, TypeVar

from cachetools import LRUCache

from admission.accounts.totals import Payer, Spending, StoreError, Totals, UsageKey

if TYPE_CHECKING:
    from admission.accounts.store import UsageStore

log = logging.getLogger(__name__)

T = TypeVar("T")

SYNC_SECONDS = 0.5
# A payer is read back for this long after it was last asked about. The others that have a budget
# are read back this often.
ACTIVE_SECONDS = 5.0
# The users whose spending is held in memory. Any other's is known half a second after its request.
MOST_USERS = 20_000
# While the store is down, the usage of users beyond so many rows is kept under one name.
MOST_UNWRITTEN, OTHER_USERS = 200_000, "(other users)"
STOP_SECONDS = 10.0


def today() -> date:
    return datetime.now(UTC).date()


class UsageRecord:
    def __init__(
        self, store: "UsageStore | None" = None, clock: Callable[[], date] = today
    ) -> None:
        """Without a store, it knows only what this process has served."""
        self.store, self.today = store, clock
        self.up = True
        # Tenants that have a budget, so that even their first request meets the true total.
        self.budgeted: Collection[str] = ()
        self._tenants: dict[Payer, Spending] = {}
        self._users: LRUCache[Payer, Spending] = LRUCache(MOST_USERS)
        self._asked_at: dict[Payer, float] = {}
        self._unwritten: dict[UsageKey, Totals] = {}
        # It is sent again, unchanged, until the store has confirmed it.
        self._batch: dict[UsageKey, Totals] = {}
        self._writer, self._batch_number = secrets.token_hex(16), 0
        self._prepared, self._read_all_at = False, -ACTIVE_SECONDS
        self._syncing = asyncio.Lock()

    def spending(self, payer: Payer) -> Spending:
        day = self.today()
        if self.store and (payer.user is None or len(self._asked_at) < MOST_USERS):
            self._asked_at[payer] = time.monotonic()
        found = self._table(payer)[payer] = self._table(payer).get(payer, Spending(day)).on(day)
        return found

    async def latest(self, payer: Payer) -> Spending:
        """It waits a moment for the store, so it is for reports and not for requests."""
        stale = payer not in self._asked_at
        self.spending(payer)
        if stale and self.up:
            await asyncio.wait([asyncio.create_task(self.sync())], timeout=2 * SYNC_SECONDS)
        return self.spending(payer)

    def known_tenants(self) -> dict[str, Spending]:
        """For a scrape, which runs on a thread of its own."""
        return {payer.tenant: each.on(self.today()) for payer, each in dict(self._tenants).items()}

    def add(self, tenant: str, user: str, model: str, totals: Totals) -> None:
        key = UsageKey(self.today(), tenant, user, model)
        self._tenants.setdefault(Payer(tenant), Spending(key.day))
        self._count(key, totals)
        if self.store:
            if key not in self._unwritten and len(self._unwritten) >= MOST_UNWRITTEN:
                key = key._replace(user=OTHER_USERS)
            self._unwritten[key] = self._unwritten.get(key, Totals()).plus(totals)

    async def start(self, with_user_budgets: Collection[str]) -> None:
        """Read what has been spent. A database server that is down is no reason not to start."""
        await self.sync()
        if (store := self.store) and self.up and with_user_budgets:
            with suppress(StoreError):
                day = self.today()
                users = await _off_loop(
                    lambda: store.heaviest_users(with_user_budgets, day, MOST_USERS)
                )
                self._users.update(await _off_loop(lambda: store.spending(users[::-1], day)))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            await self.sync()

    async def sync(self) -> None:
        if not (store := self.store):
            return
        async with self._syncing:
            try:
                await self._write(store)
                await self._read(store)
            except StoreError as error:
                if self.up:
                    log.warning("Lost the usage store (%s). Usage is kept until it is back.", error)
                self.up = False
                return
        if not self.up:
            log.info("The usage store is back.")
        self.up = True

    async def close(self) -> None:
        if not (store := self.store):
            return
        with suppress(TimeoutError, StoreError):
            async with asyncio.timeout(STOP_SECONDS):
                await self.sync()
                while self._batch or self._unwritten:
                    await self.sync()
                    await asyncio.sleep(0 if self.up else SYNC_SECONDS)
                await _off_loop(lambda: store.retire(self._writer))
                await _off_loop(store.close)
        if rows := [
            (*key, *totals) for key, totals in (*self._batch.items(), *self._unwritten.items())
        ]:
            names = UsageKey._fields + Totals._fields
            lost = json.dumps([dict(zip(names, row, strict=True)) for row in rows], default=str)
            log.error("The usage store is down, so this usage may be missing from it: %s", lost)

    async def _write(self, store: "UsageStore") -> None:
        if not self._prepared:
            await _off_loop(store.prepare)
            self._prepared = True
        if store.file:
            await _off_loop(store.follow_file)
        if not self._batch and self._unwritten:
            self._batch, self._unwritten = self._unwritten, {}
            self._batch_number += 1
        if batch := self._batch:
            number = self._batch_number
            await _off_loop(lambda: store.write(self._writer, number, batch))
            self._batch = {}

    async def _read(self, store: "UsageStore") -> None:
        now, day = time.monotonic(), self.today()
        self._asked_at = {p: at for p, at in self._asked_at.items() if now - at < ACTIVE_SECONDS}
        payers = set(self._asked_at)
        if reads_all := now - self._read_all_at > ACTIVE_SECONDS:
            payers |= set(map(Payer, self.budgeted))
        if not payers:
            return
        found = await _off_loop(lambda: store.spending(payers, day))
        self._read_all_at = now if reads_all else self._read_all_at
        for payer, spending in found.items():
            self._table(payer)[payer] = spending
        for key, totals in self._unwritten.items():
            self._count(key, totals, only=found)

    def _count(self, key: UsageKey, totals: Totals, only: Collection[Payer] | None = None) -> None:
        for payer in (Payer(key.tenant), Payer(key.tenant, key.user)):
            if payer in (table := self._table(payer)) and (only is None or payer in only):
                table[payer] = table[payer].plus(key.day, totals)

    def _table(self, payer: Payer) -> MutableMapping[Payer, Spending]:
        return self._tenants if payer.user is None else self._users


async def _off_loop(work: Callable[[], T]) -> T:
    """On a thread that can't hold up the process's exit, as one of asyncio's own would."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:  # It is raised again in the caller.
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)

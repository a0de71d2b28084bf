"""Sharing the judges among tenants, by the time that each one's requests have taken.

Of the tenants that wait, the one that has had the least time for its weight goes next. Nothing is
preempted, so a tenant that has a judge for a large request can't take the last one for another.
"""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from admission.bounds.findings import show
from admission.judging.executor import Executor, InlineExecutor, TooSlow
from admission.judging.judge import Judge
from admission.model import Model
from admission.policy.policy import Tenant
from admission.turns import FairTurns
from admission.v1.verdict_pb2 import BOUND_JUDGING_SECONDS

log = logging.getLogger(__name__)

# Up to here, handing a request over costs about as much as judging it.
INLINE_BYTES = 4 * 1024
# Above this, a request can keep a judge for seconds.
LARGE_BYTES = 256 * 1024
# A small request may still be costly. For what it takes beyond the usual time, its tenant's
# requests stay off the loop for so many times as long.
USUAL_SECONDS, OFFLOAD_FACTOR = 0.002, 200
# A request may wait this many times judging_seconds, so it outlasts whatever is running.
PATIENCE = 1.5
RESTART_SECONDS = 1.0


class _Waiter(NamedTuple):
    large: bool
    turn: asyncio.Future[Judge]


class Judges:
    """One more starts whenever all are busy, up to `most`. With none, the loop does it all."""

    def __init__(self, most: int, preloaded: Collection[object] = ()) -> None:
        """A judge imports the functions and classes of `preloaded` before its first request."""
        self._most, self._preloaded = most, preloaded
        self.models: Collection[Model] = []
        self._lives: set[asyncio.Task[None]] = set()
        # The last is used first: it is the likeliest to remember a tenant's earlier turns.
        self._idle: list[Judge] = []
        self._turns: FairTurns[_Waiter] = FairTurns()
        # For each busy judge: the tenant, and whether its request is large.
        self._serving: dict[Judge, tuple[str, bool]] = {}
        self._offloaded_until: dict[str, float] = {}

    def prepare(self, models: Collection[Model]) -> None:
        """Judges load these before they take a request. Those with other models are replaced."""
        if models != self.models:
            self.models = models
            while self._idle:
                self._idle.pop().stop()
        self._dispatch()

    async def close(self) -> None:
        self._most = 0
        for life in self._lives:
            life.cancel()
        await asyncio.gather(*self._lives, return_exceptions=True)

    @asynccontextmanager
    async def executor(self, tenant: Tenant, size: int) -> AsyncIterator[Executor]:
        """A request keeps its executor for all its stages, so parsed bodies never pile up."""
        offloaded = time.monotonic() < self._offloaded_until.get(tenant.name, 0)
        if not (self._most and size) or (size <= INLINE_BYTES and not offloaded):
            try:
                yield (executor := InlineExecutor())
            finally:
                if (excess := executor.cpu_seconds - USUAL_SECONDS) > 0:
                    self._offloaded_until[tenant.name] = time.monotonic() + excess * OFFLOAD_FACTOR
            return

        limit = tenant.limits.of(BOUND_JUDGING_SECONDS)
        judge = await self._wait(tenant, size > LARGE_BYTES, limit * PATIENCE)
        began = time.monotonic()

        def finish(_: object = None) -> None:
            self._turns.charge(tenant.name, time.monotonic() - began)
            self._offer(judge)

        judge.begin(limit)
        try:
            yield judge
        finally:
            if judge.work:
                judge.work.add_done_callback(finish)
            else:
                finish()

    async def _wait(self, tenant: Tenant, large: bool, patience: float) -> Judge:
        turn = asyncio.get_running_loop().create_future()
        self._turns.join(tenant.name, _Waiter(large, turn), lane=large, weight=tenant.weight)
        self._dispatch()
        try:
            async with asyncio.timeout(patience):
                judge: Judge = await turn
                return judge
        except (TimeoutError, asyncio.CancelledError) as error:
            if not turn.cancelled():
                self._offer(turn.result())
            if isinstance(error, TimeoutError):
                raise TooSlow(
                    f"The request waited {show(patience)} seconds to be checked."
                ) from None
            raise

    def _offer(self, judge: Judge) -> None:
        judge.work = None
        if judge.fit and judge.models == self.models:
            self._serving.pop(judge, None)
            self._idle.append(judge)
        else:
            judge.stop()
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and (found := self._next()):
            self._turns.leave(*found)
            tenant, (large, turn) = found
            if not turn.cancelled():
                turn.set_result(judge := self._idle.pop())
                self._serving[judge] = tenant, large
        starting = len(self._lives) - len(self._serving) - len(self._idle)
        wanted = self._turns.waiting or not self._idle
        if wanted and starting <= 0 and len(self._lives) < self._most:
            self._lives.add(asyncio.create_task(self._keep_one()))

    def _next(self) -> tuple[str, _Waiter] | None:
        barred = {name for name, large in self._serving.values() if large and len(self._idle) < 2}
        heads = self._turns.heads()
        return next(((n, each) for n, each in heads if not (each.large and n in barred)), None)

    async def _keep_one(self) -> None:
        """Replaces its judge whenever that ends. Until then, it counts as its last request's."""
        ended: list[Judge] = []

        def take_over(judge: Judge) -> None:
            while ended:
                del self._serving[ended.pop()]
            self._offer(judge)

        while True:
            judge = Judge(self.models)
            try:
                status: object = await judge.live(self._preloaded, take_over)
            except OSError as error:
                status = error.strerror
            if judge in self._serving:
                ended.append(judge)
            if judge in self._idle:
                self._idle.remove(judge)
            if status != -signal.SIGKILL:
                log.error("A judge's process ended (%s). Starting another.", status)
                await asyncio.sleep(RESTART_SECONDS)

"""Keeping one tenant's burst of calls from delaying the calls that arrive behind it.

gRPC hands calls over one at a time, in the order of their arrival, and tells nobody how many more
it holds. Judging each as it comes would make the last wait for thousands of others. So now and then
a tenant's call stands aside until arrivals pause, and its later ones line up behind it. That costs
little, so everybody else's calls are soon reached. The line then moves a few calls at a time.
"""

import asyncio
import time
from collections import Counter

from admission.tasks import Tasks
from admission.turns import FairTurns

# One of this many calls of a tenant stands aside. A longer line than this is a burst.
STRIDE = 128
# If no call has arrived in this time, gRPC holds none.
PAUSE_SECONDS = 0.001
# The lines move this often even if arrivals never pause, and by so many calls.
LONGEST_SECONDS, BATCH = 0.2, 8


class Arrivals:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._arrived = 0
        # By tenant: its calls since it last had a line, and those in its line.
        self._passed: Counter[str] = Counter()
        self._lined_up: Counter[str] = Counter()
        # Each user has a line of its own, so a teammate's burst delays it no more than a rival's.
        self._turns: FairTurns[tuple[str, asyncio.Future[None]]] = FairTurns()
        self._moving = False

    async def wait(self, tenant: str, user: str) -> bool:
        """Returns whether the call is part of a burst."""
        self._arrived += 1
        self._passed[tenant] += 1
        if self._passed[tenant] < STRIDE:
            return False
        ahead, turn = self._lined_up[tenant], asyncio.get_running_loop().create_future()
        self._lined_up[tenant] += 1
        self._turns.join(f"{tenant}/{user}", (tenant, turn))
        if not self._moving:
            self._moving = True
            self._tasks.spawn(self._move())
        await turn
        return ahead > STRIDE

    async def _move(self) -> None:
        while self._turns.waiting:
            await self._until_pause()
            for _ in range(BATCH):
                if head := next(self._turns.heads(), None):
                    self._let_go(head[0], *head[1])
        self._turns, self._moving = FairTurns(), False

    async def _until_pause(self) -> None:
        latest, seen = time.monotonic() + LONGEST_SECONDS, None
        while seen != self._arrived and time.monotonic() < latest:
            seen = self._arrived
            await asyncio.sleep(PAUSE_SECONDS)

    def _let_go(self, line: str, tenant: str, turn: asyncio.Future[None]) -> None:
        self._turns.leave(line, (tenant, turn))
        self._turns.charge(line, 1)
        self._lined_up[tenant] -= 1
        if not self._lined_up[tenant]:
            del self._passed[tenant]
        if not turn.cancelled():
            turn.set_result(None)

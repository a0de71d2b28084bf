"""Background tasks, none of which may die unseen."""

import asyncio
from collections.abc import Coroutine


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._faults: asyncio.Queue[BaseException] = asyncio.Queue()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def until(self, event: asyncio.Event) -> None:
        """Wait for the event. If a task fails first, raise its error."""
        waiter, fault = asyncio.create_task(event.wait()), asyncio.create_task(self._faults.get())
        await asyncio.wait([waiter, fault], return_when=asyncio.FIRST_COMPLETED)
        waiter.cancel()
        if not fault.cancel():
            raise fault.result()

    async def stop(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self._faults.put_nowait(fault)

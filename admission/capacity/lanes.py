"""Where a request is judged, by its size, so that a large one delays no small one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Up to here, handing a request to a thread costs about as much as judging it.
INLINE_BYTES = 4 * 1024
# Above this, a parsed body can take many megabytes, so only one is parsed at a time.
LARGE_BYTES = 256 * 1024


class Lane:
    """Runs work on the event loop, or with `threads`, on that many threads.

    A request enters once and stays for all its stages. Were it to queue again between
    them, any number of parsed bodies could pile up.
    """

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "judge") if threads else None
        self._places = asyncio.Semaphore(threads)

    async def __aenter__(self) -> "Lane":
        if self._pool:
            await self._places.acquire()
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._pool:
            self._places.release()

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if not self._pool:
            return work(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)


class Lanes:
    def __init__(self) -> None:
        self._small, self._medium, self._large = Lane(0), Lane(4), Lane(1)

    def for_size(self, size: int) -> Lane:
        if size <= INLINE_BYTES:
            return self._small
        return self._medium if size <= LARGE_BYTES else self._large

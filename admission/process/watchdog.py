"""Watching how much a process's memory has grown."""

import asyncio
from contextlib import suppress

import psutil

POLL_SECONDS = 0.02


class MemoryWatchdog:
    def __init__(self, pid: int | None = None) -> None:
        self._process = psutil.Process(pid)
        self.rebase()

    def rebase(self) -> None:
        """Count growth from now. Call it once models are loaded, which is no request's doing."""
        self._baseline = self._process.memory_info().rss

    @property
    def growth(self) -> int:
        with suppress(psutil.Error):
            return self._process.memory_info().rss - self._baseline
        return 0

    @property
    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._process.cpu_times()[:2])
        return 0

    async def until_grown_by(self, most: float) -> None:
        await asyncio.sleep(POLL_SECONDS)
        while self.growth <= most:
            await asyncio.sleep(POLL_SECONDS)

"""One judge's process, which is stopped when a request takes too much time or memory."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import psutil

from admission.bounds.findings import show
from admission.bounds.table import MIB
from admission.bounds.validation import Submission, Validation
from admission.judging.executor import LENGTH, Arguments, JudgingFailed, T, TooLarge, TooSlow
from admission.model import Model
from admission.process.watchdog import MemoryWatchdog

log = logging.getLogger(__name__)

# What a judge may grow by, once its models are loaded.
MOST_GROWTH = 448 * MIB
# One that has kept this much, in a tokenizer's cache or the allocator's, is replaced.
MOST_KEPT = 128 * MIB
# On a busy machine a judge gets little of a CPU, so it may take so many times its seconds.
SLOWEST = 6
# Judges share the CPUs out by their number, and not by threads of their own.
ONE_THREAD = {"FASTOKENS_BPE_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Judge:
    def __init__(self, models: Collection[Model]) -> None:
        self.models = models
        # The stage that is running. It goes on if its caller leaves, since stopping costs more.
        self.work: asyncio.Future[Any] | None = None
        # We have ended its process ourselves.
        self.stopped = False
        self._sound = False
        self._seconds = self._deadline = self._cpu_deadline = 0.0

    async def live(self, preloaded: object, on_ready: Callable[["Judge"], None]) -> int:
        """Runs for as long as the process does, and returns its exit status."""
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        with theirs:
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "admission.judging"),
                stdin=theirs.fileno(),
                stderr=asyncio.subprocess.PIPE,
                env=os.environ | ONE_THREAD,
                # A terminal's Ctrl-C must reach the service alone.
                process_group=0,
            )
        try:
            with suppress(OSError, psutil.Error):
                await self._exchange(self.models, preloaded)
                self._memory, self._sound = MemoryWatchdog(self._child.pid), True
                on_ready(self)
            assert self._child.stderr
            while said := await self._child.stderr.read(4096):
                # Once it has seen a request, a library's panic might quote the prompt.
                text = f"{len(said)} bytes" if self._seconds else said.decode(errors="replace")
                log.warning("A judge wrote to standard error: %s", text.strip())
        finally:
            self._kill()
            status = await self._child.wait()
            if self.work:
                await asyncio.wait([self.work])
            self._link.close()
        return status

    @property
    def fit(self) -> bool:
        return self._sound and self._memory.growth < MOST_KEPT

    def begin(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + SLOWEST * seconds
        self._cpu_deadline = self._memory.cpu_seconds + seconds

    def stop(self) -> None:
        self.stopped |= self._sound
        self._kill()

    def _kill(self) -> None:
        self._sound = False
        # Process.kill would reap a child that has just died, and asyncio would lose its status.
        if self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._child.pid, signal.SIGKILL)

    async def run(self, stage: Callable[[Validation, *Arguments], T], *arguments: *Arguments) -> T:
        self.work = asyncio.create_task(self._watch(stage, arguments))
        answer: T | Exception = await asyncio.shield(self.work)
        self.work = None
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _watch(self, stage: object, arguments: tuple[object, ...]) -> Any:
        exchange = asyncio.create_task(self._exchange(stage, *arguments))
        bloated = asyncio.create_task(self._memory.until_grown_by(MOST_GROWTH))
        done, patience = set[asyncio.Task[Any]](), self._seconds / 10
        while not done and patience > 0:
            done, _ = await asyncio.wait(
                [exchange, bloated], timeout=patience, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                cpu_left = self._cpu_deadline - self._memory.cpu_seconds
                patience = min(cpu_left, self._deadline - time.monotonic())
        bloated.cancel()
        if exchange in done and not exchange.exception():
            return exchange.result()
        self.stopped = exchange not in done
        self._kill()
        await asyncio.gather(exchange, return_exceptions=True)
        if exchange in done:
            return JudgingFailed(f"its judge was lost ({exchange.exception()!r})")
        if done:
            return TooLarge()
        return TooSlow(f"The request could not be checked in {show(self._seconds)} seconds.")

    async def _exchange(self, subject: object, *arguments: object) -> Any:
        loop = asyncio.get_running_loop()
        # Pickle hands a large body over as it is, so nothing copies it on the loop.
        pieces: list[bytes] = []
        pickle.dump((subject, arguments), SimpleNamespace(write=pieces.append))
        for each in arguments:
            if isinstance(each, Submission):
                each.take()
        while pieces:
            await loop.sock_sendall(self._link, pieces.pop(0))
        (size,) = LENGTH.unpack(await self._receive(LENGTH.size))
        return pickle.loads(await self._receive(size))

    async def _receive(self, size: int) -> bytearray:
        unfilled = memoryview(whole := bytearray(size))
        while unfilled:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._link, unfilled)):
                raise ConnectionResetError
            unfilled = unfilled[count:]
        return whole

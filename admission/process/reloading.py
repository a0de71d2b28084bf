"""Keeping a value in step with its file."""

import asyncio
import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from admission.process.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 0.5
# A file must stay the same for so many, or it might be half written.
STEADY_POLLS = 4
# A rejected file is tried again this often, in case a model that it names has arrived.
RETRY_POLLS = 60


class Reloaded(ABC, Generic[T]):
    # What the file is called in messages.
    kind: ClassVar[str]
    # A file that keeps changing is taken after so many polls all the same.
    most_polls: ClassVar[float] = math.inf

    def __init__(self, path: Path | None) -> None:
        """Raises SetupError for a bad file. A later one leaves the last good value in force."""
        self.path = path
        # Whether the file as it stands is the value in force.
        self.in_step = True
        self._content = self._good = self._read()
        self.current = self._load(self._content)
        self.changing = asyncio.Lock()
        # A new value comes into force once the first has returned, and the second is then called.
        self.prepare: Callable[[T], Awaitable[None]] | None = None
        self.on_change: Callable[[], Awaitable[None]] | None = None

    @abstractmethod
    def build(self, content: bytes) -> T:
        """Raises SetupError. After start-up it runs on a thread."""

    @abstractmethod
    def describe_change(self, before: T) -> str:
        """What follows the file's name in the log."""

    async def watch(self) -> None:
        """Compare content, which follows a ConfigMap's symlink swap where inotify would not."""
        previous, steady_polls, late_polls = self._content, 0, 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            content = await asyncio.to_thread(self._read)
            steady_polls = steady_polls + 1 if content == previous else 0
            previous = content
            is_new = content != self._content or not self.in_step
            late_polls = late_polls + 1 if content != self._content else 0
            is_due = steady_polls % RETRY_POLLS == STEADY_POLLS or late_polls >= self.most_polls
            if is_new and is_due:
                late_polls = 0
                async with self.changing:
                    await self._reload(content)

    async def rebuild(self) -> None:
        """For when something else that the value is built from has changed."""
        await self._put_in_force(self._good)

    async def _reload(self, content: bytes | str) -> None:
        self._content, before = content, self.current
        if isinstance(content, bytes) and _says_nothing(content):
            content = "it is empty; write {} to drop everything in it"
        self.in_step = await self._put_in_force(content)
        if self.in_step:
            changed = await asyncio.to_thread(self.describe_change, before)
            log.info("Reloaded the %s %s %s", self.kind, self.path, changed)

    async def _put_in_force(self, content: bytes | str) -> bool:
        try:
            new = await asyncio.to_thread(self._load, content)
        except Exception as error:  # Whatever is wrong with a file, the service goes on.
            log.error("%s The last good %s stays in force.", error, self.kind)
            return False
        if self.prepare:
            await self.prepare(new)
        self.current, self._good = new, content
        # At once, so that no request meets the new value beside parts of the old.
        if self.on_change:
            await self.on_change()
        return True

    def _read(self) -> bytes | str:
        """The file's content, or why it can't be read."""
        try:
            return self.path.read_bytes() if self.path else b""
        except OSError as error:
            return error.strerror or str(error)

    def _load(self, content: bytes | str) -> T:
        try:
            if isinstance(content, str):
                raise SetupError(content)
            return self.build(content)
        except SetupError as error:
            name = f"{self.kind} {self.path}" if self.path else self.kind
            raise SetupError(f"Bad {name}: {str(error).rstrip('.')}.") from error


def _says_nothing(content: bytes) -> bool:
    return not re.sub(r"#.*|^---", "", content.decode("utf-8-sig", "replace"), flags=re.M).strip()

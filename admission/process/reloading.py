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
        self._content = self._read()
        self.current = self._load(self._content)

    @abstractmethod
    def build(self, content: bytes) -> T:
        """Raises SetupError. After start-up it runs on a thread."""

    @abstractmethod
    def describe_change(self, before: T) -> str:
        """What follows the file's name in the log."""

    async def watch(
        self,
        on_reload: Callable[[], Awaitable[None]],
        prepare: Callable[[T], Awaitable[None]] | None = None,
    ) -> None:
        """Compare content, which follows a ConfigMap's symlink swap where inotify would not.

        A new value comes into force once `prepare` has returned.
        """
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
                if (new := await self._reload(content)) is not None:
                    if prepare:
                        await prepare(new)
                    before, self.current, self.in_step = self.current, new, True
                    # At once, so that no request meets the new value beside parts of the old.
                    await on_reload()
                    changed = await asyncio.to_thread(self.describe_change, before)
                    log.info("Reloaded the %s %s %s", self.kind, self.path, changed)

    async def _reload(self, content: bytes | str) -> T | None:
        self._content = content
        if isinstance(content, bytes) and _says_nothing(content):
            content = "it is empty; write {} to drop everything in it"
        try:
            return await asyncio.to_thread(self._load, content)
        except Exception as error:  # Whatever is wrong with a file, the service goes on.
            self.in_step = False
            log.error("%s The last good %s stays in force.", error, self.kind)
            return None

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

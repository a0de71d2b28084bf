"""The token counts of stretches of chat that a tenant has sent before.

An agent resends its whole history on each turn. No token spans a control token, so a chat can
be cut before any of them, and only the stretches that are new need tokenizing. A tenant finds
only its own, since a hit shows in the timing.
"""

import hashlib
import re
import threading
from collections.abc import Collection, Iterator

from cachetools import LRUCache

from admission.model.controls import any_of

# A stretch runs to the first control token after so many characters.
STRETCH = 2048
# About 12 MB, for some 40 million tokens of history.
MOST_STRETCHES = 65_536


class History:
    def __init__(self, boundaries: Collection[str]) -> None:
        self._boundary = re.compile(any_of(boundaries))
        self._counts: LRUCache[bytes, int] = LRUCache(MOST_STRETCHES)
        self._lock = threading.Lock()

    def stretches(self, text: str) -> Iterator[str]:
        start = 0
        while cut := self._boundary.search(text, start + STRETCH):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    @staticmethod
    def key(tenant: str, stretch: str) -> bytes:
        digest = hashlib.sha256(f"{len(tenant)}:{tenant}".encode())
        digest.update(stretch.encode())
        return digest.digest()

    def recall(self, key: bytes) -> int | None:
        with self._lock:
            return self._counts.get(key)

    def remember(self, key: bytes, tokens: int) -> None:
        with self._lock:
            self._counts[key] = tokens

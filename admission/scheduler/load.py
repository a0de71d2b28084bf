"""What an engine says of itself."""

from typing import NamedTuple


class Load(NamedTuple):
    """One reading of a replica's metrics page."""

    running: float
    # Those that wait for room. vLLM also defers requests, for a grammar or a transfer of cache.
    waiting: float
    # The share of the cache that is in use.
    cache: float = 0
    # Output tokens ever made. First tokens are left out if they can be, as a request may make its
    # only one without ever showing as running.
    made: float = 0
    # The cache's size, or 0 if the page doesn't give it.
    cache_tokens: float = 0
    # The tokens of all the prompts that it has finished reading.
    read: float | None = None
    # The part of those that it found in its cache.
    read_cached: float = 0
    # The uncached tokens of all the prompts that it has begun to read, or 0 if it doesn't say.
    begun: float = 0
    # How long its sequences have waited for the tokens in `made`, summed, or 0 if it doesn't say.
    token_seconds: float = 0
    # The most LoRA adapters in one step, or 0 if it doesn't say.
    adapters: float = 0
    # Above 1 where it is the sum of several that each make steps of their own.
    parts: int = 1

    def since(self, earlier: "Load") -> "Load":
        """With the rise of each counter in its place. Counters fall when an engine restarts."""
        counters = ("made", "read_cached", "begun", "token_seconds")
        rises = {name: max(0, getattr(self, name) - getattr(earlier, name)) for name in counters}
        if self.read is None or earlier.read is None:
            return self._replace(**rises, read=None)
        return self._replace(**rises, read=max(0, self.read - earlier.read))

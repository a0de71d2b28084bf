"""What an engine's metrics say of one replica."""

from typing import NamedTuple

# Gauges are set after a step's finished requests have left, so a full engine shows only this much.
FULL = 0.85
# What the metrics show for this long is no accident of timing.
SURE_SECONDS = 5.0


class Scrape(NamedTuple):
    """A figure that the engine doesn't publish is 0, unless its type allows None."""

    running: float
    # Those that wait for capacity. vLLM also defers requests, for a grammar or a KV transfer.
    waiting: float
    cache_usage: float = 0
    # First tokens are left out where possible, since a request may generate its only token
    # without ever showing as running.
    decode_tokens: float = 0
    cache_tokens: float = 0
    # The tokens of all prompts whose prefill has finished, and the prefix cache hits among them.
    prompt_tokens: float | None = None
    cached_tokens: float = 0
    # The uncached tokens of all prompts whose prefill has begun.
    begun_tokens: float = 0
    # The sum of the inter-token latencies of `decode_tokens`.
    inter_token_seconds: float = 0
    max_loras: float = 0
    # Above 1 where it is the sum of several ranks, each of which makes steps of its own.
    ranks: int = 1

    def since(self, earlier: "Scrape") -> "Scrape":
        """With each counter's increase in its place. Counters fall when an engine restarts."""
        counters = ("decode_tokens", "cached_tokens", "begun_tokens", "inter_token_seconds")
        rises = {name: max(0, getattr(self, name) - getattr(earlier, name)) for name in counters}
        now, then = self.prompt_tokens, earlier.prompt_tokens
        prompts = None if now is None or then is None else max(0, now - then)
        return self._replace(**rises, prompt_tokens=prompts)

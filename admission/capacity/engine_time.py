"""What a request takes of an engine's time, in units of the time to compute one token.

The constants come from the roofline of a large model with grouped-query attention on a current
GPU. Shares are ratios, so they need only be of the right size.
"""

# Each output token reads its whole context from the cache, and this much takes one unit.
CACHE_READ_PER_UNIT = 2000
# Each prompt token attends to all before it, and this many pairs take one unit.
ATTENTION_PER_UNIT = 50_000
# The engine tokenizes this much text in one unit.
BYTES_PER_UNIT = 64


def prefill_time(prompt: float, cached: float) -> float:
    return (prompt - cached) * (1 + (prompt + cached) / 2 / ATTENTION_PER_UNIT)


def decode_time(prompt: float, sequences: float, output: float) -> float:
    """`output` is that of all the sequences together."""
    mean_context = prompt + output / sequences / 2
    return output * (1 + mean_context / CACHE_READ_PER_UNIT)

"""A random choice that rounding can't tip.

A batch's shape changes the last bits of its logits. Looking one random number up in the
running sum of 50,000 weights would turn those bits into another token every few dozen
steps, and a seed would repeat nothing. In a race, each token's weight is divided by its own
exponential noise and the largest wins. That has the same distribution, and rounding
matters only when the first two finish within a hair of each other.

The noise is a hash of the row's key and the token, so it needs no generator on the device.
"""

import torch
from torch.nn.functional import pad

# Blocks race first, then the winner's tokens. That needs little noise for a large vocabulary.
BLOCK = 256
# SplitMix64's constants, as the signed integers that torch has.
STEP = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
NOISE_BITS = 52


def race(weights: torch.Tensor, entrants: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """The winner among each row's `entrants`. `keys` is a column of random integers."""
    bits = keys + entrants * STEP
    for shift, factor in ROUNDS:
        bits = (bits ^ _top(bits, 64 - shift)) * factor
    uniform = (_top(bits, NOISE_BITS).double() + 0.5) / 2**NOISE_BITS
    winners = (weights / -uniform.log()).argmax(1, keepdim=True)
    return entrants.expand_as(weights).gather(1, winners)


def race_vocabulary(weights: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    if missing := -weights.shape[1] % BLOCK:
        weights = pad(weights, (0, missing))
    masses = weights.unflatten(1, (-1, BLOCK)).sum(2)
    # Blocks run under negative numbers, so that none shares a token's noise.
    block = ~race(masses, ~torch.arange(masses.shape[1], device=weights.device), keys)
    tokens = block * BLOCK + torch.arange(BLOCK, device=weights.device)
    return race(weights.gather(1, tokens), tokens, keys)


def _top(bits: torch.Tensor, count: int) -> torch.Tensor:
    return (bits >> (64 - count)) & ((1 << count) - 1)

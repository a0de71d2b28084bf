"""Temperature, min_p, top_k and top_p, and the draw, without ever sorting the vocabulary.

A token's weight is its probability over the best token's, so the best weighs exactly 1
and survives every filter. Both functions return each row's best logit and its token.
"""

import numpy as np
import torch

from sampler.decoding.race import race, race_vocabulary
from sampler.decoding.sequence import Sequence
from sampler.model.staging import Staging

# A top_k up to this is served from a shortlist. Its length is fixed, so that the order of
# ties, and with it a seeded choice, can't depend on other rows.
SHORTLIST = 64
# The shortlist is found in the vocabulary folded into this many rows.
FOLD = 24
# Weights lie in [0, 1], where float32's bits sort as the numbers do and fit in three digits.
DIGIT_BITS, DIGITS = 10, 3
# Mass is summed in integers, whose sums don't depend on a device's order of addition.
MASS_SCALE = 2.0**40


class FilterColumns:
    """What some rows ask for, each as a column on the device."""

    def __init__(self, rows: list[Sequence], staging: Staging) -> None:
        table = np.array([row.rules.filters for row in rows], dtype=np.float64)
        self.temperature, self.min_p, self.top_k, self.top_p = staging.put(table.T[:, :, None])
        self.keys = staging.put(np.array([[row.key] for row in rows], dtype=np.int64))
        _, self.any_min_p, self.any_top_k, self.any_top_p = (table != (1, 0, 0, 1)).any(0)
        self.beam_candidates = max(row.rules.beam_candidates for row in rows)


def draw_from_shortlist(
    logits: torch.Tensor, rows: FilterColumns
) -> tuple[torch.Tensor, torch.Tensor]:
    best, tokens = _shortlist(logits)
    weights = ((best.double() - best[:, :1]) / rows.temperature).exp()
    weights *= weights >= rows.min_p
    weights *= torch.arange(best.shape[1], device=logits.device) < rows.top_k
    running = weights.cumsum(1)
    weights *= running - weights < running[:, -1:] * rows.top_p
    return best[:, :1], race(weights, tokens, rows.keys)


def draw_from_vocabulary(
    logits: torch.Tensor, rows: FilterColumns
) -> tuple[torch.Tensor, torch.Tensor]:
    """Overwrites `logits`. Tokens that tie with the last one that a filter keeps are kept too."""
    best = logits.amax(1, keepdim=True)
    weights = logits.sub_(best).div_(rows.temperature.float()).exp_()
    # A dead end has no best logit. Its token is never used, but must stay a valid index.
    weights.nan_to_num_(0.0)

    # A row that doesn't ask for a filter gets a floor of 0, which changes nothing.
    if rows.any_min_p:
        weights.masked_fill_(weights < rows.min_p.float(), 0)
    if rows.any_top_k:
        top_k = rows.top_k.long()
        ones = torch.ones(1, 1, dtype=torch.long, device=logits.device).expand_as(weights)
        weights.masked_fill_(weights < _floor(weights, ones, top_k) * (top_k > 0), 0)
    if rows.any_top_p:
        mass = (weights * MASS_SCALE).long()
        needed = (mass.sum(1, keepdim=True) * rows.top_p).ceil().long()
        weights.masked_fill_(weights < _floor(weights, mass, needed) * (rows.top_p < 1), 0)
    return best, race_vocabulary(weights, rows.keys)


def _shortlist(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, with most of the vocabulary ruled out by a maximum, which is far cheaper.

    The best tokens lie in the columns whose own best are the highest.
    """
    rows, size = logits.shape
    columns = size // FOLD
    if columns <= SHORTLIST:
        return logits.topk(min(SHORTLIST, size))
    best_columns = logits[:, : FOLD * columns].unflatten(1, (FOLD, columns)).amax(1).topk(SHORTLIST)
    starts = torch.arange(0, FOLD * columns, columns, device=logits.device)
    left_over = torch.arange(FOLD * columns, size, device=logits.device).expand(rows, -1)
    tokens = torch.cat([(best_columns.indices[:, :, None] + starts).flatten(1), left_over], 1)
    best, places = logits.gather(1, tokens).topk(SHORTLIST)
    return best, tokens.gather(1, places)


def _floor(weights: torch.Tensor, mass: torch.Tensor, needed: torch.Tensor) -> torch.Tensor:
    """The highest weight such that the tokens at or above it have the `needed` mass.

    Found a digit at a time, each from a histogram of the mass.
    """
    bits, radix = weights.view(torch.int32), 1 << DIGIT_BITS
    floor = torch.zeros_like(needed, dtype=torch.int32)
    # Allocated once: on a CPU, fresh memory of this size costs more than the arithmetic.
    digits, bins = torch.empty_like(bits), torch.empty_like(bits, dtype=torch.long)
    for shift in range(DIGIT_BITS * (DIGITS - 1), -1, -DIGIT_BITS):
        # Bin 0 takes all that lies below the floor so far, and the last bin all that is far above.
        torch.sub(bits, floor - (1 << shift), out=digits)
        bins.copy_(digits.bitwise_right_shift_(shift).clamp_(0, radix))
        histogram = mass.new_zeros(len(mass), radix + 1).scatter_add_(1, bins, mass)
        at_or_above = histogram[:, 1:].flip(1).cumsum(1)
        digit = (at_or_above >= needed.clamp(min=1)).sum(1, keepdim=True, dtype=torch.int32) - 1
        floor += digit.clamp_(min=0) << shift
    return floor.view(torch.float32)

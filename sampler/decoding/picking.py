"""One sampling step for a whole batch. All results share one table, for one copy to the host."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sampler.decoding.adjust import adjust
from sampler.decoding.filters import SHORTLIST, draw_from_shortlist, draw_from_vocabulary
from sampler.decoding.sequence import Pick, Sequence

# Gives scores and tokens, a row for each sequence.
Method = Callable[[torch.Tensor, list[Sequence]], tuple[torch.Tensor, torch.Tensor]]


class DevicePicks(NamedTuple):
    # [field of Pick, row, rank], in float64, which holds token ids exactly.
    table: torch.Tensor

    def to_host(self) -> list[Pick]:
        tokens, scores, logprobs, alternatives, their_logprobs = self.table.cpu().numpy()
        ids, other_ids = tokens.astype(np.int64), alternatives.astype(np.int64)
        return list(map(Pick, ids, scores, logprobs, other_ids, their_logprobs))


def pick_tokens(logits: torch.Tensor, rows: list[Sequence]) -> DevicePicks:
    """Overwrites `logits`, which must be float32."""
    by_method: defaultdict[Method, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        by_method[_method(row)].append(place)

    def select(places: list[int]) -> torch.Tensor | slice:
        return (
            slice(None) if len(places) == len(rows) else torch.tensor(places, device=logits.device)
        )

    reporting = [place for place, row in enumerate(rows) if row.rules.logprobs is not None]
    own_logprobs = logits[select(reporting)].log_softmax(1) if reporting else None
    if _best_continuations in by_method:
        # As in transformers, a beam's penalties act on its logprobs.
        beams = select(by_method[_best_continuations])
        logits[beams] = logits[beams].log_softmax(1)
    adjust(logits, rows)

    results = [
        (places, method(logits[select(places)], [rows[place] for place in places]))
        for method, places in by_method.items()
    ]
    alternatives = max(row.rules.logprobs or 0 for row in rows)
    ranks = max(alternatives, *(tokens.shape[1] for _, (_, tokens) in results))
    table = logits.new_zeros(len(Pick._fields), len(rows), ranks, dtype=torch.float64)
    table[1] = -torch.inf
    for places, (scores, tokens) in results:
        table[:2, select(places), : tokens.shape[1]] = torch.stack(
            [tokens.double(), scores.double()]
        )
    if own_logprobs is not None:
        chosen = select(reporting)
        table[2, chosen] = own_logprobs.gather(1, table[0, chosen].long()).double()
        logprobs, tokens = own_logprobs.topk(alternatives)
        table[3:, chosen, :alternatives] = torch.stack([tokens.double(), logprobs.double()])
    return DevicePicks(table)


def _method(row: Sequence) -> Method:
    job = row.rules.job
    if job.beam_width:
        return _best_continuations
    if not job.temperature:
        return _greedy
    return draw_from_shortlist if 0 < job.top_k <= SHORTLIST else draw_from_vocabulary


def _greedy(logits: torch.Tensor, _rows: list[Sequence]) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.max(1, keepdim=True)


def _best_continuations(
    logits: torch.Tensor, rows: list[Sequence]
) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.topk(min(max(row.rules.beam_candidates for row in rows), logits.shape[1]))

"""One sampling step for a whole batch. All results share one table, for one copy to the host."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from sampler.decoding.adjust import Adjustment
from sampler.decoding.filters import (
    SHORTLIST,
    FilterColumns,
    draw_from_shortlist,
    draw_from_vocabulary,
)
from sampler.decoding.sequence import Pick, Sequence
from sampler.model.staging import Staging

# Gives scores and tokens, a row for each sequence.
Method = Callable[[torch.Tensor, FilterColumns], tuple[torch.Tensor, torch.Tensor]]


class DevicePicks(NamedTuple):
    # [field of Pick, row, rank], in float64, which holds token ids exactly.
    table: torch.Tensor

    def to_host(self) -> list[Pick]:
        tokens, scores, logprobs, alternatives, their_logprobs = self.table.cpu().numpy()
        ids, other_ids = tokens.astype(np.int64), alternatives.astype(np.int64)
        return list(map(Pick, ids, scores, logprobs, other_ids, their_logprobs))


class Picking:
    """Made on the host before the step's upload, and called with its logits."""

    def __init__(self, rows: list[Sequence], staging: Staging) -> None:
        def select(places: list[int]) -> torch.Tensor | slice:
            return slice(None) if len(places) == len(rows) else staging.put(np.array(places))

        by_method: defaultdict[Method, list[int]] = defaultdict(list)
        for place, row in enumerate(rows):
            by_method[_method(row)].append(place)
        self._methods = {
            method: (select(places), FilterColumns([rows[place] for place in places], staging))
            for method, places in by_method.items()
        }
        reporting = [place for place, row in enumerate(rows) if row.rules.logprobs is not None]
        self._reporting = select(reporting) if reporting else None
        self._alternatives = max(row.rules.logprobs or 0 for row in rows)
        self._adjust = Adjustment(rows, staging)

    def __call__(self, logits: torch.Tensor) -> DevicePicks:
        """Overwrites `logits`, which must be float32."""
        reporting, alternatives = self._reporting, self._alternatives
        own_logprobs = None if reporting is None else logits[reporting].log_softmax(1)
        if _best_continuations in self._methods:
            # As in transformers, a beam's penalties act on its logprobs.
            beams, _ = self._methods[_best_continuations]
            logits[beams] = logits[beams].log_softmax(1)
        self._adjust(logits)

        results = [
            (places, method(logits[places], settings))
            for method, (places, settings) in self._methods.items()
        ]
        ranks = max(alternatives, *(tokens.shape[1] for _, (_, tokens) in results))
        table = logits.new_zeros(len(Pick._fields), len(logits), ranks, dtype=torch.float64)
        table[1].fill_(-torch.inf)
        for places, (scores, tokens) in results:
            table[:2, places, : tokens.shape[1]] = torch.stack([tokens.double(), scores.double()])
        if own_logprobs is not None:
            table[2, reporting] = own_logprobs.gather(1, table[0, reporting].long()).double()
            logprobs, tokens = own_logprobs.topk(alternatives)
            table[3:, reporting, :alternatives] = torch.stack([tokens.double(), logprobs.double()])
        return DevicePicks(table)


def _method(row: Sequence) -> Method:
    job = row.rules.job
    if job.beam_width:
        return _best_continuations
    if not job.temperature:
        return _greedy
    return draw_from_shortlist if 0 < job.top_k <= SHORTLIST else draw_from_vocabulary


def _greedy(logits: torch.Tensor, _rows: FilterColumns) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.max(1, keepdim=True)


def _best_continuations(
    logits: torch.Tensor, rows: FilterColumns
) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.topk(min(rows.beam_candidates, logits.shape[1]))

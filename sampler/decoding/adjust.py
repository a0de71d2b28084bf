"""Allowed ids, bias, penalties and bans, applied in place to a whole batch of logits.

What is the same at every step of a job is one vector, added to its rows, so long lists cost
its neighbours no more than short ones. The rest touches only the logits that it names.
"""

from itertools import groupby

import numpy as np
import torch

from sampler.decoding.sequence import Sequence
from sampler.model.staging import Staging


class _Cells:
    """Cells of the batch, gathered row by row on the host, with a value for each."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._ids: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def add(self, row: int, ids: np.ndarray, values: np.ndarray | None = None) -> None:
        if len(ids):
            self._rows.append(row)
            self._ids.append(ids)
            if values is not None:
                self._values.append(values)

    def stage(self, staging: Staging) -> list[torch.Tensor]:
        """Their rows and ids, then their values if they have any. Nothing if there are no cells."""
        if not self._rows:
            return []
        rows = np.repeat(self._rows, [len(ids) for ids in self._ids])
        values = [np.concatenate(self._values, dtype=np.float32)] if self._values else []
        return [staging.put(each) for each in (rows, np.concatenate(self._ids), *values)]


class Adjustment:
    def __init__(self, rows: list[Sequence], staging: Staging) -> None:
        self._jobs = [(rules, len(list(same))) for rules, same in groupby(s.rules for s in rows)]
        repeated, frequent, banned = _Cells(), _Cells(), _Cells()
        for row, sequence in enumerate(rows):
            rules, job, counts = sequence.rules, sequence.rules.job, sequence.counts
            if job.repetition_penalty != 1:
                seen = np.concatenate([sequence.prompt_tokens, np.fromiter(counts, np.int64)])
                repeated.add(row, seen, np.full(len(seen), job.repetition_penalty))
            if job.frequency_penalty or job.presence_penalty:
                penalties = np.fromiter(counts.values(), float) * job.frequency_penalty
                frequent.add(row, np.fromiter(counts, np.int64), -penalties - job.presence_penalty)
            for tokens in rules.words.masked(sequence.tail) if rules.words else ():
                banned.add(row, tokens)
            endings = rules.bans.after(sequence.tokens)
            if len(sequence.tokens) < job.min_tokens:
                endings += rules.end_tokens
            if endings:
                banned.add(row, np.array(endings))
        self._repeated, self._frequent, self._banned = (
            cells.stage(staging) for cells in (repeated, frequent, banned)
        )

    def __call__(self, logits: torch.Tensor) -> None:
        first = 0
        for rules, count in self._jobs:
            if (offsets := rules.offsets(logits)) is not None:
                logits[first : first + count] += offsets
            first += count
        if self._repeated:
            # A token of both the prompt and the output is written twice, with the same value.
            rows, ids, penalty = self._repeated
            before = logits[rows, ids]
            logits[rows, ids] = torch.where(before > 0, before / penalty, before * penalty)
        if self._frequent:
            rows, ids, penalty = self._frequent
            logits[rows, ids] += penalty
        # Last, min_tokens included: no penalty would change minus infinity.
        if self._banned:
            rows, ids = self._banned
            logits.view(-1).index_fill_(0, rows * logits.shape[1] + ids, -torch.inf)

"""Allowed ids, bias, penalties and bans, applied in place to a whole batch of logits.

What is the same at every step of a job is one vector, added to its rows, so long lists cost
its neighbours no more than short ones. The rest touches only the logits that it names, through
one index into the flattened batch.
"""

from itertools import groupby

import numpy as np
import torch

from sampler.decoding.sequence import Sequence


class _Cells:
    """Cells of the batch, gathered row by row on the host, with a value for each."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self.rows: list[int] = []
        self._ids: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def add(self, row: int, ids: np.ndarray, values: np.ndarray | None = None) -> None:
        if len(ids):
            self.rows.append(row)
            self._ids.append(ids + row * self._logits.shape[1])
            if values is not None:
                self._values.append(values)

    def index(self) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(self._ids)).to(self._logits.device)

    def values(self) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(self._values, dtype=np.float32)).to(
            self._logits.device
        )


def adjust(logits: torch.Tensor, rows: list[Sequence]) -> None:
    first = 0
    for rules, same in groupby(sequence.rules for sequence in rows):
        end = first + len(list(same))
        if (offsets := rules.offsets(logits)) is not None:
            logits[first:end] += offsets
        first = end

    repeated, frequent, banned = (_Cells(logits) for _ in range(3))
    for row, sequence in enumerate(rows):
        rules, job, counts = sequence.rules, sequence.rules.job, sequence.counts
        if job.repetition_penalty != 1:
            seen = np.concatenate([sequence.prompt_tokens, np.fromiter(counts, np.int64)])
            repeated.add(row, seen, np.full(len(seen), job.repetition_penalty))
        if job.frequency_penalty or job.presence_penalty:
            penalties = (
                np.fromiter(counts.values(), float) * job.frequency_penalty + job.presence_penalty
            )
            frequent.add(row, np.fromiter(counts, np.int64), -penalties)
        for tokens in rules.words.masked(sequence.tail) if rules.words else ():
            banned.add(row, tokens)
        endings = rules.bans.after(sequence.tokens)
        if len(sequence.tokens) < job.min_tokens:
            endings += rules.end_tokens
        if endings:
            banned.add(row, np.array(endings))

    flat = logits.view(-1)
    if repeated.rows:
        # A token of both the prompt and the output is written twice, with the same value.
        index, penalty = repeated.index(), repeated.values()
        before = flat[index]
        flat[index] = torch.where(before > 0, before / penalty, before * penalty)
    if frequent.rows:
        flat[frequent.index()] += frequent.values()
    # Last, min_tokens included: no penalty would change minus infinity.
    if banned.rows:
        flat.index_fill_(0, banned.index(), -torch.inf)

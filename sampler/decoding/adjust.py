"""Allowed ids, bias, penalties and bans, applied in place to a whole batch of logits.

Each touches only the logits that it names, through one index into the flattened batch.
"""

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
    allowed, bias, repeated, frequent, banned = (_Cells(logits) for _ in range(5))
    for row, sequence in enumerate(rows):
        rules, job, counts = sequence.rules, sequence.rules.job, sequence.counts
        allowed.add(row, rules.allowed)
        bias.add(row, rules.bias_ids, rules.bias_values)
        if job.repetition_penalty != 1:
            seen = np.concatenate([sequence.prompt_tokens, np.fromiter(counts, np.int64)])
            repeated.add(row, seen, np.full(len(seen), job.repetition_penalty))
        if job.frequency_penalty or job.presence_penalty:
            penalties = (
                np.fromiter(counts.values(), float) * job.frequency_penalty + job.presence_penalty
            )
            frequent.add(row, np.fromiter(counts, np.int64), -penalties)
        banned.add(row, rules.bans.always)
        endings = rules.bans.after(sequence.tokens)
        if len(sequence.tokens) < job.min_tokens:
            endings += rules.end_tokens
        if endings:
            banned.add(row, np.array(endings))

    flat = logits.view(-1)
    if allowed.rows:
        index = allowed.index()
        kept = flat[index]
        logits.index_fill_(0, torch.tensor(allowed.rows, device=logits.device), -torch.inf)
        flat[index] = kept
    if bias.rows:
        flat[bias.index()] += bias.values()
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

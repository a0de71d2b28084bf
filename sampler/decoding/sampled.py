"""Greedy and random sampling: `n` independent choices, each streamed as it is made."""

import math

import numpy as np

from admission.v1.generation_pb2 import ChoiceDelta
from sampler.decoding.group import Group
from sampler.decoding.sequence import Pick, Sequence
from sampler.model.batch import Ints

KEYS = 2**63


class SampledChoices(Group):
    def _begin(self, prompt_tokens: Ints) -> list[Sequence]:
        job = self.rules.job
        # Each choice draws from its own stream, on the host, so no batch or device can shift it.
        self._choices: dict[Sequence, tuple[int, np.random.Generator]] = {}
        for choice in range(job.n):
            random = np.random.default_rng(
                (job.seed + choice) % 2**64 if job.HasField("seed") else None
            )
            sequence = Sequence(self.rules, prompt_tokens, key=int(random.integers(KEYS)))
            self._choices[sequence] = (self.first_index + choice, random)
        return list(self._choices)

    def _advance(self, picks: list[Pick]) -> list[ChoiceDelta]:
        deltas, going = [], []
        for sequence, pick in zip(self.live, picks, strict=True):
            index, random = self._choices[sequence]
            if pick.scores[0] == -math.inf:
                delta = sequence.dead_end()
            else:
                delta, held = sequence.preview(pick, 0)
                sequence.append(delta.token_ids[0], held)
                sequence.key = int(random.integers(KEYS))
            delta.index = index
            deltas.append(delta)
            if not delta.finish_reason:
                going.append(sequence)
        self.live = going
        return deltas

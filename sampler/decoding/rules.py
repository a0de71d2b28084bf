"""A job's parameters, prepared once in the form that every step wants."""

import numpy as np
import torch

from admission.internal.v1.sampler_pb2 import Job
from sampler.decoding.bans import Bans
from sampler.decoding.text import StopStrings, TokenBytes
from sampler.decoding.words import BadWords


class Rules:
    def __init__(self, job: Job, token_bytes: TokenBytes) -> None:
        self.job = job
        self.token_bytes = token_bytes
        self.width = job.beam_width or job.n
        self.filters = (job.temperature, job.min_p, job.top_k, job.top_p)
        self.logprobs = job.logprobs if job.HasField("logprobs") else None
        self.stops = StopStrings(job.stop, job.include_stop)
        self.end_tokens = frozenset(job.end_token_ids)
        # Continuations of one beam that leave a full width going, after those that end.
        self.beam_candidates = self.width * (2 if job.stop else 1) + len(self.end_tokens)
        self.bans = Bans(sequence.ids for sequence in job.banned)
        self.words = BadWords(job.bad_words, token_bytes.pieces) if job.bad_words else None
        self._never = np.concatenate(
            [self.bans.always, *([self.words.always] if self.words else [])]
        )
        self._has_offsets = bool(job.allowed_token_ids or job.logit_bias or len(self._never))
        self._offsets: torch.Tensor | None = None

    def offsets(self, logits: torch.Tensor) -> torch.Tensor | None:
        """What every step adds to a row: the bias, and minus infinity for what is never allowed."""
        if self._has_offsets and self._offsets is None:
            allowed, biases = list(self.job.allowed_token_ids), dict(self.job.logit_bias)
            offsets = np.full(logits.shape[1], -np.inf if allowed else 0, dtype=np.float32)
            offsets[allowed] = 0
            offsets[list(biases)] += np.array(list(biases.values()), dtype=np.float32)
            offsets[self._never] = -np.inf
            self._offsets = torch.from_numpy(offsets).to(logits.device)
        return self._offsets

    def shown(self, token: int) -> bytes:
        skipped = self.job.skip_special_tokens and token in self.token_bytes.special
        return b"" if skipped else self.token_bytes[token]

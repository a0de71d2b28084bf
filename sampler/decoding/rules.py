"""A job's parameters, prepared once in the form that every step wants."""

import numpy as np

from admission.internal.v1.sampler_pb2 import Job
from sampler.decoding.bans import Bans
from sampler.decoding.text import StopStrings, TokenBytes


class Rules:
    def __init__(self, job: Job, token_bytes: TokenBytes) -> None:
        self.job = job
        self.token_bytes = token_bytes
        self.width = job.beam_width or job.n
        self.logprobs = job.logprobs if job.HasField("logprobs") else None
        self.stops = StopStrings(job.stop, job.include_stop)
        self.end_tokens = frozenset(job.end_token_ids)
        self.bans = Bans(sequence.ids for sequence in job.banned)
        self.allowed = np.array(job.allowed_token_ids, dtype=np.int64)
        biases = dict(job.logit_bias)
        self.bias_ids = np.array(list(biases), dtype=np.int64)
        self.bias_values = np.array(list(biases.values()), dtype=np.float32)

    @property
    def beam_candidates(self) -> int:
        """Continuations of one beam that leave a full width going, after those that end."""
        return self.width * (2 if self.job.stop else 1) + len(self.end_tokens)

"""One prompt and the sequences that continue it. They move in step, a token at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from admission.v1.generation_pb2 import ChoiceDelta
from sampler.decoding.rules import Rules
from sampler.decoding.sequence import Pick, Sequence
from sampler.model.batch import Batch
from sampler.model.cache import Slots


class Group(ABC):
    def __init__(self, rules: Rules, position: int, prompt: Iterable[int], slots: Slots) -> None:
        self.rules = rules
        self.first_index = position * rules.job.n
        self.prompt = np.fromiter(prompt, dtype=np.int64)
        self.prefilled = 0
        self.prompt_slots = slots[: len(self.prompt)]
        # A row for each sequence, a column for each step.
        self.output_slots = slots[len(self.prompt) :].reshape(rules.width, rules.job.max_tokens)
        self.live: list[Sequence] = self._begin(np.unique(self.prompt))

    @property
    def unfilled(self) -> int:
        return len(self.prompt) - self.prefilled

    def add_to(self, batch: Batch, chunk: int) -> bool:
        """Add this step's work. True if it yields a row of logits for each live sequence."""
        if not self.unfilled:
            made = len(self.live[0].tokens)
            own_slots = np.stack([sequence.slots[:made] for sequence in self.live])
            batch.add_decode([each.tokens[-1] for each in self.live], self.prompt_slots, own_slots)
            return True
        completes = chunk == self.unfilled
        if chunk:
            end = self.prefilled + chunk
            outputs = len(self.live) if completes else 0
            batch.add_chunk(self.prompt[self.prefilled : end], self.prompt_slots[:end], outputs)
        return completes

    def advance(self, picks: list[Pick]) -> Iterable[ChoiceDelta]:
        """Take a pick for each live sequence, and return what the caller may now see."""
        if not all(pick.scores[0] < math.inf for pick in picks):
            raise FloatingPointError("the model's logits are not finite")
        return self._advance(picks)

    @abstractmethod
    def _begin(self, prompt_tokens: Slots) -> list[Sequence]: ...

    @abstractmethod
    def _advance(self, picks: list[Pick]) -> Iterable[ChoiceDelta]: ...

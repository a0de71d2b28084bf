"""One prompt and the sequences that continue it. They move in step, a token at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from admission.v1.generation_pb2 import ChoiceDelta
from sampler.decoding.rules import Rules
from sampler.decoding.sequence import Pick, Sequence
from sampler.model.batch import Batch, Ints
from sampler.model.pages import Pages


class Group(ABC):
    def __init__(self, rules: Rules, position: int, prompt: Iterable[int], pages: Pages) -> None:
        self.rules = rules
        self.first_index = position * rules.job.n
        self.prompt = np.fromiter(prompt, dtype=np.int64)
        self.prefilled = 0
        # Of the prefilled tokens, those that were found in the cache.
        self.cached = 0
        self.live: list[Sequence] = self._begin(np.unique(self.prompt))
        self._pages = pages
        self._prompt_pages: list[int] = []
        self._keys = pages.keys_of(rules.job.tenant, self.prompt)

    @property
    def unfilled(self) -> int:
        return len(self.prompt) - self.prefilled

    @property
    def next_key(self) -> bytes | None:
        """That of the page to be filled next, if the cache could serve it.

        It can't serve the prompt's last token, whose logits are needed.
        """
        page = self.prefilled // self._pages.page_tokens
        return (
            self._keys[page] if page < (len(self.prompt) - 1) // self._pages.page_tokens else None
        )

    def skip_cached(self) -> None:
        """Another prompt may have computed more of this one since the last step."""
        pages = self._pages
        while (key := self.next_key) and (page := pages.find(key)):
            full, begun = divmod(self.prefilled, pages.page_tokens)
            pages.share([page])
            pages.release(self._prompt_pages[full:])
            self._prompt_pages[full:] = [page]
            self.prefilled += pages.page_tokens - begun
            self.cached += pages.page_tokens - begun

    def add_to(self, batch: Batch, chunk: int) -> bool:
        """Add this step's work. True if it yields a row of logits for each live sequence."""
        pages, shared = self._pages, self._prompt_pages
        if not self.unfilled:
            length = len(self.prompt) + len(self.live[0].tokens)
            for sequence in self.live:
                own = sequence.pages
                if (len(shared) + len(own)) * pages.page_tokens < length:
                    own.append(pages.take())
                own[-1] = pages.writable(own[-1])
                batch.add(sequence.tokens[-1:], length, shared + own)
            return True
        completes = chunk == self.unfilled
        if chunk:
            end = self.prefilled + chunk
            while len(shared) * pages.page_tokens < end:
                shared.append(pages.take())
            outputs = len(self.live) if completes else 0
            batch.add(self.prompt[self.prefilled : end].tolist(), end, shared, outputs)
        return completes

    def computed(self, chunk: int) -> None:
        """A step has written so many more of the prompt's tokens."""
        pages, before = self._pages, self.prefilled
        self.prefilled += chunk
        full = self.prefilled // pages.page_tokens
        for page in range(before // pages.page_tokens, full):
            pages.remember(self._keys[page], self._prompt_pages[page])
        if not self.unfilled:
            # A page that the prompt only begins goes to the sequences, which write on in it.
            self._prompt_pages, begun = self._prompt_pages[:full], self._prompt_pages[full:]
            for sequence in self.live:
                sequence.pages = begun.copy()
                pages.share(begun)
            pages.release(begun)

    def advance(self, picks: list[Pick]) -> Iterable[ChoiceDelta]:
        """Take a pick for each live sequence, and return what the caller may now see."""
        if not all(pick.scores[0] < math.inf for pick in picks):
            raise FloatingPointError("the model's logits are not finite")
        before = self.live
        deltas = self._advance(picks)
        if self.live != before:
            self._pages.share(_pages_of(self.live))
            self._pages.release(_pages_of(before))
        return deltas

    def release(self) -> None:
        self._pages.release(self._prompt_pages + _pages_of(self.live))
        self._prompt_pages, self.live = [], []

    @abstractmethod
    def _begin(self, prompt_tokens: Ints) -> list[Sequence]: ...

    @abstractmethod
    def _advance(self, picks: list[Pick]) -> Iterable[ChoiceDelta]: ...


def _pages_of(sequences: list[Sequence]) -> list[int]:
    return [page for sequence in sequences for page in sequence.pages]

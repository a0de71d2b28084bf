"""One choice or beam: what it has made so far, and what one more token does to it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from admission.v1 import generation_pb2 as pb
from sampler.decoding.rules import Rules
from sampler.decoding.text import Held
from sampler.decoding.words import Tail
from sampler.model.batch import Ints

# JSON has no -Infinity.
LOWEST_LOGPROB = -9999.0


class Pick(NamedTuple):
    """What the device chose for a sequence: one token, or a beam's candidates, best first."""

    tokens: Ints
    # After penalties and bans. Minus infinity says that a token is not allowed.
    scores: np.ndarray
    # The model's own, for each of `tokens` and of `alternatives`.
    logprobs: np.ndarray
    alternatives: Ints
    alternative_logprobs: np.ndarray


@dataclass(slots=True, eq=False)
class Sequence:
    rules: Rules
    # The prompt's distinct tokens.
    prompt_tokens: Ints
    tokens: list[int] = field(default_factory=list)
    counts: Counter[int] = field(default_factory=Counter)
    held: Held = field(default_factory=Held)
    tail: Tail = field(default_factory=Tail)
    # The random integer that decides its next token.
    key: int = 0
    # Those that follow the prompt's full pages.
    pages: list[int] = field(default_factory=list)

    def preview(self, pick: Pick, rank: int) -> tuple[pb.ChoiceDelta, Held]:
        """What a token of the pick would release, and whether it would finish the sequence."""
        rules, job, token = self.rules, self.rules.job, int(pick.tokens[rank])
        delta = pb.ChoiceDelta(token_ids=[token])
        skipped = job.skip_special_tokens and token in rules.token_bytes.special
        ends = token in rules.end_tokens
        data = b"" if ends and not job.include_stop else rules.shown(token)
        if rules.logprobs is not None:
            delta.logprobs.append(self._logprobs(pick, rank, rules.logprobs, data))

        may_stop = len(self.tokens) >= job.min_tokens
        text, held, stop = rules.stops.feed(self.held, data, may_stop)
        # Clients name control tokens as stop strings, though they never show in the text.
        if skipped and may_stop and not ends and rules.token_bytes.text(token) in rules.stops:
            stop = rules.token_bytes.text(token)

        if ends:
            delta.finish_reason, delta.matched_token_id = pb.FINISH_REASON_STOP, token
        elif stop is not None:
            delta.finish_reason, delta.matched_stop = pb.FINISH_REASON_STOP, stop
        elif len(self.tokens) + 1 == job.max_tokens:
            delta.finish_reason = pb.FINISH_REASON_LENGTH
        delta.text = text + held.flush() if delta.finish_reason else text
        return delta, held

    def append(self, token: int, held: Held) -> None:
        self.tokens.append(token)
        self.counts[token] += 1
        self.held = held
        if words := self.rules.words:
            self.tail = words.after(self.tail, self.rules.shown(token))

    def dead_end(self) -> pb.ChoiceDelta:
        return pb.ChoiceDelta(
            text=self.held.flush(), finish_reason=pb.FINISH_REASON_NO_ALLOWED_TOKEN
        )

    def _logprobs(self, pick: Pick, rank: int, count: int, shown: bytes) -> pb.TokenLogprobs:
        def entry(token: int, logprob: float) -> pb.TokenLogprob:
            text = self.rules.token_bytes.text(token)
            found = pb.TokenLogprob(token_id=token, text=text, logprob=max(LOWEST_LOGPROB, logprob))
            if "\N{REPLACEMENT CHARACTER}" in text:
                found.broken_text = self.rules.token_bytes[token]
            return found

        others = pick.alternatives[:count].tolist(), pick.alternative_logprobs[:count].tolist()
        return pb.TokenLogprobs(
            chosen=entry(int(pick.tokens[rank]), float(pick.logprobs[rank])),
            alternatives=map(entry, *others),
            text_offset=self.held.offset_of(shown),
        )

"""Beam search, by the rules of transformers' `generate` at its defaults.

Each step ranks all continuations by their summed logprob. One that finishes is kept only
if it ranks within the width. The best `width` that don't finish go on. The search ends
when `width` have finished and the best live beam, scored at its present length, beats
none of them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from admission.v1 import generation_pb2 as pb
from sampler.decoding.group import Group
from sampler.decoding.sequence import Pick, Sequence
from sampler.decoding.text import Held
from sampler.model.batch import Ints


class _Path(NamedTuple):
    logprob: float
    deltas: list[pb.ChoiceDelta]


class _Ended(NamedTuple):
    score: float
    deltas: list[pb.ChoiceDelta]


class BeamSearch(Group):
    def _begin(self, prompt_tokens: Ints) -> list[Sequence]:
        self._paths = [_Path(0.0, [])]
        self._finished: list[_Ended] = []
        self._dead_ends: list[_Ended] = []
        return [Sequence(self.rules, prompt_tokens)]

    def _advance(self, picks: list[Pick]) -> Iterable[pb.ChoiceDelta]:
        width, length = self.rules.width, len(self.live[0].tokens) + 1
        candidates = self.rules.beam_candidates
        totals = np.stack([pick.scores[:candidates] for pick in picks])
        totals += np.array([[path.logprob] for path in self._paths])
        for beam in np.flatnonzero(totals[:, 0] == -math.inf):
            logprob, deltas = self._paths[beam]
            ended = _Ended(self._score(logprob, length - 1), [*deltas, self.live[beam].dead_end()])
            self._dead_ends = self._best([*self._dead_ends, ended])

        live: list[Sequence] = []
        paths: list[_Path] = []
        last_step = length == self.rules.job.max_tokens
        for place, flat in enumerate(np.argsort(-totals, axis=None, kind="stable").tolist()):
            beam, rank = divmod(flat, totals.shape[1])
            logprob = float(totals[beam, rank])
            if logprob == -math.inf or len(live) == width or (last_step and place == width):
                break
            delta, held = self.live[beam].preview(picks[beam], rank)
            if not delta.finish_reason:
                live.append(self._fork(self.live[beam], delta.token_ids[0], held))
                paths.append(_Path(logprob, [*self._paths[beam].deltas, delta]))
            elif place < width:
                ended = _Ended(self._score(logprob, length), [*self._paths[beam].deltas, delta])
                self._finished = self._best([*self._finished, ended])

        settled = len(self._finished) == width and (
            not paths or self._score(paths[0].logprob, length) <= self._finished[-1].score
        )
        self.live, self._paths = ([], []) if settled else (live, paths)
        return [] if self.live else self._results()

    def _fork(self, parent: Sequence, token: int, held: Held) -> Sequence:
        child = replace(
            parent,
            pages=parent.pages.copy(),
            tokens=parent.tokens.copy(),
            counts=parent.counts.copy(),
        )
        child.append(token, held)
        return child

    def _score(self, logprob: float, length: int) -> float:
        return float(logprob / max(length, 1) ** self.rules.job.length_penalty)

    def _best(self, ended: list[_Ended]) -> list[_Ended]:
        return sorted(ended, key=lambda each: -each.score)[: self.rules.width]

    def _results(self) -> Iterator[pb.ChoiceDelta]:
        """Exactly `n` choices: finished beams, then dead ends, then empty ones."""
        nothing = pb.ChoiceDelta(finish_reason=pb.FINISH_REASON_NO_ALLOWED_TOKEN)
        ranked = [*self._finished, *self._dead_ends]
        for choice in range(self.rules.job.n):
            score, deltas = ranked[choice] if choice < len(ranked) else (None, [nothing])
            for delta in deltas:
                # Beams share the deltas that they have in common.
                result = pb.ChoiceDelta(
                    index=self.first_index + choice,
                    beam_score=score if delta.finish_reason else None,
                )
                result.MergeFrom(delta)
                yield result

"""Comparing what our copy of a batch did with its engine's counters, to train the step model."""

import math
from dataclasses import dataclass

from admission.scheduler.replica.scrape import Scrape
from admission.scheduler.replica.step_model import Step, StepModel

# A sample covers at least this much of an engine's time, since a scrape is a step or two behind.
SAMPLE_SECONDS = 1.0


@dataclass(slots=True)
class Sample:
    # The tokens of unfinished prefills that had been computed when the sample began.
    partial_tokens: float = 0
    # These are by our copy of the batch, and summed over its steps.
    busy_seconds: float = 0
    decode_seconds: float = 0
    steps: float = 0
    decode_steps: float = 0
    prefill_steps: float = 0
    sequence_seconds: float = 0
    decode_tokens: float = 0
    context_tokens: float = 0
    prefill_tokens: float = 0
    chunked_tokens: float = 0
    pairs: float = 0
    # These are by the engine's counters.
    engine_decode_tokens: float = 0
    engine_inter_token_seconds: float = 0
    engine_prefill_tokens: float | None = None

    def add(self, steps: float, seconds: float, step: Step, width: float, chunked: float) -> None:
        """So many steps of that length. `chunked` are the tokens of prompts that take several."""
        self.busy_seconds += steps * seconds
        self.steps += steps
        if width:
            self.decode_seconds += steps * seconds
            self.decode_steps += steps
            self.sequence_seconds += steps * seconds * width
            self.decode_tokens += steps * width
            self.context_tokens += steps * step.context_tokens
        if (prefill := step.tokens - width) >= 1:
            self.prefill_steps += steps
            self.prefill_tokens += steps * prefill
            self.chunked_tokens += steps * chunked
            self.pairs += steps * step.pairs

    def observe(self, increase: Scrape) -> None:
        """What an engine does while it has none of our requests is left out."""
        if self.busy_seconds:
            self.engine_decode_tokens += increase.decode_tokens
            self.engine_inter_token_seconds += increase.inter_token_seconds
            if increase.prompt_tokens is not None:
                uncached = max(0, increase.prompt_tokens - increase.cached_tokens)
                self.engine_prefill_tokens = (self.engine_prefill_tokens or 0) + uncached

    def is_complete(self, partial_tokens: float) -> bool:
        return self.busy_seconds >= SAMPLE_SECONDS and self._guessed(partial_tokens) < 1

    def _guessed(self, partial_tokens: float) -> float:
        """Counters credit a prompt only at its end. This is our guess of the rest, over them."""
        known = (self.engine_prefill_tokens or 0) + self.engine_decode_tokens
        return max(partial_tokens, self.partial_tokens) / known if known else math.inf

    def train(self, model: StepModel, partial_tokens: float, chunk: float) -> tuple[float, float]:
        """Returns the steps that the copy has missed, and the true chunk over the given one."""
        steps, decoded = self.steps, self.engine_decode_tokens
        if decoded and self.decode_tokens:
            tpot = (self.engine_inter_token_seconds or self.sequence_seconds) / decoded
            steps += self.decode_seconds / tpot - self.decode_steps
        if not steps:
            return 0, 1
        prefilled, guessed = self.prefill_tokens, self._guessed(partial_tokens)
        if self.engine_prefill_tokens is not None:
            prefilled = max(0, self.engine_prefill_tokens + partial_tokens - self.partial_tokens)
        width = decoded / steps
        context = width * self.context_tokens / max(self.decode_tokens, 1)
        per_step = self.prefill_tokens / self.prefill_steps if self.prefill_steps else chunk
        prefill_steps = min(steps, prefilled / per_step)
        kinds = [(steps - prefill_steps, Step(width, context))]
        if prefill_steps:
            depth, tokens = self.pairs / max(self.prefill_tokens, 1), prefilled / prefill_steps
            kinds.append((prefill_steps, Step(width + tokens, context, tokens * depth)))
        model.learn(kinds, self.busy_seconds, noise=guessed / 4)

        # If nearly every step had long prefills beside decode, the count of steps tells the chunk.
        mixed = min(self.prefill_steps, self.decode_steps) / self.steps
        chunked, ratio = self.chunked_tokens / max(self.prefill_tokens, 1), 1.0
        if min(mixed, chunked) > 0.75 > guessed and prefilled and decoded:
            ratio = (prefilled / steps) / (self.prefill_tokens / self.steps)
        return steps - self.steps, ratio

"""Setting what a batch should have done beside what its engine did, for the model to learn from."""

import math
from dataclasses import dataclass

from admission.scheduler.load import Load
from admission.scheduler.steps import Step, StepModel

# A tally covers at least this much of an engine's time, since a page is a step or two behind.
TALLY_SECONDS = 1.0


@dataclass(slots=True)
class Tally:
    # The tokens of unfinished prompts that had been read when it began.
    half_read: float = 0
    # By our copy of the batch: all its busy time, and the part in which sequences decoded.
    seconds: float = 0
    decoding_seconds: float = 0
    steps: float = 0
    decoding_steps: float = 0
    reading_steps: float = 0
    # Sums over its steps.
    sequence_seconds: float = 0
    decoded: float = 0
    context: float = 0
    prompt_tokens: float = 0
    chunked_tokens: float = 0
    pairs: float = 0
    # By the engine's counters.
    made: float = 0
    token_seconds: float = 0
    read: float | None = None

    def add(self, steps: float, seconds: float, step: Step, width: float, chunked: float) -> None:
        """So many steps of that length. `chunked` is their part of prompts that take several."""
        reading = max(0, step.tokens - width)
        self.seconds += steps * seconds
        self.steps += steps
        if width:
            self.decoding_seconds += steps * seconds
            self.decoding_steps += steps
            self.sequence_seconds += steps * seconds * width
            self.decoded += steps * width
            self.context += steps * step.context
        if reading >= 1:
            self.reading_steps += steps
            self.prompt_tokens += steps * reading
            self.chunked_tokens += steps * chunked
            self.pairs += steps * step.pairs

    def add_unseen(self, tokens: float, depth: float) -> None:
        """The engine has read these sooner than the copy."""
        self.prompt_tokens += tokens
        self.pairs += tokens * depth

    def see(self, rise: Load) -> None:
        """What an engine does while we have nothing in it is left out."""
        if self.seconds:
            self.made += rise.made
            self.token_seconds += rise.token_seconds
            if rise.read is not None:
                self.read = (self.read or 0) + max(0, rise.read - rise.read_cached)

    def is_ripe(self, half_read: float) -> bool:
        return self.seconds >= TALLY_SECONDS and self._guessed(half_read) < 1

    def _guessed(self, half_read: float) -> float:
        """Counters credit a prompt only at its end. This sets our guess of the rest beside them."""
        known = (self.read or 0) + self.made
        return max(half_read, self.half_read) / known if known else math.inf

    def teach(self, model: StepModel, half_read: float, chunk: float) -> tuple[float, float]:
        """Returns the steps that the copy has missed, and the true chunk over the given one."""
        steps = self.steps - self.decoding_steps
        if self.made and self.decoded:
            token_seconds = (self.token_seconds or self.sequence_seconds) / self.made
            steps += self.decoding_seconds / token_seconds
        else:
            steps += self.decoding_steps
        if not steps:
            return 0, 1
        read = self.prompt_tokens
        if self.read is not None:
            read = max(0, self.read + half_read - self.half_read)
        width = self.made / steps
        context = width * self.context / max(self.decoded, 1)
        per_step = self.prompt_tokens / self.reading_steps if self.reading_steps else chunk
        reading = min(steps, read / per_step)
        kinds = [(steps - reading, Step(width, context))]
        if reading:
            depth, tokens = self.pairs / max(self.prompt_tokens, 1), read / reading
            kinds.append((reading, Step(width + tokens, context, tokens * depth)))
        model.learn(kinds, self.seconds, noise=self._guessed(half_read) / 4)

        # Where nearly every step read long prompts beside decoding, their number tells the chunk.
        parts = (
            self.reading_steps / self.steps,
            self.decoding_steps / self.steps,
            self.chunked_tokens / max(self.prompt_tokens, 1),
        )
        ratio = 1.0
        if min(parts) > 0.75 > self._guessed(half_read) and read and self.made:
            ratio = (read / steps) / (self.prompt_tokens / self.steps)
        return steps - self.steps, ratio

"""Our own running copy of what a replica is doing, since an engine says little and says it late.

It is stepped forward by the model of a step. So it knows how far each prompt has been read, how
many tokens each request has made, and whose the time of each step was. Each reading of the engine's
page corrects both the copy and the model.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from admission.scheduler.fitting import Tally
from admission.scheduler.load import Load
from admission.scheduler.steps import Step, StepModel
from admission.scheduler.ticket import Ticket

# The most of one prompt that a step is taken to read, until the engine shows otherwise.
CHUNK = 1024
# Our count of a prompt may be an estimate, so this much of it on the counter confirms it.
CONFIRMING = 0.8


@dataclass(eq=False, slots=True)
class _Prompt:
    # None for what other guards have sent.
    ticket: Ticket | None
    size: float
    left: float
    per_step: float
    # The tokens before its last one, which that attends to.
    depth: float
    # When the copy finished it.
    read_at: float = math.inf


class RunningBatch:
    def __init__(self, model: StepModel) -> None:
        self.model = model
        # The engine counts the prompts that it has read. Otherwise each is taken to be read at
        # once.
        self.follows_prompts = False
        # Operators set a power of two, so a noisy estimate is rounded to one.
        self.chunk, self._chunk_bits = CHUNK, math.log2(CHUNK)
        # Our sequences that decode, and other guards'.
        self.width = 0
        self.others = 0.0
        # Places that stand empty for a wide request, which pays for them.
        self.kept_empty = 0.0
        # The steps so far, as the engine's counters have corrected them.
        self.steps = 0.0
        # The steps as they were paid for, and what one token in each of them has cost.
        self._steps_paid = self.token_seconds = 0.0
        self._at = 0.0
        # For each decoding request: the step at which it began, and those two when it last paid.
        self._decoding: dict[Ticket, tuple[float, float, float]] = {}
        # The context of all their sequences, as it would have been at step 0.
        self._context = 0.0
        self._reading: dict[_Prompt, None] = {}
        # Our prompts that the engine has yet to count, oldest first, and those that have ended so.
        self._unconfirmed: dict[Ticket, _Prompt] = {}
        self._ended_tokens = self._unexplained_tokens = self._unbegun_tokens = 0.0
        # What a step would read of the prompts that the engine is late with.
        self._late: list[_Prompt] = []
        self._tally = Tally()

    def longest_step(self, more: Ticket, cached: float) -> Step:
        """With one more prompt and those that the engine is late with, each at its deepest."""
        prompts = [*self._reading, *self._late, self._prompt(more, cached)]
        return self._step(prompts)._replace(pairs=sum(p.per_step * p.depth for p in prompts))

    def decoding_step(self, with_unread: bool = False) -> Step:
        """`with_unread` adds the requests whose prompts are still being read."""
        tokens, context, _ = self._step([])
        for each in self.being_read if with_unread else ():
            if each.ticket and each.ticket.most_steps:
                tokens += each.ticket.sequences
                context += each.ticket.sequences * each.ticket.prompt_tokens
        return Step(tokens, context)

    @property
    def being_read(self) -> Collection[_Prompt]:
        return self._reading

    def steps_for(self, tokens: float) -> int:
        return math.ceil(tokens / self.chunk)

    def added_seconds(self, tokens: float, depth: float) -> float:
        """By how much so many tokens of a prompt, at that mean depth, delay what is decoding."""
        steps, width = max(1, self.steps_for(tokens)), max(1, self.width + self.others)
        each = self.model.compute(width + tokens / steps) - self.model.compute(width)
        return max(steps * each + self.model.attention(pairs=tokens * depth), 1e-6)

    def seconds_to_read(self) -> float:
        return sum(self.added_seconds(p.left, p.depth - p.left / 2) for p in self._reading)

    def chunks(self, only_light: bool) -> float:
        """About how many prompts the next step reads a whole chunk of."""
        prompts = [*self._reading, *self._late]
        if only_light:
            prompts = [each for each in prompts if each.ticket and each.ticket.light]
        return sum(min(each.left or each.size, CHUNK) for each in prompts) / CHUNK

    @property
    def unread_tokens(self) -> float:
        return sum(each.left for each in list(self._reading))

    @property
    def awaits_prompts(self) -> bool:
        return bool(self._unconfirmed or self._reading)

    @property
    def unconfirmed_tokens(self) -> float:
        return sum(each.prompt_tokens for each in self._unconfirmed)

    @property
    def holds_others_up(self) -> bool:
        """It is given more than a step may take, in tokens or maybe in sequences."""
        return any(t.sequences > 1 or p.size > 2 * CHUNK for t, p in self._unconfirmed.items())

    def unread_of(self, ticket: Ticket) -> float:
        return prompt.left if (prompt := self._unconfirmed.get(ticket)) else 0

    def reading_seconds(self, tokens: float, depth: float) -> float:
        """The price of so many tokens of a prompt, at that mean depth."""
        step = min(tokens, self.chunk) + self.width
        return tokens * (
            self.model.compute(step) / max(step, 1) + self.model.attention(pairs=depth)
        )

    def add(self, ticket: Ticket, now: float) -> None:
        self.advance(now)
        prompt = self._prompt(ticket, ticket.cached_tokens)
        if self.follows_prompts:
            self._reading[prompt], self._unconfirmed[ticket] = None, prompt
            self._unbegun_tokens += prompt.size
        else:
            self._finish(prompt)

    def remove(self, ticket: Ticket, now: float) -> None:
        self.advance(now)
        self.count(ticket)
        if prompt := self._unconfirmed.pop(ticket, None):
            self._reading.pop(prompt, None)
            self._late = [each for each in self._late if each is not prompt]
            self._ended_tokens += ticket.prompt_tokens
        if decoding := self._decoding.pop(ticket, None):
            self.width -= ticket.sequences
            self._context -= ticket.sequences * (ticket.prompt_tokens - decoding[0])

    def count(self, ticket: Ticket) -> None:
        """Bring a request's output and engine time up to the last `advance`."""
        if not (decoding := self._decoding.get(ticket)):
            return
        began, steps, token_seconds = decoding
        ticket.steps_run = min(max(0, self.steps - began), ticket.most_steps)
        context = (self._steps_paid - steps) * (ticket.prompt_tokens + ticket.steps_run)
        each = self.token_seconds - token_seconds + self.model.attention(context)
        ticket.engine_seconds += ticket.sequences * each
        self._decoding[ticket] = began, self._steps_paid, self.token_seconds

    def advance(self, now: float) -> None:
        while self._at < now and (self._reading or self.width):
            step = self._step(reading := list(self._reading))
            seconds = self.model.seconds(step)
            until_now = (now - self._at) / seconds
            steps = min([until_now, *(each.left / each.per_step for each in reading)])
            price = self.model.compute(step.tokens) / (step.tokens + self.kept_empty)
            self._at = now if steps == until_now else self._at + steps * seconds
            self.steps += steps
            self._steps_paid += steps
            self.token_seconds += steps * price
            chunked = sum(each.per_step for each in reading if each.per_step < each.size)
            self._tally.add(
                steps, seconds, step, self.width + self.others * bool(self.width), chunked
            )
            for prompt in reading:
                tokens = min(steps * prompt.per_step, prompt.left)
                if prompt.ticket:
                    attention = self.model.attention(
                        pairs=max(0, prompt.depth - prompt.left + tokens / 2)
                    )
                    prompt.ticket.engine_seconds += tokens * (price + attention)
                prompt.left -= tokens
                if prompt.left < 1:
                    self._finish(prompt)
        if self._unconfirmed:
            self._tally.seconds += max(0, now - self._at)
        self._at = max(self._at, now)

    def see(self, rise: Load, shared: bool, now: float) -> None:
        """`rise` is what the engine's counters have gained since the last reading."""
        self.advance(now)
        self.follows_prompts = rise.read is not None
        if rise.read is not None:
            self._see_begun(rise.begun, shared)
            self._confirm(rise, shared, now)
        prompts = {*self._reading, *self._unconfirmed.values()}
        half_read = sum(each.size - each.left for each in prompts)
        self._tally.see(rise)
        if self._tally.is_ripe(half_read):
            steps, ratio = self._tally.teach(self.model, half_read, self.chunk)
            if ratio != 1:
                bits = (7 * self._chunk_bits + math.log2(ratio * self.chunk)) / 8
                self._chunk_bits = min(max(bits, 8), 14)
                self.chunk = 2 ** round(self._chunk_bits)
            self.steps += steps
            self._tally = Tally(half_read=half_read)

    def unfollow(self) -> None:
        for prompt in list(self._reading):
            self._finish(prompt)
        self._unconfirmed.clear()
        self.follows_prompts, self.others, self._late, self._tally = False, 0, [], Tally()

    def _prompt(self, ticket: Ticket, cached: float) -> _Prompt:
        size = max(1, ticket.prompt_tokens - cached)
        # A batch of embeddings is many short prompts.
        inputs = 1 if ticket.most_steps else ticket.sequences
        per_step = size / math.ceil(size / self.chunk)
        return _Prompt(ticket, size, size, per_step, ticket.prompt_tokens / inputs)

    def _step(self, prompts: list[_Prompt]) -> Step:
        context = max(0, self._context + self.width * self.steps)
        context *= 1 + self.others / max(self.width, 1)
        tokens = self.width + self.others + sum(each.per_step for each in prompts)
        pairs = sum(each.per_step * max(0, each.depth - each.left) for each in prompts)
        return Step(tokens, context, pairs)

    def _finish(self, prompt: _Prompt) -> None:
        self._reading.pop(prompt, None)
        left, prompt.left, prompt.read_at = prompt.left, 0, self._at
        if not (ticket := prompt.ticket):
            return
        depth = max(0, prompt.depth - left / 2)
        ticket.engine_seconds += self.reading_seconds(left, depth)
        self._tally.add_unseen(left, depth)
        if ticket.most_steps and ticket not in self._decoding:
            self._decoding[ticket] = self.steps, self._steps_paid, self.token_seconds
            ticket.first_token_at = self._at
            self.width += ticket.sequences
            self._context += ticket.sequences * (ticket.prompt_tokens - self.steps)

    def _see_begun(self, begun: float, shared: bool) -> None:
        """What it has begun beyond our prompts is another guard's, or was not cached after all."""
        if (size := begun - self._unbegun_tokens) > CHUNK:
            prompt = _Prompt(None, 0, 0, 0, size)
            hopeful = (each for each in reversed(self._unconfirmed) if each.cached_tokens > CHUNK)
            if not shared and (ticket := next(hopeful, None)):
                prompt, ticket.cached_tokens = (
                    self._unconfirmed[ticket],
                    max(0, ticket.cached_tokens - int(size)),
                )
            prompt.size, prompt.left, prompt.read_at = (
                prompt.size + size,
                prompt.left + size,
                math.inf,
            )
            prompt.per_step, self._reading[prompt] = min(prompt.size, self.chunk), None
        unread = sum(each.size for each in self._unconfirmed.values())
        self._unbegun_tokens = min(max(0, -size), unread)

    def _confirm(self, rise: Load, shared: bool, now: float) -> None:
        tokens = (rise.read or 0) + self._unexplained_tokens
        tokens -= min(tokens, self._ended_tokens)
        step, self._late = self.model.seconds(self._step(list(self._reading))), []
        for ticket, prompt in sorted(self._unconfirmed.items(), key=lambda each: each[1].left):
            # On a shared replica the counter doesn't say whose prompts it has counted.
            if counted := not shared and tokens >= CONFIRMING * ticket.prompt_tokens:
                tokens = max(0, tokens - ticket.prompt_tokens)
                if prompt.left:
                    self._finish(prompt)
            # One that is never counted must have been overestimated, or have failed.
            overdue = now - prompt.read_at > 1 + 4 * (prompt.read_at - ticket.started_at)
            if counted or (not prompt.left and (shared or (overdue and not rise.waiting))):
                del self._unconfirmed[ticket]
            elif now - prompt.read_at > step:
                self._late.append(prompt)
        self._ended_tokens, self._unexplained_tokens = 0, tokens if self._unconfirmed else 0

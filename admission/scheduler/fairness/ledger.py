"""Charging each request's engine time to its flow and its user, which moves their virtual times.

A running request can't be slowed, so it is also charged in advance for what it will take. The
advance reaches as far as the shortest output that is waiting. So two tenants with long outputs are
compared by all that they have begun, and a tenant that only prefills by what has been used.
"""

import math
from operator import add
from typing import NamedTuple

from admission.scheduler.fairness.flow import Flow
from admission.scheduler.fairness.flows import Flows
from admission.scheduler.replica.batch import RunningBatch
from admission.scheduler.replica.step_model import Step
from admission.scheduler.request import Request


class _Entry(NamedTuple):
    charged_seconds: float = 0
    advance_seconds: float = 0
    # The length that its flow's output lengths have been told of.
    generated_tokens: float = 0


class Ledger:
    def __init__(self, flows: Flows) -> None:
        self._flows, self.horizon_tokens = flows, math.inf
        self._entries: dict[Request, _Entry] = {}

    def update(self, flow: Flow, requests: list[Request], batch: RunningBatch, now: float) -> None:
        """For some of a flow's running requests on one replica."""
        width = batch.decode_step().tokens
        slot_seconds = batch.model.seconds(Step(width)) / max(width, 1)
        # What each further sequence adds to a step, on average.
        added_seconds = max(0, slot_seconds - batch.model.seconds(Step(1)) / max(width, 1))
        sums: dict[str, tuple[float, ...]] = {}
        for request in requests:
            depth, generated = request.depth, request.generated_tokens
            if last := self._entries.get(request):
                decoded = request.sequences * max(0, generated - last.generated_tokens)
                load = decoded * (added_seconds + batch.model.attention_seconds(depth + generated))
            else:
                load = batch.delay_seconds(request.prompt_tokens - request.cached_tokens, depth)
            tokens = min(request.remaining_tokens, self.horizon_tokens)
            each = slot_seconds + batch.model.attention_seconds(depth + generated + tokens / 2)
            advance = request.sequences * tokens * each
            if pending := batch.pending_tokens_of(request):
                advance += batch.cost_seconds(pending, depth)
            amounts, user = (*self._enter(flow, request, advance), load), request.ticket.user
            sums[user] = tuple(map(add, sums.get(user, (0, 0, 0)), amounts))
        for user, (service, advance, load) in sums.items():
            self._charge(flow, user, service, advance, now)
            flow.add_load(user, load, now)

    def close(self, request: Request, now: float) -> None:
        flow = self._flows.of(request)
        self._charge(flow, request.ticket.user, *self._enter(flow, request, 0), now)
        del self._entries[request]

    def correct(self, request: Request, seconds: float, now: float) -> None:
        """For a request that is closed."""
        request.engine_seconds += seconds
        self._charge(self._flows.of(request), request.ticket.user, seconds, 0, now)

    def _enter(self, flow: Flow, request: Request, advance: float) -> tuple[float, float]:
        """Returns the changes of its service and of its advance."""
        last = self._entries.get(request, _Entry())
        self._entries[request] = _Entry(request.engine_seconds, advance, request.generated_tokens)
        flow.lengths.grow(last.generated_tokens, request.generated_tokens)
        return request.engine_seconds - last.charged_seconds, advance - last.advance_seconds

    def _charge(self, flow: Flow, user: str, service: float, advance: float, now: float) -> None:
        self._flows.order.charge(flow, service, advance)
        flow.users.charge(user, service, advance)
        flow.engine_seconds.add(service, now)
        self._flows.shares.engine_seconds.add(service, now)

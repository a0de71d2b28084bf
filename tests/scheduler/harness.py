"""A scheduler before replicas that do nothing, on a clock that the test moves."""

import math

from admission.scheduler.capacity import Capacity
from admission.scheduler.fairness.tenants import Tenants
from admission.scheduler.replica.replica import Replica
from admission.scheduler.request import Request
from admission.scheduler.scheduler import TICK_SECONDS, Scheduler
from admission.scheduler.ticket import FlowKey, Preempted, Refused, Started, TenantSettings, Ticket


class Handle:
    """A ticket, and what the scheduler has said about it."""

    def __init__(self, ticket, harness):
        self.ticket, self._harness = ticket, harness
        self.started_at = self.address = self.refused_at = None
        self.preempted = False

    @property
    def started(self):
        return self.address is not None

    def hear(self, event):
        self.preempted |= isinstance(event, Preempted)
        if isinstance(event, Refused):
            self.refused_at = self._harness.now
        if isinstance(event, Started):
            self.started_at, self.address = self._harness.now, event.address
            self._harness.running.append(self)


class Harness:
    """Each replica's address is its number of sequences."""

    def __init__(self, *sequences, cache_tokens=math.inf, tenants=None, **replica):
        self.now, self.running, self.tenants = 0.0, [], tenants or Tenants()
        self.scheduler = Scheduler(self.tenants, lambda: self.now)
        self.replicas = [
            Replica(self.scheduler.model, Capacity(n, cache_tokens), str(n), **replica)
            for n in sequences
        ]
        self.scheduler.refresh(self.replicas)

    def configure(self, tenant, **settings):
        self.tenants.settings[tenant] = TenantSettings(**settings)
        self.scheduler.reload()
        return self

    def submit(self, tenant, prompt_tokens=100, max_tokens=100, flex=False, **more):
        ticket = Ticket(FlowKey(tenant, flex), prompt_tokens, max_tokens=max_tokens, **more)
        self.scheduler.submit(ticket, (handle := Handle(ticket, self)).hear)
        return handle

    def finish(self, handle, usage=None):
        if handle in self.running:
            self.running.remove(handle)
        return self.scheduler.finish(handle.ticket, usage)

    def wait(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.scheduler.tick()


def request(prompt_tokens=100, max_tokens=100, tenant="a", settings=None, **more):
    """For a test of one part, without a scheduler."""
    ticket = Ticket(FlowKey(tenant), prompt_tokens, max_tokens=max_tokens, **more)
    return Request(ticket, print, settings or TenantSettings(), 0, expected_tokens=max_tokens)

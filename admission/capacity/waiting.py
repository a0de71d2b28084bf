"""The bounds on waiting: in requests, in bytes and in time."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from admission.bounds.findings import Findings, show
from admission.bounds.job import Admitted
from admission.capacity.fair_queue import FairQueue, Ticket
from admission.policy.policy import Tenant
from admission.v1 import verdict_pb2 as pb

# A refusal is sent this long before the caller's deadline, so that it arrives.
DEADLINE_MARGIN = 0.05
# An estimate outside this range says more about the estimate than about the queue.
SOONEST_RETRY, LATEST_RETRY = 0.05, 60.0


class WaitingRoom:
    def __init__(self, queue: FairQueue) -> None:
        self.queue = queue
        self.bytes_held: Counter[str] = Counter()
        self._last_stay = 0.0

    @contextmanager
    def holding(self, tenant: Tenant, size: int, findings: Findings) -> Iterator[bool]:
        """Count a request's bytes while it waits. Gives False if they are too many."""
        held = self.bytes_held[tenant.name]
        says = "{observed} bytes of this tenant's requests would wait, but at most {limit} may."
        # A lone request always passes: retrying could never help it.
        if held and not findings.at_most(
            pb.BOUND_QUEUED_BYTES, "", held + size, says, pb.REASON_OVERLOADED
        ):
            self._advise_retry(tenant, findings, self._last_stay)
            yield False
            return
        self.bytes_held[tenant.name] += size
        arrived = time.monotonic()
        try:
            yield True
        finally:
            self.bytes_held[tenant.name] -= size
            self._last_stay = time.monotonic() - arrived

    def has_place(self, tenant: Tenant, findings: Findings) -> bool:
        waiting = self.queue.waiting(tenant.name)
        return not waiting or self._within_line_limit(tenant, waiting + 1, findings)

    async def wait_for_room(
        self, tenant: Tenant, admitted: Admitted, deadline: float | None, findings: Findings
    ) -> Ticket | None:
        """A ticket that holds room. None with no violation means that the queue has closed."""
        woken = asyncio.Event()
        ticket = Ticket(
            tenant.name, tenant.weight, admitted.room, admitted.cost.prompt_tokens, woken.set
        )
        self.queue.join(ticket)
        try:
            if not woken.is_set() and self._within_line_limit(
                tenant, self.queue.waiting(tenant.name), findings
            ):
                await self._wait(tenant, woken, deadline, findings)
        except asyncio.CancelledError:
            self.queue.leave(ticket)
            raise
        if self.queue.holds_room(ticket):
            return ticket
        self.queue.leave(ticket)
        return None

    async def _wait(
        self, tenant: Tenant, woken: asyncio.Event, deadline: float | None, findings: Findings
    ) -> None:
        bound, began = pb.BOUND_QUEUE_SECONDS, time.monotonic()
        patience = findings.limit(bound)
        if deadline is not None:
            patience = round(max(0, min(patience, deadline - began - DEADLINE_MARGIN)), 3)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await woken.wait()
        waited = round(time.monotonic() - began, 3)
        says = "The request waited {observed} seconds, but at most {limit} are allowed."
        findings.at_most(bound, "", min(waited, patience), says, pb.REASON_OVERLOADED)
        if not woken.is_set():
            message = f"The sampler had no room within {show(patience)} seconds."
            findings.refuse(pb.REASON_OVERLOADED, bound, "", message, patience, waited)
            self._advise_retry(tenant, findings)

    def _within_line_limit(self, tenant: Tenant, length: int, findings: Findings) -> bool:
        says = "{observed} of this tenant's requests would wait, but at most {limit} may."
        if findings.at_most(pb.BOUND_QUEUED_REQUESTS, "", length, says, pb.REASON_OVERLOADED):
            return True
        self._advise_retry(tenant, findings)
        return False

    def _advise_retry(self, tenant: Tenant, findings: Findings, at_least: float = 0) -> None:
        seconds = max(self.queue.seconds_to_clear(tenant.name), at_least, SOONEST_RETRY)
        findings.retry_after = min(seconds, LATEST_RETRY)

"""One JSON line for each refusal, at a bounded rate, and never a word of the prompt."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

from admission.bounds.table import NAMES
from admission.v1 import verdict_pb2 as pb

log = logging.getLogger(__name__)

# For each tenant, so that one tenant's flood hides nobody else's refusal.
LINES_PER_SECOND = 20


class RefusalLog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._second = 0
        self._written: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def write(
        self, event: str, rpc: str, tenant: str, request_id: str, violations: list[pb.Violation]
    ) -> None:
        if self._second != (second := int(self._clock())):
            self._second = second
            self._written.clear()
        if self._written[tenant] >= LINES_PER_SECOND:
            self._skipped[tenant] += 1
            return
        self._written[tenant] += 1
        first = violations[0] if violations else pb.Violation()
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "event": event,
            "rpc": rpc,
            "request_id": request_id,
            "tenant": tenant,
            "bound": NAMES.get(first.bound),
            "field": first.field,
            "limit": first.limit if first.HasField("limit") else None,
            "observed": first.observed if first.HasField("observed") else None,
            "other_bounds": [NAMES[other.bound] for other in violations[1:]],
            "lines_skipped": self._skipped.pop(tenant, 0),
        }
        log.info("%s", json.dumps(line), extra={"fields": line})

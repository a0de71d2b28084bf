"""The counters and histograms that calls move. No label value comes from a caller."""

from collections.abc import Collection, Iterable
from itertools import product

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from admission.accounts.bill import Bill, Ending
from admission.accounts.totals import TRILLION
from admission.bounds.findings import Findings
from admission.bounds.table import NAMES, OF_ROOM, TABLE
from admission.policy.policy import OTHER

RPCS = ("Check", "Generate", "ExtProc", "Acquire", "Http")
UNKNOWN_MODEL = "unknown"
VERDICTS = ("admitted", "refused")
DECISION_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0)
QUEUE_SECONDS = (0.001, 0.01, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
FIRST_TOKEN_SECONDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0)
TOKEN_SECONDS = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5)
OUTCOMES = ("on_time", "late", "refused")
USAGE_RATIOS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 2.0)
# One absurd value must not ruin the histogram's sum.
LARGEST_RATIO = 100
# A tenant's counters are over 100 series. In a larger policy, each starts with its first event.
MOST_TENANTS_AT_ZERO = 200


def with_series(tenants: Collection[str]) -> Collection[str]:
    """The tenants whose series exist even while they are idle."""
    return tenants if len(tenants) <= MOST_TENANTS_AT_ZERO else [OTHER]


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"admission_{name}_total", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *by: str) -> Histogram:
            return Histogram(f"admission_{name}", meaning, by, registry=registry, buckets=buckets)

        self.requests = counter("requests", "Verdicts.", "rpc", "verdict", "tenant")
        self.refusals = counter("refusals", "One for each bound in a refusal.", "bound", "tenant")
        self.engine_refusals = counter(
            "engine_refusals", "Refusals for want of an engine's room.", "engine", "bound"
        )
        self.cost = counter("usage_cost", "What the tokens cost.", "tenant", "model")
        self.audited = counter(
            "audited",
            "Limits that admitted requests broke, audited or observed.",
            "bound",
            "tenant",
        )
        self.abandoned = counter("abandoned", "Callers who left before a verdict.", "tenant")
        self.preempted = counter("preempted", "Requests whose room was taken back.", "tenant")
        self.served = counter("served_tokens", "Prompt and output tokens computed.", "tenant")
        self.usage = counter(
            "usage_tokens", "Tokens used, for chargeback.", "tenant", "model", "kind"
        )
        self.cached = counter(
            "cached_tokens", "Prompt tokens that came from the cache.", "tenant", "model"
        )
        self.unreported = counter(
            "unreported_leases", "Leases whose usage Envoy didn't report here."
        )
        self.unchecked = counter("unchecked_requests", "Requests to paths that no API knows.")
        self.unchecked_bodies = counter("unchecked_bodies", "Those of them that may run a model.")
        self.slow_readers = counter("slow_readers", "Streams cancelled for not being read.")
        self.decision_seconds = histogram(
            "decision_seconds", "Time to judge a request, without the queue.", DECISION_SECONDS
        )
        self.queue_seconds = histogram(
            "queue_seconds", "Time spent waiting for room.", QUEUE_SECONDS
        )
        self._waits = histogram(
            "tenant_queue_seconds",
            "The same by tenant and model.",
            QUEUE_SECONDS,
            "tenant",
            "model",
        )
        by = "tenant", "model"
        self._first_tokens = histogram(
            "first_token_seconds", "From arrival to the first token.", FIRST_TOKEN_SECONDS, *by
        )
        self._paces = histogram(
            "token_seconds", "A stream's mean time for each later token.", TOKEN_SECONDS, *by
        )
        self._timed = counter("target_requests", "Requests held to a target.", *by, "outcome")
        ratio = histogram(
            "bound_usage_ratio", "A request's value over its limit.", USAGE_RATIOS, "bound"
        )
        self._ratios = {rule.bound: ratio.labels(rule.name) for rule in TABLE if rule.unit}

    def start_series(self, tenants: Iterable[str], models: Collection[str]) -> None:
        """A series that first appears at 1 hides that first event from rate()."""
        for tenant in tenants:
            self.abandoned.labels(tenant)
            self.preempted.labels(tenant)
            for model in (*models, ""):
                self.count_bill(tenant, model, Bill(Ending.NEVER_RAN))
                self._waits.labels(tenant, model or UNKNOWN_MODEL)
            for name in NAMES.values():
                self.refusals.labels(name, tenant)
                self.audited.labels(name, tenant)
            for rpc in RPCS:
                for verdict in VERDICTS:
                    self.requests.labels(rpc, verdict, tenant)

    def count_bill(self, tenant: str, model: str, bill: Bill) -> None:
        model = model or UNKNOWN_MODEL
        self.served.labels(tenant).inc(bill.prompt_tokens + bill.output_tokens)
        self.usage.labels(tenant, model, "prompt").inc(bill.prompt_tokens)
        self.usage.labels(tenant, model, "output").inc(bill.output_tokens)
        self.cached.labels(tenant, model).inc(bill.cached_tokens)
        self.cost.labels(tenant, model).inc(bill.cost / TRILLION)

    def start_engines(self, engines: Iterable[str]) -> None:
        for engine, bound in product(engines, OF_ROOM):
            self.engine_refusals.labels(engine, NAMES[bound])

    def start_target(self, tenant: str, models: Collection[str]) -> None:
        for model, outcome in product(models or [UNKNOWN_MODEL], OUTCOMES):
            self._timed.labels(tenant, model, outcome)
            self._first_tokens.labels(tenant, model)
            self._paces.labels(tenant, model)

    def count_timing(self, tenant: str, model: str, bill: Bill) -> None:
        if bill.first_token_seconds is not None:
            self._first_tokens.labels(tenant, model).observe(bill.first_token_seconds)
        if bill.token_seconds is not None:
            self._paces.labels(tenant, model).observe(bill.token_seconds)
        if bill.on_time is not None:
            missed = "refused" if bill.ending is Ending.REFUSED else "late"
            self._timed.labels(tenant, model, "on_time" if bill.on_time else missed).inc()

    def count_wait(self, tenant: str, model: str, seconds: float) -> None:
        self.queue_seconds.observe(seconds)
        self._waits.labels(tenant, model or UNKNOWN_MODEL).observe(seconds)

    def count_unchecked(self, may_run_a_model: bool) -> None:
        self.unchecked.inc()
        self.unchecked_bodies.inc(may_run_a_model)

    def count(self, rpc: str, tenant: str, findings: Findings) -> None:
        self.requests.labels(rpc, "refused" if findings.violations else "admitted", tenant).inc()
        for bound in findings.violations:
            self.refusals.labels(NAMES[bound], tenant).inc()
        if not findings.violations:
            for bound in findings.audited:
                self.audited.labels(NAMES[bound], tenant).inc()
        for bound, (observed, limit) in findings.observed.items():
            if limit:
                self._ratios[bound].observe(min(observed / limit, LARGEST_RATIO))

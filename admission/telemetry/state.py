"""Gauges that are read from the service's own state at each scrape, so they can't drift."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from admission.bounds.table import NAMES
from admission.capacity.backlog import Backlog
from admission.capacity.shared_buckets import SharedBuckets
from admission.engines import Engine, External, Sampler
from admission.logs import HANDLER
from admission.policy.policy import OTHER
from admission.policy.source import PolicySource
from admission.telemetry.metrics import with_series
from admission.worker.client import SamplerClient


@dataclass(eq=False)
class StateCollector(Collector):
    policies: PolicySource
    engine: Engine
    backlog: Backlog
    store: SharedBuckets | None

    def collect(self) -> Iterator[Metric]:
        policy = self.policies.current
        limits = (
            self.engine.terms(policy, policy.tenant(OTHER)).limits_for(self.engine.model).enforced
        )
        by_name = {NAMES[bound]: limit for bound, limit in limits.items()}
        yield _by("bound", "bound_limit", "The limit for unlisted callers.", by_name)
        yield _by("hash", "policy_info", "The policy in force.", {policy.digest: 1})
        yield _gauge(
            "policy_reload_ok", "0 while the policy file is rejected.", self.policies.in_step
        )
        for name, meaning, counts in (
            (
                "queued_bytes",
                "Bytes that wait for a decision or for room.",
                self.backlog.bytes_held,
            ),
            ("queued_requests", "Requests that wait for room.", self.engine.headcount.waiting),
            ("running_requests", "Requests that hold room.", self.engine.headcount.running),
        ):
            # A copy, since this runs beside the event loop.
            busy = {tenant: count for tenant, count in dict(counts).items() if count}
            yield _by("tenant", name, meaning, dict.fromkeys(with_series(policy.tenants), 0) | busy)
        yield CounterMetricFamily(
            "admission_log_lines_dropped_total", "Lines that nobody read in time.", HANDLER.dropped
        )
        if self.store:
            yield _gauge("quota_store_up", "0 while quotas are this replica's own.", self.store.up)
        if isinstance(self.engine, Sampler):
            yield from self._sampler_state(self.engine.client)
        if isinstance(self.engine, External):
            yield from self._external_state(self.engine)

    def _external_state(self, engine: External) -> Iterator[Metric]:
        labels = ["resource", "engine"]
        room = GaugeMetricFamily("admission_room", "The engine's room.", labels=labels)
        used = GaugeMetricFamily("admission_room_used", "Room handed out.", labels=labels)
        for name, queue in engine.queues.items():
            series = ["sequences", name or "default"]
            used.add_metric(series, queue.ledger.used.sequences)
            if queue.ledger.total.sequences < math.inf:
                room.add_metric(series, queue.ledger.total.sequences)
        yield from (room, used)
        pages = {name or "default": each.up for name, each in engine.followers.items()}
        yield _by("engine", "engine_metrics_up", "0 while an engine's page is lost.", pages)

    def _sampler_state(self, sampler: SamplerClient) -> Iterator[Metric]:
        queue = self.engine.queue("")
        yield _by("resource", "room", "The engine's room.", queue.ledger.total._asdict())
        yield _by("resource", "room_used", "Room handed out.", queue.ledger.used._asdict())
        yield _gauge("sampler_up", "1 while the sampler is connected.", sampler.up)
        yield CounterMetricFamily(
            "admission_sampler_losses_total", "Times that the sampler was lost.", sampler.losses
        )
        yield CounterMetricFamily(
            "sampler_requests_total", "Requests received, by its own count.", sampler.jobs_received
        )
        yield GaugeMetricFamily(
            "sampler_cache_tokens_held",
            "Cache in use, by its own count.",
            sampler.cache_tokens_held,
        )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"admission_{name}", meaning, value)


def _by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"admission_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family

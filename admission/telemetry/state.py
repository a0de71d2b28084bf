"""Gauges that are read from the service's own state at each scrape, so they can't drift."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from admission.bounds.table import NAMES
from admission.capacity.backlog import Backlog
from admission.capacity.shared_buckets import SharedBuckets
from admission.engines import Engine, Sampler
from admission.policy.policy import OTHER
from admission.policy.source import PolicySource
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
        held = {name: self.backlog.bytes_held[name] for name in policy.tenants}
        yield _by("tenant", "queued_bytes", "Bytes that wait for a decision or for room.", held)
        if self.store:
            yield _gauge("quota_store_up", "0 while quotas are this replica's own.", self.store.up)
        if isinstance(self.engine, Sampler):
            yield from self._sampler_state(self.engine.client)

    def _sampler_state(self, sampler: SamplerClient) -> Iterator[Metric]:
        queue = self.engine.queue
        lines = {name: queue.waiting(name) for name in self.policies.current.tenants}
        yield _by("tenant", "queued_requests", "Requests that wait for room.", lines)
        yield _by("resource", "room", "The sampler's room.", queue.ledger.total._asdict())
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

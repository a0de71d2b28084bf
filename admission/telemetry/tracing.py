"""One span for each verdict, in the gateway's trace. It holds no text of the request."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from admission.accounts.lease import Lease
from admission.bounds.table import NAMES
from admission.v1 import verdict_pb2 as pb

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

# The headers of W3C Trace Context.
TRACE_KEYS = ("traceparent", "tracestate")
ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
FLUSH_SECONDS = 2.0

Fact = str | float | list[str]


class Tracing:
    """The library is imported here, so that a service without it loads and does nothing."""

    def __init__(self) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create({"service.name": "admission"})
        resource = resource.merge(OTELResourceDetector().detect())
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self.provider.get_tracer("admission")
        self._parent_of, self._kind = TraceContextTextMapPropagator().extract, SpanKind.SERVER

    def record(self, parent: Mapping[str, str], began_ns: int, facts: Mapping[str, Fact]) -> None:
        attributes = {f"admission.{name}": value for name, value in facts.items()}
        context = self._parent_of(parent)
        self._tracer.start_span("admit", context, self._kind, attributes, start_time=began_ns).end()

    def flush(self) -> None:
        """The library would wait far longer for a collector that is gone."""
        flushing = threading.Thread(target=self.provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


def start_tracing() -> Tracing | None:
    """None unless OpenTelemetry's own variables ask for it."""
    chosen = os.environ.get("OTEL_TRACES_EXPORTER", "").replace(",", " ").split()
    asked = "otlp" in chosen or (not chosen and any(map(os.environ.get, ENDPOINT_VARIABLES)))
    if not asked or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    # Some clusters set the variables for every pod, so they must not stop the service.
    try:
        return Tracing()
    except ImportError:
        log.warning("OTEL_* variables are set, but tracing needs the extra `otel`.")
    except ValueError as error:
        log.warning("Nothing is traced: %s", error)
    return None


def facts_of(verdict: Lease | pb.Refusal | None, lease: Lease | None) -> dict[str, Fact]:
    """There is no verdict if the caller left, and no lease before the cost is known."""
    facts: dict[str, Fact] = {"verdict": "abandoned"}
    if isinstance(verdict, pb.Refusal):
        facts = {"verdict": "refused", "bound": NAMES[verdict.violations[0].bound]}
    elif verdict:
        audited = [NAMES[each.bound] for each in verdict.admission.audited]
        facts = {"verdict": "admitted", "audited": audited}
    if lease:
        cost = lease.measured.cost.as_message()
        facts |= {f"cost.{name}": getattr(cost, name) for name in cost.DESCRIPTOR.fields_by_name}
    return facts


def _exporter() -> "SpanExporter":
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    match os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or protocol or "http/protobuf":
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case other:
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {other}. Use grpc or http/protobuf.")

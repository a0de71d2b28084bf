"""The outer hop: it faces clients, and does what must happen once for a request.

Envoy's own retries begin after its filters, so they would never ask the guard again. This hop
therefore sends each try through a second listener, the inner hop, which has those filters.
"""

from admission.envoy import local_replies, tls
from admission.envoy.options import EnvoyOptions
from admission.envoy.parts import (
    ARRIVAL_HEADER,
    BODY_BYTES,
    INNER,
    KEEPALIVE,
    MOST_RETRIES,
    NO_TIMEOUT,
    REPLY_BYTES,
    RETRY_HEADER,
    STEERING_HEADERS,
    TENANT_HEADER,
    Config,
    connection_manager,
    http_filter,
    lua_filter,
    small_buffers,
    socket_address,
    typed,
    when,
)

UPLOAD_SECONDS = 180
RECORDER = """\
function envoy_on_request(request)
  if (request:headers():get("content-type") or ""):find("^multipart") then return end
  local body = request:body()
  if not body then return end
  request:streamInfo():dynamicMetadata():set("record", "body", body:getBytes(0, body:length()))
end
"""


def listener(options: EnvoyOptions) -> Config:
    manager = connection_manager(
        stat_prefix="openai",
        stream_idle_timeout=NO_TIMEOUT,
        request_timeout=f"{UPLOAD_SECONDS}s",
        http_protocol_options={
            # nginx speaks this to its upstreams unless it is told otherwise.
            "accept_http_10": True,
            "default_host_for_http_10": "localhost",
            # Apache's client for Java offers TLS in this way on plain connections.
            "ignore_http_11_upgrade": [{"prefix": "TLS/"}],
        },
        # Over HTTP/2 each stream has a buffer of its own, in which the end of a reply may lie.
        http2_protocol_options={"initial_stream_window_size": 2 * REPLY_BYTES},
        stream_flush_timeout=f"{max(options.slow_reader_seconds, 0.001):g}s",
        # Clients then leave an Envoy that is stopping. No request is cut.
        common_http_protocol_options={"max_connection_duration": "20s", "idle_timeout": "120s"},
        http1_safe_max_connection_duration=True,
        always_set_request_id_in_response=True,
        **({"access_log": [_record_log(options)]} if options.record else {}),
        local_reply_config=local_replies.of_outer_hop(),
        route_config={"virtual_hosts": [_virtual_host()]},
        http_filters=[
            _distrust(options.trust_headers or options.guard_has_keys),
            *([lua_filter("record", RECORDER)] if options.record else []),
            http_filter("router", "Router"),
        ],
    )
    secrets = options.tls_secrets
    secured = tls.to_clients(secrets, options.demands_certificates) if secrets else {}
    return {
        "name": "openai",
        "address": socket_address(options.listen),
        # This listener can then be drained alone, while the inner one goes on taking retries.
        "traffic_direction": "INBOUND",
        # The inner hop's time is shorter, so that its report says why a reply was cut.
        **small_buffers(options.slow_reader_seconds + 2),
        "tcp_keepalive": KEEPALIVE,
        "filter_chains": [{"filters": [manager], **secured}],
    }


def _virtual_host() -> Config:
    retries = {
        "retry_on": "retriable-headers",
        "retriable_headers": [{"name": RETRY_HEADER, "present_match": True}],
        "num_retries": MOST_RETRIES,
        # The wait that matters is in the guard's queue.
        "retry_back_off": {"base_interval": "0.025s", "max_interval": "0.25s"},
    }
    route = {
        "match": {"prefix": "/"},
        "route": {"cluster": INNER, "timeout": "0s", "retry_policy": retries},
        "request_headers_to_add": [
            {"header": {"key": ARRIVAL_HEADER, "value": "%START_TIME(%s%3f)%"}}
        ],
        "response_headers_to_remove": [RETRY_HEADER],
        # A web page may then read retry-after, the limits and the request's id.
        "response_headers_to_add": [
            {"header": {"key": "access-control-expose-headers", "value": "*"}}
        ],
    }
    return {
        "name": INNER,
        "domains": ["*"],
        "request_body_buffer_limit": BODY_BYTES,
        "include_request_attempt_count": True,
        "routes": [route],
    }


def _distrust(trust_headers: bool) -> Config:
    """An operator's own authentication goes after this filter, and sets the tenant."""
    identity = [] if trust_headers else ["x-tenant", "x-user"]
    # Envoy takes orders for retries, timeouts and hosts from headers that begin like its own.
    prefixes = ["x-envoy-", "x-admission-"]
    mutations = [
        *({"remove": name} for name in (*identity, *STEERING_HEADERS)),
        *({"remove_on_match": {"key_matcher": {"prefix": prefix}}} for prefix in prefixes),
    ]
    return http_filter(
        "header_mutation", "HeaderMutation", mutations={"request_mutations": mutations}
    )


def _record_log(options: EnvoyOptions) -> Config:
    line = {
        "method": "%REQ(:METHOD)%",
        "path": "%REQ(:PATH)%",
        "tenant": f"%RESP({TENANT_HEADER})%" if options.guard_has_keys else "%REQ(x-tenant)%",
        "body": "%DYNAMIC_METADATA(record:body)%",
    }
    return {
        "name": "envoy.access_loggers.file",
        "filter": when('"record" in metadata.filter_metadata'),
        "typed_config": typed(
            "access_loggers.file.v3.FileAccessLog",
            path=options.record,
            log_format={"json_format": line},
        ),
    }

# Envoy before an OpenAI-compatible engine, with a guard judging each request.
#
#   client -> :8080 Envoy -> :8000 engine
#                     \-> :50051 admission serve --sampler none
static_resources:
  listeners:
    - name: openai
      address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      # request_bytes and one more MiB, so that the guard words the refusal and counts it.
      per_connection_buffer_limit_bytes: 9437184
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: openai
                # A completion that doesn't stream is silent until its end.
                stream_idle_timeout: 600s
                # For receiving a request, so that one that never ends holds nothing for long.
                request_timeout: 60s
                # A body can overflow the buffer before the guard has refused it. Envoy then answers.
                local_reply_config:
                  mappers:
                    - filter:
                        extension_filter:
                          name: envoy.access_loggers.extension_filters.cel
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                            expression: response.code_details == "request_payload_too_large"
                      body_format_override:
                        json_format:
                          error:
                            message: The request has more bytes than are allowed.
                            type: invalid_request_error
                            param: null
                            code: request_bytes
                route_config:
                  virtual_hosts:
                    - name: engine
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: engine, timeout: 0s}
                http_filters:
                  # A client's own x-tenant never gets through. Put your authentication filter
                  # after this one, and have it set the header.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-tenant
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: guard}
                      # Without a guard, nothing reaches the engine.
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      # Large bodies are judged one at a time, and may wait for each other.
                      message_timeout: 30s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: BUFFERED
                        response_header_mode: SKIP
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: guard
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      # DNS is slow to drop a replica that is draining or dead.
      health_checks:
        - grpc_health_check: {}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 5s
          unhealthy_threshold: 1
          healthy_threshold: 1
      ignore_health_on_host_removal: true
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      load_assignment:
        cluster_name: guard
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    # On Kubernetes: admission.admission.svc.cluster.local
                    socket_address: {address: 127.0.0.1, port_value: 50051}
    - name: engine
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: engine
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8000}

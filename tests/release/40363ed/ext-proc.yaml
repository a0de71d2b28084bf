# Envoy before an engine, with a guard that judges each request, queues it, and charges for it.
#
#   client -> :8080 Envoy -> :8000 engine
#                     \-> :50051 admission serve --sampler none
#
# No byte of a reply passes through the guard. docs/envoy.md says how the filters work together.
# It runs as it is. start.sh sets its addresses, and switches on the lines that begin with
# "#keys", "#tls" or "#record".
overload_manager:
  # Short of memory, new requests get 503 and running replies go on.
  refresh_interval: 0.1s
  resource_monitors:
    - name: &heap envoy.resource_monitors.fixed_heap
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.fixed_heap.v3.FixedHeapConfig
        max_heap_size_bytes: 3221225472
  actions:
    - {name: envoy.overload_actions.shrink_heap, triggers: [{name: *heap, threshold: {value: 0.8}}]}
    - name: envoy.overload_actions.stop_accepting_requests
      triggers: [{name: *heap, threshold: {value: 0.9}}]
static_resources:
  listeners:
    - name: openai
      address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      # request_bytes and one more MiB, so that the guard words the refusal and counts it.
      per_connection_buffer_limit_bytes: 34603008
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: openai
                # A completion that doesn't stream is silent until its end.
                stream_idle_timeout: 600s
                # For receiving a request and for its wait in the guard's queue.
                request_timeout: 180s
                # Clients then leave an Envoy that is stopping. No request is cut.
                common_http_protocol_options: {max_connection_duration: 20s}
                http1_safe_max_connection_duration: true
#record         access_log:
#record           - name: envoy.access_loggers.file
#record             filter:
#record               extension_filter:
#record                 name: envoy.access_loggers.extension_filters.cel
#record                 typed_config:
#record                   "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
#record                   expression: '"record" in metadata.filter_metadata'
#record             typed_config:
#record               "@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
#record               path: "RECORD"
#record               log_format:
#record                 json_format:
#record                   method: "%REQ(:METHOD)%"
#record                   path: "%REQ(:PATH)%"
#record                   tenant: "%REQ(x-tenant)%"
#record                   body: "%DYNAMIC_METADATA(record:body)%"
                local_reply_config:
                  mappers:
                    # The request has no stamp, so no guard has judged it.
                    - filter:
                        extension_filter:
                          name: envoy.access_loggers.extension_filters.cel
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                            expression: response.code_details.startsWith("rbac_access_denied")
                      status_code: 503
                      body_format_override:
                        json_format:
                          type: error
                          error:
                            message: The request could not be checked. Try again.
                            type: server_error
                            param: null
                            code: guard_unavailable
                    - filter:
                        response_flag_filter: {flags: [UF, UH, UC]}
                      body_format_override:
                        json_format:
                          type: error
                          error:
                            message: The engine could not be reached. Try again.
                            type: server_error
                            param: null
                            code: engine_unavailable
                    # A body can overflow the buffer before the guard has refused it.
                    - filter:
                        extension_filter:
                          name: envoy.access_loggers.extension_filters.cel
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                            expression: response.code_details == "request_payload_too_large"
                      body_format_override:
                        json_format:
                          type: error
                          error:
                            message: The request has more bytes than are allowed.
                            type: invalid_request_error
                            param: null
                            code: request_bytes
#keys               - filter:
#keys                   extension_filter:
#keys                     name: envoy.access_loggers.extension_filters.cel
#keys                     typed_config:
#keys                       "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
#keys                       expression: response.code_details.endsWith("_api_key")
#keys                 body_format_override:
#keys                   json_format:
#keys                     type: error
#keys                     error:
#keys                       message: The API key is missing or unknown.
#keys                       type: authentication_error
#keys                       param: null
#keys                       code: invalid_api_key
                route_config:
                  virtual_hosts:
                    - name: engine
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: engine, timeout: 0s}
                          # The meter can't read a compressed reply.
                          request_headers_to_remove: [accept-encoding]
                http_filters:
                  # A client's own x-tenant never gets through. Authentication comes after this
                  # filter, and sets the header.
                  - name: envoy.filters.http.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-tenant
                          - remove: x-vllm-priority
#keys             - name: envoy.filters.http.api_key_auth
#keys               typed_config:
#keys                 "@type": type.googleapis.com/envoy.extensions.filters.http.api_key_auth.v3.ApiKeyAuth
#keys                 key_sources: [{header: authorization}, {header: x-api-key}]
#keys                 forwarding: {header: x-tenant, hide_credentials: true}
#keys                 credentials:
#record           - name: record
#record             typed_config:
#record               "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
#record               default_source_code:
#record                 inline_string: |
#record                   function envoy_on_request(request)
#record                     if (request:headers():get("content-type") or ""):find("^multipart") then return end
#record                     local body = request:body()
#record                     if not body then return end
#record                     request:streamInfo():dynamicMetadata():set("record", "body", body:getBytes(0, body:length()))
#record                   end
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: guard}
                        initial_metadata:
                          # Asks for a lease, and says how many seconds a request may wait for it.
                          - {key: x-admission-lease, value: "115"}
                          - &same_guard {key: x-admission-route, value: "%STREAM_ID%"}
                      message_timeout: 120s
                      # A guard that dies cuts no reply. The next filter keeps new requests out.
                      failure_mode_allow: true
                      metadata_options:
                        receiving_namespaces: {untyped: [admission]}
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: BUFFERED
                        response_header_mode: SKIP
                        # Keeps the stream to the guard, and so the lease, open until the reply ends.
                        response_trailer_mode: SEND
                  # Only what a guard has stamped reaches the engine.
                  - name: envoy.filters.http.rbac
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                      rules:
                        policies:
                          stamped:
                            principals: [{any: true}]
                            permissions:
                              - sourced_metadata:
                                  metadata_matcher:
                                    filter: admission
                                    path: [{key: judged}]
                                    value: {bool_match: true}
                  # The meter. It reads a reply as it passes, and changes none of its bytes.
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          local TEXT = {content = true, text = true, delta = true, refusal = true,
                            reasoning = true, reasoning_content = true, thinking = true,
                            arguments = true, partial_json = true}
                          local USAGE = {prompt_tokens = true, completion_tokens = true,
                            input_tokens = true, output_tokens = true,
                            cache_read_input_tokens = true, cache_creation_input_tokens = true}

                          -- An event is one token, unless the engine has joined several words.
                          local function tokens_in(event)
                            local tokens = 0
                            for key, text in event:gsub('\\.', ' '):gmatch('"([%w_]+)": ?"([^"]+)"') do
                              if TEXT[key] then
                                local _, words = text:gsub('[%w\128-\255]+', '')
                                local _, signs = text:gsub('%w%p+%f[%s%z]', '')
                                -- Some scripts have no spaces. Few tokens are over 16 bytes.
                                local _, bytes = text:gsub('%S', '')
                                local by_size = bytes > 16 and math.floor(bytes / 4.5) or 1
                                tokens = tokens + math.max(words + signs, by_size)
                              end
                            end
                            return tokens
                          end

                          -- The largest figures win, so text that imitates usage lowers no bill.
                          local function read_usage(text, used)
                            if not text:find('"usage"', 1, true) then return end
                            for key, tokens in text:gmatch('"([%w_]+)":%s*(%d+)') do
                              if USAGE[key] then
                                used[key] = math.min(math.max(used[key] or 0, tonumber(tokens)), 1e12)
                                used.unreported = 0
                              end
                            end
                          end

                          local function read_events(lines, used)
                            for field, value in lines:gmatch("(%a*):? ?([^\r\n]*)") do
                              if field == "event" then
                                -- Responses repeats its text in every event that is no delta.
                                used.skips = value:find("^response%.") and not value:find("delta$")
                                if value == "error" or value == "response.failed" then used.failed = 1 end
                              elseif field == "data" then
                                if not used.skips then used.unreported = used.unreported + tokens_in(value) end
                                if value:find('^{"error"') then used.failed = 1 end
                                read_usage(value, used)
                              end
                            end
                          end

                          local function note(reply, used)
                            local figures = {}
                            for key, value in pairs(used) do
                              if type(value) == "number" then figures[#figures + 1] = key .. "=" .. value end
                            end
                            reply:streamInfo():dynamicMetadata():set("admission", "used", table.concat(figures, " "))
                          end

                          function envoy_on_response(reply)
                            local stamp = reply:streamInfo():dynamicMetadata():get("admission")
                            if not (stamp and stamp.lease) then return end
                            for name, value in pairs(stamp.headers) do reply:headers():replace(name, value) end
                            if tonumber(reply:headers():get(":status")) >= 300 then
                              return note(reply, {failed = 1})
                            end
                            local streams = (reply:headers():get("content-type") or ""):find("event%-stream")
                            local used, rest = {unreported = streams and 0}, ""
                            for chunk in reply:bodyChunks() do
                              local text = rest .. chunk:getBytes(0, chunk:length())
                              if streams then
                                local lines = text:match("^.*\n") or ""
                                read_events(lines, used)
                                rest = text:sub(#lines + 1)
                              else
                                read_usage(text, used)
                                rest = text:sub(-2000)
                              end
                              note(reply, used)
                            end
                          end
                  # However a leased request ends, this tells the guard what it used.
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: admission
                      timeout: 60s
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: guard}
                          initial_metadata: [*same_guard]
                      rate_limits:
                        - apply_on_stream_done: true
                          actions:
                            - metadata:
                                descriptor_key: lease
                                metadata_key: {key: admission, path: [{key: lease}]}
                            - metadata:
                                descriptor_key: used
                                metadata_key: {key: admission, path: [{key: used}]}
                                skip_if_absent: true
                            - extension:
                                name: envoy.rate_limit_descriptors.expr
                                typed_config:
                                  "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                                  descriptor_key: ending
                                  text: response.code_details
                                  skip_if_error: true
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
#tls      transport_socket:
#tls        name: envoy.transport_sockets.tls
#tls        typed_config:
#tls          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
#tls          common_tls_context:
#tls            alpn_protocols: [h2, http/1.1]
#tls            # Secrets that come this way are read again when their files are renewed.
#tls            tls_certificate_sds_secret_configs: &identity
#tls              - {name: identity, sds_config: {path_config_source: {path: "SECRETS/identity.yaml"}}}
  clusters:
    - name: guard
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      # A request's report goes to the replica that holds its lease.
      lb_policy: MAGLEV
      # Each open reply is one request here. The default of 1,024 would refuse the next.
      circuit_breakers: &wide_open
        thresholds: [{max_connections: 50000, max_pending_requests: 50000, max_requests: 50000}]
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
            # Envoy would take thousands of replies that end at once for a flood, and hang up.
            http2_protocol_options: {max_outbound_frames: 200000, max_outbound_control_frames: 100000}
          hash_policy: [{header: {header_name: x-admission-route}}]
#tls  transport_socket:
#tls    name: envoy.transport_sockets.tls
#tls    typed_config:
#tls      "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
#tls      common_tls_context:
#tls        alpn_protocols: [h2]
#tls        tls_certificate_sds_secret_configs: *identity
#tls        combined_validation_context:
#tls          default_validation_context:
#tls            match_typed_subject_alt_names: [{san_type: DNS, matcher: {exact: "GUARD_NAME"}}]
#tls          validation_context_sds_secret_config:
#tls            {name: authority, sds_config: {path_config_source: {path: "SECRETS/authority.yaml"}}}
      load_assignment:
        cluster_name: guard
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 50051}
    - name: engine
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      lb_policy: LEAST_REQUEST
      circuit_breakers: *wide_open
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # vLLM closes an idle connection after 5 seconds, and a request that meets the close is
          # lost. A retry could run it twice, and a connection costs little beside a generation.
          common_http_protocol_options: {max_requests_per_connection: 1}
      load_assignment:
        cluster_name: engine
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8000}

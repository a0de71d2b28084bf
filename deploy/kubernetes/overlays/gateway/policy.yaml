# docs/policy.md lists the keys. A change takes effect without a restart.
profile: vllm
unknown_models: refuse
unknown_paths: refuse
refused_fields: [priority, chat_template, background, previous_response_id, stream_interval]
engine: {metrics_url: "http://vllm.default.svc.cluster.local:8000/metrics"}
# Name each entry of the Secret admission-api-keys here. Any other is the one tenant `other`.
tenants: {}

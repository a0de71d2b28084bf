profile: default                  # or vllm, or vllm-0.35
mode: enforce                     # a guard may also observe
default_max_tokens: 1024          # where a request sets none
limits: {bad_words: 128, max_tokens: 4096}
audit_limits: {stop_strings: 16}  # counted and reported, never enforced
refused_fields: [priority]        # top-level keys of a body, or native parameters
tenants:
  search:
    weight: 2
    limits: {beam_width: 8, tokens_per_minute: 200000, max_tokens: null}
    audit_limits: {n: 4}
  chat: {priority: 1, limits: {running_requests: 8, requests_per_minute: 600}}
  trial: {mode: observe, refused_fields: []}
# The rest is for a guard.
unknown_models: pass              # or refuse
unknown_paths: pass               # or refuse
engine: {max_sequences: 64}       # or metrics_url
models:                           # further models, chosen by a request's `model`
  coder: {path: HuggingFaceTB/SmolLM2-135M-Instruct, aliases: [coder-lora], context_tokens: 32768}

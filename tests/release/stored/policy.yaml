# Policy file, format 1.
profile: vllm-0.35
mode: observe
default_max_tokens: 77
limits:
  request_bytes: 1000000
  json_depth: 64
  n: 9
  beam_width: 8
  prompts: 7
  messages: 600
  stop_string_bytes: 50
  bad_word_length: 40
  logprobs: 3
  max_tokens: 2000
  temperature: 1.5
  presence_penalty: 1
  frequency_penalty: 0.5
  repetition_penalty: 2
  length_penalty: 4
  prompt_tokens: 5000
  request_tokens: 90000
  cache_tokens: 80000
  tokens_per_minute: 6000
  queued_requests: 10
  queue_seconds: 2.5
  queued_bytes: 4000000
audit_limits: {stop_strings: 2}
tenants:
  search:
    weight: 2
    limits:
      max_tokens: null
      sequences: 30
      stop_strings: 12
      stop_token_ids: 11
      bad_words: 10
      bad_word_tokens: 900
      logit_bias: 13
      allowed_token_ids: 14
    audit_limits: {n: 4}
  other: {weight: 0.5}
models:
  coder:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: main
    aliases: [coder-lora]
    context_tokens: 4096
unknown_models: pass
unknown_paths: refuse
refused_fields: [priority]
cached_token_price: 0.1
user_limits: {tokens_per_day: 2000000}
engine: {max_sequences: 64}

# LiteLLM in front of a guard. docs/proxies.md explains each setting.
model_list:
  # One entry for each model. After hosted_vllm/ comes the name that the engine serves.
  - model_name: chat
    litellm_params:
      model: hosted_vllm/HuggingFaceTB/SmolLM2-135M-Instruct
      api_base: os.environ/GUARD_URL
      api_key: os.environ/GUARD_KEY
      max_retries: 0

litellm_settings:
  # It names each request's team and user to the guard. Keep litellm_identity.py beside this file.
  callbacks: litellm_identity.hook

router_settings:
  # A 429 is one team's. It must reach that team at once, and must not shut the model for others.
  num_retries: 0
  disable_cooldowns: true

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY

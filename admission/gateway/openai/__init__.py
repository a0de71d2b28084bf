"""OpenAI-style completions and chat bodies, with vLLM's extra fields."""

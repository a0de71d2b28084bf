"""The real vLLM with only its GPUs simulated, and loads of a GPU's size for it."""

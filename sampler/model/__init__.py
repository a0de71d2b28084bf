"""A transformers model, run on many sequences at once over a preallocated cache."""

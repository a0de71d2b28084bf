"""Admission's side of the sampler: its client, and keeping it running."""

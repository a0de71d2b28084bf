"""Our own sampler, from admission's side: its rules, its client, and keeping it running."""

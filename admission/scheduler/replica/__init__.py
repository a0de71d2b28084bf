"""What will this replica do? Its step time, batch, KV cache and concurrency limit."""

"""What operators see: metrics, the refusal log and the HTTP probes."""

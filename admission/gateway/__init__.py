"""The ways in: the gRPC service, OpenAI bodies and Envoy's external processor."""
